"""Subtracting a mean and dividing by a standard deviation, given or computed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.contract.argument_types import Side
from feedline.contract.bases import FusedPass, Upstream
from feedline.contract.fields import Field
from feedline.core.batch import Array, Batch, Keys
from feedline.core.errors import RowError, UsageError
from feedline.plugins.stages.base import (
    BuiltinStage,
    OnDevice,
    like,
    on_arrays,
    on_tensors,
    refuse_channels_last,
)
from feedline.plugins.stages.geometry.passes import fused

_Numbers = float | Sequence[float] | np.ndarray


class Normalize(BuiltinStage):
    """(value·scale − mean) / std as float32; mean and std are computed unless given.

    They are computed when the stage is added, and come out the same on every rank. NaN is left
    out, and so are the pixels of ``image`` that hold a value in ``meta["image_nodata"]``.
    ``meta["normalize"]`` then holds the arguments that repeat it on other data, as in
    ``valid.apply("normalize", **train.meta["normalize"])``.

    Args:
        mean: One number, or one for each channel, in the units after ``scale``. Give both ``mean``
            and ``std``, or neither.
        std: The standard deviation, given as ``mean`` is, and above 0.
        scale: What values are multiplied by first; by default, 1. It must be given if the field
            holds integers and ``mean`` and ``std`` lie between 0 and 1. ImageNet's figures on uint8
            need ``1 / 255``.
        per_channel: Whether computed statistics are for each channel, or for all values together.
        max_samples: The most samples to compute the statistics from.
        field: The field to normalize. By default ``image``, or ``x`` if there is no ``image``.
        axis: The axis of a sample that holds its channels. By default the C of C×H×W, or the
            entries of a vector; H×W counts as one channel.
        on_device: Whether a loader does this on its device, after the transfer. For that it must
            come last, or only before other such stages.
    """

    def __init__(
        self,
        mean: _Numbers | None = None,
        std: _Numbers | None = None,
        scale: float | None = None,
        per_channel: bool = True,
        max_samples: Side = 10_000,
        field: str | None = None,
        axis: int | None = None,
        on_device: OnDevice = False,
    ) -> None:
        if (mean is None) != (std is None):
            raise UsageError("normalize takes both mean= and std=, or neither to compute them")
        self._scale, self._per_channel, self._max_samples = scale, per_channel, max_samples
        self._field, self._axis = field, axis
        self.feedline_reads = self.writes = (field,) if field else ("image", "x")
        self._by_layout: dict[Any, tuple[Array, Array]] = {}
        self._on_devices: dict[Any, list[Any]] = {}
        self.feedline_on_device = self._on_device if on_device else None
        self._statistics = None if mean is None else _checked(mean, std)

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        if self._statistics is None:
            self._scale = 1.0 if self._scale is None else self._scale
            self._statistics = self._measure(upstream, self._scale)
        mean, std = (each.tolist() for each in self._statistics)
        given = {"scale": self._scale, "field": self._field, "axis": self._axis}
        arguments = {"mean": mean, "std": std} | {k: v for k, v in given.items() if v is not None}
        return {"normalize": arguments}

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        from feedline.plugins.stages.geometry import crop_kernels as kernels

        name = self._field_in(batch)

        def normalize(arrays: Batch, rows: slice) -> Batch:
            values = self._by_channel(arrays[name])
            scaled = kernels.scale(values, *self._coefficients(arrays[name], values.shape[1]))
            return {name: scaled.reshape(arrays[name].shape)}

        return on_arrays(normalize, batch, [name])

    def _on_device(self, batch: Batch) -> Batch:
        def normalize(values: Any) -> Any:
            import torch

            row = like(values)
            axis, count = self._channels(row)
            if (layout := (values.device, row.dtype, row.ndim, count)) not in self._on_devices:
                shape = [count if each == axis else 1 for each in range(row.ndim)]
                arrays = (each.reshape(shape) for each in self._coefficients(row, count))
                self._on_devices[layout] = [torch.from_numpy(a).to(values.device) for a in arrays]
            factors, offsets = self._on_devices[layout]
            return values.to(torch.float32, copy=True).mul_(factors).add_(offsets)

        return on_tensors(normalize, batch, self._field_in(batch))

    @property
    def feedline_part(self) -> "Normalize":
        return self

    def as_pass(self, batch: Batch, keys: Sequence[Keys]) -> Batch:
        return self(batch, keys[0])

    def feedline_fuse(self, earlier: Sequence[Any]) -> FusedPass | None:
        same_field = getattr(earlier[0], "field", None) == (self._field or "image")
        return fused(earlier, self._of_planes) if same_field and self._axis is None else None

    def _of_planes(self, images: Array) -> tuple[Array, Array]:
        channels = self._by_channel(images).shape[1]
        planes = math.prod(images.shape[1:-2])
        layout = images.dtype, channels, planes
        if layout not in self._by_layout:
            factors, offsets = self._coefficients(images, channels)
            self._by_layout[layout] = np.resize(factors, planes), np.resize(offsets, planes)
        return self._by_layout[layout]

    def _field_in(self, batch: Batch) -> str:
        return self._field or ("x" if "x" in batch and "image" not in batch else "image")

    def _by_channel(self, column: Array) -> Array:
        """Outer×channels×inner."""
        axis, count = self._channels(column)
        return column.reshape(math.prod(column.shape[: axis or 1]), count, -1)

    def _channels(self, column: Array) -> tuple[int | None, int]:
        """Their axis and number. They are the C of C×H×W, or the entries of a vector."""
        if column.dtype.kind not in "biuf":
            raise UsageError(f"normalize needs real numbers, not {column.dtype}")
        if not column.size and self._statistics is None:
            raise UsageError(f"samples of shape {column.shape[1:]} have no values to measure")
        per_channel = (
            self._per_channel if self._statistics is None else len(self._statistics[0]) > 1
        )
        if per_channel and self._axis is None:
            refuse_channels_last(column, self._field or "image", " Or give axis=.")
        dimensions = column.ndim - 1
        axis = {0: None, 1: 0, 2: None}.get(dimensions, -3) if self._axis is None else self._axis
        if axis is None:
            return None, 1
        if not -dimensions <= axis < dimensions:
            raise UsageError(f"samples of shape {column.shape[1:]} have no axis {axis}")
        axis = axis % dimensions + 1
        return axis, column.shape[axis]

    def _coefficients(self, column: Array, channels: int) -> tuple[Array, Array]:
        assert self._statistics is not None
        mean, std = self._statistics
        if len(mean) not in (1, channels):
            raise UsageError(
                f"mean and std have {len(mean)} values, but samples of shape {column.shape[1:]} "
                f"have {channels} channels. Give one value, or one a channel; axis= says which "
                "axis that is."
            )
        fractions = ((mean > 0) & (mean < 1) & (std < 1)).all()
        if fractions and self._scale is None and column.dtype.kind in "iu":
            raise UsageError(
                f"mean and std suit values from 0 to 1, but the field is {column.dtype}. Add "
                "scale=1/255, or scale=1 if the values really are that small."
            )
        coefficients = (1.0 if self._scale is None else self._scale) / std, -mean / std
        factors, offsets = (np.resize(each, channels).astype(np.float32) for each in coefficients)
        return factors, offsets

    def _measure(self, upstream: Upstream, scale: float) -> tuple[Array, Array]:
        moments = _Moments()

        def add(arrays: Batch, rows: slice) -> Batch:
            ((name, column),) = arrays.items()
            values = self._by_channel(column)
            missing = _missing(values, upstream.records[name])
            shape = values.shape if self._per_channel else (len(values), 1, -1)
            moments.add(values.reshape(shape), missing.reshape(shape))
            return {}

        try:
            for batch in upstream.batches(self._max_samples):
                on_arrays(add, batch, [self._field_in(batch)])
        except RowError as failure:
            raise failure.__cause__ or failure from None
        mean, std = moments.result()
        # A constant channel is only centred.
        return mean * scale, np.where(std > 0, std * abs(scale), 1.0)


def _missing(values: Array, record: Field) -> Array:
    """An unsigned type's no-data value is a real one too, if another band of its file differs."""
    missing, count = ~np.isfinite(values), values.shape[1]
    files = record.image_nodata_by_file
    if not files or max(band for file in files for band in file["bands"]) >= count:
        files = [{"bands": slice(None), "values": [each]} for each in record.image_nodata or ()]
    for file in files:
        nodata = np.array(file["values"], values.dtype if values.dtype.kind == "f" else None)
        holds = values[:, file["bands"]] == nodata[:, None]
        is_unsigned = values.dtype.kind == "u"
        missing[:, file["bands"]] |= holds.all(axis=1, keepdims=True) if is_unsigned else holds
    return missing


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
