"""The layers of each tile, decoded on first use into the disk cache."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import UsageError
from feedline.plugins.sources.landcover import rasters
from feedline.plugins.sources.landcover.codes import Remap
from feedline.plugins.sources.landcover.rasters import Raster
from feedline.plugins.sources.landcover.strips import strip_shape, write_strips
from feedline.shards.disk_cache import DiskCache

_FORMAT = "strips 1"


@dataclass(frozen=True)
class Layer:
    """One field of one tile."""

    cache: DiskCache
    image: Raster
    planes: int
    dtype: np.dtype[Any]

    def _recipe(self) -> str:
        raise NotImplementedError

    def _rows(self) -> Iterator[Array]:
        raise NotImplementedError

    @functools.cached_property
    def key(self) -> str:
        return f"{_FORMAT} {self.dtype} {self._recipe()}"

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(strip_shape(self.planes, *self.image.shape)) * self.dtype.itemsize

    def load(self) -> Array:
        height, width = self.image.shape
        data = self.cache.get(
            self.key, lambda f: write_strips(f, self._rows(), height), self.nbytes
        )
        if len(data) != self.nbytes:
            self.cache.discard(self.key)
            data = self.cache.get(self.key, lambda f: write_strips(f, self._rows(), height))
        return data.view(self.dtype).reshape(strip_shape(self.planes, height, width))


@dataclass(frozen=True)
class ImageLayer(Layer):
    bands: Sequence[int]

    def _recipe(self) -> str:
        return f"{type(self).__name__} {self.image.stamp} {list(self.bands)}"

    def _rows(self) -> Iterator[Array]:
        return rasters.image_rows(self.image, self.bands)


class ValidLayer(ImageLayer):
    def _rows(self) -> Iterator[Array]:
        return rasters.valid_rows(self.image, self.bands)


@dataclass(frozen=True)
class Labelling:
    """What the label files of one field have in common."""

    remap: Remap | None
    nodata: int
    #: False if nothing says what no data is, so that 0 may be a class as well.
    nodata_is_declared: bool
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, files: list[Raster], remap: Remap | None, nodata: int | None) -> "Labelling":
        tags = [file.nodata for file in files if file.nodata is not None]
        tag = next((int(each) for each in tags if each.is_integer() and abs(each) < 2**31), None)
        declared = (
            nodata is not None or bool(tags) or not files or bool(remap and remap.knows_nodata)
        )
        unmapped = remap and tag is not None and tag not in remap.table and not remap.knows_nodata
        if nodata is None and remap and unmapped and 0 in remap.table.values():
            raise UsageError(
                f"{next(f.path for f in files if f.nodata == tag)} marks no data as {tag}, which "
                "remap lacks, and 0 is taken by a class. Add it to remap, or give nodata=."
            )
        if nodata is None:
            nodata = (remap.table.get(tag, 0) if remap and tag is not None else tag) or 0
        if remap:
            kinds = [np.min_scalar_type(value) for value in remap.table.values()]
        else:
            kinds = [np.dtype("int32" if "float" in file.dtype else file.dtype) for file in files]
        dtype = np.result_type(*kinds or [np.dtype(np.uint8)])
        if dtype.kind == "f" or not np.iinfo(dtype).min <= nodata <= np.iinfo(dtype).max:
            dtype = np.dtype(np.int64)
        return cls(remap, nodata, declared, dtype)


@dataclass(frozen=True)
class LabelLayer(Layer):
    labels: Raster
    labelling: Labelling

    def _recipe(self) -> str:
        grid = self.image.shape, self.image.crs, self.image.transform
        return f"{self.labels.stamp} {grid} {self.labelling.remap} {self.labelling.nodata}"

    def _rows(self) -> Iterator[Array]:
        remap = self.labelling.remap
        for codes, missing in rasters.label_rows(self.labels, self.image):
            present = ~missing if missing.any() else slice(None)
            values = np.full(codes.shape, self.labelling.nodata, self.dtype)
            codes = codes[present]
            if codes.dtype.kind == "f" and (codes != np.rint(codes)).any():
                raise UsageError(f"{self.labels.path} holds fractions, not class codes. Round it.")
            values[present] = remap.apply(codes, self.labels.path) if remap else codes
            yield values[None]
