"""Stages that draw a few operations for each sample."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Le

from feedline.contract.argument_types import Fields, Side
from feedline.core.batch import Array, Batch, Indices, Keys
from feedline.core.errors import UsageError
from feedline.core.runtime import buffers
from feedline.plugins.stages.base import chances, on_arrays
from feedline.plugins.stages.geometry.declared import MAPS, SIZES
from feedline.plugins.stages.geometry.passes import Crops
from feedline.plugins.stages.geometry.targets import alike, by_kind
from feedline.plugins.stages.geometry.warping import Interpolation, Warping
from feedline.plugins.stages.policy_operations import (
    HIGHEST_LEVEL,
    Limits,
    Operation,
    maps_of,
    moves_pixels,
)

#: Columns of N×picks, which carry the draws from the plan to the pixels.
_OPERATIONS, _STRENGTHS = "__operations__", "__strengths__"


class _Policy(Warping):
    random = True
    feedline_part = None

    def __init__(self, picks: int, level: int | None, *settings: Any) -> None:
        """Without a level, each pick draws one."""
        super().__init__(*settings)
        self._picks, self._level = picks, level

    def _limits(self, height: int, width: int) -> Limits:
        raise NotImplementedError

    def draws(self, keys: Keys, height: int, width: int) -> tuple[Indices, Array]:
        """Each pick's operation and strength for each row."""
        picked, leveled, signed = chances(keys, 3 * self._picks).T.reshape(3, self._picks, -1)
        operations = (picked * len(Operation)).astype(np.int64)
        levels = np.floor(leveled * (HIGHEST_LEVEL + 1)) if self._level is None else self._level
        signs = np.where(signed < 0.5, -1, 1)
        strengths = self._limits(height, width).strengths(operations, np.asarray(levels), signs)
        return np.ascontiguousarray(operations), np.ascontiguousarray(strengths)

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return self.files.apply(batch, [keys], None, by_kind([self], self._of_pixels, self._plan))

    def _plan(self, keys: Sequence[Keys], sizes: Array) -> Batch:
        """Each pick is one step, which keeps the image's size."""
        shape = len(sizes), self._picks
        operations, strengths = np.empty(shape, np.int64), np.empty(shape)
        maps = np.empty((*shape, 2, 3))
        for (height, width), rows in alike(sizes):
            picks = zip(*self.draws(keys[0][rows], height, width), strict=True)
            for number, pick in enumerate(picks):
                operations[rows, number], strengths[rows, number] = pick
                maps[rows, number] = maps_of(*pick, height, width)
        kept_sizes = np.repeat(sizes[:, None], self._picks, axis=1)
        return {MAPS: maps, SIZES: kept_sizes, _OPERATIONS: operations, _STRENGTHS: strengths}

    def _of_pixels(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        def change(arrays: Batch, rows: slice) -> Batch:
            planes, images = self.planes(arrays), arrays[self.field]
            if images.dtype != np.uint8:
                raise UsageError(
                    f"field {self.field!r} is {images.dtype}, and a policy takes uint8 pictures. "
                    "Put it before normalize and cast."
                )
            bands = images.shape[-3] if images.ndim > 3 else 1
            fills = {name: self.fill_for(name, arrays[name]) for name in planes}
            for number in range(self._picks):
                maps = batch[MAPS][rows, number]
                # Contiguous, or the kernel would be compiled again for strided arrays.
                pick = [batch[name][rows, number].copy() for name in (_OPERATIONS, _STRENGTHS)]
                planes = {
                    name: self._picked(name, each, fills[name], bands, maps, *pick)
                    for name, each in planes.items()
                }
            return {name: each.reshape(arrays[name].shape) for name, each in planes.items()}

        return on_arrays(change, batch, self.moved_fields(batch))

    def _picked(
        self,
        name: str,
        planes: Array,
        fill: Array,
        bands: int,
        maps: Array,
        operations: Indices,
        strengths: Array,
    ) -> Array:
        from feedline.plugins.stages.colour_kernels import change_values

        count, depth, height, width = planes.shape
        moving, out = moves_pixels(operations), buffers.empty(planes.shape, planes.dtype)
        whole = Crops.of((height, width), count).maps
        self.warp(name, planes, fill, np.flatnonzero(moving), maps, whole, out)
        if name == self.field:
            # Frames are pictures of their own, which share their sample's draw.
            flat, target = (each.reshape(-1, bands, height * width) for each in (planes, out))
            still, *pick = (
                each.repeat(depth // bands) for each in (~moving, operations, strengths)
            )
            change_values(flat, width, np.flatnonzero(still), pick[0], pick[1], target)
        else:
            out[~moving] = planes[~moving]
        return out


class RandAugment(_Policy):
    """Some operations, drawn from torchvision's fourteen, at one strength.

    Shears, shifts and turns move every field by its kind. The other operations change only the
    image, which is uint8.

    Args:
        num_ops: How many operations each sample gets. One may be drawn twice.
        magnitude: Their strength, from 0 to 30.
        interpolation: For images, ``"nearest"``, ``"bilinear"`` or ``"bicubic"``.
        fill: What images hold where the input does not reach.
        mask_fill: The same for masks. By default an integer mask's value in ``meta["nodata"]``,
            else 0.
        field: The field that holds the image, as C×H×W or H×W. The first three bands count as RGB.
        masks: Further masks that move with the image, as for ``flip``.
    """

    def __init__(
        self,
        num_ops: Side = 2,
        magnitude: Annotated[int, Ge(0), Le(HIGHEST_LEVEL)] = 9,
        interpolation: Interpolation = "nearest",
        fill: float = 0,
        mask_fill: float | None = None,
        field: str = "image",
        masks: Fields | None = None,
    ) -> None:
        super().__init__(num_ops, magnitude, interpolation, fill, mask_fill, field, masks)

    def _limits(self, height: int, width: int) -> Limits:
        return Limits(0.3, 150 / 331 * width, 150 / 331 * height, 30, 0.9, 4)


class TrivialAugment(_Policy):
    """One of torchvision's fourteen operations, at a random strength from its wide ranges.

    Shears, shifts and turns move every field by its kind. The other operations change only the
    image, which is uint8.

    Args:
        interpolation: For images, ``"nearest"``, ``"bilinear"`` or ``"bicubic"``.
        fill: What images hold where the input does not reach.
        mask_fill: The same for masks. By default an integer mask's value in ``meta["nodata"]``,
            else 0.
        field: The field that holds the image, as C×H×W or H×W. The first three bands count as RGB.
        masks: Further masks that move with the image, as for ``flip``.
    """

    def __init__(
        self,
        interpolation: Interpolation = "nearest",
        fill: float = 0,
        mask_fill: float | None = None,
        field: str = "image",
        masks: Fields | None = None,
    ) -> None:
        super().__init__(1, None, interpolation, fill, mask_fill, field, masks)

    def _limits(self, height: int, width: int) -> Limits:
        return Limits(0.99, 32, 32, 135, 0.99, 6)
