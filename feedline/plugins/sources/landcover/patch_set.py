"""The patches of some opened tiles: reading them, and their columns."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.core.batch import Array, Batch, Indices, Keys
from feedline.core.digest import derive_key
from feedline.core.errors import UsageError
from feedline.core.runs import run_starts
from feedline.core.runtime import buffers
from feedline.core.runtime.locks import cached_property
from feedline.kernels.random import row_keys
from feedline.plugins.sources.base import Wanted, those_wanted, value_shares
from feedline.plugins.sources.landcover.chunks import Chunks
from feedline.plugins.sources.landcover.counting import Survey
from feedline.plugins.sources.landcover.grid import Grid, Kept, Squares
from feedline.plugins.sources.landcover.layers import ValidLayer
from feedline.plugins.sources.landcover.legends import Labelling, legend
from feedline.plugins.sources.landcover.polygons import Polygons
from feedline.plugins.sources.landcover.regions import Region
from feedline.plugins.sources.landcover.tiles import Tile, TileOpener, all_fit
from feedline.storage.blocks import BlockStore
from feedline.storage.cache.disk_cache import DiskCache

TOO_MANY_PATCHES = "Use a coarser grid of larger patches, then apply('random_crop')."
#: The columns with an entry for each value of a label field.
CLASS_COLUMNS = {"mask": ["classes", "shares"], "coarse": ["coarse_classes", "coarse_shares"]}
_MOST_CELLS = 2**26
_PLACES = ("tile", "row", "col")


class PatchSet:
    def __init__(
        self,
        tiles: list[Tile],
        labellings: dict[str, Labelling],
        cache: DiskCache,
        grid: Grid,
        region: Region | None,
        min_valid: float,
    ) -> None:
        self.tiles, self._labellings, self._cache, self._grid = tiles, labellings, cache, grid
        fit = all_fit(tiles, cache)
        self._chunks = {"image": Chunks(cache, [tile.image for tile in tiles], fit)}
        for field in labellings:
            self._chunks[field] = Chunks(cache, [tile.labels.get(field) for tile in tiles], fit)
        self._squares = Squares(grid, [tile.grid.shape for tile in tiles])
        self._survey = Survey([tile.grid for tile in tiles], grid, region, cache.sibling("indexes"))
        firsts = self._squares.tile_starts
        self._runs = [np.array([[0, count]]) for count in np.diff(firsts)]
        if min_valid or region:
            valid = [ValidLayer(t.image.scene, 1, np.dtype("u1"), t.image.bands) for t in tiles]
            chunks = Chunks(cache, valid, fit) if min_valid else None
            self._runs = self._survey.kept_runs(chunks, min_valid)
        shifted = (
            np.add(runs, (first, 0)) for runs, first in zip(self._runs, firsts, strict=False)
        )
        self._kept = Kept(np.vstack([*shifted]))
        self.size = self._kept.count
        #: How many patches each square has.
        self.blocks = np.diff(self._kept.before(self._squares.starts))
        self.fields = ["image", *labellings, *_PLACES]
        self.extra_columns = [
            *([*CLASS_COLUMNS["mask"], "labelled"] if "mask" in labellings else []),
            *(CLASS_COLUMNS["coarse"] if "coarse" in labellings else []),
        ]
        self._columns: dict[str, Array] = {}

    def store(self) -> BlockStore:
        squares, capacity = self._squares, self._cache.capacity
        pixel_bytes = np.array([tile.nbytes / math.prod(tile.grid.shape) for tile in self.tiles])
        sizes = np.rint(pixel_bytes[squares.tiles] * squares.heights * squares.widths).astype(int)
        # No order keeps a square in a cache that is too small for it. It is read by the chunk.
        return BlockStore(
            np.where((self.blocks > 0) & (sizes <= capacity), sizes, 0).tolist(), capacity
        )

    def origins(self, indices: Indices) -> Keys:
        return self._square_keys[self._squares.locate(self._kept.numbers(indices))[0]]

    @cached_property
    def _square_keys(self) -> Keys:
        """A split key for each square. It ignores patch and stride, and with ``block`` the date."""
        squares = self._squares
        keys = [int(tile.image.scene.content, 16) for tile in self.tiles]
        if self._grid.block is None:
            return np.array(keys, np.uint64)
        places = (tile.grid.transform for tile in self.tiles)
        keys = [
            derive_key(str(place)) if place else key
            for key, place in zip(keys, places, strict=True)
        ]
        corners = row_keys(0, squares.tops * 2**32 + squares.lefts)
        return np.array(keys, np.uint64)[squares.tiles] ^ corners

    def derivations(self) -> dict[str, tuple[str, Callable[[Array], Any]] | None]:
        """For each extra column, its label field, and what of a patch's labels it follows from."""
        found: dict[str, tuple[str, Callable[[Array], Any]] | None] = {}
        for name in self.extra_columns:
            field = _label_field_of(name)
            labelling = self._labellings[field]
            if name != "labelled":
                found[name] = field, value_shares if name.endswith("shares") else np.unique
            elif labelling.nodata_is_declared:
                found[name] = field, functools.partial(_has_labels, labelling.nodata)
            else:
                found[name] = None
        return found

    def places(self, indices: Indices) -> Batch:
        squares, tops, lefts = self._squares.locate(self._kept.numbers(indices))
        return dict(zip(_PLACES, (self._squares.tiles[squares], tops, lefts), strict=True))

    def read(self, indices: Indices, fields: Wanted) -> Batch:
        places, batch, image = self.places(indices), {}, self.tiles[0].image
        for field in those_wanted(self._chunks, fields):
            chunks, labelling = self._chunks[field], self._labellings.get(field)
            planes, dtype = (1, labelling.dtype) if labelling else (image.planes, image.dtype)
            out = buffers.empty((len(indices), planes, *self._grid.patch), dtype)
            if labelling and not chunks.is_everywhere:
                out[:] = labelling.nodata
            chunks.crop(places["tile"], places["row"], places["col"], out)
            batch[field] = out[:, 0] if labelling else out
        return batch | places

    def column(self, name: str) -> Array:
        if name not in self._columns:
            self._check_fits(name, 1)
            self._columns[name] = self._compute(name)
        return self._columns[name]

    def _compute(self, name: str) -> Array:
        if name in _PLACES:
            return self.places(np.arange(self.size))[name]
        field = _label_field_of(name)
        if name != "labelled":
            return self._by_class(name, field)
        labelling = self._labellings[field]
        has_file = np.array([field in t.labels for t in self.tiles])
        labelled = has_file[self.column("tile")]
        if labelling.nodata_is_declared:
            classes = self.column("classes")
            labelled &= classes[:, np.arange(classes.shape[1]) != labelling.nodata].any(axis=1)
        return labelled

    def _by_class(self, name: str, field: str) -> Array:
        labelling, chunks = self._labellings[field], self._chunks[field]
        has_gaps = any(
            each is None or isinstance(each.labels, Polygons)
            for each in (t.labels.get(field) for t in self.tiles)
        )
        if labelling.nodata < 0 and has_gaps:
            raise UsageError(
                f"no data is {labelling.nodata}, which cannot number a class. Give nodata= a "
                "value such as 255."
            )
        highest = max(labelling.remap.table.values()) if labelling.remap else 1
        self._check_fits(name, highest + 1)
        kept, area = [Kept(runs) for runs in self._runs], math.prod(self._grid.patch)
        found = self._survey.class_counts(chunks, kept, functools.partial(self._check_fits, name))
        nothing = {"values": np.array([labelling.nodata]), "counts": np.array([[area]])}
        counted = [found.get(tile, nothing) for tile in range(len(kept))]
        width = int(max(each["values"].max(initial=highest) for each in counted)) + 1
        self._check_fits(name, width)
        column = np.zeros((self.size, width), np.float32 if name.endswith("shares") else bool)
        starts = run_starts([each.count for each in kept])
        for each, start, stop in zip(counted, starts, starts[1:], strict=False):
            column[start:stop, each["values"]] = each["counts"] / area
        return column

    def _check_fits(self, name: str, width: int) -> None:
        if self.size * width > _MOST_CELLS:
            raise UsageError(
                f"the column {name!r} is too large to hold for {self.size:,} patches. "
                + TOO_MANY_PATCHES
            )


def _label_field_of(column: str) -> str:
    return "coarse" if column in CLASS_COLUMNS["coarse"] else "mask"


def _has_labels(nodata: int, labels: Array) -> bool:
    return bool((labels != nodata).any())


def meta_of(
    tiles: list[Tile], opener: TileOpener, patch: tuple[int, int], schemes: dict[str, str | None]
) -> dict[str, Any]:
    """``schemes`` names the known codes that each label field's files have."""
    meta: dict[str, Any] = {
        "tiles": [tile.meta for tile in tiles],
        "patch": patch,
        "nodata": {field: each.nodata for field, each in opener.labellings.items()},
        "skipped": sorted(opener.skipped),
        "lookups": {"tile": "tiles"},
    }
    by_tile = [[*tile.image.scene.nodata_by_file(tile.image.bands)] for tile in tiles]
    if values := {value for files in by_tile for file in files for value in file["values"]}:
        meta["image_nodata"] = sorted(values)
        if len(tiles[0].image.scene.rasters) > 1 and all(each == by_tile[0] for each in by_tile):
            meta["image_nodata_by_file"] = by_tile[0]
    for field, labelling in opener.labellings.items():
        files = [tile.labels[field].labels for tile in tiles if field in tile.labels]
        entry = legend(files, labelling, opener.names[field], schemes[field])
        if labelling.nodata_is_declared:
            entry["unlabelled"] = labelling.nodata
        if entry:
            meta.setdefault("legends", {})[field] = entry | {"columns": CLASS_COLUMNS[field]}
    if names := opener.names.get("mask"):
        meta["class_to_idx"] = names
    return meta
