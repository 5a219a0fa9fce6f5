"""The patches of some opened tiles: reading them, and their columns."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.core import buffers
from feedline.core.batch import Array, Batch, Indices
from feedline.core.errors import FeedlineError, RowError, UsageError
from feedline.core.parallel import for_each
from feedline.plugins.sources.base import Wanted, those_wanted
from feedline.plugins.sources.landcover import patches, strips
from feedline.plugins.sources.landcover.labelling import Labelling
from feedline.plugins.sources.landcover.layers import Layer
from feedline.plugins.sources.landcover.patches import Grid, PatchIndex
from feedline.plugins.sources.landcover.tiles import Tile

TOO_MANY_PATCHES = "Use a coarser grid of larger patches, then apply('random_crop')."
_MOST_CELLS = 2**26
_PLACES = ("tile", "row", "col")


class PatchSet:
    def __init__(
        self, tiles: list[Tile], labellings: dict[str, Labelling], grid: Grid, min_valid: float
    ) -> None:
        self.tiles, self._labellings, self._grid = tiles, labellings, grid
        self._shapes = np.array([tile.imagery.shape for tile in tiles])
        runs = [np.array([[0, count]]) for count in grid.counts(self._shapes).prod(axis=1)]
        if min_valid:
            images = [tile.image for tile in tiles]
            runs = for_each(
                "Finding valid patches", lambda i: patches.valid_runs(i, grid, min_valid), images
            )
        self.index = PatchIndex(runs)
        self.size = int(self.index.blocks.sum())
        self.fields = ["image", *labellings, *_PLACES]
        self.extra_columns = [
            *(["classes", "shares", "labelled"] if "mask" in labellings else []),
            *(["coarse_classes", "coarse_shares"] if "coarse" in labellings else []),
        ]
        self._columns: dict[str, Array] = {}

    def derivations(self) -> dict[str, tuple[str, Callable[[Array], Any]] | None]:
        """For each extra column, its label field, and what of a patch's labels it follows from."""
        found: dict[str, tuple[str, Callable[[Array], Any]] | None] = {}
        for name in self.extra_columns:
            field = "coarse" if name.startswith("coarse_") else "mask"
            labelling = self._labellings[field]
            if name != "labelled":
                found[name] = field, _shares if name.endswith("shares") else np.unique
            elif labelling.nodata_is_declared:
                found[name] = field, functools.partial(_has_labels, labelling.nodata)
            else:
                found[name] = None
        return found

    def places(self, indices: Indices) -> Batch:
        tiles, numbers = self.index.locate(indices)
        corners = self._grid.corners(self._shapes[tiles], numbers)
        return dict(zip(_PLACES, (tiles, *corners), strict=True))

    def read(self, indices: Indices, fields: Wanted) -> Batch:
        places, batch = self.places(indices), {}
        numbers, which = np.unique(places["tile"], return_inverse=True)
        tiles = [self.tiles[number] for number in numbers.tolist()]
        for field in those_wanted(("image", *self._labellings), fields):
            layers = [tile.image if field == "image" else tile.labels.get(field) for tile in tiles]
            loaded = [_load(layer, which, place) for place, layer in enumerate(layers)]
            like = self._labellings.get(field) or tiles[0].image
            planes = tiles[0].image.planes if field == "image" else 1
            out = buffers.empty((len(indices), planes, *self._grid.patch), like.dtype)
            if not all(layers):
                out[:] = self._labellings[field].nodata
            strips.crop(loaded, which, places["row"], places["col"], out)
            batch[field] = out if field == "image" else out[:, 0]
        return batch | places

    def column(self, name: str) -> Array:
        if name not in self._columns:
            self._check_fits(name, 1)
            self._columns[name] = self._compute(name)
        return self._columns[name]

    def _compute(self, name: str) -> Array:
        if name in _PLACES:
            return self.places(np.arange(self.size))[name]
        field = "coarse" if name.startswith("coarse_") else "mask"
        if name != "labelled":
            return self._by_class(name, field)
        labelling = self._labellings[field]
        has_file = np.array([field in t.labels for t in self.tiles])
        labelled = np.repeat(has_file, self.index.blocks)
        if labelling.nodata_is_declared:
            classes = self.column("classes")
            labelled &= classes[:, np.arange(classes.shape[1]) != labelling.nodata].any(axis=1)
        return labelled

    def _by_class(self, name: str, field: str) -> Array:
        labelling = self._labellings[field]
        area = math.prod(self._grid.patch)
        layers = [tile.labels.get(field) for tile in self.tiles]
        if labelling.nodata < 0 and not all(layers):
            raise UsageError(
                f"no data is {labelling.nodata}, which cannot number a class. Give nodata=."
            )
        highest = max(labelling.remap.table.values()) if labelling.remap else 1
        self._check_fits(name, highest + 1)
        nothing = np.array([labelling.nodata])
        values = for_each(
            "Finding classes", lambda x: patches.values_in(x) if x else nothing, layers
        )
        width = int(max(highest, *(each[-1] for each in values))) + 1
        self._check_fits(name, width)
        column = np.zeros((self.size, width), np.float32 if name.endswith("shares") else bool)
        stops = np.cumsum(self.index.blocks)

        def fill(tile: int) -> None:
            rows = np.arange(stops[tile] - self.index.blocks[tile], stops[tile])
            layer = layers[tile]
            counts = np.array([[area]])
            if layer:
                every_patch = patches.pixel_counts(layer, values[tile], self._grid)
                counts = every_patch[self.index.locate(rows)[1]]
            column[rows[:, None], values[tile]] = counts / area

        for_each("Counting pixels", fill, range(len(layers)))
        return column

    def _check_fits(self, name: str, width: int) -> None:
        if self.size * width > _MOST_CELLS:
            raise UsageError(
                f"the column {name!r} is too large to hold for {self.size:,} patches. "
                + TOO_MANY_PATCHES
            )


def _shares(labels: Array) -> tuple[Array, Array]:
    values, counts = np.unique(labels, return_counts=True)
    return values, counts / labels.size


def _has_labels(nodata: int, labels: Array) -> bool:
    return bool((labels != nodata).any())


def _load(layer: Layer | None, which: Indices, place: int) -> Array | None:
    try:
        return layer.load() if layer else None
    except FeedlineError as error:
        raise RowError(int((which == place).argmax())) from error
