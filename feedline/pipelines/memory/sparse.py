"""Rows of bytes that hold one value here and there on a background of another, as drawings do.

A packed row is the background, the ink, then the gap before each ink byte, 7 bits to a byte.
"""

from feedline.core.batch import Array
from feedline.kernels.intrinsics import load64
from feedline.kernels.jit import i64, kernel, u64

_EVERY_BYTE = u64(0x0101010101010101)
_LONGEST_GAP = 10


@kernel
def pack(rows: Array, out: Array, sizes: Array) -> None:
    """Pack each row into its row of ``out``. Its size is 0 if it is not of this kind."""
    width, room = rows.shape[1], out.shape[1] - _LONGEST_GAP
    for row in range(len(rows)):
        values = rows[row]
        packed = out[row]
        address = i64(rows.ctypes.data) + row * width
        background = ink = values[0]
        size, at, after_ink = 2, 0, 0
        while at < width and size:
            if at + 8 <= width and load64(address + at) == u64(background) * _EVERY_BYTE:
                at += 8
                continue
            if values[at] != background:
                ink = values[at] if size == 2 else ink
                if values[at] != ink or size > room:
                    size = 0
                    break
                gap, after_ink = at - after_ink, at + 1
                while gap >= 128:
                    packed[size], gap = gap & 127 | 128, gap >> 7
                    size += 1
                packed[size] = gap
                size += 1
            at += 1
        packed[0], packed[1], sizes[row] = background, ink, size


@kernel
def unpack(data: Array, starts: Array, stops: Array, rows: Array, out: Array) -> None:
    for row in rows:
        values, background, ink = out[row], data[starts[row]], data[starts[row] + 1]
        for at in range(len(values)):
            values[at] = background
        at, shift = 0, 0
        for place in range(starts[row] + 2, stops[row]):
            at += (i64(data[place]) & 127) << shift
            if data[place] < 128:
                values[u64(at)] = ink
                at, shift = at + 1, 0
            else:
                shift += 7
