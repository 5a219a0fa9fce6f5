"""One pass from a picture, or its file, to a resized, cropped, mirrored and scaled window of it."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from feedline.core.batch import Array, Batch, Column, Keys, column_of, join, row_by_row, stack
from feedline.core.runtime import buffers
from feedline.plugins.stages.base import highest_value, on_arrays, one_row, pixel_planes
from feedline.plugins.stages.geometry.files import Picture
from feedline.plugins.stages.geometry.targets import Scaling, SpatialStage, Step, alike, by_kind

_UINT8_HIGHEST = np.float32(255)


class Cropper(Protocol):
    def crops(self, keys: Keys, height: int, width: int) -> Any: ...


class Resampler(SpatialStage):
    draft = is_cubic = False

    def boxes(self, keys: Keys, sizes: Array) -> tuple[Array, Array]:
        """For pictures of N×2 sizes: each box's top, left, height and width, and its new size."""
        raise NotImplementedError

    def steps(self, keys: Keys, height: int, width: int) -> list[Step]:
        boxes, sizes = self.boxes(keys, np.tile((height, width), (len(keys), 1)))
        maps, scales = np.zeros((len(keys), 2, 3)), (sizes / boxes[:, 2:])[:, ::-1]
        maps[:, [0, 1], [0, 1]], maps[..., 2] = scales, -scales * boxes[:, 1::-1]
        return [(maps, (int(sizes[0, 0]), int(sizes[0, 1])))]

    def pass_with(self, later: Sequence[Any], scaling: Scaling | None) -> "WindowPass | None":
        return None if any(each.may_turn for each in later) else WindowPass([self, *later], scaling)


class WindowPass:
    """A ``Resampler`` or none, then crops that neither pad nor turn, then perhaps a scaling."""

    def __init__(self, stages: Sequence[Any], scaling: Scaling | None = None) -> None:
        self._first: SpatialStage = stages[0]
        self._resampler = stages[0] if isinstance(stages[0], Resampler) else None
        self._croppers: Sequence[Cropper] = stages[1:] if self._resampler else stages
        self._stages, self._scaling = stages, scaling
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

    def _of_decoded(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        def resample(arrays: Batch, rows: slice) -> Batch:
            return self._of_arrays(arrays, [each[rows] for each in keys])

        return on_arrays(resample, batch, self._first.moved_fields(batch))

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
        source, scaling = pixel_planes(planes, name), self._scaling_of(name)
        out = buffers.empty((*array.shape[:-2], *size), np.float32 if scaling else source.dtype)
        resample(
            *(source.reshape(-1), (*source.shape[1:], 1), plans, 1, self._is_cubic),
            *(highest_value(source), *coefficients_of(array, source.shape[1], scaling)),
            *(out.reshape(-1), size),
        )
        return out

    def _scaling_of(self, name: str) -> Scaling | None:
        return self._scaling if name == self._first.field else None

    def of_pictures(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        """For a batch whose images are ``Picture``s. Each is resampled as soon as it is decoded."""
        field, *masks = self._first.moved_fields(batch)
        pictures: list[Picture] = batch[field]
        shapes = np.array([picture.shape for picture in pictures])
        plans, sizes = self._plans(keys, shapes[:, 1:])
        shapes[:, 1:] = sizes
        dtype = np.float32 if self._scaling else np.uint8
        images: Column
        if (shapes == shapes[0]).all():
            images = buffers.empty((len(shapes), *shapes[0].tolist()), dtype)
        else:
            images = [np.empty(shape, dtype) for shape in shapes.tolist()]
        coefficients = {
            channels: coefficients_of(
                np.empty((1, channels, 1, 1), np.uint8), channels, self._scaling
            )
            for channels in set(shapes[:, 0].tolist())
        }
        boxes, reductions = self._needed(plans, sizes)

        def draw(row: int) -> None:
            region = pictures[row].region(boxes[row], reductions[row])
            out = images[row]
            _draw(region, plans[row : row + 1].copy(), self._is_cubic, coefficients[len(out)], out)

        row_by_row(draw, range(len(pictures)))
        moved = {name: self._beside_pictures(name, batch, plans, sizes) for name in masks}
        return {**batch, field: stack(images) if isinstance(images, list) else images, **moved}

    def _needed(self, plans: Array, sizes: Array) -> tuple[list[list[int]], list[int]]:
        """The box to decode of each picture, and the most that decoding may shrink it."""
        from feedline.plugins.stages.geometry import resize_kernels as kernels

        if self._resampler is None:
            # Without resizing, the box shrinks to the crop itself, so that less is decoded.
            back = (sizes - 1) * (plans[..., kernels.STEP] < 0)
            plans[..., kernels.START] = plans[..., kernels.FIRST] - back
            plans[..., kernels.LENGTH] = plans[..., kernels.RESIZED] = sizes
            plans[..., kernels.FIRST] = back
        starts, lengths = plans[..., kernels.START], plans[..., kernels.LENGTH]
        shrinking = (lengths // plans[..., kernels.RESIZED]).min(axis=1)
        is_draft = self._resampler is not None and self._resampler.draft
        return np.hstack([starts, lengths]).tolist(), np.maximum(shrinking * is_draft, 1).tolist()

    def _beside_pictures(self, name: str, batch: Batch, plans: Array, sizes: Array) -> Column:
        column, pictures = column_of(batch, name), batch[self._first.field]

        def move(row: int) -> Array:
            mask = one_row(name, column[row])
            planes = self._first.planes_beside(name, mask, pictures[row].shape[1:])
            size = tuple(sizes[row].tolist())
            return self._resampled(name, mask, planes, plans[row : row + 1], size)

        return join(row_by_row(move, range(len(plans))), name)


def coefficients_of(images: Array, planes: int, scaling: Scaling | None) -> tuple[Array, Array]:
    return scaling(images) if scaling else (np.ones(planes, "f4"), np.zeros(planes, "f4"))


def _draw(
    region: Any, plan: Array, is_cubic: bool, coefficients: tuple[Array, Array], out: Array
) -> None:
    from feedline.plugins.stages.geometry.resize_kernels import START, resample

    pixels, top, left, reduction = region
    plan[0, 0, START] -= top
    plan[0, 1, START] -= left
    source, layout = pixels.reshape(-1), (1, *pixels.shape)
    target, size = out.reshape(-1), out.shape[1:]
    resample(source, layout, plan, reduction, is_cubic, _UINT8_HIGHEST, *coefficients, target, size)


def _nearest(masks: Array, planes: Array, plans: Array, size: tuple[int, ...]) -> Array:
    from feedline.plugins.stages.geometry.resize_kernels import nearest

    out = buffers.empty((*planes.shape[:2], *size), planes.dtype)
    bits = np.dtype(f"u{planes.itemsize}")
    nearest(planes.view(bits), plans, out.view(bits))
    return out.reshape(*masks.shape[:-2], *size)
