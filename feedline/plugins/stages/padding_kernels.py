"""Copying rows of any length into rows of given lengths."""

from feedline.core.batch import Array
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import i64, kernel


@kernel
def fill_rows(
    values: Array, starts: Array, sizes: Array, rooms: Array, blank: Array, out: Array
) -> None:
    """Each room takes as much of its run of ``values`` as fits, then ``blank``. All in bytes."""
    target = i64(out.ctypes.data)
    for row in range(len(starts)):
        kept = min(sizes[row], rooms[row])
        copy_bytes(target, i64(values.ctypes.data) + starts[row], kept)
        copy_bytes(target + kept, i64(blank.ctypes.data), rooms[row] - kept)
        target += rooms[row]
