"""Stages that change how values are held."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.contract.argument_types import Fields, Side, as_dtype, as_names
from feedline.contract.bases import Upstream
from feedline.contract.facts import BY_FIELD
from feedline.core.batch import Array, Batch, Keys, column_of
from feedline.core.errors import ChainError, UsageError
from feedline.plugins.codecs.images import to_pil
from feedline.plugins.stages import ranges
from feedline.plugins.stages.base import BuiltinStage, OnDevice, like, on_arrays, on_tensors


class _EachField(BuiltinStage):
    feedline_keeps_meaning = True

    def __init__(self, field: Fields, on_device: bool) -> None:
        self._fields = self.feedline_reads = self.writes = as_names(field)
        self.feedline_on_device = self._on_device if on_device else None
        self.feedline_check_for_device = self._check_fields if on_device else None

    def _convert_tensor(self, values: Any) -> Any:
        raise NotImplementedError

    def _check(self, values: Any, name: str) -> None:
        raise NotImplementedError

    def _on_device(self, batch: Batch) -> Batch:
        for name in self._fields:
            batch = on_tensors(self._convert_tensor, batch, name)
        return batch

    def _check_fields(self, batch: Batch) -> None:
        def checked(name: str, values: Any) -> Any:
            self._check(values, name)
            return values

        for name in self._fields:
            on_tensors(functools.partial(checked, name), batch, name)

    def _convert(self, values: Array, name: str) -> Array:
        raise NotImplementedError

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        def convert(arrays: Batch, rows: slice) -> Batch:
            return {name: self._convert(values, name) for name, values in arrays.items()}

        for name in self._fields:
            batch = on_arrays(convert, batch, [name])
        return batch


class Cast(_EachField):
    """To another dtype, times scale if given. Integers are rounded to, and must fit.

    A value that does not fit the new dtype is an error, and never wraps round.

    Args:
        dtype: A boolean, integer or float dtype of NumPy, such as ``"float32"``.
        field: The field to convert, or a list of them.
        scale: What values are multiplied by first, such as ``1 / 255``.
        on_device: Whether a loader does this on its device, after the transfer. For that it must
            come last, or only before other such stages.
    """

    def __init__(
        self, dtype: Any, field: Fields = "image", scale: float = 1, on_device: OnDevice = False
    ) -> None:
        super().__init__(field, on_device)
        self._dtype, self._scale = as_dtype(dtype), scale
        self.feedline_keeps_meaning = scale == 1
        self._looks = ranges.FirstLooks()

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        """No data must still be known by its value."""
        by_field = {}
        for name in self._fields if self._scale != 1 else ():
            record = upstream.records[name]
            files = [
                file | {"values": self._scaled(file["values"])}
                for file in record.image_nodata_by_file or ()
            ]
            by_field[name] = {
                "image_nodata": self._scaled(record.image_nodata or []) or None,
                "image_nodata_by_file": files or None,
            }
        return {BY_FIELD: by_field}

    def _scaled(self, numbers: list[float]) -> list[float]:
        scaled = np.multiply(numbers, self._scale, dtype="f4" if self._dtype == "f4" else "f8")
        return [*map(float, scaled if self._dtype.kind == "f" else np.rint(scaled))]

    def _refuse_scaling_twice(self, values: Array, name: str) -> None:
        is_for_bytes = values.ndim > 2 and 127 <= 1 / (self._scale or 1) <= 256
        floats = self._looks.finite_floats(values) if is_for_bytes else None
        if floats is not None and ranges.are_fractions(floats):
            raise ChainError(
                f"scale=1/{1 / self._scale:g} suits values up to 255, but field {name!r} has been "
                "scaled already. Leave out scale=. If twice is meant, divide with map()."
            )
        self._looks.passed()

    def _convert_tensor(self, values: Any) -> Any:
        dtype, given = self._dtype, like(values).dtype
        if self._scale == 1 and (given.kind != "f" or dtype.kind not in "iu"):
            return values.to(_torch_dtype(dtype))
        wide = values.float() if dtype == "f4" else values.double()
        wide = wide if self._scale == 1 else wide * self._scale
        return (wide.round() if dtype.kind in "iu" else wide).to(_torch_dtype(dtype))

    def _check(self, values: Any, name: str) -> None:
        """All values fit if the lowest and the highest do."""
        given = like(values).dtype
        if self._scale != 1 and given.kind == "f" and not self._looks.are_over:
            self._refuse_scaling_twice(values[: ranges.LOOKED_ROWS].cpu().numpy(), name)
        if not values.numel() or (self._scale == 1 and np.can_cast(given, self._dtype)):
            return
        with contextlib.suppress(UsageError):
            if given.kind in "iu":
                self._cast(np.array([np.iinfo(given).min, np.iinfo(given).max], given), name)
                return
        is_here = values.is_cpu or given.kind != "f"
        found = (
            values.cpu().numpy() if is_here else np.array([*map(float, values.aminmax())], given)
        )
        ends = np.array([found.min(), found.max()])
        self._cast(ends if np.isfinite(ends).all() else values.cpu().numpy(), name)

    def _convert(self, values: Array, name: str) -> Array:
        if self._scale != 1:
            self._refuse_scaling_twice(values, name)
        return self._cast(values, name)

    def _cast(self, values: Array, name: str) -> Array:
        dtype = self._dtype
        if self._scale != 1:
            values = np.multiply(values, self._scale, dtype="f4" if dtype == "f4" else "f8")
        if dtype.kind in "iu" and values.size and not np.can_cast(values.dtype, dtype):
            values = np.rint(values) if values.dtype.kind == "f" else values
            lowest, highest = values.min().item(), values.max().item()
            if not np.iinfo(dtype).min <= lowest <= highest <= np.iinfo(dtype).max:
                raise UsageError(
                    f"field {name!r} holds values from {lowest:g} to {highest:g}, which do not fit "
                    f"{dtype}. Choose a wider dtype, or give scale=."
                )
        try:
            with np.errstate(over="raise"):
                return values.astype(dtype, copy=False)
        except FloatingPointError:
            raise UsageError(
                f"field {name!r} holds values that do not fit {dtype}. Choose a wider dtype, or "
                "give scale=."
            ) from None


class OneHot(_EachField):
    """Integers as one-hot rows along a new axis; an ignored value gives all zeros.

    Args:
        classes: The length of the new axis. A value outside 0 to ``classes - 1`` is an error,
            unless it is ignored.
        field: The integer field to convert, or a list of them.
        axis: Where the new axis goes in a sample. With 0, an H×W mask becomes classes×H×W.
        ignore: A value, or a list of them, that gives all zeros, such as a mask's no-data value.
        dtype: That of the result.
        on_device: Whether a loader does this on its device, after the transfer. For that it must
            come last, or only before other such stages.
    """

    def __init__(
        self,
        classes: Side,
        field: Fields = "label",
        axis: int = -1,
        ignore: int | Sequence[int] = (),
        dtype: Any = "float32",
        on_device: OnDevice = False,
    ) -> None:
        super().__init__(field, on_device)
        self._classes = classes
        self._axis = axis
        self._dtype = as_dtype(dtype)
        self._ignore = np.atleast_1d(ignore).astype(np.int64)

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        """No data is all zeros from now on."""
        return {BY_FIELD: {name: {"label_nodata": None} for name in self._fields}}

    def _convert_tensor(self, values: Any) -> Any:
        import torch

        values, axis = values.long(), self._axis % values.ndim + 1
        for ignored in self._ignore.tolist():  # A tensor of them would be copied, with a wait.
            values = values.masked_fill(values == ignored, -1)
        classes = torch.arange(self._classes, device=values.device)
        classes = classes.reshape(-1, *[1] * (values.ndim - axis))
        return (values.unsqueeze(axis) == classes).to(_torch_dtype(self._dtype))

    def _check(self, values: Any, name: str) -> None:
        self._counted(values.cpu().numpy(), name)

    def _convert(self, values: Array, name: str) -> Array:
        counted, axis = self._counted(values, name), self._axis % values.ndim + 1
        return one_hot(values, self._classes, axis, self._dtype, counted)

    def _counted(self, values: Array, name: str) -> Array | None:
        """Which values are not ignored; None for all. Any that is no class is refused."""
        if values.dtype.kind not in "biu":
            raise UsageError(
                f"field {name!r} is {values.dtype}, not integers. Convert it first: "
                f"apply('cast', field={name!r}, dtype='int64')."
            )
        if not -values.ndim <= self._axis < values.ndim:
            raise UsageError(
                f"samples of shape {values.shape[1:]} have no room for axis={self._axis}"
            )
        known = (values >= 0) & (values < self._classes)
        ignored = np.isin(values, self._ignore) if len(self._ignore) else False
        if not (known | ignored).all():
            raise UsageError(
                f"field {name!r} holds {values[~(known | ignored)][0]}, which is outside 0 to "
                f"{self._classes - 1}. Raise classes=, or list it in ignore=."
            )
        return known & ~ignored if len(self._ignore) else None


def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    import torch

    return getattr(torch, dtype.name)


def one_hot(values: Array, classes: int, axis: int, dtype: Any, counted: Any = None) -> Array:
    """``values`` lie in [0, classes), or else are false in ``counted``."""
    outer = math.prod(values.shape[:axis])
    inner = math.prod(values.shape[axis:])
    if inner >= classes:
        hot = values.reshape(outer, 1, inner) == np.arange(classes)[:, None]
        out = (hot if counted is None else hot & counted.reshape(outer, 1, inner)).astype(dtype)
    else:
        out = np.zeros(outer * classes * inner, dtype)
        rows = np.arange(outer)[:, None] * classes + values.reshape(outer, inner).astype(np.int64)
        places = (rows * inner + np.arange(inner)).reshape(-1)
        out[places if counted is None else places[counted.reshape(-1)]] = 1
    return out.reshape(*values.shape[:axis], classes, *values.shape[axis:])


class ToPil(BuiltinStage):
    """Pictures as Pillow images, for transforms that expect them.

    A loader delivers these images as they are, in a list, and not as tensors.

    Args:
        field: The field that holds the image, as C×H×W or H×W: uint8 with 1 to 4 channels, or
            uint16 or float32 with one.
    """

    def __init__(self, field: str = "image") -> None:
        self._field = field
        self.feedline_final = self.feedline_reads = self.writes = (field,)

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return {**batch, self._field: [to_pil(image) for image in column_of(batch, self._field)]}
