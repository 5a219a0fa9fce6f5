"""One field of many samples in a few flat buffers, with no object kept for a sample."""

import array
import pickle
from enum import IntEnum
from typing import Any

import cloudpickle
import numpy as np
import zstandard

from feedline.core.batch import Array, Column, Indices, stack
from feedline.core.runtime import buffers
from feedline.kernels.intrinsics import copy_bytes, load64
from feedline.kernels.jit import i64, kernel, u64

# Shorter rows gain nothing from an offset and a packing of their own.
_SHORTEST_PACKED = 128
# Decompressing costs time at every read, so it has to save this much.
_WORTHWHILE = 0.7
_SPARSE = 1 / 8
_TRIED_ROWS = 8
_EVERY_BYTE = u64(0x0101010101010101)
_LONGEST_GAP = 10


class PlainColumn:
    """Short rows of one shape and dtype. Integers take the narrowest dtype that holds them."""

    def __init__(self, first: Array) -> None:
        self._dtype, self._shape = first.dtype, first.shape[1:]
        self._parts: list[Array] = []
        self.nbytes = 0

    def takes(self, column: Column) -> bool:
        return _layout(column) == (self._dtype, self._shape)

    def add(self, column: Any) -> None:
        if column.dtype.kind in "iu" and column.size:
            lowest, highest = int(column.min()), int(column.max())
            extreme = min(lowest, -highest - 1) if column.dtype.kind == "i" else highest
            column = column.astype(np.min_scalar_type(extreme))
        self._parts.append(column)
        self.nbytes += column.nbytes

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def read(self, indices: Indices) -> Column:
        if len(parts := self._parts) > 1:
            parts = self._parts = [np.concatenate(parts)]
        return parts[0].take(indices, axis=0).astype(self._dtype, copy=False)


class _Form(IntEnum):
    RAW = 0
    SPARSE = 1
    ZSTD = 2


class _Rows:
    """Byte strings, each in a form of its own."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._ends = array.array("q", [0])
        self._forms = bytearray()

    def __len__(self) -> int:
        return len(self._forms)

    @property
    def nbytes(self) -> int:
        return len(self._data) + 9 * len(self)

    def _append(self, form: _Form, data: Any) -> None:
        self._data += data
        self._ends.append(len(self._data))
        self._forms.append(form)

    def _append_each(self, rows: Any, packed: dict[int, Any]) -> None:
        """Compression is given up for the rest of these rows when it keeps failing."""
        compress, failures = zstandard.ZstdCompressor(level=3).compress, 0
        for number, row in enumerate(rows):
            if number in packed:
                self._append(_Form.SPARSE, packed[number])
            elif failures < _TRIED_ROWS and len(small := compress(row)) < _WORTHWHILE * len(row):
                self._append(_Form.ZSTD, small)
                failures = 0
            else:
                self._append(_Form.RAW, row)
                failures += 1

    def _locate(self, indices: Indices) -> tuple[Array, Array, Array, Array]:
        ends = np.frombuffer(self._ends, np.int64)
        forms = np.frombuffer(self._forms, np.uint8)
        return np.frombuffer(self._data, np.uint8), ends[indices], ends[indices + 1], forms[indices]


class ArrayColumn(_Rows):
    """Long rows of one shape and dtype."""

    def __init__(self, first: Array) -> None:
        super().__init__()
        self._dtype, self._shape = first.dtype, first.shape[1:]

    def takes(self, column: Column) -> bool:
        return _layout(column) == (self._dtype, self._shape)

    def add(self, column: Any) -> None:
        rows = np.require(column, requirements=["C", "W"]).reshape(len(column), -1).view(np.uint8)
        out = np.empty((len(rows), int(rows.shape[1] * _SPARSE)), np.uint8)
        sizes = np.empty(len(rows), np.int64)
        _pack_sparse(rows, out, sizes)
        packed = {row: out[row, :size].data for row, size in enumerate(sizes.tolist()) if size}
        self._append_each((row.data for row in rows), packed)

    def read(self, indices: Indices) -> Column:
        column = buffers.empty((len(indices), *self._shape), self._dtype)
        out = column.reshape(len(indices), -1).view(np.uint8)
        data, starts, stops, forms = self._locate(indices)
        _copy_rows(data, starts, np.flatnonzero(forms == _Form.RAW.value), out)
        _unpack_sparse(data, starts, stops, np.flatnonzero(forms == _Form.SPARSE.value), out)
        if compressed := np.flatnonzero(forms == _Form.ZSTD.value).tolist():
            decompress = zstandard.ZstdDecompressor().decompress
            for row in compressed:
                out[row].data[:] = decompress(data[starts[row] : stops[row]].data)
        return column


class ObjectColumn(_Rows):
    """Text, ragged arrays and all else. These pickles are our own, and never leave memory."""

    def takes(self, column: Column) -> bool:
        return True

    def add(self, column: Any) -> None:
        self._append_each(map(cloudpickle.dumps, column), {})

    def read(self, indices: Indices) -> Column:
        data, *places = self._locate(indices)
        decompress, values = zstandard.ZstdDecompressor().decompress, []
        for start, stop, form in zip(*(each.tolist() for each in places), strict=True):
            row = data[start:stop].data
            values.append(pickle.loads(decompress(row) if form == _Form.ZSTD else row))
        return stack(values)


class HeldColumn:
    """Starts in the most compact form that suits, and changes to objects if later rows differ."""

    def __init__(self, first: Column) -> None:
        self._held: PlainColumn | ArrayColumn | ObjectColumn = ObjectColumn()
        if isinstance(first, np.ndarray) and _layout(first):
            is_short = first[:1].nbytes < _SHORTEST_PACKED
            self._held = PlainColumn(first) if is_short else ArrayColumn(first)

    @property
    def nbytes(self) -> int:
        return self._held.nbytes

    def add(self, column: Column) -> None:
        if not self._held.takes(column):
            earlier, self._held = self._held, ObjectColumn()
            for start in range(0, len(earlier), 64):
                self._held.add(earlier.read(np.arange(start, min(start + 64, len(earlier)))))
        self._held.add(column)

    def read(self, indices: Indices) -> Column:
        return self._held.read(indices)


def _layout(column: Column) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufc":
        return column.dtype, column.shape[1:]
    return None


@kernel
def _copy_rows(data: Array, starts: Array, rows: Array, out: Array) -> None:
    width = out.shape[1]
    for row in rows:
        copy_bytes(i64(out.ctypes.data) + row * width, i64(data.ctypes.data) + starts[row], width)


# Packing rows of bytes that have only two values, one of them rare, as line drawings do. A packed
# row is the background value, the foreground value, and then the number of background bytes before
# each foreground byte. Those are varints: 7 bits to a byte, the top bit saying "more follows".


@kernel
def _pack_sparse(rows: Array, out: Array, sizes: Array) -> None:
    """Pack each row into its row of ``out``. Its size is 0 if it has a third value or no room."""
    width, room = rows.shape[1], out.shape[1] - _LONGEST_GAP
    for row in range(len(rows)):
        values = rows[row]
        packed = out[row]
        address = i64(rows.ctypes.data) + row * width
        background = foreground = values[0]
        size, at, after_foreground = 2, 0, 0
        while at < width and size:
            if at + 8 <= width and load64(address + at) == u64(background) * _EVERY_BYTE:
                at += 8
                continue
            if values[at] != background:
                foreground = values[at] if size == 2 else foreground
                if values[at] != foreground or size > room:
                    size = 0
                    break
                gap, after_foreground = at - after_foreground, at + 1
                while gap >= 128:
                    packed[size], gap = gap & 127 | 128, gap >> 7
                    size += 1
                packed[size] = gap
                size += 1
            at += 1
        packed[0], packed[1], sizes[row] = background, foreground, size


@kernel
def _unpack_sparse(data: Array, starts: Array, stops: Array, rows: Array, out: Array) -> None:
    for row in rows:
        values, background, foreground = out[row], data[starts[row]], data[starts[row] + 1]
        for at in range(len(values)):
            values[at] = background
        at, shift = 0, 0
        for place in range(starts[row] + 2, stops[row]):
            at += (i64(data[place]) & 127) << shift
            if data[place] < 128:
                values[u64(at)] = foreground
                at, shift = at + 1, 0
            else:
                shift += 7
