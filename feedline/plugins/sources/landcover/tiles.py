"""Opening and checking the tiles of a source."""

import collections
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from feedline.core.errors import UsageError, listing
from feedline.core.parallel import for_each
from feedline.plugins.sources.landcover import rasters
from feedline.plugins.sources.landcover.codes import Remap
from feedline.plugins.sources.landcover.labelling import Labelling
from feedline.plugins.sources.landcover.layers import ImageLayer, LabelLayer
from feedline.plugins.sources.landcover.layout import TileFiles
from feedline.plugins.sources.landcover.rasters import Raster
from feedline.storage.disk_cache import DiskCache

Result = TypeVar("Result")
_LABEL_FIELDS = ("mask", "coarse")


@dataclass(frozen=True)
class Tile:
    name: str
    image: ImageLayer
    #: Only the label fields for which it has a file.
    labels: dict[str, LabelLayer]

    @property
    def imagery(self) -> Raster:
        return self.image.imagery

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in (self.image, *self.labels.values()))

    @property
    def content(self) -> str:
        labels = [(field, layer.labels.content) for field, layer in self.labels.items()]
        return f"{self.imagery.content} {labels}"

    @property
    def others_content(self) -> str:
        """Of the files that are read beside the named ones, which decides no order."""
        rasters = [self.imagery, *(layer.labels for layer in self.labels.values())]
        return "".join(each.others_content for each in rasters)

    @property
    def meta(self) -> dict[str, Any]:
        """Enough to put a patch back on the map."""
        place = {key: getattr(self.imagery, key) for key in ("shape", "crs", "transform")}
        return {"name": self.name, **place}


@dataclass(frozen=True)
class _Headers:
    name: str
    image: Raster
    labels: dict[str, Raster]


class TileOpener:
    def __init__(
        self, cache: DiskCache, patch: tuple[int, int], skip: bool, image_nodata: float | None
    ) -> None:
        self._cache, self._patch, self._skip = cache, patch, skip
        self._image_nodata = image_nodata
        #: Why each tile that was left out could not be used.
        self.skipped: dict[str, str] = {}
        self.labellings: dict[str, Labelling] = {}

    def open(
        self,
        files: list[TileFiles],
        bands: Sequence[int] | None,
        remaps: dict[str, Remap | None],
        nodata: dict[str, int | None],
    ) -> list[Tile]:
        headers = self._agreeing(self._inspect(files))
        first = headers[0].image
        chosen = list(range(first.bands) if bands is None else bands)
        if not chosen or not all(0 <= band < first.bands for band in chosen):
            raise UsageError(
                f"bands={chosen} cannot be read from {first.path}: its bands count from 0 to "
                f"{first.bands - 1}."
            )
        for field in _LABEL_FIELDS:
            own = [each.labels[field] for each in headers if field in each.labels]
            # Tiles with coarse labels alone get a mask of no data.
            if own or (field == "mask" and headers[0].labels):
                self.labellings[field] = Labelling.of(own, remaps[field], nodata[field])
        tiles = [self._tile(each, chosen) for each in headers]
        if self._skip:
            tiles = self._those_left(for_each("Checking tiles", self._decoded, tiles))
        if self.skipped:
            told = listing(f"{name} ({why})" for name, why in sorted(self.skipped.items()))
            warnings.warn(
                f"Left out {len(self.skipped)} of {len(files)} tiles: {told}", stacklevel=5
            )
        return tiles

    @contextlib.contextmanager
    def _judging(self, name: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            if not self._skip:
                raise UsageError(f"{error} on_error='skip' leaves such tiles out.") from error
            self.skipped[name] = str(error)

    def _those_left(self, results: list[Result | None]) -> list[Result]:
        if left := [each for each in results if each is not None]:
            return left
        raise UsageError(f"no tile can be used. The first: {min(self.skipped.items())[1]}")

    def _inspect(self, files: list[TileFiles]) -> list[_Headers]:
        inspect = functools.cache(rasters.inspect)
        any_labels = any(each.mask or each.coarse for each in files)
        uses = collections.Counter(path for each in files for path in (each.mask, each.coarse))

        def headers_of(tile: TileFiles) -> _Headers | None:
            paths: dict[str, Path] = {f: path for f in _LABEL_FIELDS if (path := getattr(tile, f))}
            with self._judging(tile.name):
                if tile.image is None:
                    raise UsageError(f"{tile.mask or tile.coarse} has no image beside it.")
                if any_labels and not paths:
                    raise UsageError(f"{tile.image} has no labels, though other tiles have.")
                image = self._with_nodata(inspect(tile.image))
                if image.shape[0] < self._patch[0] or image.shape[1] < self._patch[1]:
                    raise UsageError(
                        f"{tile.image} is {image.shape}, smaller than a patch of {self._patch}. "
                        "Lower patch."
                    )
                labels = {field: inspect(path) for field, path in paths.items()}
                for each in labels.values():
                    rasters.check_labels(each, image)
                    if uses[each.path] > 1 and not (each.transform and image.transform):
                        raise UsageError(
                            f"{each.path} is given for several images, which takes georeferencing."
                        )
                return _Headers(tile.name, image, labels)
            return None

        return self._those_left(for_each("Opening tiles", headers_of, files))

    def _with_nodata(self, image: Raster) -> Raster:
        if (given := self._image_nodata) is None:
            return image
        if (dtype := np.dtype(image.dtype)).kind == "f":
            given = float(dtype.type(given))
        elif not (
            float(given).is_integer() and np.iinfo(dtype).min <= given <= np.iinfo(dtype).max
        ):
            raise UsageError(f"{image.path} is {dtype}, which cannot hold image_nodata={given:g}.")
        return dataclasses.replace(image, nodata=given)

    def _agreeing(self, headers: list[_Headers]) -> list[_Headers]:
        """The tiles with the commonest number of bands and dtype."""
        kinds = [f"{each.image.bands} bands of {each.image.dtype}" for each in headers]
        usual = collections.Counter(kinds).most_common(1)[0][0]
        for each, kind in zip(headers, kinds, strict=True):
            with self._judging(each.name):
                if kind != usual:
                    other = headers[kinds.index(usual)].image.path
                    raise UsageError(f"{each.image.path} has {kind}, but {other} has {usual}.")
        return [each for each, kind in zip(headers, kinds, strict=True) if kind == usual]

    def _tile(self, headers: _Headers, bands: list[int]) -> Tile:
        cache, image, labellings = self._cache, headers.image, self.labellings
        labels = {
            field: LabelLayer(cache, image, 1, labellings[field].dtype, raster, labellings[field])
            for field, raster in headers.labels.items()
        }
        return Tile(
            headers.name, ImageLayer(cache, image, len(bands), np.dtype(image.dtype), bands), labels
        )

    def _decoded(self, tile: Tile) -> Tile | None:
        """Only decoding shows some faults. That it went well is remembered past an eviction."""
        with self._judging(tile.name):
            for layer in (*tile.labels.values(), tile.image):
                self._cache.get(f"sound {layer.key}", lambda _, layer=layer: layer.load())  # type: ignore[misc]
            return tile
        return None
