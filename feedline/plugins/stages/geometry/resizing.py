"""Stages that resample: images with an antialiased bilinear filter, masks by nearest neighbour."""

import numpy as np

from feedline.contract.argument_types import Fields, Size, as_pair, as_range
from feedline.core import buffers
from feedline.core.batch import Array, Batch, Keys
from feedline.plugins.stages.base import (
    highest_value,
    on_arrays,
    pixel_planes,
    random_boxes,
)
from feedline.plugins.stages.geometry.targets import SpatialStage


class _Resampling(SpatialStage):
    feedline_shrinks = True

    def _plan(self, keys: Keys, height: int, width: int) -> tuple[tuple[int, int], Array]:
        """The size of the output, and each sample's top, left, height and width in the input."""
        raise NotImplementedError

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        def resample(arrays: Batch, rows: slice) -> Batch:
            return self._resample(arrays, keys[rows])

        return on_arrays(resample, batch, self.moved_fields(batch))

    def _resample(self, arrays: Batch, keys: Keys) -> Batch:
        from feedline.plugins.stages.geometry import resize_kernels as kernels

        planes = self.planes(arrays)
        size, boxes = self._plan(keys, *planes[self.field].shape[2:])
        result = {}
        for name, source in planes.items():
            out = buffers.empty((*source.shape[:2], *size), source.dtype)
            if name == self.field:
                kernels.bilinear(pixel_planes(source, name), boxes, highest_value(source), out)
            else:
                bits = np.dtype(f"u{source.itemsize}")
                kernels.nearest(source.view(bits), boxes, out.view(bits))
            result[name] = out.reshape(*arrays[name].shape[:-2], *size)
        return result


class Resize(_Resampling):
    """To size=(height, width); one number sets the shorter side and keeps the proportions.

    Images are resampled with an antialiased bilinear filter, and masks by nearest neighbour. Both
    keep their dtype.

    Args:
        size: The new (height, width), or the new length of the shorter side.
        field: The field that holds the image, as C×H×W or H×W of uint8, uint16 or float32.
        masks: The fields that move with the image. By default ``mask``, ``coarse`` and a ``weight``
            map, where they exist. A ``label`` with a value for each pixel must be listed.
    """

    def __init__(self, size: Size, field: str = "image", masks: Fields | None = None) -> None:
        super().__init__(field, masks)
        self._size = size

    def _plan(self, keys: Keys, height: int, width: int) -> tuple[tuple[int, int], Array]:
        size, shorter = as_pair(self._size), min(height, width)
        if isinstance(self._size, int):
            size = self._size * height // shorter, self._size * width // shorter
        return size, np.tile([0, 0, height, width], (len(keys), 1))


class RandomResizedCrop(_Resampling):
    """A box of random area (scale) and proportions (ratio), resized to size.

    If none of ten drawn boxes fits, the largest centred box of an allowed ratio is used. Images are
    resampled with an antialiased bilinear filter, and masks by nearest neighbour.

    Args:
        size: The size of the result, as (height, width) or one number for a square.
        scale: The lowest and highest area of the box, as shares of the image's.
        ratio: The lowest and highest width of the box, divided by its height.
        field: The field that holds the image, as C×H×W or H×W of uint8, uint16 or float32.
        masks: The fields that move with the image. By default ``mask``, ``coarse`` and a ``weight``
            map, where they exist. A ``label`` with a value for each pixel must be listed.
    """

    random = True

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        field: str = "image",
        masks: Fields | None = None,
    ) -> None:
        super().__init__(field, masks)
        self._size = as_pair(size)
        self._scale = as_range("scale", scale)
        self._ratio = as_range("ratio", ratio)

    def _plan(self, keys: Keys, height: int, width: int) -> tuple[tuple[int, int], Array]:
        boxes, found = random_boxes(keys, height, width, self._scale, self._ratio)
        # Where no try fits, the largest centred box of an allowed ratio stands in.
        high = max(1, min(height, round(width / self._ratio[0])))
        wide = max(1, min(width, round(height * self._ratio[1])))
        boxes[~found] = (height - high) // 2, (width - wide) // 2, high, wide
        return self._size, boxes
