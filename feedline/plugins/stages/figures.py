"""The mean and deviation of one field: measuring them, and what they make of its values."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.contract.fields import Records
from feedline.core.batch import Array, Batch
from feedline.core.errors import ChainError, RowError, UsageError
from feedline.plugins.stages import no_data, ranges
from feedline.plugins.stages.base import like, on_arrays, on_tensors, refuse_channels_last


class Figures:
    def __init__(
        self,
        mean: Any = None,
        std: Any = None,
        scale: float | None = None,
        field: str | None = None,
        axis: int | None = None,
        per_channel: bool = True,
    ) -> None:
        if (mean is None) != (std is None):
            raise UsageError("normalize takes both mean= and std=, or neither to compute them")
        self.field, self.axis, self._scale, self._per_channel = field, axis, scale, per_channel
        self.names = (field,) if field else ("image", "x")
        #: The field that they are about. That of given figures is only likely, without ``field``.
        self.name = self.names[0]
        self._statistics = None if mean is None else _checked(mean, std)
        self.are_given = mean is not None
        self.records = Records()
        #: Whether ``meta`` had figures for this field, which stored samples may have been given.
        self.were_noted = False
        self._looks, self._has_met_floats = ranges.FirstLooks(), False
        self._by_layout: dict[Any, tuple[Array, Array]] = {}
        self._on_devices: dict[Any, list[Any]] = {}

    @property
    def arguments(self) -> dict[str, Any]:
        assert self._statistics is not None
        mean, std = (each.tolist() for each in self._statistics)
        given = {"scale": self._scale, "field": self.field, "axis": self.axis}
        return {"mean": mean, "std": std} | {k: v for k, v in given.items() if v is not None}

    @property
    def has_no_data(self) -> bool:
        return any(self.records[name].image_nodata for name in self.names)

    def _name_in(self, batch: Batch) -> str:
        return self.field or ("x" if "x" in batch and "image" not in batch else "image")

    def measure(self, batches: Iterable[Batch]) -> None:
        moments = _Moments()

        def add(arrays: Batch, rows: slice) -> Batch:
            ((self.name, column),) = arrays.items()
            values = self._by_channel(column, self.name)
            missing = self._missing(values, self.name, surely=False)
            shape = values.shape if self._per_channel else (len(values), 1, -1)
            moments.add(values.reshape(shape), missing.reshape(shape))
            return {}

        try:
            for batch in batches:
                on_arrays(add, batch, [self._name_in(batch)])
        except RowError as failure:
            raise failure.__cause__ or failure from None
        mean, std = moments.result()
        self._scale = scale = 1.0 if self._scale is None else self._scale
        # A constant channel is only centred.
        self._statistics = mean * scale, np.where(std > 0, std * abs(scale), 1.0)

    def applied(self, batch: Batch) -> Batch:
        from feedline.plugins.stages.geometry import crop_kernels as kernels

        name = self._name_in(batch)

        def normalize(arrays: Batch, rows: slice) -> Batch:
            column = arrays[name]
            values = self._by_channel(column, name)
            self.check(column, name)
            coefficients = self._coefficients(column, values.shape[1])
            scaled = kernels.scale(values, *coefficients, self._is_picture(column.ndim - 1, name))
            if self.records[name].image_nodata:
                self.clear_gaps(scaled, values, name)
            return {name: scaled.reshape(column.shape)}

        return on_arrays(normalize, batch, [name])

    def clear_gaps(self, scaled: Array, values: Array, name: str) -> None:
        scaled[self._missing(values, name, surely=True)] = 0

    def _is_picture(self, axes: int, name: str) -> bool:
        """In other data, NaN is for the user to deal with."""
        is_known = self.records[name].is_moved or name in self.records.playing("image")
        return axes > 2 or (axes == 2 and is_known)

    def _missing(self, values: Array, name: str, surely: bool) -> Array:
        if (value := no_data.smeared(values, self.records[name])) is not None:
            raise ChainError(
                f"an earlier stage has resampled field {name!r}, and so blended its no-data value "
                f"{value:g} into real pixels. Put normalize before that stage."
            )
        return no_data.missing(values, self.records[name], surely)

    def check(self, column: Array, name: str) -> None:
        """That the first values are in the units that the figures are for."""
        if self._looks.are_over:
            return
        self.refuse_twice(name)
        values = self._looks.finite_floats(column) if self.are_given else None
        if values is not None and self._statistics:
            values = values[~np.isin(values, self.records[name].image_nodata or ())]
            figures = *self._statistics, self._scale
            if len(values) and self.were_noted and ranges.are_standardised(values, *figures):
                raise _twice(name, "normalize=None")
            if len(values):
                ranges.refuse_other_range(values, *figures)
        self._looks.passed()

    def refuse_twice(self, name: str) -> None:
        if ranges.is_normalised(self.records[name]):
            raise _twice(name, f"feedline_fields={{{name!r}: {{'figures': None}}}}")

    def on_device(self, batch: Batch) -> Batch:
        name = self._name_in(batch)

        def normalize(values: Any) -> Any:
            import torch

            row = like(values)
            axis, count = self._channels(row, name)
            if not self._looks.are_over:
                self.check(values[:2].cpu().numpy() if row.dtype.kind == "f" else row, name)
            if (layout := (values.device, row.dtype, row.ndim, count)) not in self._on_devices:
                shape = [count if each == axis else 1 for each in range(row.ndim)]
                arrays = (each.reshape(shape) for each in self._coefficients(row, count))
                self._on_devices[layout] = [torch.from_numpy(a).to(values.device) for a in arrays]
            factors, offsets = self._on_devices[layout]
            scaled = values.to(torch.float32, copy=True).mul_(factors).add_(offsets)
            has_gaps = row.dtype.kind == "f" and self._is_picture(row.ndim - 1, name)
            return scaled.masked_fill_(scaled.isnan(), 0) if has_gaps else scaled

        return on_tensors(normalize, batch, name)

    def of_planes(self, images: Array) -> tuple[Array, Array]:
        """For a pass that scales as it moves pixels."""
        channels = self._by_channel(images, self.name).shape[1]
        self.check(images, self.name)
        self._has_met_floats |= images.dtype.kind == "f"
        planes = math.prod(images.shape[1:-2])
        layout = images.dtype, channels, planes
        if layout not in self._by_layout:
            factors, offsets = self._coefficients(images, channels)
            self._by_layout[layout] = np.resize(factors, planes), np.resize(offsets, planes)
        return self._by_layout[layout]

    def after_resampling(self, batch: Batch) -> Batch:
        """A pass that only crops clears NaN by itself."""
        if self._has_met_floats:
            column = batch[self.name]
            for scaled in [column] if isinstance(column, np.ndarray) else column:
                if np.isnan(scaled.min()):
                    scaled[np.isnan(scaled)] = 0
        return batch

    def _by_channel(self, column: Array, name: str) -> Array:
        """Outer×channels×inner."""
        axis, count = self._channels(column, name)
        return column.reshape(math.prod(column.shape[: axis or 1]), count, -1)

    def _channels(self, column: Array, name: str) -> tuple[int | None, int]:
        """Their axis and number. They are the C of C×H×W, or the entries of a vector."""
        if column.dtype.kind not in "biuf":
            raise UsageError(f"normalize needs real numbers, not {column.dtype}")
        if not column.size and self._statistics is None:
            raise UsageError(f"samples of shape {column.shape[1:]} have no values to measure")
        count = None if self._statistics is None else len(self._statistics[0])
        if self.axis is None and (self._per_channel if count is None else count > 1):
            refuse_channels_last(column, name, " Or give axis=.")
            self.refuse_doubtful_axis(column.shape[1:], count, name)
        dimensions = column.ndim - 1
        axis = {0: None, 1: 0, 2: None}.get(dimensions, -3) if self.axis is None else self.axis
        if axis is None:
            return None, 1
        if not -dimensions <= axis < dimensions:
            raise UsageError(f"samples of shape {column.shape[1:]} have no axis {axis}")
        axis = axis % dimensions + 1
        return axis, column.shape[axis]

    def refuse_doubtful_axis(self, shape: tuple[int, ...], count: int | None, name: str) -> None:
        """``count`` is that of the figures, which may fit only one axis."""
        sides = shape[int(bool(self.records[name].has_views)) : -2]
        if len(sides) > 1 and (count is None or sides.count(count) > 1):
            raise ChainError(
                f"field {name!r} has the shape {shape}. Say which axis holds its channels: axis=0 "
                "for volumes of C×D×H×W, or axis=-3 for frames of T×C×H×W."
            )

    def _coefficients(self, column: Array, channels: int) -> tuple[Array, Array]:
        assert self._statistics is not None
        mean, std = self._statistics
        if len(mean) not in (1, channels):
            raise UsageError(
                f"mean and std have {len(mean)} values, but samples of shape {column.shape[1:]} "
                f"have {channels} channels. Give one value, or one a channel; axis= says which "
                "axis that is."
            )
        if self._scale is None and column.dtype.kind in "iu" and ranges.suit_fractions(mean, std):
            raise UsageError(
                f"mean and std suit values from 0 to 1, but the field is {column.dtype}. Add "
                "scale=1/255, or scale=1 if the values really are that small."
            )
        coefficients = (1.0 if self._scale is None else self._scale) / std, -mean / std
        factors, offsets = (np.resize(each, channels).astype(np.float32) for each in coefficients)
        return factors, offsets


def _twice(name: str, entry: str) -> ChainError:
    return ChainError(
        f"field {name!r} has been normalised already, here or before it was stored. Leave this "
        f"stage out. If twice is meant, say with_meta({entry}) before it."
    )


def _checked(mean: Any, std: Any) -> tuple[Array, Array]:
    means, stds = (np.asarray(each, np.float64).reshape(-1) for each in (mean, std))
    sizes = {means.size, stds.size}
    if 0 in sizes or len(sizes - {1}) > 1:
        raise UsageError(f"normalize got {means.size} values for mean and {stds.size} for std")
    if not (np.isfinite(means).all() and np.isfinite(stds).all() and (stds > 0).all()):
        raise UsageError("normalize needs a finite mean, and a finite std above 0")
    means, stds = np.broadcast_arrays(means, stds)
    return means, stds


class _Moments:
    """Chan's merging of means and squared deviations, which a large offset does not upset."""

    def __init__(self) -> None:
        self._count = self._mean = self._squares = np.zeros(0)

    def add(self, values: Array, missing: Array) -> None:
        if not len(self._count):
            self._count = self._mean = self._squares = np.zeros(values.shape[1])
        if values.shape[1] != len(self._count):
            raise UsageError(
                f"normalize finds samples with {len(self._count)} channels and with "
                f"{values.shape[1]}. Convert them to one number, or use per_channel=False."
            )
        wide = values.astype(np.float64)
        count = missing[:, 0].size - missing.sum(axis=(0, 2))
        wide[missing] = 0
        mean = wide.sum(axis=(0, 2)) / np.maximum(count, 1)
        wide -= mean[:, None]
        wide[missing] = 0
        shift = mean - self._mean
        share = count / np.maximum(self._count + count, 1)
        squares = np.square(wide, out=wide).sum(axis=(0, 2))
        self._squares = self._squares + squares + shift**2 * self._count * share
        self._mean, self._count = self._mean + shift * share, self._count + count

    def result(self) -> tuple[Array, Array]:
        if not self._count.all():
            raise UsageError(
                "normalize finds a channel with nothing but NaN and no data. Leave it out."
            )
        return self._mean, np.sqrt(self._squares / self._count)
