"""Decoded layers, laid out as planes × strips × rows × 256 columns.

A patch then lies in a few long runs of memory, where plain rows would give it a page each.
"""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import i64, kernel, u64

STRIP = 256


def strip_shape(planes: int, height: int, width: int) -> tuple[int, int, int, int]:
    return planes, -(-width // STRIP), height, STRIP


def write_strips(file: BinaryIO, rows: Iterable[Array], height: int) -> None:
    """From consecutive arrays of planes × some rows × the full width."""
    top = 0
    for part in rows:
        planes, count, width = part.shape
        strips = -(-width // STRIP)
        for plane, strip in np.ndindex(planes, strips):
            block = np.zeros((count, STRIP), part.dtype)
            columns = part[plane, :, strip * STRIP : (strip + 1) * STRIP]
            block[:, : columns.shape[1]] = columns
            file.seek(((plane * strips + strip) * height + top) * STRIP * part.itemsize)
            file.write(block.data)
        top += count


def crop(
    layers: list[Array | None], which: Indices, tops: Indices, lefts: Indices, out: Array
) -> None:
    """Fill ``out[i]`` from ``layers[which[i]]``, unless that is None."""
    table = [(0, 0, 0) if each is None else (each.ctypes.data, *each.shape[1:3]) for each in layers]
    _crop(np.array(table), which, tops, lefts, out.view(np.uint8), out.itemsize)


@kernel
def _crop(
    table: Array, which: Indices, tops: Indices, lefts: Indices, out: Array, itemsize: int
) -> None:
    count, planes, rows, row_bytes = out.shape
    strip_bytes = STRIP * itemsize
    for sample in range(count):
        address, strips, height = table[which[sample]]
        for plane in range(planes if address else 0):
            target = i64(out.ctypes.data) + (sample * planes + plane) * rows * row_bytes
            done = 0
            while done < row_bytes:
                strip, within = divmod(lefts[sample] * itemsize + done, strip_bytes)
                length = min(strip_bytes - within, row_bytes - done)
                first = (plane * strips + strip) * height + tops[sample]
                source = address + first * strip_bytes + within
                if length == row_bytes == strip_bytes:
                    copy_bytes(target, source, rows * length)
                else:
                    for row in range(rows):
                        copy_bytes(
                            target + row * row_bytes + done, source + row * strip_bytes, length
                        )
                done += length


@kernel
def count_values(
    plane: Array, slots: Array, tops: Indices, lefts: Indices, size: tuple[int, int], counts: Array
) -> None:
    """``counts[i, j, slots[value]]`` for the patch at ``tops[i]`` and ``lefts[j]``.

    Counts per column slide down the tile and their sums across, so overlap costs nothing.
    """
    height, width = size
    columns = np.zeros((len(plane) * STRIP, counts.shape[2]), np.int32)
    sums = np.zeros((len(columns) + 1, counts.shape[2]), np.int64)
    start = stop = 0
    for i in range(len(tops)):
        if tops[i] >= stop:
            columns[:] = 0
            start = stop = tops[i]
        for first, last, change in ((start, tops[i], -1), (stop, tops[i] + height, 1)):
            for strip in range(len(plane)):
                for y in range(first, last):
                    for x in range(STRIP):
                        columns[strip * STRIP + x, slots[u64(plane[strip, y, x])]] += change
        start, stop = tops[i], tops[i] + height
        for x in range(len(columns)):
            for slot in range(counts.shape[2]):
                sums[x + 1, slot] = sums[x, slot] + columns[x, slot]
        for j in range(len(lefts)):
            for slot in range(counts.shape[2]):
                counts[i, j, slot] = sums[lefts[j] + width, slot] - sums[lefts[j], slot]
