"""Decoded chunks, laid out as planes × strips × rows × 256 columns.

A patch then lies in a few long runs of memory, where plain rows would give it a page each.
"""

from typing import BinaryIO

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import brief_kernel, i64, kernel

STRIP = 256


def in_whole_strips(width: int) -> int:
    return -(-width // STRIP) * STRIP


def write_strips(file: BinaryIO, pixels: Array) -> None:
    _, height, width = pixels.shape
    full, rest = divmod(width, STRIP)
    strips = np.zeros((full + bool(rest), height, STRIP), pixels.dtype)
    for plane in pixels:
        strips[:full] = plane[:, : full * STRIP].reshape(height, full, STRIP).swapaxes(0, 1)
        strips[full:, :, :rest] = plane[:, full * STRIP :]
        file.write(strips.data)


@brief_kernel
def cut_into_pieces(
    layers: Array, which: Indices, tops: Indices, lefts: Indices, height: int, width: int
) -> Array:
    """Each part of a patch that lies in one chunk, beginning with the chunk and the patch.

    A row of ``layers`` has the number of its first chunk, its height and width, and those of its
    chunks. A layer whose chunks have no height is passed over.

    A row of the result has: the chunk; the patch; the chunk's number of strips and its height; the
    piece's top and left in the chunk; its top and left in the patch; and its height and width.
    """
    most = 0
    for layer in which:
        if layers[layer, 3]:
            most += (height // layers[layer, 3] + 2) * (width // layers[layer, 4] + 2)
    pieces, count = np.empty((most, 10), np.int64), 0
    for patch in range(len(which)):
        first, layer_height, layer_width, chunk_height, chunk_width = layers[which[patch]]
        row = 0
        while chunk_height and row < height:
            down, y = divmod(tops[patch] + row, chunk_height)
            rows, column = min(chunk_height - y, height - row), 0
            while column < width:
                across, x = divmod(lefts[patch] + column, chunk_width)
                columns = min(chunk_width - x, width - column)
                chunk = first + down * -(-layer_width // chunk_width) + across
                strips = -(-min(chunk_width, layer_width - across * chunk_width) // STRIP)
                own_height = min(chunk_height, layer_height - down * chunk_height)
                piece = chunk, patch, strips, own_height, y, x, row, column, rows, columns
                for place in range(10):
                    pieces[count, place] = piece[place]
                count, column = count + 1, column + columns
            row += rows
    return pieces[:count]


@kernel
def copy_pieces(
    pieces: Array, chunks: Indices, addresses: Indices, out: Array, itemsize: int
) -> None:
    """Copy the pieces that lie in the sorted ``chunks`` into ``out``, the patches as bytes."""
    _, planes, out_rows, row_bytes = out.shape
    strip_bytes = STRIP * itemsize
    for number in range(len(pieces)):
        chunk, patch, strips, height, y, x, top, left, rows, columns = pieces[number]
        if not chunks[0] <= chunk <= chunks[-1]:
            continue
        low, high = 0, len(chunks) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if chunks[middle] < chunk else (low, middle)
        for plane in range(planes):
            target = i64(out.ctypes.data) + ((patch * planes + plane) * out_rows + top) * row_bytes
            target, done = target + left * itemsize, 0
            while done < columns * itemsize:
                strip, within = divmod(x * itemsize + done, strip_bytes)
                length = min(strip_bytes - within, columns * itemsize - done)
                first = (plane * strips + strip) * height + y
                source = addresses[low] + first * strip_bytes + within
                if length == row_bytes == strip_bytes:
                    copy_bytes(target, source, rows * length)
                else:
                    for row in range(rows):
                        copy_bytes(
                            target + row * row_bytes + done, source + row * strip_bytes, length
                        )
                done += length
