"""Packing rows of bytes that have only two values, one of them rare, as line drawings do.

A packed row is the background value, the foreground value, and then the number of background bytes
before each foreground byte. Those are varints: 7 bits to a byte, the top bit saying "more follows".
"""

from feedline.core.batch import Array
from feedline.kernels.intrinsics import load64
from feedline.kernels.jit import i64, kernel, u64

_EVERY_BYTE = u64(0x0101010101010101)
_LONGEST_GAP = 10


@kernel
def pack(rows: Array, out: Array, sizes: Array) -> None:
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
def unpack(data: Array, starts: Array, stops: Array, rows: Array, out: Array) -> None:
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
