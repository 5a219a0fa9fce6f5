"""What each field of a tile is decoded from, and the shape of the chunks in which that is done."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.digest import digest
from feedline.core.errors import UsageError
from feedline.core.runtime.locks import cached_property
from feedline.plugins.sources.landcover.legends import Labelling, Labels
from feedline.plugins.sources.landcover.polygons import Polygons
from feedline.plugins.sources.landcover.rasters import Raster
from feedline.plugins.sources.landcover.scenes import Scene, read_labels, warp_shape

#: A decoded chunk is kept in strips of this many columns.
STRIP = 256
_FORMAT = "chunks 1"
_FEWEST_ROWS = 32
# Rounding follows the window, so polygons are always burnt in the same ones.
_BURNT_SIDE = 1024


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
        strips = -(-width // STRIP)
        return self.planes * strips * height * STRIP * self.dtype.itemsize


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
        files = [(raster.stamp, raster.nodata) for raster in self.scene.rasters]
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
        stamp = labels.content if isinstance(labels, Polygons) else labels.stamp
        grid = image.shape, image.crs, image.transform
        return f"{stamp} {grid} {self.labelling.remap} {self.labelling.nodata}"

    def decode(self, window: Window) -> Array:
        image, labels, remap = self.scene.grid, self.labels, self.labelling.remap
        if isinstance(labels, Polygons):
            codes, missing = labels.burn(image, window)
        else:
            codes, missing = read_labels(labels, image, window)
        present = ~missing if missing.any() else slice(None)
        values = np.full(codes.shape, self.labelling.nodata, self.dtype)
        codes = codes[present]
        if codes.dtype.kind == "f" and (codes != np.rint(codes)).any():
            raise UsageError(f"{labels.path} holds fractions, not class codes. Round it.")
        values[present] = remap.apply(codes, labels.path) if remap else codes
        return values[None]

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
