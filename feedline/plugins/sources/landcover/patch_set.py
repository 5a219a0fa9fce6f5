"""The patches of some opened tiles: which are kept, where they lie, and what they hold."""

import functools
import math
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from feedline.core.batch import Array, Batch, Indices, Keys
from feedline.core.errors import UsageError
from feedline.core.runs import run_starts
from feedline.core.runtime.locks import cached_property
from feedline.core.runtime.machine import default_threads
from feedline.core.runtime.parallel import in_order
from feedline.core.terminal import progress
from feedline.kernels.jit import kernel, u64
from feedline.plugins.sources.base import value_shares
from feedline.plugins.sources.landcover.grid import Grid, Kept, Panel, Squares, joined
from feedline.plugins.sources.landcover.legends import Labels
from feedline.plugins.sources.landcover.origins import origins_of
from feedline.plugins.sources.landcover.regions import Region
from feedline.plugins.sources.landcover.tiles import CLASS_COLUMNS, TileSet
from feedline.storage.blocks import BlockStore
from feedline.storage.cache.disk_cache import read_bundle, write_bundle

TOO_MANY_PATCHES = "Use a coarser grid of larger patches, then apply('random_crop')."
_PLACES = ("tile", "row", "col")
_MOST_CELLS = 2**26
_HIGHEST_CLASS = 2**16 - 1
# A panel's pixels take tens of megabytes.
_MOST_THREADS = 8


class PatchSet:
    def __init__(self, tiles: TileSet, grid: Grid, region: Region | None, min_valid: float) -> None:
        self._tile_set, self.tiles, self.grid, self._region = tiles, tiles.tiles, grid, region
        # Not the chunks' cache, out of which a large tile would push its own results.
        self._results = tiles.cache.sibling("indexes")
        self.squares = Squares(grid, [tile.grid.shape for tile in self.tiles])
        firsts = self.squares.tile_starts
        self._runs = [np.array([[0, count]]) for count in np.diff(firsts)]
        if min_valid or region:
            self._runs = self._kept_runs(min_valid)
        shifted = (
            np.add(runs, (first, 0)) for runs, first in zip(self._runs, firsts, strict=False)
        )
        self._kept = Kept(np.vstack([*shifted]))
        self.size = self._kept.count
        #: How many patches each square has.
        self.blocks = np.diff(self._kept.before(self.squares.starts))
        self.fields = [*tiles.chunks, *_PLACES]
        self._columns: dict[str, Array] = {}

    def _kept_runs(self, least_share: float) -> list[Array]:
        """For each tile, the runs of places that are in the region and valid enough."""
        valid = self._tile_set.valid_pixels() if least_share else None

        def runs_in(tile: int, panel: Panel) -> Array:
            kept = np.ones(panel.shape, bool)
            if self._region:
                kept = self._region.holds(self.tiles[tile].grid, panel)
            if valid and kept.any():
                counts = _counts(valid.window(tile, panel.window), np.arange(2), panel)
                kept &= counts[..., 1] / math.prod(panel.patch) >= least_share
            numbers = panel.numbers()[kept]
            return joined(np.stack([numbers, np.ones_like(numbers)], axis=1))

        def combined(tile: int, runs: list[Array]) -> dict[str, Array]:
            return {"runs": joined(np.vstack([np.empty((0, 2), np.int64), *runs]))}

        layers = valid.layers if valid else [None] * len(self.tiles)
        keys = {n: f"runs {each and each.key} {least_share}" for n, each in enumerate(layers)}
        found = self._survey("Choosing patches", keys, runs_in, combined)
        return [each["runs"] for each in found.values()]

    def places(self, indices: Indices) -> Batch:
        squares, tops, lefts = self.squares.locate(self._kept.numbers(indices))
        return dict(zip(_PLACES, (self.squares.tiles[squares], tops, lefts), strict=True))

    def store(self) -> BlockStore:
        squares, capacity = self.squares, self._tile_set.cache.capacity
        pixel_bytes = np.array([tile.nbytes / math.prod(tile.grid.shape) for tile in self.tiles])
        sizes = np.rint(pixel_bytes[squares.tiles] * squares.heights * squares.widths).astype(int)
        # No order keeps a square in a cache that is too small for it. It is read by the chunk.
        return BlockStore(
            np.where((self.blocks > 0) & (sizes <= capacity), sizes, 0).tolist(), capacity
        )

    def squares_of(self, indices: Indices) -> Indices:
        return self.squares.locate(self._kept.numbers(indices))[0]

    @cached_property
    def square_origins(self) -> Keys:
        return origins_of(self.tiles, self.squares, self.grid.block)

    def derivations(self) -> dict[str, tuple[str, Callable[[Array], Any]] | None]:
        """For each extra column, its label field, and what of a patch's labels it follows from."""
        found: dict[str, tuple[str, Callable[[Array], Any]] | None] = {}
        for field, labelling in self._tile_set.labellings.items():
            if labelling.dtype.kind == "f":  # It holds no classes.
                continue
            classes, shares = CLASS_COLUMNS[field]
            found |= {classes: (field, np.unique), shares: (field, value_shares)}
            if field == "mask":
                has_labels = functools.partial(_has_labels, labelling.nodata)
                found["labelled"] = (field, has_labels) if labelling.nodata_is_declared else None
        return found

    def column(self, name: str) -> Array:
        if name not in self._columns:
            self._check_fits(name, 1)
            self._columns[name] = self._compute(name)
        return self._columns[name]

    def _compute(self, name: str) -> Array:
        if name in _PLACES:
            return self.places(np.arange(self.size))[name]
        if name != "labelled":
            return self._by_class(name, "coarse" if name in CLASS_COLUMNS["coarse"] else "mask")
        labelling = self._tile_set.labellings["mask"]
        has_file = np.array(["mask" in tile.labels for tile in self.tiles])
        labelled = has_file[self.column("tile")]
        if labelling.nodata_is_declared:
            classes = self.column("classes")
            labelled &= classes[:, np.arange(classes.shape[1]) != labelling.nodata].any(axis=1)
        return labelled

    def _by_class(self, name: str, field: str) -> Array:
        labelling = self._tile_set.labellings[field]
        highest = max(labelling.remap.table.values()) if labelling.remap else 1
        self._check_fits(name, highest + 1)
        kept, area = [Kept(runs) for runs in self._runs], math.prod(self.grid.patch)
        found = self._class_counts(name, field, kept)
        values = np.array([labelling.nodata] if _has_column(labelling.nodata) else [], np.int64)
        nothing = {"values": values, "counts": np.full((1, len(values)), area)}
        counted = [found.get(tile, nothing) for tile in range(len(kept))]
        width = int(max(each["values"].max(initial=highest) for each in counted)) + 1
        self._check_fits(name, width)
        column = np.zeros((self.size, width), np.float32 if name.endswith("shares") else bool)
        starts = run_starts([each.count for each in kept])
        for each, start, stop in zip(counted, starts, starts[1:], strict=False):
            column[start:stop, each["values"]] = each["counts"] / area
        return column

    def _class_counts(self, name: str, field: str, kept: list[Kept]) -> dict[int, dict[str, Array]]:
        """For each tile with labels: its ``values``, and each kept patch's ``counts`` of them."""
        labels, nodata = self._tile_set.chunks[field], self._tile_set.labellings[field].nodata

        def count(tile: int, panel: Panel) -> tuple[Indices, Array, Array]:
            plane = labels.window(tile, panel.window)
            is_apart = None if _has_column(nodata) else plane == nodata
            classes = plane if is_apart is None else plane[~is_apart]
            values = counted = _values_in(classes, self.tiles[tile].labels[field])
            self._check_fits(name, width := int(values.max(initial=0)) + 1)
            if is_apart is not None:
                plane, counted = (
                    np.where(is_apart, np.int32(width), plane),
                    np.append(values, width),
                )
            numbers = panel.numbers()
            rows = kept[tile].before(numbers)
            is_kept = kept[tile].before(numbers + 1) > rows
            return rows[is_kept], values, _counts(plane, counted, panel)[is_kept][:, : len(values)]

        def combined(tile: int, parts: list[Any]) -> dict[str, Array]:
            values = functools.reduce(np.union1d, (part[1] for part in parts), np.empty(0, np.intp))
            counts = np.zeros((kept[tile].count, len(values)), np.uint32)
            for rows, own, found in parts:
                counts[rows[:, None], np.searchsorted(values, own)] = found
            return {"values": values, "counts": counts}

        keys = {
            n: f"class counts {each.key} {kept[n].key}"
            for n, each in enumerate(labels.layers)
            if each
        }
        return self._survey("Counting pixels", keys, count, combined)

    def _check_fits(self, name: str, width: int) -> None:
        if self.size * width > _MOST_CELLS:
            raise UsageError(
                f"the column {name!r} is too large to hold for {self.size:,} patches. "
                + TOO_MANY_PATCHES
            )

    def _survey(
        self,
        what: str,
        keys: dict[int, str],
        look: Callable[[int, Panel], Any],
        combined: Callable[[int, list[Any]], dict[str, Array]],
    ) -> dict[int, dict[str, Array]]:
        """Looks over whole tiles, a panel at a time. The result is cached under the tile's key."""
        threads, region = min(default_threads(), _MOST_THREADS), self._region
        for_panels = threads // max(len(keys), 1)

        def for_tile(tile: int) -> dict[str, Array]:
            image, done = self.tiles[tile].grid, 0

            def make(file: BinaryIO) -> None:
                nonlocal done
                panels = self.grid.panels(image.shape)
                panels = [p for p in panels if not region or region.reaches(image, p.window)]
                parts, work = [], functools.partial(look, tile)
                for part in in_order(work, panels, for_panels if for_panels > 1 else 0):
                    parts.append(part)
                    done += (step := math.prod(image.shape) // len(panels))
                    advance(step)
                write_bundle(file, **combined(tile, parts))

            place = image.shape, image.crs, image.transform, self.grid, region and region.content
            found = read_bundle(self._results.get(f"{keys[tile]} {place}", make))
            advance(math.prod(image.shape) - done)
            return found

        pixels = sum(math.prod(self.tiles[tile].grid.shape) for tile in keys)
        with progress(what, pixels) as advance:
            return dict(zip(keys, in_order(for_tile, keys, threads), strict=True))


def _has_column(nodata: int) -> bool:
    return 0 <= nodata < _HIGHEST_CLASS


def _has_labels(nodata: int, labels: Array) -> bool:
    return bool((labels != nodata).any())


def _values_in(plane: Array, labels: Labels) -> Array:
    if plane.size and not 0 <= plane.min() <= plane.max() <= _HIGHEST_CLASS:
        raise UsageError(
            f"{labels.path} has values outside 0 to {_HIGHEST_CLASS}, which cannot number "
            "the classes of a column. Give remap= or nodata=."
        )
    is_there = np.zeros(_HIGHEST_CLASS + 1, bool)
    is_there[plane] = True
    return np.flatnonzero(is_there)


def _counts(plane: Array, values: Array, panel: Panel) -> Array:
    """For each patch of the panel, how many of its pixels hold each of ``values``."""
    slots = np.zeros(values[-1] + 1, np.int64)
    slots[values] = np.arange(len(values))
    counts = np.empty((*panel.shape, len(values)), np.uint32)
    tops, lefts = panel.tops - panel.window.row_off, panel.lefts - panel.window.col_off
    _count_values(plane, slots, tops, lefts, panel.patch, counts)
    return counts


@kernel
def _count_values(
    plane: Array, slots: Array, tops: Indices, lefts: Indices, size: tuple[int, int], counts: Array
) -> None:
    """``counts[i, j, slots[value]]`` for the patch at ``tops[i]`` and ``lefts[j]``.

    Counts per column slide down the plane and their sums across, so overlap costs nothing.
    """
    height, width = size
    columns = np.zeros((plane.shape[1], counts.shape[2]), np.int32)
    sums = np.zeros((len(columns) + 1, counts.shape[2]), np.int64)
    start = stop = 0
    for i in range(len(tops)):
        if tops[i] >= stop:
            columns[:] = 0
            start = stop = tops[i]
        for first, last, change in ((start, tops[i], -1), (stop, tops[i] + height, 1)):
            for y in range(first, last):
                for x in range(len(columns)):
                    columns[x, slots[u64(plane[y, x])]] += change
        start, stop = tops[i], tops[i] + height
        for x in range(len(columns)):
            for slot in range(counts.shape[2]):
                sums[x + 1, slot] = sums[x, slot] + columns[x, slot]
        for j in range(len(lefts)):
            for slot in range(counts.shape[2]):
                counts[i, j, slot] = sums[lefts[j] + width, slot] - sums[lefts[j], slot]
