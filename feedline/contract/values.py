"""Private copies of the values that someone else's code gives us."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.contract.pictures import from_pil, is_pil
from feedline.core.batch import NUMBERS, Array, Column, Sample, exact_array, stack
from feedline.core.errors import UsageError
from feedline.core.nested import CONTAINERS, map_leaves

_IMMUTABLE = (*NUMBERS, str, bytes, type(None))


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(value: Any) -> Any:
    """A tensor or a Pillow image as an array; anything else as it is."""
    return from_pil(value) if is_pil(value) else _from_tensor(value)


def in_native_order(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def copied(value: Any) -> Any:
    """A copy that shares no memory with the value, and holds the same types at every depth."""
    return map_leaves(_copied_leaf, value)


def own_value(value: Any) -> Any:
    """The value of a field. A tensor, and a list of numbers, become an array."""
    if isinstance(value, _IMMUTABLE):
        return value
    value = _from_tensor(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], (*NUMBERS, list, tuple)):
        array = exact_array(value)
        if array is not None:
            return array
    if isinstance(value, np.ndarray):
        return value[()] if value.ndim == 0 else _copied_leaf(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return copied(value) if isinstance(value, (*CONTAINERS, set)) else value


def own_sample(sample: Any) -> Sample:
    if not isinstance(sample, Mapping) or not sample:
        raise UsageError(f"a sample must be a dict of fields, but this is {_brief(sample)}")
    return {name: own_value(value) for name, value in sample.items()}


def own_column(values: Any) -> Column:
    values = _from_tensor(values)
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise UsageError(f"a column must be an array or a list, but this is {_brief(values)}")
    if not isinstance(values, list | tuple):
        array = np.asarray(values)
        if array.ndim == 0:
            raise UsageError("a column must have one value a row, but this is a single value")
        if array.dtype.kind not in "OSUT":
            return _copied_leaf(array)
        values = array.tolist()
    return stack([own_value(value) for value in values])


def _copied_leaf(value: Any) -> Any:
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, np.ndarray):
        return np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    if isinstance(value, memoryview):
        return bytes(value)
    return value.detach().clone() if is_tensor(value) else copy.deepcopy(value)


def _from_tensor(value: Any) -> Any:
    if not is_tensor(value):
        return value
    try:
        return value.numpy(force=True)
    except TypeError:
        raise UsageError(
            f"a tensor of {value.dtype} and layout {value.layout} has no form in NumPy. Convert "
            "it first, as with .float() or .to_dense()."
        ) from None


def _brief(value: Any) -> str:
    if value is None:
        return "None (is a return statement missing?)"
    return "empty" if isinstance(value, Mapping) and not value else f"a {type(value).__name__}"
