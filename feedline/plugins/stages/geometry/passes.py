"""Running a chain of resizing, crops, flips, quarter turns and a ``normalize`` as one pass."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from feedline.contract.argument_types import Fields
from feedline.contract.bases import FusedPass
from feedline.core.batch import Array, Batch, Column, Keys, column_of, join, row_by_row
from feedline.core.runtime import buffers
from feedline.plugins.stages.base import highest_value, on_arrays, one_row, pixel_planes
from feedline.plugins.stages.geometry.pictures import Pictures, Windows
from feedline.plugins.stages.geometry.targets import Scaling, SpatialStage, Step, alike, by_kind

Filter: TypeAlias = Literal["bilinear", "bicubic"]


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


class CropStage(SpatialStage):
    """A stage that copies pixels without resampling. A subclass writes only ``crops``."""

    #: Whether its crops may reach beyond the edges, and whether a mirror image lies there.
    is_padded = reflects = False
    #: Whether its crops may swap the axes, as a quarter turn does.
    may_turn = False

    def crops(self, keys: Keys, height: int, width: int) -> Crops:
        raise NotImplementedError

    def steps(self, keys: Keys, height: int, width: int) -> list[Step]:
        return [self.crops(keys, height, width).as_step()]

    def pass_with(self, later: Sequence["CropStage"], scaling: Scaling | None) -> FusedPass:
        return _CropPass([self, *later], scaling)

    def feedline_fuse(self, earlier: Sequence[Any]) -> FusedPass | None:
        return fused([*earlier, self])


class Resampler(SpatialStage):
    """A stage that resizes a box of each picture. A subclass writes only ``boxes``."""

    feedline_shrinks = blends = True

    def __init__(
        self, field: str, masks: Fields | None, draft: bool, interpolation: Filter
    ) -> None:
        super().__init__(field, masks)
        self.draft, self.is_cubic = draft, interpolation == "bicubic"
        self.feedline_takes_encoded = (field,)

    def boxes(self, keys: Keys, sizes: Array) -> tuple[Array, Array]:
        """For pictures of N×2 sizes: each box's top, left, height and width, and its new size."""
        raise NotImplementedError

    def steps(self, keys: Keys, height: int, width: int) -> list[Step]:
        boxes, sizes = self.boxes(keys, np.tile((height, width), (len(keys), 1)))
        maps, scales = np.zeros((len(keys), 2, 3)), (sizes / boxes[:, 2:])[:, ::-1]
        maps[:, [0, 1], [0, 1]], maps[..., 2] = scales, -scales * boxes[:, 1::-1]
        return [(maps, (int(sizes[0, 0]), int(sizes[0, 1])))]

    def pass_with(self, later: Sequence[CropStage], scaling: Scaling | None) -> FusedPass:
        return _WindowPass([self, *later], scaling)


def fused(stages: Sequence[Any], scaling: Scaling | None = None) -> FusedPass | None:
    """One pass for a geometric stage, the crops after it and a scaling; None if there is none."""
    first, *later = stages
    if not isinstance(first, SpatialStage):
        return None
    # A later stage's padding would uncover what an earlier one has cut away.
    if not all(isinstance(s, CropStage) and not s.is_padded and s.moves_as(first) for s in later):
        return None
    if isinstance(first, Resampler) and any(each.may_turn for each in later):
        return None
    return first.pass_with(later, scaling)


class SpatialPass:
    """A geometric stage, the unpadded crops after it, and perhaps a scaling of the main image."""

    #: The columns from its plan that ``_of_arrays`` is given beside the moved fields.
    _planned: tuple[str, ...] = ()

    def __init__(self, stages: Sequence[Any], scaling: Scaling | None) -> None:
        self._stages, self._first, self._scaling = stages, stages[0], scaling

    def _of_decoded(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        def move(arrays: Batch, rows: slice) -> Batch:
            return self._of_arrays(arrays, [each[rows] for each in keys])

        return on_arrays(move, batch, [*self._first.moved_fields(batch), *self._planned])

    def _of_arrays(self, arrays: Batch, keys: Sequence[Keys]) -> Batch:
        raise NotImplementedError

    def _with_later_crops(self, crops: Crops, keys: Sequence[Keys]) -> Crops:
        from feedline.plugins.stages.geometry.crop_kernels import compose

        size, maps = crops
        for stage, own_keys in zip(self._stages[1:], keys[1:], strict=False):
            size, later = stage.crops(own_keys, *size)
            compose(maps, later)
        return Crops(size, maps)

    def _coefficients(self, name: str, array: Array) -> tuple[Array, Array] | None:
        return self._scaling(array) if self._scaling and name == self._first.field else None


class _CropPass(SpatialPass):
    """Composes the crops of several stages, so that each pixel is copied only once."""

    _first: CropStage

    def __call__(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        stages, of_decoded = self._stages, by_kind(self._stages, self._of_decoded)
        if isinstance(batch.get(self._first.field), np.ndarray):
            return of_decoded(batch, keys)
        is_window = not any(each.is_padded or each.may_turn for each in stages)
        of_pictures = by_kind(stages, _WindowPass(stages, self._scaling).of_pictures)
        return self._first.files.apply(batch, keys, of_pictures if is_window else None, of_decoded)

    def _of_arrays(self, arrays: Batch, keys: Sequence[Keys]) -> Batch:
        from feedline.plugins.stages.geometry import crop_kernels as kernels

        first, moved = self._first, {}
        planes = first.planes(arrays)
        crops = first.crops(keys[0], *planes[first.field].shape[2:])
        size, maps = self._with_later_crops(crops, keys)
        for name, source in planes.items():
            fill = first.fill_for(name, arrays[name])
            scales = self._coefficients(name, arrays[name])
            out = kernels.move(source, maps, size, fill, first.reflects, scales)
            moved[name] = out.reshape(*arrays[name].shape[:-2], *size)
        return moved


class _WindowPass(SpatialPass):
    """From a picture, or its file, to a resized, cropped, mirrored and scaled window of it.

    Its stages are a ``Resampler`` or none, and then crops that neither pad nor turn.
    """

    _first: SpatialStage

    def __init__(self, stages: Sequence[Any], scaling: Scaling | None) -> None:
        super().__init__(stages, scaling)
        self._resampler = stages[0] if isinstance(stages[0], Resampler) else None
        self._croppers: Sequence[CropStage] = stages[1:] if self._resampler else stages
        self._is_cubic = bool(self._resampler and self._resampler.is_cubic)

    def __call__(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        passes = (by_kind(self._stages, each) for each in (self.of_pictures, self._of_decoded))
        return self._first.files.apply(batch, keys, *passes)

    def _plans(self, keys: Sequence[Keys], sizes: Array) -> tuple[Array, Array]:
        """N×2×5 plans, laid out as ``resize_kernels`` says, and the size of each result."""
        from feedline.plugins.stages.geometry import resize_kernels as kernels

        plans = np.zeros((len(sizes), 2, 5), np.int64)
        plans[..., kernels.LENGTH], plans[..., kernels.STEP] = sizes, 1
        if self._resampler:
            boxes, sizes = self._resampler.boxes(keys[0], sizes)
            plans[..., kernels.START], plans[..., kernels.LENGTH] = boxes[:, :2], boxes[:, 2:]
        plans[..., kernels.RESIZED] = sizes
        for cropper, own_keys in zip(self._croppers, keys[bool(self._resampler) :], strict=False):
            before, sizes = sizes, np.empty_like(sizes)
            for size, rows in alike(before):
                sizes[rows], maps = cropper.crops(own_keys[rows], *size)
                plans[rows, :, kernels.FIRST] += plans[rows, :, kernels.STEP] * maps[:, :2]
                plans[rows, :, kernels.STEP] *= maps[:, 2:4]
        return plans, sizes

    def _of_arrays(self, arrays: Batch, keys: Sequence[Keys]) -> Batch:
        planes = self._first.planes(arrays)
        count, _, *full_size = planes[self._first.field].shape
        plans, sizes = self._plans(keys, np.tile(full_size, (count, 1)))
        size = tuple(sizes[0].tolist())
        return {
            name: self._resampled(name, arrays[name], planes[name], plans, size) for name in planes
        }

    def _resampled(
        self, name: str, array: Array, planes: Array, plans: Array, size: tuple[int, ...]
    ) -> Array:
        from feedline.plugins.stages.geometry.resize_kernels import resample

        if name != self._first.field and not (name in self._first.images and self._resampler):
            return _nearest(array, planes, plans, size)
        source, scales = pixel_planes(planes, name), self._coefficients(name, array)
        out = buffers.empty((*array.shape[:-2], *size), np.float32 if scales else source.dtype)
        resample(
            *(source.reshape(-1), (*source.shape[1:], 1), plans, 1, self._is_cubic),
            *(highest_value(source), *(scales or unscaled(source.shape[1]))),
            *(out.reshape(-1), size),
        )
        return out

    def of_pictures(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        """For a batch whose images are ``Pictures``. Each is resampled as soon as it is decoded."""
        field, *masks = self._first.moved_fields(batch)
        pictures = cast(Pictures, batch[field])
        shapes = pictures.shapes.copy()
        plans, sizes = self._plans(keys, pictures.shapes[:, 1:])
        shapes[:, 1:] = sizes
        coefficients = {
            channels: self._coefficients(field, np.empty((1, channels, 1, 1), np.uint8))
            or unscaled(channels)
            for channels in set(shapes[:, 0].tolist())
        }
        reductions, dtype = self._narrow(plans, sizes), np.float32 if self._scaling else np.uint8
        images = pictures.drawn(
            Windows(plans, reductions, shapes, self._is_cubic, dtype, coefficients)
        )
        moved = {name: self._beside_pictures(name, batch, plans, sizes) for name in masks}
        return {**batch, field: images, **moved}

    def _narrow(self, plans: Array, sizes: Array) -> Array:
        """Leave as little to decode as may be. Gives the most that decoding may shrink each."""
        from feedline.plugins.stages.geometry import resize_kernels as kernels

        if self._resampler is None:
            # Without resizing, the box shrinks to the crop itself.
            back = (sizes - 1) * (plans[..., kernels.STEP] < 0)
            plans[..., kernels.START] = plans[..., kernels.FIRST] - back
            plans[..., kernels.LENGTH] = plans[..., kernels.RESIZED] = sizes
            plans[..., kernels.FIRST] = back
        if not (self._resampler and self._resampler.draft):
            return np.ones(len(plans), np.int64)
        return (plans[..., kernels.LENGTH] // plans[..., kernels.RESIZED]).min(axis=1).clip(1)

    def _beside_pictures(self, name: str, batch: Batch, plans: Array, sizes: Array) -> Column:
        column, pictures = column_of(batch, name), cast(Pictures, batch[self._first.field])

        def move(row: int) -> Array:
            mask = one_row(name, column[row])
            planes = self._first.planes_beside(name, mask, tuple(pictures.shapes[row, 1:].tolist()))
            size = tuple(sizes[row].tolist())
            return self._resampled(name, mask, planes, plans[row : row + 1], size)

        return join(row_by_row(move, range(len(plans))), name)


def unscaled(planes: int) -> tuple[Array, Array]:
    """The factors and offsets that change nothing."""
    return np.ones(planes, "f4"), np.zeros(planes, "f4")


def _nearest(masks: Array, planes: Array, plans: Array, size: tuple[int, ...]) -> Array:
    from feedline.plugins.stages.geometry.resize_kernels import nearest

    out = buffers.empty((*planes.shape[:2], *size), planes.dtype)
    bits = np.dtype(f"u{planes.itemsize}")
    nearest(planes.view(bits), plans, out.view(bits))
    return out.reshape(*masks.shape[:-2], *size)
