"""Samples and batches, and the ways between them.

A column is an array whenever its values are arrays of one shape and dtype, or single numbers that
one dtype holds exactly, and a list otherwise. That rule holds however a batch was put together.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.core import buffers
from feedline.core.errors import RowError, UsageError, listing

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]
Keys: TypeAlias = NDArray[np.uint64]
Column: TypeAlias = Array | list[Any]
Sample: TypeAlias = dict[str, Any]
Batch: TypeAlias = dict[str, Any]

#: The loader's column that is false on filler rows.
VALID = "__valid__"
#: Within the loader, the failures that were skipped in a batch, as text.
SKIPPED = "__skipped__"
#: Travels with a batch on its way to shards: equal for samples made from one original.
ORIGIN = "__origin__"
#: WebDataset's name for a sample's key.
KEY = "__key__"

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_NUMERIC_KINDS = "biufc"


def row_count(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def byte_count(batch: Batch) -> int:
    """Roughly the memory that a batch holds."""
    return sum(
        column.nbytes
        if isinstance(column, np.ndarray)
        else sum(getattr(value, "nbytes", 0) or sys.getsizeof(value) for value in column)
        for column in batch.values()
    )


def samples_of(batch: Batch) -> Iterator[Sample]:
    for values in zip(*batch.values(), strict=True):
        yield dict(zip(batch, values, strict=True))


def row_by_row(work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """The results in order. A failure is raised as a RowError for its row."""
    results: list[Any] = []
    try:
        for item in items:
            results.append(work(item))
    except Exception as error:
        raise RowError(len(results)) from error
    return results


def stack(values: list[Any]) -> Column:
    """One array if the values are numbers, or arrays of one shape and dtype; else the list."""
    first = values[0] if values else None
    if isinstance(first, _NUMBERS):
        if all(isinstance(value, _NUMBERS) for value in values):
            column = np.array(values)
            if column.dtype.kind in "biu" or (column.dtype.kind in "fc" and _fit_floats(values)):
                return column
    elif isinstance(first, np.ndarray) and all(
        isinstance(value, np.ndarray) and value.shape == first.shape and value.dtype == first.dtype
        for value in values
    ):
        return np.stack(values, out=buffers.empty((len(values), *first.shape), first.dtype))
    return values


def own_value(value: Any) -> Any:
    """A private copy of a value from someone else's code, with tensors as arrays."""
    if isinstance(value, (*_NUMBERS, str, bytes)):
        return value
    value = _from_tensor(value)
    if isinstance(value, list | tuple) and value:
        value = _numeric_array(value)
    if isinstance(value, np.ndarray):
        if value.ndim == 0:
            return value[()]
        return np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return copy.deepcopy(value) if isinstance(value, dict | list | set) else value


def own_sample(sample: Any) -> Sample:
    if not isinstance(sample, Mapping) or not sample:
        raise UsageError(f"a sample must be a dict of fields, but this is {_brief(sample)}")
    return {name: own_value(value) for name, value in sample.items()}


def own_column(values: Any) -> Column:
    """A private copy of a column from someone else's code."""
    values = _from_tensor(values)
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise UsageError(f"a column must be an array or a list, but this is {_brief(values)}")
    if not isinstance(values, list | tuple):
        array = np.asarray(values)
        if array.ndim == 0:
            raise UsageError("a column must have one value a row, but this is a single value")
        if array.dtype.kind not in "OSUT":
            return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
        values = array.tolist()
    return stack([own_value(value) for value in values])


def collate(samples: Sequence[Sample]) -> Batch:
    """The batch of some samples, which must all have the same fields."""
    fields = samples[0].keys()
    for row, sample in enumerate(samples):
        if sample.keys() != fields:
            raise RowError(row) from UsageError(
                f"this sample has the fields {listing(sample)}, but another has "
                f"{listing(fields)}. Give every sample the same fields."
            )
    return {name: stack([sample[name] for sample in samples]) for name in fields}


def take(column: Column, rows: Array) -> Column:
    """Some rows of a column, by index."""
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0)
    return stack([column[row] for row in rows.tolist()])


def join(columns: Sequence[Column], name: str) -> Column:
    """Columns of one field, end to end."""
    if len(columns) == 1:
        return columns[0]
    arrays = [column for column in columns if isinstance(column, np.ndarray)]
    if len(arrays) < len(columns) or len({array.shape[1:] for array in arrays}) > 1:
        return stack([value for column in columns for value in column])
    dtypes = sorted({array.dtype.name for array in arrays})
    if len(dtypes) > 1 and arrays[0].ndim > 1:
        raise UsageError(
            f"field {name!r} is {' in some samples and '.join(dtypes)} in others. "
            "Convert it to one dtype before putting them together."
        )
    if len(dtypes) > 1 and not all(map(_promotes_exactly, arrays)):
        return stack([value for array in arrays for value in array])
    return np.concatenate(arrays)


def interleave(columns: Sequence[Column], rows: Sequence[Array], name: str) -> Column:
    """One column in which the values of ``columns[i]`` stand at ``rows[i]``."""
    if len(columns) == 1:
        return columns[0]
    return take(join(columns, name), np.argsort(np.concatenate(rows)))


def same_values(left: Any, right: Any) -> bool:
    """Whether two values or columns are equal, counting NaN as equal to itself."""
    if left is right:
        return True
    if isinstance(left, list) or isinstance(right, list):
        return (
            hasattr(left, "__len__")
            and hasattr(right, "__len__")
            and len(left) == len(right)
            and all(same_values(a, b) for a, b in zip(left, right, strict=True))
        )
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same_values(left[k], right[k]) for k in left)
    left, right = np.asarray(left), np.asarray(right)
    return np.array_equal(left, right, equal_nan={left.dtype.kind, right.dtype.kind} <= {"f", "c"})


def _promotes_exactly(array: Array) -> bool:
    if array.dtype.kind in "iu":
        return _fit_floats([array.min(initial=0), array.max(initial=0)])
    return array.dtype.kind in _NUMERIC_KINDS


def _fit_floats(numbers: list[Any]) -> bool:
    return not any(isinstance(n, int | np.integer) and abs(int(n)) > 2**53 for n in numbers)


def _from_tensor(value: Any) -> Any:
    torch = sys.modules.get("torch")
    is_tensor = isinstance(value, getattr(torch, "Tensor", ()))
    return value.numpy(force=True) if is_tensor else value


def _numeric_array(values: Sequence[Any]) -> Any:
    """Nested lists of numbers as an array; anything else as it is."""
    if not isinstance(values[0], (*_NUMBERS, list, tuple)):
        return values
    try:
        array = np.array(values)
    except ValueError:
        return values
    return array if array.dtype.kind in _NUMERIC_KINDS else values


def _brief(value: Any) -> str:
    if value is None:
        return "None (is a return statement missing?)"
    return "empty" if isinstance(value, Mapping) and not value else f"a {type(value).__name__}"
