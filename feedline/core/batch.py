"""Samples and batches, and the ways between them.

A column is an array whenever its values are numbers of one dtype, or arrays of one shape and dtype,
and a list otherwise. So no value changes with its neighbours, however a batch was put together.
Only where a batch is handed out are numbers of differing dtypes ``promoted`` to a common one.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from feedline.core.compact import CompactColumn, Ragged, join_ragged
from feedline.core.errors import RowError, UsageError, listing, unknown
from feedline.core.runtime import buffers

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
#: Within the loader, what ``collate_fn`` has made of a step.
COLLATED = "__collated__"
#: Travels with a batch on its way to shards: equal for samples made from one original.
ORIGIN = "__origin__"
#: WebDataset's name for a sample's key.
KEY = "__key__"

NUMBERS = (bool, int, float, complex, np.number, np.bool_)

_EXACT_IN_FLOATS = 2**53
_WEIGHED_VALUES = 256


def row_count(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def byte_count(batch: Batch) -> int:
    """Roughly the memory that a batch holds."""
    return sum(
        column.nbytes if isinstance(column, np.ndarray | CompactColumn) else _list_bytes(column)
        for column in batch.values()
    )


def _list_bytes(values: list[Any]) -> int:
    """A long list is judged by values from all over it."""
    some = values[:: len(values) // _WEIGHED_VALUES + 1]
    total = sum(getattr(value, "nbytes", 0) or sys.getsizeof(value) for value in some)
    return total * len(values) // max(len(some), 1)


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


def column_of(batch: Batch, name: str) -> Column:
    if name not in batch:
        raise UsageError(
            f"{unknown('field', name, batch)} Name the field in the stage's arguments, or "
            "rename it first."
        )
    column: Column = batch[name]
    return column


def stack(values: list[Any]) -> Column:
    """One array if the values have one shape and dtype; else the list."""
    first = values[0] if values else None
    if isinstance(first, NUMBERS):
        return _stack_numbers(values)
    if isinstance(first, np.ndarray) and all(
        isinstance(value, np.ndarray) and value.shape == first.shape and value.dtype == first.dtype
        for value in values
    ):
        return np.stack(values, out=buffers.empty((len(values), *first.shape), first.dtype))
    return values


def _stack_numbers(values: list[Any]) -> Column:
    one_of_each_type = dict(zip(map(type, values), values, strict=True)).values()
    if not all(isinstance(value, NUMBERS) for value in one_of_each_type):
        return values
    dtypes = {np.asarray(value).dtype for value in one_of_each_type}
    column = np.array(values)
    # Python's integers are int64, uint64 or objects, according to their size.
    if dtypes == {column.dtype} and column.dtype != object:
        return column
    return list(map(as_in_an_array, values))


def as_in_an_array(value: Any) -> Any:
    """A Python number as NumPy's, since the two combine differently with arrays."""
    return np.asarray(value)[()] if isinstance(value, bool | int | float | complex) else value


def promoted(column: Column) -> Column:
    """Numbers of differing dtypes as one array, if some dtype holds them all exactly."""
    if not isinstance(column, list) or not column:
        return column
    if not all(isinstance(value, NUMBERS) for value in column):
        return column
    array = exact_array(column)
    return column if array is None else array


def promoted_batch(batch: Batch) -> Batch:
    return {name: promoted(column) for name, column in batch.items()}


def exact_array(numbers: Sequence[Any]) -> Array | None:
    """Nested lists of numbers as an array, unless they are ragged or it would round one."""
    try:
        array = np.array(numbers)
    except ValueError:
        return None
    if array.dtype.kind in "biu":
        return array
    if array.dtype.kind not in "fc":
        return None
    given = np.array(numbers, object).reshape(-1)
    if array.size and all(isinstance(number, int | np.integer) for number in given):
        # NumPy makes floats of any mix of int64 and uint64.
        whole = [int(number) for number in given]
        dtype = np.int64 if max(whole) < 2**63 else np.uint64 if min(whole) >= 0 else None
        return None if dtype is None else np.array(whole, dtype).reshape(array.shape)
    large = given[np.abs(array).reshape(-1) >= np.float64(_EXACT_IN_FLOATS)]
    rounds = any(isinstance(n, int | np.integer) and abs(int(n)) > _EXACT_IN_FLOATS for n in large)
    return None if rounds else array


def collate(samples: Sequence[Sample]) -> Batch:
    """The batch of some samples, which must all have the same fields."""
    fields = samples[0].keys()
    for row, sample in enumerate(samples):
        if sample.keys() != fields:
            raise RowError(row) from other_fields(sample, samples[0])
    return {name: stack([sample[name] for sample in samples]) for name in fields}


def other_fields(sample: Sample, first: Sample) -> UsageError:
    return UsageError(
        f"this sample has the fields {listing(sample)}, but another has {listing(first)}. Give "
        "every sample the same fields."
    )


def take(column: Column, rows: Array) -> Column:
    """Some rows of a column, by index."""
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0)
    if isinstance(column, Ragged):
        return column[rows]
    return stack([column[row] for row in rows.tolist()])


def take_rows(batch: Batch, rows: Array) -> Batch:
    return {name: take(column, rows) for name, column in batch.items()}


def join(columns: Sequence[Column], name: str) -> Column:
    """Columns of one field, end to end."""
    if len(columns) == 1:
        return columns[0]
    if isinstance(columns[0], Ragged) and (ragged := join_ragged(columns)) is not None:
        return cast(Column, ragged)
    arrays = [column for column in columns if isinstance(column, np.ndarray)]
    if len(arrays) < len(columns) or len({array.shape[1:] for array in arrays}) > 1:
        return stack([value for column in columns for value in column])
    dtypes = sorted({array.dtype.name for array in arrays})
    if len(dtypes) > 1 and arrays[0].ndim > 1:
        raise UsageError(
            f"field {name!r} is {' in some samples and '.join(dtypes)} in others. "
            "Convert it to one dtype before putting them together."
        )
    if len(dtypes) > 1:
        return [value for array in arrays for value in array]
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    is_plain = arrays[0].dtype.kind in "biufc" and arrays[0].dtype.isnative
    return np.concatenate(arrays, out=buffers.empty(shape, arrays[0].dtype) if is_plain else None)


def cut(batch: Batch, rows: slice) -> Batch:
    """Some consecutive rows, as if they had been read alone."""
    return {
        name: stack(column[rows]) if isinstance(column, list) else column[rows]
        for name, column in batch.items()
    }


def interleave(columns: Sequence[Column], rows: Sequence[Array], name: str) -> Column:
    """One column in which the values of ``columns[i]`` stand at ``rows[i]``."""
    if len(columns) == 1:
        return columns[0]
    return take(join(columns, name), np.argsort(np.concatenate(rows)))


def same_values(left: Any, right: Any) -> bool:
    """Whether two values or columns are equal, counting NaN and NaT as equal to themselves."""
    if left is right:
        return True
    if isinstance(left, str | bytes) and isinstance(right, str | bytes):
        return left == right  # NumPy would drop their trailing zeros.
    if isinstance(left, list | tuple) or isinstance(right, list | tuple):
        return (
            not isinstance(left, str | bytes | dict)
            and not isinstance(right, str | bytes | dict)
            and hasattr(left, "__len__")
            and hasattr(right, "__len__")
            and len(left) == len(right)
            and all(same_values(a, b) for a, b in zip(left, right, strict=True))
        )
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same_values(left[k], right[k]) for k in left)
    left, right = np.asarray(left), np.asarray(right)
    kinds = {left.dtype.kind, right.dtype.kind}
    return np.array_equal(left, right, equal_nan=kinds <= {"f", "c"} or kinds in ({"M"}, {"m"}))
