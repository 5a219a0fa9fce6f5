"""One pass from a picture, or its file, to a resized, cropped, mirrored and scaled window of it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from feedline.core import buffers
from feedline.core.batch import Array, Batch, Column, Keys, column_of, join, row_by_row, stack
from feedline.plugins.stages.base import highest_value, on_arrays, one_row, pixel_planes
from feedline.plugins.stages.geometry.files import Picture
from feedline.plugins.stages.geometry.targets import SpatialStage

#: Gives the float32 factor and offset of each plane of some images.
Scaling = Callable[[Array], tuple[Array, Array]]

_UINT8_HIGHEST = np.float32(255)


class Cropper(Protocol):
    def crops(self, keys: Keys, height: int, width: int) -> Any: ...


class Resampler(SpatialStage):
    draft = False

    def boxes(self, keys: Keys, sizes: Array) -> tuple[Array, Array]:
        """For pictures of N×2 sizes: each box's top, left, height and width, and its new size."""
        raise NotImplementedError


class WindowPass:
    """A ``Resampler`` or none, then crops that neither pad nor turn, then perhaps a scaling."""

    def __init__(self, stages: Sequence[Any], scaling: Scaling | None = None) -> None:
        self._first: SpatialStage = stages[0]
        self._resampler = stages[0] if isinstance(stages[0], Resampler) else None
        self._croppers: Sequence[Cropper] = stages[1:] if self._resampler else stages
        self._scaling = scaling

    def __call__(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        return self._first.files.apply(batch, keys, self.of_pictures, self._of_decoded)

    def _plans(self, keys: Sequence[Keys], sizes: Array) -> tuple[Array, Array]:
        """As the kernels take them, and the size of each result."""
        from feedline.plugins.stages.geometry import resize_kernels as kernels

        plans = np.zeros((len(sizes), 2, 5), np.int64)
        plans[..., kernels.LENGTH], plans[..., kernels.STEP] = sizes, 1
        if self._resampler:
            boxes, sizes = self._resampler.boxes(keys[0], sizes)
            plans[..., kernels.START], plans[..., kernels.LENGTH] = boxes[:, :2], boxes[:, 2:]
        plans[..., kernels.RESIZED] = sizes
        for cropper, own_keys in zip(self._croppers, keys[bool(self._resampler) :], strict=False):
            before, sizes = sizes, np.empty_like(sizes)
            for size, rows in _alike(before):
                sizes[rows], maps = cropper.crops(own_keys[rows], *size)
                plans[rows, :, kernels.FIRST] += plans[rows, :, kernels.STEP] * maps[:, :2]
                plans[rows, :, kernels.STEP] *= maps[:, 2:4]
        return plans, sizes

    def _of_decoded(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        def resample(arrays: Batch, rows: slice) -> Batch:
            return self._of_arrays(arrays, [each[rows] for each in keys])

        return on_arrays(resample, batch, self._first.moved_fields(batch))

    def _of_arrays(self, arrays: Batch, keys: Sequence[Keys]) -> Batch:
        from feedline.plugins.stages.geometry.resize_kernels import bilinear

        field, planes = self._first.field, self._first.planes(arrays)
        source = pixel_planes(planes[field], field)
        plans, sizes = self._plans(keys, np.tile(source.shape[2:], (len(source), 1)))
        size = tuple(sizes[0].tolist())
        shape = *arrays[field].shape[:-2], *size
        out = buffers.empty(shape, np.float32 if self._scaling else source.dtype)
        bilinear(
            *(source.reshape(-1), (*source.shape[1:], 1), plans, 1, highest_value(source)),
            *self._coefficients(arrays[field], source.shape[1]),
            *(out.reshape(-1), size),
        )
        masks = (name for name in planes if name != field)
        return {field: out} | {n: _nearest(arrays[n], planes[n], plans, size) for n in masks}

    def _coefficients(self, images: Array, planes: int) -> tuple[Array, Array]:
        if self._scaling:
            return self._scaling(images)
        return np.ones(planes, np.float32), np.zeros(planes, np.float32)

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
            channels: self._coefficients(np.empty((1, channels, 1, 1), np.uint8), channels)
            for channels in set(shapes[:, 0].tolist())
        }
        boxes, reductions = self._needed(plans, sizes)

        def draw(row: int) -> None:
            region = pictures[row].region(boxes[row], reductions[row])
            out = images[row]
            _draw(region, plans[row : row + 1].copy(), coefficients[len(out)], out)

        row_by_row(draw, range(len(pictures)))
        moved = {name: self._mask(name, batch, plans, sizes) for name in masks}
        return {**batch, field: stack(images) if isinstance(images, list) else images, **moved}

    def _needed(self, plans: Array, sizes: Array) -> tuple[list[list[int]], list[int]]:
        """The box of each picture that its result is made from, and how coarse it may be."""
        from feedline.plugins.stages.geometry import resize_kernels as kernels

        if self._resampler is None:
            # So that a crop at full scale is all that is asked for.
            back = (sizes - 1) * (plans[..., kernels.STEP] < 0)
            plans[..., kernels.START] = plans[..., kernels.FIRST] - back
            plans[..., kernels.LENGTH] = plans[..., kernels.RESIZED] = sizes
            plans[..., kernels.FIRST] = back
        starts, lengths = plans[..., kernels.START], plans[..., kernels.LENGTH]
        shrinking = (lengths // plans[..., kernels.RESIZED]).min(axis=1)
        is_draft = self._resampler is not None and self._resampler.draft
        return np.hstack([starts, lengths]).tolist(), np.maximum(shrinking * is_draft, 1).tolist()

    def _mask(self, name: str, batch: Batch, plans: Array, sizes: Array) -> Column:
        column, pictures = column_of(batch, name), batch[self._first.field]

        def move(row: int) -> Array:
            mask = one_row(name, column[row])
            planes = self._first.planes_beside(name, mask, pictures[row].shape[1:])
            return _nearest(mask, planes, plans[row : row + 1], tuple(sizes[row].tolist()))

        return join(row_by_row(move, range(len(plans))), name)


def _alike(sizes: Array) -> list[tuple[list[int], Any]]:
    """Each distinct size, and the rows that have it."""
    if (sizes == sizes[0]).all():
        return [(sizes[0].tolist(), slice(None))]
    return [
        (size, np.flatnonzero((sizes == size).all(axis=1)))
        for size in np.unique(sizes, axis=0).tolist()
    ]


def _draw(region: Any, plan: Array, coefficients: tuple[Array, Array], out: Array) -> None:
    from feedline.plugins.stages.geometry.resize_kernels import START, bilinear

    pixels, top, left, reduction = region
    plan[0, 0, START] -= top
    plan[0, 1, START] -= left
    source, layout = pixels.reshape(-1), (1, *pixels.shape)
    target, size = out.reshape(-1), out.shape[1:]
    bilinear(source, layout, plan, reduction, _UINT8_HIGHEST, *coefficients, target, size)


def _nearest(masks: Array, planes: Array, plans: Array, size: tuple[int, ...]) -> Array:
    from feedline.plugins.stages.geometry.resize_kernels import nearest

    out = buffers.empty((*planes.shape[:2], *size), planes.dtype)
    bits = np.dtype(f"u{planes.itemsize}")
    nearest(planes.view(bits), plans, out.view(bits))
    return out.reshape(*masks.shape[:-2], *size)
