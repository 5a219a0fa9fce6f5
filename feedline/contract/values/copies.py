"""Private copies of the values that other code gives us, and whether two values are the same."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.contract.values.pictures import from_pil, is_pil
from feedline.core.batch import NUMBERS, Array, Column, Sample, exact_array, same_values, stack
from feedline.core.compact import CompactColumn
from feedline.core.errors import UsageError
from feedline.core.loaded import is_instance
from feedline.core.nested import map_leaves

_IMMUTABLE = (*NUMBERS, str, bytes, type(None))


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_array(value: Any) -> bool:
    """Whether its elements are all there is to it, unlike a masked array or one with units."""
    return type(value) in (np.ndarray, np.memmap)


def as_array(value: Any) -> Any:
    """A tensor or a Pillow image as an array; anything else as it is."""
    return from_pil(value) if is_pil(value) else _from_tensor(value)


def in_native_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def copied(value: Any) -> Any:
    """With copies of its containers, arrays and tensors. Other objects, such as handles, stay."""
    return map_leaves(_copied_leaf, value)


def own_value(value: Any) -> Any:
    """The value of a field. A tensor, and a list of numbers, become an array."""
    if isinstance(value, _IMMUTABLE):
        return value
    if type(value) is not np.ndarray:
        value = _from_tensor(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], (*NUMBERS, list, tuple)):
        array = exact_array(value)
        if array is not None:
            return array
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray:
            refuse_masked(value)
        if value.ndim:
            return _plain_copy(value)
        value = value[()]
    if isinstance(value, np.void):  # A record is a view of its array.
        return value.copy()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, tuple):
        return copied(value)
    return copy.deepcopy(value) if isinstance(value, dict | list | set) else value


def own_sample(sample: Any) -> Sample:
    if not isinstance(sample, Mapping) or not sample:
        raise UsageError(f"a sample must be a dict of fields, but this is {_brief(sample)}")
    return {name: own_value(value) for name, value in sample.items()}


def own_column(values: Any) -> Column:
    values = list(values) if isinstance(values, CompactColumn) else _from_tensor(values)
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise UsageError(f"a column must be an array or a list, but this is {_brief(values)}")
    if not isinstance(values, list | tuple):
        if type(values) is not np.ndarray:
            refuse_masked(values)
        array = np.asarray(values)
        if array.ndim == 0:
            raise UsageError("a column must have one value a row, but this is a single value")
        if array.dtype.kind not in "OSUT":
            return _plain_copy(array)
        values = array.tolist()
    return stack([own_value(value) for value in values])


def refuse_masked(value: Any) -> None:
    if is_instance(value, "numpy.ma", "MaskedArray") and np.count_nonzero(value.mask):
        raise UsageError(
            "a masked array would lose its mask, and the entries that it hides would count as "
            "data. Give its .filled(value), and if need be the mask as a field of its own."
        )


def _plain_copy(array: Array) -> Array:
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")


def _copied_leaf(value: Any) -> Any:
    if type(value) is np.ndarray:
        return _plain_copy(value)
    if isinstance(value, memoryview):
        return bytes(value)
    if isinstance(value, np.ndarray | np.void | bytearray | dict | list | set):
        return copy.deepcopy(value)
    return value.detach().clone() if is_tensor(value) else value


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


def is_identical(value: Any, back: Any) -> bool:
    """Arrays must keep their dtype and shape, and containers their kind; numbers go by value."""
    value, back = as_array(value), as_array(back)
    if isinstance(value, np.ndarray):
        if not isinstance(back, np.ndarray | np.generic):
            return False
        dtypes = {in_native_order(np.asarray(each)).dtype for each in (value, back)}
        return len(dtypes) == 1 and same_values(value, back)
    if isinstance(value, dict):
        return (
            isinstance(back, dict)
            and value.keys() == back.keys()
            and all(is_identical(item, back[key]) for key, item in value.items())
        )
    if isinstance(value, list | tuple):
        if isinstance(back, np.ndarray):
            # A list of numbers is an array in any field, except when it is empty.
            return not value and back.shape == (0,)
        same_kind = isinstance(back, list if isinstance(value, list) else tuple)
        return same_kind and len(value) == len(back) and all(map(is_identical, value, back))
    if isinstance(value, NUMBERS):
        # As Python's numbers, which NumPy would round before comparing.
        both = [each.item() if isinstance(each, np.generic) else each for each in (value, back)]
        return isinstance(back, NUMBERS) and (both[0] == both[1] or all(n != n for n in both))
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__:  # Nothing more can be known of it.
        return kind is type(back)
    try:
        return not isinstance(back, np.ndarray) and bool(np.all(value == back))
    except Exception:  # As a dataclass of arrays does when it is compared.
        return kind is type(back)
