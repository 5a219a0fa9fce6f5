"""One field of all tiles, decoded into the disk cache a chunk at a time, as patches need it."""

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
from feedline.plugins.sources.landcover.layers import (
    Layer,
    copy_pieces,
    cut_into_pieces,
    write_strips,
)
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
        pieces = cut_into_pieces(self._table, tiles, tops, lefts, *out.shape[2:])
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
            copy_pieces(pieces, np.array(chunks), addresses, out.view(np.uint8), out.itemsize)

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
        make = functools.partial(_write, layer, window)
        return self.cache.get(key, make, layer.nbytes(window.height, window.width))


def _write(layer: Layer, window: Window, file: BinaryIO) -> None:
    write_strips(file, layer.decode(window))
