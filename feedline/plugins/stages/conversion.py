"""Stages that change how values are held."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.contract.argument_types import Fields, Side, as_dtype, as_names
from feedline.core.batch import Array, Batch, Keys, column_of
from feedline.core.errors import UsageError
from feedline.plugins.codecs.images import to_pil
from feedline.plugins.stages.base import BuiltinStage, on_arrays


class _EachField(BuiltinStage):
    feedline_keeps_meaning = True

    def __init__(self, field: Fields) -> None:
        self._fields = self.feedline_reads = self.writes = as_names(field)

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
    """

    def __init__(self, dtype: Any, field: Fields = "image", scale: float = 1) -> None:
        super().__init__(field)
        self._dtype, self._scale = as_dtype(dtype), scale
        self.feedline_keeps_meaning = scale == 1

    def _convert(self, values: Array, name: str) -> Array:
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
    """

    def __init__(
        self,
        classes: Side,
        field: Fields = "label",
        axis: int = -1,
        ignore: int | Sequence[int] = (),
        dtype: Any = "float32",
    ) -> None:
        super().__init__(field)
        self._classes = classes
        self._axis = axis
        self._dtype = as_dtype(dtype)
        self._ignore = np.atleast_1d(ignore).astype(np.int64)

    def _convert(self, values: Array, name: str) -> Array:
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
        counted = known & ~ignored if len(self._ignore) else None
        return one_hot(values, self._classes, self._axis % values.ndim + 1, self._dtype, counted)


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
