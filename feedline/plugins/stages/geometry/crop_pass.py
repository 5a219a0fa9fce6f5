"""Running any chain of crops, flips and quarter turns, and a ``normalize``, as one copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.contract.bases import FusedPass
from feedline.contract.fields import Records
from feedline.core.batch import Array, Batch, Keys
from feedline.core.checking import fill_value
from feedline.plugins.stages.base import on_arrays
from feedline.plugins.stages.geometry.targets import Scaling, SpatialStage, Step, by_kind
from feedline.plugins.stages.geometry.windows import WindowPass


class Crops(NamedTuple):
    """Output (y, x) is input (top + row_step·y, left + column_step·x), or with y and x swapped."""

    size: tuple[int, int]
    #: For each sample: top, left, row_step, column_step, swapped.
    maps: Array

    @classmethod
    def of(cls, size: tuple[int, int], rows: int, *columns: Any) -> "Crops":
        """``columns`` are the first columns of ``maps``. The rest are set to move nothing."""
        maps = np.empty((rows, 5), np.int64)
        for place, column in enumerate((*columns, *(0, 0, 1, 1, 0)[len(columns) :])):
            maps[:, place] = column
        return cls(size, maps)

    def as_step(self) -> Step:
        """The same crops as affine maps from input to output, for boxes and keypoints."""
        top, left, row_step, column_step, swapped = self.maps.T
        maps = np.zeros((len(top), 2, 3))
        maps[:, 0, 0], maps[:, 0, 2] = column_step, (column_step < 0) - column_step * left
        maps[:, 1, 1], maps[:, 1, 2] = row_step, (row_step < 0) - row_step * top
        return np.where(swapped[:, None, None], maps[:, ::-1], maps), self.size


class Padding(NamedTuple):
    reflect: bool = False
    fill: float = 0
    mask_fill: float | None = None
    #: Their values for no data fill integer masks, where there is no ``mask_fill``.
    records: Records = Records()

    def value_for(self, name: str, is_image: bool, dtype: np.dtype[Any]) -> Array:
        fill = self.fill if is_image else self.mask_fill
        if fill is None:
            # A mask whose dtype cannot hold the source's value has been recoded since.
            fill = self.records[name].label_nodata or 0
            if dtype.kind not in "iu" or not np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max:
                fill = 0
        return fill_value(fill, dtype, name)


class CropStage(SpatialStage):
    """A stage that copies pixels without resampling. A subclass writes only ``crops``."""

    #: What lies beyond the edges, for a stage whose crops may reach there.
    padding: Padding | None = None
    #: Whether its crops may swap the axes, as a quarter turn does.
    may_turn = False

    def crops(self, keys: Keys, height: int, width: int) -> Crops:
        raise NotImplementedError

    def steps(self, keys: Keys, height: int, width: int) -> list[Step]:
        return [self.crops(keys, height, width).as_step()]

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return CropPass([self])(batch, [keys])

    @property
    def feedline_part(self) -> "CropStage":
        return self

    def pass_with(self, later: Sequence["CropStage"], scaling: Scaling | None) -> FusedPass:
        return CropPass([self, *later], scaling)

    def feedline_fuse(self, earlier: Sequence[Any]) -> FusedPass | None:
        return fused([*earlier, self])


def fused(stages: Sequence[Any], scaling: Scaling | None = None) -> FusedPass | None:
    """One pass for a geometric stage, the crops after it and a scaling; None if there is none."""
    first, *later = stages
    if not isinstance(first, SpatialStage):
        return None
    # A later stage's padding would uncover what an earlier one has cut away.
    if not all(isinstance(s, CropStage) and not s.padding and s.moves_as(first) for s in later):
        return None
    return first.pass_with(later, scaling)


class CropPass:
    """Composes the crops of several stages, so that each pixel is copied only once."""

    def __init__(self, stages: Sequence[CropStage], scaling: Scaling | None = None) -> None:
        self._stages = stages
        self._scaling = scaling

    def __call__(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        stages, of_decoded = self._stages, by_kind(self._stages, self._of_decoded)
        if isinstance(batch.get(stages[0].field), np.ndarray):
            return of_decoded(batch, keys)
        is_window = not any(each.padding or each.may_turn for each in stages)
        of_pictures = by_kind(stages, WindowPass(stages, self._scaling).of_pictures)
        return stages[0].files.apply(batch, keys, of_pictures if is_window else None, of_decoded)

    def _of_decoded(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        def move(arrays: Batch, rows: slice) -> Batch:
            return self._move(arrays, [each[rows] for each in keys])

        return on_arrays(move, batch, self._stages[0].moved_fields(batch))

    def _move(self, arrays: Batch, keys: list[Keys]) -> Batch:
        from feedline.plugins.stages.geometry import crop_kernels as kernels

        first = self._stages[0]
        planes = first.planes(arrays)
        size, maps = first.crops(keys[0], *planes[first.field].shape[2:])
        for stage, stage_keys in zip(self._stages[1:], keys[1:], strict=False):
            size, later = stage.crops(stage_keys, *size)
            kernels.compose(maps, later)
        padding, moved = first.padding or Padding(), {}
        for name, source in planes.items():
            fill = padding.value_for(name, name in first.images, source.dtype)
            scaling = self._scaling(arrays[name]) if name == first.field and self._scaling else None
            out = kernels.move(source, maps, size, fill, padding.reflect, scaling)
            moved[name] = out.reshape(*arrays[name].shape[:-2], *size)
        return moved
