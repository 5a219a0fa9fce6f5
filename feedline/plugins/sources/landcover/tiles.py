"""The tiles of a source, less those that cannot be used."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from feedline.core.errors import UsageError, listing, warn
from feedline.core.runtime.machine import default_threads
from feedline.core.runtime.parallel import for_each
from feedline.plugins.sources.landcover import ground
from feedline.plugins.sources.landcover.chunks import Chunks
from feedline.plugins.sources.landcover.codes import Remap
from feedline.plugins.sources.landcover.layers import ImageLayer, LabelLayer, Layer
from feedline.plugins.sources.landcover.layout import LABEL_FIELDS, Headers, Inspector, TileFiles
from feedline.plugins.sources.landcover.legends import Labelling, Labels, text_classes
from feedline.plugins.sources.landcover.places import Place, Remote
from feedline.plugins.sources.landcover.polygons import Polygons
from feedline.plugins.sources.landcover.rasters import REMOTE_THREADS, Raster
from feedline.storage.cache.disk_cache import DiskCache

Result = TypeVar("Result")


@dataclass(frozen=True)
class Tile:
    name: str
    image: ImageLayer
    #: Only the label fields for which it has a file.
    labels: dict[str, LabelLayer]

    @property
    def grid(self) -> Raster:
        return self.image.scene.grid

    @property
    def layers(self) -> list[Layer]:
        return [*self.labels.values(), self.image]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes(*self.grid.shape) for layer in self.layers)

    @property
    def content(self) -> str:
        labels = [(field, layer.labels.content) for field, layer in self.labels.items()]
        return f"{self.image.scene.content} {labels}"

    @property
    def others_content(self) -> str:
        """Digests of side files, such as a VRT's sources. They are not in the fingerprint."""
        scene = self.image.scene
        files = *scene.rasters, *(layer.labels for layer in self.labels.values())
        return "".join(f.others_content for f in files if isinstance(f, Raster)) + scene.scaling

    @property
    def meta(self) -> dict[str, Any]:
        """Enough to put a patch back on the map."""
        place = {key: getattr(self.grid, key) for key in ("shape", "crs", "transform")}
        return {"name": self.name, **place}


def all_fit(tiles: Sequence[Tile], cache: DiskCache) -> bool:
    return sum(tile.nbytes for tile in tiles) <= cache.capacity


@dataclass(frozen=True)
class LabelChoices:
    remap: Remap | None
    nodata: int | None
    names: dict[str, int] | None


class TileOpener:
    def __init__(self, cache: DiskCache, inspector: Inspector, skip: bool) -> None:
        self._cache, self._inspector, self._skip = cache, inspector, skip
        #: Why each tile that was left out could not be used.
        self.skipped: dict[str, str] = {}
        self.labellings: dict[str, Labelling] = {}
        #: For each label field, the names that the user or the polygons give to its values.
        self.names: dict[str, dict[str, int] | None] = {}

    def open(
        self, files: list[TileFiles], bands: Sequence[int] | None, choices: dict[str, LabelChoices]
    ) -> list[Tile]:
        headers = self._agreeing(self._inspect(files))
        first = headers[0].scene
        chosen = list(range(first.bands) if bands is None else bands)
        if not chosen or not all(0 <= band < first.bands for band in chosen):
            raise UsageError(
                f"bands={chosen} cannot be read from {listing(r.path for r in first.rasters)}: the "
                f"bands count from 0 to {first.bands - 1}."
            )
        if first.scaled and not any(each.scene.scaling for each in headers):
            raise UsageError(
                f"scaled=True has nothing to apply: {first.grid.path} declares no scale or offset. "
                "Leave it out, and scale with apply('normalize', mean=..., std=...)."
            )
        if first.scaled and (plain := [r.path for each in headers for r in each.scene.unscaled]):
            warn(
                f"scaled=True leaves the values of {listing(plain)} as they are stored, since only "
                "the other files declare a scale or offset."
            )
        ground.warn_of_same_ground([each.scene.grid for each in headers], first.bands)
        for field in LABEL_FIELDS:
            own = [each for each in headers if field in each.labels]
            # Tiles with coarse labels alone get a mask of no data.
            if own or (field == "mask" and headers[0].labels):
                self._settle(field, own, choices[field])
        tiles = [self._tile(each, chosen) for each in headers]
        if self._skip:
            tiles = self._those_that_decode(tiles)
        if self.skipped:
            told = listing(f"{name} ({why})" for name, why in sorted(self.skipped.items()))
            warn(f"Left out {len(self.skipped)} of {len(files)} tiles: {told}")
        return tiles

    @contextlib.contextmanager
    def _skipping_if_bad(self, name: str) -> Iterator[None]:
        """With on_error="skip", a UsageError ends the block and records the tile as skipped."""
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

    def _inspect(self, files: list[TileFiles]) -> list[Headers]:
        uses = collections.Counter(p for each in files for p in (each.mask, each.coarse) if p)
        # Leaving tiles out is no remedy for a file that all of them need.
        opened = {p: self._inspector.labels(p) for p in uses if uses[p] >= len(files)}
        shared = {place for place, count in uses.items() if count > 1}

        def labels_in(place: Place) -> Labels:
            return opened.get(place) or opened.setdefault(place, self._inspector.labels(place))

        def headers_of(tile: TileFiles) -> Headers | None:
            places = {field: place for field in LABEL_FIELDS if (place := getattr(tile, field))}
            with self._skipping_if_bad(tile.name):
                if not tile.images:
                    raise UsageError(f"{tile.mask or tile.coarse} has no image beside it.")
                if uses and not places:
                    raise UsageError(f"{tile.images[0]} has no labels, though other tiles have.")
                labels = {field: labels_in(place) for field, place in places.items()}
                return self._inspector.headers(tile, labels, shared)
            return None

        is_remote = any(isinstance(place, Remote) for each in files for place in each.images)
        threads = REMOTE_THREADS if is_remote else default_threads()
        return self._those_left(for_each("Opening tiles", headers_of, files, threads))

    def _agreeing(self, headers: list[Headers]) -> list[Headers]:
        """The tiles with the commonest number of bands and dtype."""
        kinds = [f"{each.scene.bands} bands of {each.scene.dtype}" for each in headers]
        usual = collections.Counter(kinds).most_common(1)[0][0]
        for each, kind in zip(headers, kinds, strict=True):
            with self._skipping_if_bad(each.name):
                if kind != usual:
                    other = headers[kinds.index(usual)].scene.grid.path
                    raise UsageError(f"{each.scene.grid.path} has {kind}, but {other} has {usual}.")
        return [each for each, kind in zip(headers, kinds, strict=True) if kind == usual]

    def _settle(self, field: str, headers: list[Headers], choices: LabelChoices) -> None:
        """Gives text classes their numbers, and finds what the field's files have in common."""
        users = collections.defaultdict(list)
        for each in headers:
            if isinstance(polygons := each.labels[field], Polygons):
                users[polygons].append(each)
        names = text_classes([*users], choices.names, choices.remap, choices.nodata)
        for polygons, own in users.items():
            reached = [len(polygons.near(each.scene.grid)) for each in own]
            if len(polygons.shapes) and not any(reached):
                raise polygons.missed(own[0].scene.grid)
            numbered = polygons.numbered(names or {})
            for each in own:
                each.labels[field] = numbered
        files = [each.labels[field] for each in headers]
        self.names[field] = names
        self.labellings[field] = Labelling.of(files, choices.remap, choices.nodata)

    def _tile(self, headers: Headers, bands: list[int]) -> Tile:
        scene, labellings = headers.scene, self.labellings
        labels = {
            field: LabelLayer(scene, 1, labellings[field].dtype, file, labellings[field])
            for field, file in headers.labels.items()
        }
        return Tile(headers.name, ImageLayer(scene, len(bands), scene.dtype, bands), labels)

    def _those_that_decode(self, tiles: list[Tile]) -> list[Tile]:
        """Some faults show only on decoding. An empty cache entry records each sound layer."""
        cache, fit = self._cache, all_fit(tiles, self._cache)

        def decoded(tile: Tile) -> Tile | None:
            with self._skipping_if_bad(tile.name):
                for layer in tile.layers:
                    chunks = Chunks(cache, [layer], fit)
                    cache.get(f"sound {layer.key}", lambda _, own=chunks: own.decode_whole(0))  # type: ignore[misc]
                return tile
            return None

        return self._those_left(for_each("Checking tiles", decoded, tiles))
