"""The layers of each tile, decoded on first use into the disk cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import UsageError
from feedline.core.locks import cached_property
from feedline.plugins.sources.landcover import rasters
from feedline.plugins.sources.landcover.labelling import Labelling
from feedline.plugins.sources.landcover.rasters import Raster
from feedline.plugins.sources.landcover.strips import strip_shape, write_strips
from feedline.storage.disk_cache import DiskCache

_FORMAT = "strips 2"


@dataclass(frozen=True)
class Layer:
    """One field of one tile."""

    cache: DiskCache
    #: The tile's image file, on whose pixels every layer lies.
    imagery: Raster
    planes: int
    dtype: np.dtype[Any]

    def _recipe(self) -> str:
        raise NotImplementedError

    def _rows(self) -> Iterator[Array]:
        raise NotImplementedError

    @cached_property
    def key(self) -> str:
        return f"{_FORMAT} {self.dtype} {self._recipe()}"

    @cached_property
    def nbytes(self) -> int:
        return math.prod(strip_shape(self.planes, *self.imagery.shape)) * self.dtype.itemsize

    def load(self) -> Array:
        height, width = self.imagery.shape

        def make(file: BinaryIO) -> None:
            write_strips(file, self._rows(), height)

        data = self.cache.get(self.key, make, self.nbytes)
        return data.view(self.dtype).reshape(strip_shape(self.planes, height, width))


@dataclass(frozen=True)
class ImageLayer(Layer):
    bands: Sequence[int]

    def _recipe(self) -> str:
        return f"{type(self).__name__} {self.imagery.stamp} {list(self.bands)}"

    def _rows(self) -> Iterator[Array]:
        return rasters.image_rows(self.imagery, self.bands)


class ValidLayer(ImageLayer):
    def _recipe(self) -> str:
        return f"{super()._recipe()} {self.imagery.nodata}"

    def _rows(self) -> Iterator[Array]:
        return rasters.valid_rows(self.imagery, self.bands)


@dataclass(frozen=True)
class LabelLayer(Layer):
    labels: Raster
    labelling: Labelling

    def _recipe(self) -> str:
        grid = self.imagery.shape, self.imagery.crs, self.imagery.transform
        return f"{self.labels.stamp} {grid} {self.labelling.remap} {self.labelling.nodata}"

    def _rows(self) -> Iterator[Array]:
        remap = self.labelling.remap
        for codes, missing in rasters.label_rows(self.labels, self.imagery):
            present = ~missing if missing.any() else slice(None)
            values = np.full(codes.shape, self.labelling.nodata, self.dtype)
            codes = codes[present]
            if codes.dtype.kind == "f" and (codes != np.rint(codes)).any():
                raise UsageError(f"{self.labels.path} holds fractions, not class codes. Round it.")
            values[present] = remap.apply(codes, self.labels.path) if remap else codes
            yield values[None]
