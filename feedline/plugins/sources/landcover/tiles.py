"""The tiles of a source, less those that cannot be used: opening them, and cropping them."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from feedline.contract.facts import BY_FIELD
from feedline.core.batch import Batch
from feedline.core.errors import UsageError, listing, warn
from feedline.core.runtime import buffers
from feedline.core.runtime.machine import default_threads
from feedline.core.runtime.parallel import for_each
from feedline.plugins.sources.base import Wanted, those_wanted
from feedline.plugins.sources.landcover import rasters
from feedline.plugins.sources.landcover.chunks import (
    Chunks,
    ImageLayer,
    LabelLayer,
    Layer,
    ValidLayer,
)
from feedline.plugins.sources.landcover.codes import Remap
from feedline.plugins.sources.landcover.layout import TileFiles
from feedline.plugins.sources.landcover.legends import (
    LabelChoices,
    Labelling,
    Labels,
    legend,
    text_classes,
)
from feedline.plugins.sources.landcover.places import Place, Remote, RemoteFiles
from feedline.plugins.sources.landcover.polygons import Polygons, holds_polygons, read_polygons
from feedline.plugins.sources.landcover.rasters import REMOTE_THREADS, Raster
from feedline.plugins.sources.landcover.scenes import Scene, check_labels
from feedline.storage.cache.disk_cache import DiskCache

_LABEL_FIELDS = ("mask", "coarse")
#: For each label field, the columns that have an entry for each of its values.
CLASS_COLUMNS = {"mask": ["classes", "shares"], "coarse": ["coarse_classes", "coarse_shares"]}


@dataclass(frozen=True)
class Tile:
    name: str
    scene: Scene
    #: Only the label fields for which it has a file.
    labels: dict[str, Labels]
    #: For those fields and the image, once it is known what all tiles have in common.
    layers: dict[str, Layer] = dataclasses.field(default_factory=dict)

    @property
    def grid(self) -> Raster:
        return self.scene.grid

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes(*self.grid.shape) for layer in self.layers.values())

    @property
    def content(self) -> str:
        labels = [(field, file.content) for field, file in self.labels.items()]
        return f"{self.scene.content} {labels}"

    @property
    def others_content(self) -> str:
        """Digests of side files, such as a VRT's sources. They are not in the fingerprint."""
        return "".join(file.others_content for file in self.rasters) + self.scene.scaling

    @property
    def rasters(self) -> list[Raster]:
        return [f for f in (*self.scene.rasters, *self.labels.values()) if isinstance(f, Raster)]

    @property
    def meta(self) -> dict[str, Any]:
        """Enough to put a patch back on the map."""
        place = {key: getattr(self.grid, key) for key in ("shape", "crs", "transform")}
        return {"name": self.name, **place}


@dataclass(frozen=True)
class Inspector:
    """Reads the headers of a tile's files, and checks that they go together."""

    remote: RemoteFiles
    patch: tuple[int, int]
    image_nodata: float | None
    scaled: bool
    attribute: str | Literal[False] | None
    layer: str | None
    remaps: dict[str, Remap | None]

    def labels(self, place: Place) -> Labels:
        if not holds_polygons(place):
            labels = rasters.inspect(place, self.remote)
            # A value for no data would apply to each band of a colour by itself.
            return labels if labels.bands == 1 else dataclasses.replace(labels, nodata=None)
        return read_polygons(place, self.attribute, self.layer, "Choose one with layer=.")

    def tile(self, files: TileFiles, labels: dict[str, Labels], shared: set[Place]) -> Tile:
        """``shared`` are the label files that several tiles have."""
        scene = Scene.of([self._image(place) for place in files.images], self.scaled)
        image = scene.grid
        if image.shape[0] < self.patch[0] or image.shape[1] < self.patch[1]:
            raise UsageError(
                f"{image.path} is {image.shape}, smaller than a patch of {self.patch}. Lower patch."
            )
        for field, each in labels.items():
            if isinstance(each, Raster):
                check_labels(
                    each, image, bool((remap := self.remaps[field]) and remap.is_by_colour)
                )
                if each.path in shared and not (each.transform and image.transform):
                    raise UsageError(
                        f"{each.path} is given for several images, which takes georeferencing."
                    )
        return Tile(files.name, scene, labels)

    def _image(self, place: Place) -> Raster:
        if holds_polygons(place):
            raise UsageError(f"{place} holds polygons, not pixels. Give it as masks= or roi=.")
        image = rasters.inspect(place, self.remote)
        if (given := self.image_nodata) is None:
            return image
        if (dtype := np.dtype(image.dtype)).kind == "f":
            given = float(dtype.type(given))
        elif not (
            float(given).is_integer() and np.iinfo(dtype).min <= given <= np.iinfo(dtype).max
        ):
            raise UsageError(f"{image.path} is {dtype}, which cannot hold image_nodata={given:g}.")
        return dataclasses.replace(image, nodata=given)


class TileSet:
    def __init__(
        self,
        files: list[TileFiles],
        inspector: Inspector,
        bands: Sequence[int] | None,
        choices: dict[str, LabelChoices],
        cache: DiskCache,
        skip: bool,
    ) -> None:
        self.cache, self._patch, self._skip = cache, inspector.patch, skip
        #: Why each tile that was left out could not be used.
        self._skipped: dict[str, str] = {}
        self.tiles = self._agreeing(self._inspect(files, inspector))
        self._bands = self._checked_bands(bands)
        self.labellings = {
            field: self._settle(field, choices[field])
            for field in _LABEL_FIELDS
            # Tiles with coarse labels alone get a mask of no data.
            if any(field in t.labels or (field == "mask" and t.labels) for t in self.tiles)
        }
        for tile in self.tiles:
            self._add_layers(tile)
        if skip:
            self.tiles = self._those_that_decode()
        if self._skipped:
            told = listing(f"{name} ({why})" for name, why in sorted(self._skipped.items()))
            warn(f"Left out {len(self._skipped)} of {len(files)} tiles: {told}")
        self.chunks = {
            field: Chunks(cache, [tile.layers.get(field) for tile in self.tiles], self._all_fit())
            for field in ("image", *self.labellings)
        }

    def crop(self, places: Batch, fields: Wanted) -> Batch:
        """The patches that begin at each ``row`` and ``col`` of a ``tile``."""
        batch, image = {}, self.tiles[0].layers["image"]
        for field in those_wanted(self.chunks, fields):
            chunks, labelling = self.chunks[field], self.labellings.get(field)
            planes, dtype = (1, labelling.dtype) if labelling else (image.planes, image.dtype)
            out = buffers.empty((len(places["tile"]), planes, *self._patch), dtype)
            if labelling and not chunks.is_everywhere:
                out[:] = labelling.nodata
            chunks.crop(places["tile"], places["row"], places["col"], out)
            batch[field] = out[:, 0] if labelling else out
        return batch

    def valid_pixels(self) -> Chunks:
        layers = [ValidLayer(tile.scene, 1, np.dtype("u1"), self._bands) for tile in self.tiles]
        return Chunks(self.cache, layers, self._all_fit())

    def meta(self) -> dict[str, Any]:
        tiles = self.tiles
        meta: dict[str, Any] = {
            "tiles": [tile.meta for tile in tiles],
            "patch": self._patch,
            "nodata": {field: each.nodata for field, each in self.labellings.items()},
            "skipped": sorted(self._skipped),
            "lookups": {"tile": "tiles"},
        }
        by_tile = [[*tile.scene.nodata_by_file(self._bands)] for tile in tiles]
        if values := {value for files in by_tile for file in files for value in file["values"]}:
            meta["image_nodata"] = sorted(values)
            if len(tiles[0].scene.rasters) > 1 and all(each == by_tile[0] for each in by_tile):
                meta["image_nodata_by_file"] = by_tile[0]
        if not tiles[0].scene.scaled and len(scales := self._scales()) == 1:
            (pairs,) = scales
            if any(pair != (1, 0) for pair in pairs):
                meta[BY_FIELD] = {"image": {"coding": f"scales and offsets {pairs}"}}
        for field, labelling in self.labellings.items():
            if labelling.dtype.kind == "f":
                continue
            entry = legend([t.labels[field] for t in tiles if field in t.labels], labelling)
            if labelling.nodata_is_declared:
                entry["unlabelled"] = labelling.nodata
            if entry:
                meta.setdefault("legends", {})[field] = entry | {"columns": CLASS_COLUMNS[field]}
            if field == "mask" and labelling.names:
                meta["class_to_idx"] = labelling.names
        return meta

    def _scales(self) -> dict[tuple[tuple[float, float], ...], Tile]:
        """A tile for each set of scales and offsets that the bands declare."""
        return {tuple(t.scene.scales[band] for band in self._bands): t for t in self.tiles[::-1]}

    def refuse_other_scales(self) -> None:
        if len(scales := self._scales()) > 1:
            one, other, *_ = scales.values()
            ours, theirs, *_ = next(
                each for each in zip(*scales, strict=True) if each[0] != each[1]
            )
            raise UsageError(
                f"{one.grid.path} declares the scale and offset {ours}, and {other.grid.path} "
                f"{theirs}, so their stored numbers mean different things. Give scaled=True, or "
                "scaled=False to mix them all the same."
            )

    def _all_fit(self) -> bool:
        return sum(tile.nbytes for tile in self.tiles) <= self.cache.capacity

    @contextlib.contextmanager
    def _skipping_if_bad(self, name: str) -> Iterator[None]:
        """With on_error="skip", a UsageError ends the block and records the tile as skipped."""
        try:
            yield
        except UsageError as error:
            if not self._skip:
                raise UsageError(f"{error} on_error='skip' leaves such tiles out.") from error
            self._skipped[name] = str(error)

    def _those_left(self, results: list[Tile | None]) -> list[Tile]:
        if left := [each for each in results if each is not None]:
            return left
        raise UsageError(f"no tile can be used. The first: {min(self._skipped.items())[1]}")

    def _inspect(self, files: list[TileFiles], inspector: Inspector) -> list[Tile]:
        uses = collections.Counter(p for each in files for p in (each.mask, each.coarse) if p)
        # Leaving tiles out is no remedy for a file that all of them need.
        opened = {p: inspector.labels(p) for p in uses if uses[p] >= len(files)}
        shared = {place for place, count in uses.items() if count > 1}

        def labels_in(place: Place) -> Labels:
            return opened.get(place) or opened.setdefault(place, inspector.labels(place))

        def inspected(tile: TileFiles) -> Tile | None:
            places = {field: place for field in _LABEL_FIELDS if (place := getattr(tile, field))}
            with self._skipping_if_bad(tile.name):
                if not tile.images:
                    raise UsageError(f"{tile.mask or tile.coarse} has no image beside it.")
                if uses and not places:
                    raise UsageError(f"{tile.images[0]} has no labels, though other tiles have.")
                labels = {field: labels_in(place) for field, place in places.items()}
                return inspector.tile(tile, labels, shared)
            return None

        is_remote = any(isinstance(place, Remote) for each in files for place in each.images)
        threads = REMOTE_THREADS if is_remote else default_threads()
        return self._those_left(for_each("Opening tiles", inspected, files, threads))

    def _agreeing(self, tiles: list[Tile]) -> list[Tile]:
        """The tiles with the commonest number of bands and dtype."""
        kinds = [f"{tile.scene.bands} bands of {tile.scene.dtype}" for tile in tiles]
        usual = collections.Counter(kinds).most_common(1)[0][0]
        for tile, kind in zip(tiles, kinds, strict=True):
            with self._skipping_if_bad(tile.name):
                if kind != usual:
                    other = tiles[kinds.index(usual)].grid.path
                    raise UsageError(f"{tile.grid.path} has {kind}, but {other} has {usual}.")
        return [tile for tile, kind in zip(tiles, kinds, strict=True) if kind == usual]

    def _checked_bands(self, given: Sequence[int] | None) -> list[int]:
        """The bands to read, after checking the imagery of all tiles together."""
        scenes, first = [tile.scene for tile in self.tiles], self.tiles[0].scene
        chosen = list(range(first.bands) if given is None else given)
        if not chosen or not all(0 <= band < first.bands for band in chosen):
            raise UsageError(
                f"bands={chosen} cannot be read from {listing(r.path for r in first.rasters)}: the "
                f"bands count from 0 to {first.bands - 1}."
            )
        if first.scaled and not any(scene.scaling for scene in scenes):
            raise UsageError(
                f"scaled=True has nothing to apply: {first.grid.path} declares no scale or offset. "
                "Leave it out, and scale with apply('normalize', mean=..., std=...)."
            )
        if first.scaled and (plain := [r.path for scene in scenes for r in scene.unscaled]):
            warn(
                f"scaled=True leaves the values of {listing(plain)} as they are stored, since only "
                "the other files declare a scale or offset."
            )
        return chosen

    def _settle(self, field: str, choices: LabelChoices) -> Labelling:
        """Gives text classes their numbers, and finds what the field's files have in common."""
        users = collections.defaultdict(list)
        for tile in self.tiles:
            if isinstance(polygons := tile.labels.get(field), Polygons):
                users[polygons].append(tile)
        names = text_classes([*users], choices)
        for polygons, own in users.items():
            reached = [len(polygons.near(tile.grid)) for tile in own]
            if len(polygons.shapes) and not any(reached):
                raise polygons.missed(own[0].grid)
            numbered = polygons.numbered(names or {})
            for tile in own:
                tile.labels[field] = numbered
        files = [tile.labels[field] for tile in self.tiles if field in tile.labels]
        return Labelling.of(files, dataclasses.replace(choices, names=names))

    def _add_layers(self, tile: Tile) -> None:
        scene = tile.scene
        for field, file in tile.labels.items():
            labelling = self.labellings[field]
            tile.layers[field] = LabelLayer(scene, 1, labelling.dtype, file, labelling)
        tile.layers["image"] = ImageLayer(scene, len(self._bands), scene.dtype, self._bands)

    def _those_that_decode(self) -> list[Tile]:
        """Some faults show only on decoding. An empty cache entry records each sound layer."""
        cache, fit = self.cache, self._all_fit()

        def decoded(tile: Tile) -> Tile | None:
            with self._skipping_if_bad(tile.name):
                for layer in tile.layers.values():
                    chunks = Chunks(cache, [layer], fit)
                    cache.get(f"sound {layer.key}", lambda _, own=chunks: own.decode_whole(0))  # type: ignore[misc]
                return tile
            return None

        return self._those_left(for_each("Checking tiles", decoded, self.tiles))
