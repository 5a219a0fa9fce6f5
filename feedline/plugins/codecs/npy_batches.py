"""Many ``.npy`` members at once.

NumPy reads the first header. The kernel takes only those that repeat it but for the sides of the
shape, and leaves any other spelling to NumPy.
"""

import numpy as np

from feedline.core.batch import Array
from feedline.core.compact import Ragged
from feedline.core.runtime import buffers
from feedline.kernels.copying import copy_runs
from feedline.kernels.intrinsics import load8, load64
from feedline.kernels.jit import i64, inlined, kernel
from feedline.shards.format import npy
from feedline.storage.members import Members, room_for

_SHAPE_OPENS = b"'shape': ("
_LENGTH_AT, _TEXT_AT = 8, 10
_LONGEST_HEADER = 512
_MOST_DIGITS = 9
_NEWLINE, _SPACE, _CLOSING, _COMMA, _ZERO, _BRACE = b"\n ),0}"
_SPACES = np.uint64(int.from_bytes(b" " * 8))


def arrays_in(members: Members) -> Array | Ragged | None:
    """None unless they hold plain numbers of one dtype and number of axes, in C order."""
    first = members[:1]
    start = room_for(np.minimum(first.sizes, _LONGEST_HEADER))
    copy_runs(start.addresses, first.addresses, start.sizes)
    if not len(members) or (layout := npy.plain_layout(bytes(start[0]))) is None:
        return None
    dtype, axes = layout
    header = npy.header(dtype, ())
    opening = np.frombuffer(header, np.uint8, header.index(_SHAPE_OPENS) + len(_SHAPE_OPENS))
    shapes, skipped = np.empty((len(members), axes), np.int64), np.empty(len(members), np.int64)
    if not _read_shapes(members.addresses, members.sizes, opening.copy(), shapes, skipped):
        return None
    sizes = members.sizes - skipped
    # As floats, since the product of lying sides might overflow.
    if (shapes.prod(axis=1, dtype=float) * dtype.itemsize != sizes).any():
        return None
    ends = np.cumsum(sizes)
    values = buffers.empty((int(ends[-1]) // dtype.itemsize,), dtype)
    copy_runs(ends - sizes + values.ctypes.data, members.addresses + skipped, sizes)
    if (shapes == shapes[0]).all():
        return values.reshape(len(members), *shapes[0].tolist())
    return Ragged(values, shapes)


def members_of(column: Array) -> Members:
    """The rows of an array of plain numbers."""
    header = np.frombuffer(npy.header(column.dtype, column.shape[1:]), np.uint8)
    size = len(header) + column[0].nbytes
    out = buffers.empty((len(column), size), np.uint8)
    out[:, : len(header)] = header
    out[:, len(header) :] = np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)
    return Members(out.reshape(-1), np.full(len(column), size))


@inlined
def _byte(at: int, end: int) -> int:
    return i64(load8(at)) if at < end else -1


@kernel
def _read_shapes(
    addresses: Array, sizes: Array, opening: Array, shapes: Array, header_sizes: Array
) -> bool:
    axes, expected = shapes.shape[1], i64(opening.ctypes.data)
    for row in range(len(sizes)):
        start = addresses[row]
        if sizes[row] < len(opening) or load64(start) != load64(expected):
            return False
        length = (
            _TEXT_AT + i64(load8(start + _LENGTH_AT)) + 256 * i64(load8(start + _LENGTH_AT + 1))
        )
        if length > min(sizes[row], _LONGEST_HEADER):
            return False
        for word in range(_TEXT_AT, len(opening), 8):
            place = min(word, len(opening) - 8)
            if load64(start + place) != load64(expected + place):
                return False
        at, end = start + len(opening), start + length
        for axis in range(axes):
            side, first = 0, at
            while at - first < _MOST_DIGITS and 0 <= _byte(at, end) - _ZERO <= 9:
                side = 10 * side + _byte(at, end) - _ZERO
                at += 1
            if at == first or (at > first + 1 and _byte(first, end) == _ZERO):
                return False
            shapes[row, axis] = side
            # As Python prints tuples: "(3,)" and "(3, 4)".
            is_last = axis == axes - 1
            if axes == 1 or not is_last:
                if _byte(at, end) != _COMMA or not (is_last or _byte(at + 1, end) == _SPACE):
                    return False
                at += 1 if is_last else 2
        for wanted in (_CLOSING, _COMMA, _SPACE, _BRACE):
            if _byte(at, end) != wanted:
                return False
            at += 1
        while at + 8 <= end and load64(at) == _SPACES:
            at += 8
        while _byte(at, end) == _SPACE:
            at += 1
        if at != end - 1 or _byte(at, end) != _NEWLINE:
            return False
        header_sizes[row] = length
    return True
