"""Copying runs of bytes. The caller keeps alive the memory of any address that it gives."""

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import brief_kernel, i64, kernel


@kernel
def copy_runs(targets: Array, sources: Array, sizes: Array) -> None:
    for row in range(len(sizes)):
        copy_bytes(targets[row], sources[row], sizes[row])


@brief_kernel
def take_from_chunks(addresses: Array, starts: Array, rows: Array, out: Array) -> bool:
    """Each row of ``out`` gets the bytes of one of the chunks' rows. False if there is no such."""
    width = out.shape[1]
    for place, row in enumerate(rows):
        if not 0 <= row < starts[-1]:
            return False
        chunk = np.searchsorted(starts, row, side="right") - 1
        source = addresses[chunk] + (row - starts[chunk]) * width
        copy_bytes(i64(out.ctypes.data) + place * width, source, width)
    return True


@kernel
def fill_rows(
    values: Array,
    starts: Array,
    sizes: Array,
    rooms: Array,
    is_left: bool,
    blank: Array,
    out: Array,
) -> None:
    """Each room takes what fits of its run of ``values``, and ``blank`` beside it. All in bytes."""
    target = i64(out.ctypes.data)
    for row in range(len(starts)):
        kept = min(sizes[row], rooms[row])
        own_at, blank_at = (rooms[row] - kept, 0) if is_left else (0, kept)
        copy_bytes(target + own_at, i64(values.ctypes.data) + starts[row], kept)
        copy_bytes(target + blank_at, i64(blank.ctypes.data), rooms[row] - kept)
        target += rooms[row]
