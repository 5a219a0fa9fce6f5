"""Checks on the numbers that users give: counts, sizes in bytes, and weights."""

import math
import operator
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import UsageError


def checked_weights(weights: Iterable[Any], name: str) -> Array:
    """Weights as float64: finite, none negative, not all zero."""
    if isinstance(weights, Mapping | Set | str | bytes):
        kind = "dict" if isinstance(weights, Mapping) else type(weights).__name__
        raise UsageError(f"{name} must be a list of numbers, in order, not a {kind}")
    try:
        if isinstance(weights, np.ndarray) and weights.dtype.kind in "biuf" and weights.ndim == 1:
            values = weights.astype(np.float64, copy=False)
        else:
            values = np.array([float(weight) for weight in weights])
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be numbers, not {reprlib.repr(weights)}") from None
    if not np.isfinite(values).all():
        raise UsageError(f"{name} must be finite, but one is {values[~np.isfinite(values)][0]}")
    if (values < 0).any():
        raise UsageError(
            f"{name} cannot be negative, but one is {values.min():g}. Use 0 to leave something out."
        )
    if not values.any():
        raise UsageError(f"{name} are all zero, which leaves nothing to draw. Raise at least one.")
    return values


def whole_number(name: str, value: Any, least: int | None = 1, most: int | None = None) -> int:
    """``value`` as an int, or an error that names the argument."""
    try:
        is_whole_float = isinstance(value, float) and value.is_integer()
        number = int(value) if is_whole_float else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise UsageError(f"{name} must be a whole number{bound}, not {value!r}")
    if most is not None and number > most:
        raise UsageError(f"{name} is {number:,}, and the limit is {most:,}")
    return number


def field_name(name: str, value: Any, remedy: str = "") -> str:
    if not isinstance(value, str):
        raise UsageError(f"{name} must be the name of a field, not {reprlib.repr(value)}.{remedy}")
    return value


def byte_size(name: str, value: Any) -> int:
    """A number of bytes, from a number or from text such as ``"2GB"`` or ``"512 MiB"``."""
    import pydantic

    try:
        size = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(value))
    except pydantic.ValidationError:
        size = 0
    if size <= 0:
        raise UsageError(f"{name} must be a number of bytes, or text like '2GB', not {value!r}")
    return size


def fill_value(value: float, dtype: np.dtype[Any], name: str) -> Array:
    """What to fill a field with, as an array of one."""
    with np.errstate(invalid="ignore", over="ignore"):
        fill = np.array([value]).astype(dtype)
    # Floats may round it, but not to infinity.
    is_held = np.isinf(fill[0]) == math.isinf(value) if dtype.kind in "fc" else fill[0] == value
    if not is_held:
        raise UsageError(
            f"field {name!r} is {dtype}, which cannot hold the fill {value:g}. Give another, or "
            "cast the field first."
        )
    return fill
