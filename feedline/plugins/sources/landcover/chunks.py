"""One field of all tiles, decoded into the disk cache a chunk at a time, as patches need it.

A chunk is laid out as planes × strips × rows × 256 columns. A patch then lies in a few long runs of
memory, where plain rows would give it a page each.
"""

import bisect
import contextlib
import functools
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from rasterio.windows import Window

from feedline.core.batch import Array, Indices
from feedline.core.digest import digest
from feedline.core.errors import ChainError, FeedlineError, RowError, UsageError
from feedline.core.runs import run_starts
from feedline.core.runtime.locks import cached_property
from feedline.core.runtime.machine import default_threads
from feedline.core.runtime.parallel import in_order
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import brief_kernel, i64, kernel
from feedline.plugins.sources.landcover.legends import Labelling, Labels
from feedline.plugins.sources.landcover.polygons import Polygons
from feedline.plugins.sources.landcover.rasters import REMOTE_THREADS, Raster
from feedline.plugins.sources.landcover.scenes import Scene, read_labels, warp_shape
from feedline.storage.cache.disk_cache import DiskCache

#: A decoded chunk is kept in strips of this many columns.
_STRIP = 256
_FORMAT = "chunks 2"
_FEWEST_ROWS = 32
# Rounding follows the window, so polygons are always burnt in the same ones.
_BURNT_SIDE = 1024
# Small chunks keep the cost of a patch near that of its own pixels. Large ones are quicker to
# read once they are cached, so they are for local tiles that will all stay in the cache.
_REMOTE_SIDE, _SMALL_SIDE, _LARGE_SIDE = 256, 512, 2048
_LARGEST_TILE = 2**27
# Chunks in use cannot be evicted, so one read holds no more than this part of the cache.
_HELD_SHARE, _MOST_HELD = 16, 1024


@dataclass(frozen=True)
class Layer:
    """One field of one tile."""

    scene: Scene
    planes: int
    dtype: np.dtype[Any]

    def _recipe(self) -> str:
        raise NotImplementedError

    def decode(self, window: Window) -> Array:
        """Planes × rows × columns."""
        raise NotImplementedError

    def chunk_shape(self, side: int) -> tuple[int, int]:
        """About as large as a square of this side."""
        raise NotImplementedError

    @property
    def is_remote(self) -> bool:
        raise NotImplementedError

    @cached_property
    def key(self) -> str:
        return digest(_FORMAT, type(self).__name__, str(self.dtype), self._recipe())

    def nbytes(self, height: int, width: int) -> int:
        strips = -(-width // _STRIP)
        return self.planes * strips * height * _STRIP * self.dtype.itemsize


def _of_whole_blocks(raster: Raster, side: int) -> tuple[int, int]:
    """So that no block is decoded twice. In a file without tiles, blocks are as wide as it is."""
    block_height, block_width = raster.block_shape
    width = min(max(side // block_width, 1) * block_width, raster.shape[1])
    height = max(side**2 // max(width, side), _FEWEST_ROWS)
    if block_height > 4 * height:  # It may be the whole file, and a chunk must fit the cache.
        return height, width
    return max(height // block_height, 1) * block_height, width


@dataclass(frozen=True)
class ImageLayer(Layer):
    bands: Sequence[int]

    def _recipe(self) -> str:
        files = [(raster.version, raster.nodata) for raster in self.scene.rasters]
        return f"{files} {list(self.bands)} {self.scene.scaling}"

    def decode(self, window: Window) -> Array:
        return self.scene.read(self.bands, window)

    def chunk_shape(self, side: int) -> tuple[int, int]:
        return _of_whole_blocks(self.scene.grid, side)

    @property
    def is_remote(self) -> bool:
        return any(raster.is_remote for raster in self.scene.rasters)


class ValidLayer(ImageLayer):
    def decode(self, window: Window) -> Array:
        return self.scene.valid(self.bands, window).view(np.uint8)


@dataclass(frozen=True)
class LabelLayer(Layer):
    labels: Labels
    labelling: Labelling

    def _recipe(self) -> str:
        image, labels = self.scene.grid, self.labels
        stamp = labels.content if isinstance(labels, Polygons) else labels.version
        grid = image.shape, image.crs, image.transform
        checks = self.labelling.nodata_is_declared, self.labelling.disputed_code(labels)
        return f"{stamp} {grid} {self.labelling.remap} {self.labelling.nodata} {checks}"

    def decode(self, window: Window) -> Array:
        image, labels, remap = self.scene.grid, self.labels, self.labelling.remap
        if isinstance(labels, Polygons):
            codes, missing = labels.burn(image, window)
        else:
            codes, missing = read_labels(labels, image, window)
        present = ~missing if missing.any() else slice(None)
        values = np.full(codes.shape, self.labelling.nodata, self.dtype)
        codes = codes[present]
        self._check(codes)
        values[present] = remap.apply(codes, labels.path) if remap else codes
        if not self.labelling.nodata_is_declared and missing.any() and not values[present].all():
            raise ChainError(
                f"{labels.path} has the class 0, and leaves pixels without a label, which would be "
                "0 too. Give those a value, as in nodata=255, or nodata=0 if 0 is no class."
            )
        return values[None]

    def _check(self, codes: Array) -> None:
        path, disputed = self.labels.path, self.labelling.disputed_code(self.labels)
        if disputed is not None and (codes == disputed).any():
            raise ChainError(
                f"{path} holds the value {disputed}, by which another label file marks no data. "
                f"Give no data a value that is free, as in nodata=-1, or nodata={disputed} if it "
                "is no data here too. For coarse labels, that is coarse_nodata=."
            )
        if codes.dtype.kind != "f" or self.dtype.kind == "f" or not codes.size:
            return
        if (codes != np.rint(codes)).any():
            raise UsageError(f"{path} holds fractions, not class codes. Round it.")
        for code in () if self.labelling.remap else (float(codes.min()), float(codes.max())):
            if not np.iinfo(self.dtype).min <= code <= np.iinfo(self.dtype).max:
                raise UsageError(
                    f"{path} holds {code:g}, which is too large for a class. If it means no data, "
                    "declare that in the file, as with gdal_edit -a_nodata."
                )

    def chunk_shape(self, side: int) -> tuple[int, int]:
        if isinstance(self.labels, Polygons):
            return _BURNT_SIDE, _BURNT_SIDE
        if self.labels.lies_on(self.scene.grid):
            return _of_whole_blocks(self.labels, side)
        height, width = warp_shape(self.scene.grid)
        return height * max(side**2 // (height * width), 1), width

    @property
    def is_remote(self) -> bool:
        return isinstance(self.labels, Raster) and self.labels.is_remote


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
            # Either list keeps its chunks mapped.
            if held := self.cache.all_held([*map(self._keys.get, chunks)]):
                addresses = [each.address for each in held]
            else:
                loaded = self._loaded(chunks, pieces)
                addresses = [each.ctypes.data for each in loaded]
            places = np.array(chunks), np.array(addresses)
            _copy_pieces(pieces, *places, out.view(np.uint8), out.itemsize)

    def _loaded(self, chunks: list[int], pieces: Array) -> list[Array]:
        loaded: list[Any] = [self.cache.held(self._keys.get(chunk, "")) for chunk in chunks]
        missing = [n for n, each in enumerate(loaded) if each is None]
        with contextlib.closing(self._load_all([chunks[n] for n in missing])) as made:
            for n in missing:
                try:
                    loaded[n] = next(made)
                except FeedlineError as error:
                    raise RowError(int(pieces[pieces[:, 0] == chunks[n]][0, 1])) from error
        return loaded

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
    full, rest = divmod(width, _STRIP)
    strips = np.zeros((full + bool(rest), height, _STRIP), pixels.dtype)
    for plane in pixels:
        strips[:full] = plane[:, : full * _STRIP].reshape(height, full, _STRIP).swapaxes(0, 1)
        strips[full:, :, :rest] = plane[:, full * _STRIP :]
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
                strips = -(-min(chunk_width, layer_width - across * chunk_width) // _STRIP)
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
    strip_bytes = _STRIP * itemsize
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
