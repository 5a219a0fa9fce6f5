"""One field of all tiles, decoded into the disk cache a chunk at a time, as patches need it.

A chunk is laid out as planes × strips × rows × 256 columns. A patch then lies in a few long runs of
memory, where plain rows would give it a page each.
"""

import bisect
import functools
import math
from collections.abc import Generator, Sequence
from typing import BinaryIO

import numpy as np
from rasterio.windows import Window

from feedline.core.batch import Array, Indices
from feedline.core.errors import FeedlineError, RowError
from feedline.core.runs import run_starts
from feedline.core.runtime.machine import default_threads
from feedline.core.runtime.parallel import in_order
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import brief_kernel, i64, kernel
from feedline.plugins.sources.landcover.layers import STRIP, Layer
from feedline.plugins.sources.landcover.rasters import REMOTE_THREADS
from feedline.storage.cache.disk_cache import DiskCache

# Small chunks keep the cost of a patch near that of its own pixels. Large ones are quicker to
# read once they are cached, so they are for local tiles that will all stay in the cache.
_REMOTE_SIDE, _SMALL_SIDE, _LARGE_SIDE = 256, 512, 2048
_LARGEST_TILE = 2**27
# Chunks in use cannot be evicted, so one read holds no more than this part of the cache.
_HELD_SHARE, _MOST_HELD = 16, 1024


def _chunk_side(layer: Layer, all_fit: bool) -> int:
    if layer.is_remote:
        return _REMOTE_SIDE
    is_mosaic = math.prod(layer.scene.grid.shape) > _LARGEST_TILE
    return _LARGE_SIDE if all_fit and not is_mosaic else _SMALL_SIDE


class Chunks:
    def __init__(self, cache: DiskCache, layers: Sequence[Layer | None], all_fit: bool) -> None:
        """A tile may have no such layer. ``all_fit`` says whether the cache holds every tile."""
        self.cache, self.layers = cache, layers
        self._sizes = [
            (*each.scene.grid.shape, *each.chunk_shape(_chunk_side(each, all_fit)))
            if each
            else (0, 0, 0, 0)
            for each in layers
        ]
        counts = [-(-h // down) * -(-w // across) if h else 0 for h, w, down, across in self._sizes]
        self._firsts: list[int] = run_starts(counts).tolist()
        self._table = np.column_stack([self._firsts[:-1], self._sizes])
        pairs = [(each, size) for each, size in zip(layers, self._sizes, strict=True) if each]
        largest = max((each.nbytes(*size[2:]) for each, size in pairs), default=1)
        self._at_once = min(max(cache.capacity // _HELD_SHARE // largest, 1), _MOST_HELD)
        self._is_remote = any(each.is_remote for each, _ in pairs)
        self.is_everywhere = all(layers)
        self._keys: dict[int, str] = {}

    def crop(self, tiles: Indices, tops: Indices, lefts: Indices, out: Array) -> None:
        """Fill ``out``, of patches × planes × rows × columns, where the tile has the layer."""
        pieces = _cut_into_pieces(self._table, tiles, tops, lefts, *out.shape[2:])
        needed = sorted({*pieces[:, 0].tolist()})
        for first in range(0, len(needed), self._at_once):
            chunks = needed[first : first + self._at_once]
            loaded = [self.cache.held(self._keys.get(chunk, "")) for chunk in chunks]
            if missing := [n for n, each in enumerate(loaded) if each is None]:
                made = self._load_all([chunks[n] for n in missing])
                for n in missing:
                    try:
                        loaded[n] = next(made)
                    except FeedlineError as error:
                        raise RowError(int(pieces[pieces[:, 0] == chunks[n]][0, 1])) from error
                made.close()
            addresses = np.array([each.ctypes.data for each in loaded])  # type: ignore[union-attr]
            _copy_pieces(pieces, np.array(chunks), addresses, out.view(np.uint8), out.itemsize)

    def window(self, tile: int, window: Window) -> Array:
        """The first plane of a layer that has but one."""
        layer = self.layers[tile]
        assert layer
        out = np.empty((1, 1, window.height, window.width), layer.dtype)
        try:
            self.crop(np.array([tile]), np.array([window.row_off]), np.array([window.col_off]), out)
        except RowError as error:
            raise error.__cause__ or error from None
        return out[0, 0]

    def decode_whole(self, tile: int) -> None:
        for chunk in range(self._firsts[tile], self._firsts[tile + 1]):
            self._load(chunk)

    def _load_all(self, chunks: list[int]) -> Generator[Array, None, None]:
        threads = min(len(chunks), REMOTE_THREADS if self._is_remote else default_threads())
        return in_order(self._load, chunks, threads if threads > 1 else 0)

    def _load(self, chunk: int) -> Array:
        tile = bisect.bisect_right(self._firsts, chunk) - 1
        layer, (height, width, down, across) = self.layers[tile], self._sizes[tile]
        assert layer
        row, column = divmod(chunk - self._firsts[tile], -(-width // across))
        top, left = row * down, column * across
        window = Window(left, top, min(across, width - left), min(down, height - top))
        key = self._keys[chunk] = f"{layer.key} {window.flatten()}"
        make = functools.partial(_write_strips, layer, window)
        return self.cache.get(key, make, layer.nbytes(window.height, window.width))


def _write_strips(layer: Layer, window: Window, file: BinaryIO) -> None:
    pixels = layer.decode(window)
    _, height, width = pixels.shape
    full, rest = divmod(width, STRIP)
    strips = np.zeros((full + bool(rest), height, STRIP), pixels.dtype)
    for plane in pixels:
        strips[:full] = plane[:, : full * STRIP].reshape(height, full, STRIP).swapaxes(0, 1)
        strips[full:, :, :rest] = plane[:, full * STRIP :]
        file.write(strips.data)


@brief_kernel
def _cut_into_pieces(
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
def _copy_pieces(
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
