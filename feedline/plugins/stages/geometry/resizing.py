"""Stages that resample: images with an antialiased filter, masks by nearest neighbour."""

from typing import Literal

import numpy as np

from feedline.contract.argument_types import Fields, Size, as_pair, as_range
from feedline.core.batch import Array, Batch, Keys
from feedline.plugins.stages.base import random_boxes
from feedline.plugins.stages.geometry.windows import Resampler, WindowPass

_Filter = Literal["bilinear", "bicubic"]


class _Resampling(Resampler):
    feedline_shrinks = True

    def __init__(
        self, field: str, masks: Fields | None, draft: bool, interpolation: _Filter
    ) -> None:
        super().__init__(field, masks)
        self.draft, self.is_cubic = draft, interpolation == "bicubic"
        self.feedline_takes_encoded = (field,)

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return WindowPass([self])(batch, [keys])

    @property
    def feedline_part(self) -> "_Resampling":
        return self


class Resize(_Resampling):
    """To size=(height, width); one number sets the shorter side and keeps the proportions.

    Images are resampled with an antialiased filter, and masks by nearest neighbour. Both
    keep their dtype.

    Args:
        size: The new (height, width), or the new length of the shorter side.
        field: The field that holds the image, as C×H×W or H×W of uint8, uint16 or float32.
        masks: The fields that move with the image. By default ``mask``, ``coarse`` and a ``weight``
            map, where they exist. A ``label`` with a value for each pixel must be listed.
        draft: Whether a JPEG file may be decoded at a half, a quarter or an eighth of its size, as
            long as that stays above the result's. This is quicker, and changes pixels a little.
        interpolation: The filter for images, ``"bilinear"`` or ``"bicubic"``.
    """

    def __init__(
        self,
        size: Size,
        field: str = "image",
        masks: Fields | None = None,
        draft: bool = False,
        interpolation: _Filter = "bilinear",
    ) -> None:
        super().__init__(field, masks, draft, interpolation)
        self._size = size

    def boxes(self, keys: Keys, sizes: Array) -> tuple[Array, Array]:
        whole = np.hstack([np.zeros_like(sizes), sizes])
        if isinstance(self._size, int):
            return whole, self._size * sizes // sizes.min(axis=1, keepdims=True)
        return whole, np.tile(self._size, (len(keys), 1))


class RandomResizedCrop(_Resampling):
    """A box of random area (scale) and proportions (ratio), resized to size.

    If none of ten drawn boxes fits, the largest centred box of an allowed ratio is used. Images are
    resampled with an antialiased filter, and masks by nearest neighbour.

    Args:
        size: The size of the result, as (height, width) or one number for a square.
        scale: The lowest and highest area of the box, as shares of the image's.
        ratio: The lowest and highest width of the box, divided by its height.
        field: The field that holds the image, as C×H×W or H×W of uint8, uint16 or float32.
        masks: The fields that move with the image. By default ``mask``, ``coarse`` and a ``weight``
            map, where they exist. A ``label`` with a value for each pixel must be listed.
        draft: Whether a JPEG file may be decoded at a half, a quarter or an eighth of its size, as
            long as that stays above the result's. This is quicker, and changes pixels a little.
        interpolation: The filter for images, ``"bilinear"`` or ``"bicubic"``.
    """

    random = True

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        field: str = "image",
        masks: Fields | None = None,
        draft: bool = False,
        interpolation: _Filter = "bilinear",
    ) -> None:
        super().__init__(field, masks, draft, interpolation)
        self._size = as_pair(size)
        self._scale = as_range("scale", scale)
        self._ratio = as_range("ratio", ratio)

    def boxes(self, keys: Keys, sizes: Array) -> tuple[Array, Array]:
        heights, widths = sizes.T
        boxes, found = random_boxes(keys, heights, widths, self._scale, self._ratio)
        if not found.all():
            # Where no try fits, the largest centred box of an allowed ratio stands in.
            fitting = np.rint(np.stack([widths / self._ratio[0], heights * self._ratio[1]], axis=1))
            sides = fitting.clip(1, sizes).astype(np.int64)
            boxes[~found] = np.hstack([(sizes - sides) // 2, sides])[~found]
        return boxes, np.tile(self._size, (len(keys), 1))
