"""Any rows of a column, as Feedline's values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from feedline.contract.values.copies import own_value
from feedline.core.batch import Array, Indices, stack
from feedline.core.compact import Ragged
from feedline.core.nested import leaves, map_leaves
from feedline.core.runs import locate_in_runs, run_starts
from feedline.core.runtime import buffers
from feedline.kernels.copying import copy_runs, take_from_chunks

_SCANNED_ROWS = 2**16


class TableColumn(ABC):
    @abstractmethod
    def cells(self, indices: Indices) -> list[Any]:
        """As Python's values."""

    def read(self, indices: Indices) -> Any:
        """As a column of a batch."""
        return stack([own_value(cell) for cell in self.cells(indices)])

    def distinct(self, size: int) -> Iterator[Any]:
        """Each value at least once."""
        return self.all_cells(size)

    def all_cells(self, size: int) -> Iterator[Any]:
        for start in range(0, size, _SCANNED_ROWS):
            yield from self.cells(np.arange(start, min(start + _SCANNED_ROWS, size)))


class ObjectColumn(TableColumn):
    """Values that Arrow has no type for, given by a function of their indices."""

    def __init__(self, take: Callable[[list[int]], Sequence[Any]]) -> None:
        self._take = take

    def cells(self, indices: Indices) -> list[Any]:
        return list(self._take(indices.tolist()))


class ArrowColumn(TableColumn):
    def __init__(
        self, chunks: Sequence[pa.Array], order: Array | None = None, is_wide: bool = False
    ) -> None:
        """``order`` gives the stored row of each. ``is_wide`` gives numbers Python's 64 bits."""
        self._chunks = [chunk for chunk in chunks if len(chunk)]
        self._shaping = _shaping(self._chunks[0].type)
        if isinstance(self._chunks[0], pa.ExtensionArray):
            self._chunks = [*map(_stored, self._chunks)]
        self._starts = run_starts(list(map(len, self._chunks)))
        self._order, self._type = order, self._chunks[0].type
        self._stored_dtype = self._dtype = _leaf_dtype(self._type)
        if is_wide and self._dtype is not None and self._dtype != np.uint64:
            self._dtype = np.asarray(self._dtype.type(0).item()).dtype
        self._has_nanoseconds = "[ns" in str(self._type)
        self._places = _places(self._chunks)

    def _stored(self, indices: Indices) -> Indices:
        return np.array(indices if self._order is None else self._order[indices], np.int64)

    def _no_such_row(self) -> IndexError:
        return IndexError(f"this table has the rows 0 to {self._starts[-1] - 1}")

    def _locate(self, indices: Indices) -> tuple[Indices, Indices]:
        rows = self._stored(indices)
        if len(rows) and not 0 <= rows.min() <= rows.max() < self._starts[-1]:
            raise self._no_such_row()
        return locate_in_runs(self._starts, rows)

    def cells(self, indices: Indices) -> list[Any]:
        numbers, rows = self._locate(indices)
        chunks = self._chunks
        cells = [
            chunks[n][row].as_py() for n, row in zip(numbers.tolist(), rows.tolist(), strict=True)
        ]
        return map_leaves(_without_pandas, cells) if self._has_nanoseconds else cells

    def has_all(self, part: str) -> bool:
        """Whether its cells are structs, of which each has a value for that part."""
        if not types.is_struct(self._type) or self._type.get_field_index(part) < 0:
            return False
        return all(chunk.field(part).null_count <= chunk.null_count for chunk in self._chunks)

    def distinct(self, size: int) -> Iterator[Any]:
        if self._order is not None or types.is_nested(self._type):
            return self.all_cells(size)
        return (value for chunk in self._chunks for value in chunk.unique().to_pylist())

    def read(self, indices: Indices) -> Any:
        values = self._read(indices)
        if self._shaping is None:
            return values
        shape, axes = self._shaping
        shaped = (v if v is None else np.reshape(v, shape).transpose(axes).copy() for v in values)
        return stack([*shaped])

    def _read(self, indices: Indices) -> Any:
        if self._places is None:
            return stack(list(map(self._typed, self.cells(indices))))
        stored = np.dtype(self._stored_dtype)
        if types.is_primitive(self._type):
            out, rows = np.empty((len(indices), stored.itemsize), np.uint8), self._stored(indices)
            if not take_from_chunks(self._places[0], self._starts, rows, out):
                raise self._no_such_row()
            return out.view(stored)[:, 0].astype(self._dtype, copy=False)
        numbers, rows = self._locate(indices)
        values_at, offsets_at = self._places[:, numbers]
        if types.is_fixed_size_list(self._type):
            lengths = np.full(len(rows), self._type.list_size)
            firsts = rows * lengths
        else:
            offset = np.dtype(np.int64 if types.is_large_list(self._type) else np.int32)
            ends = _gathered(offsets_at + rows * offset.itemsize, np.full(len(rows), 2), offset)
            firsts, stops = ends.astype(np.int64).reshape(-1, 2).T
            lengths = stops - firsts
        values = _gathered(values_at + firsts * stored.itemsize, lengths, stored)
        return Ragged(values.astype(self._dtype, copy=False), lengths[:, None])

    def _typed(self, cell: Any) -> Any:
        """Numbers, and lists of them that make an array, in the column's dtype."""
        if self._dtype is None or cell is None:
            return cell
        if not isinstance(cell, list):
            return self._dtype.type(cell)
        if None in leaves(cell):
            return cell
        try:
            return np.array(cell, self._dtype)
        except ValueError:  # It is ragged inside.
            return cell


def _shaping(kind: pa.DataType) -> tuple[list[int], list[int] | None] | None:
    """Of Arrow's tensors, the shape in which each is stored, and the order of its axes."""
    return (kind.shape, kind.permutation) if isinstance(kind, pa.FixedShapeTensorType) else None


def _stored(chunk: pa.Array) -> pa.Array:
    """Without an extension type of arrays, whose values differ with the packages in use."""
    is_wrapped = isinstance(chunk, pa.ExtensionArray) and types.is_nested(chunk.type.storage_type)
    return chunk.storage if is_wrapped else chunk


def is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def is_number(kind: pa.DataType) -> bool:
    return types.is_integer(kind) or types.is_floating(kind)


def _leaf_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    while is_list(kind) or types.is_dictionary(kind):
        kind = kind.value_type
    if types.is_boolean(kind):
        return np.dtype(bool)
    if not is_number(kind):
        return None
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.byte_width}")


def _places(chunks: Sequence[pa.Array]) -> Array | None:
    """For numbers, or flat lists of them, with no nulls: each chunk's values and offsets."""
    kind = chunks[0].type
    if not is_number(kind.value_type if is_list(kind) else kind):
        return None
    if any(chunk.null_count for chunk in chunks):
        return None
    if not is_list(kind):
        return np.array([[*map(_address, chunks)]], np.int64)
    if any(chunk.values.null_count for chunk in chunks):
        return None
    if types.is_fixed_size_list(kind):
        return np.array([[_address(chunk.flatten()), 0] for chunk in chunks], np.int64).T
    return np.array([[_address(c.values), _address(c.offsets)] for c in chunks], np.int64).T


def _address(numbers: pa.Array) -> int:
    data = numbers.buffers()[1]
    return 0 if data is None else data.address + numbers.offset * numbers.type.byte_width


def _gathered(addresses: Array, counts: Array, dtype: np.dtype[Any]) -> Array:
    sizes = counts * dtype.itemsize
    out = buffers.empty((int(counts.sum()),), dtype)
    copy_runs(out.ctypes.data + np.cumsum(sizes) - sizes, np.ascontiguousarray(addresses), sizes)
    return out


def _without_pandas(value: Any) -> Any:
    """pyarrow gives pandas' types for nanoseconds, and shards hold Python's and NumPy's."""
    if isinstance(value, datetime) and type(value) is not datetime:
        stamp: Any = value
        return stamp.to_datetime64() if stamp.nanosecond else stamp.to_pydatetime()
    if isinstance(value, timedelta) and type(value) is not timedelta:
        span: Any = value
        return span.to_timedelta64() if span.nanoseconds else span.to_pytimedelta()
    return value
