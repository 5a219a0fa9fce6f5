"""Looking over whole tiles, a panel at a time: which patches are kept, and what they hold."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.errors import UsageError
from feedline.core.runtime.machine import default_threads
from feedline.core.runtime.parallel import in_order
from feedline.core.terminal import progress
from feedline.kernels.jit import kernel, u64
from feedline.plugins.sources.landcover.chunks import Chunks
from feedline.plugins.sources.landcover.grid import Grid, Kept, Panel, joined
from feedline.plugins.sources.landcover.rasters import Raster
from feedline.plugins.sources.landcover.regions import Region
from feedline.storage.cache.disk_cache import DiskCache, read_bundle, write_bundle

_HIGHEST_CLASS = 2**16 - 1
# A panel's pixels take tens of megabytes.
_MOST_THREADS = 8


@dataclass(frozen=True)
class Survey:
    images: Sequence[Raster]
    grid: Grid
    region: Region | None
    #: Not the chunks' cache, out of which a large tile would push its own results.
    cache: DiskCache

    def kept_runs(self, valid: Chunks | None, least_share: float) -> list[Array]:
        """For each tile, the runs of places that are in the region and valid enough."""

        def runs_in(tile: int, panel: Panel) -> Array:
            kept = np.ones(panel.shape, bool)
            if self.region:
                kept = self.region.holds(self.images[tile], panel)
            if valid and kept.any():
                counts = _counts(valid.window(tile, panel.window), np.arange(2), panel)
                kept &= counts[..., 1] / math.prod(panel.patch) >= least_share
            numbers = panel.numbers()[kept]
            return joined(np.stack([numbers, np.ones_like(numbers)], axis=1))

        def combined(tile: int, runs: list[Array]) -> dict[str, Array]:
            return {"runs": joined(np.vstack([np.empty((0, 2), np.int64), *runs]))}

        layers = valid.layers if valid else [None] * len(self.images)
        keys = {n: f"runs {each and each.key} {least_share}" for n, each in enumerate(layers)}
        found = self._for_tiles("Choosing patches", keys, runs_in, combined)
        return [each["runs"] for each in found.values()]

    def class_counts(
        self, labels: Chunks, kept: Sequence[Kept], check_width: Callable[[int], None]
    ) -> dict[int, dict[str, Array]]:
        """For each tile with labels: its ``values``, and each kept patch's ``counts`` of them."""

        def count(tile: int, panel: Panel) -> tuple[Indices, Array, Array]:
            plane = labels.window(tile, panel.window)
            values = _values_in(plane, labels.layers[tile])
            check_width(int(values[-1]) + 1)
            numbers = panel.numbers()
            rows = kept[tile].before(numbers)
            is_kept = kept[tile].before(numbers + 1) > rows
            return rows[is_kept], values, _counts(plane, values, panel)[is_kept]

        def combined(tile: int, parts: list[Any]) -> dict[str, Array]:
            values = functools.reduce(np.union1d, (part[1] for part in parts), np.empty(0, np.intp))
            counts = np.zeros((kept[tile].count, len(values)), np.uint32)
            for rows, own, found in parts:
                counts[rows[:, None], np.searchsorted(values, own)] = found
            return {"values": values, "counts": counts}

        keys = {
            n: f"counts {each.key} {kept[n].key}" for n, each in enumerate(labels.layers) if each
        }
        return self._for_tiles("Counting pixels", keys, count, combined)

    def _for_tiles(
        self,
        what: str,
        keys: dict[int, str],
        look: Callable[[int, Panel], Any],
        combined: Callable[[int, list[Any]], dict[str, Array]],
    ) -> dict[int, dict[str, Array]]:
        """What the panels of each tile give together. It is cached, under the tile's key."""
        threads, region = min(default_threads(), _MOST_THREADS), self.region
        for_panels = threads // max(len(keys), 1)

        def for_tile(tile: int) -> dict[str, Array]:
            image, done = self.images[tile], 0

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
            found = read_bundle(self.cache.get(f"{keys[tile]} {place}", make))
            advance(math.prod(image.shape) - done)
            return found

        with progress(what, sum(math.prod(self.images[tile].shape) for tile in keys)) as advance:
            return dict(zip(keys, in_order(for_tile, keys, threads), strict=True))


def _values_in(plane: Array, layer: Any) -> Array:
    if not 0 <= plane.min() <= plane.max() <= _HIGHEST_CLASS:
        raise UsageError(
            f"{layer.labels.path} has values outside 0 to {_HIGHEST_CLASS}, which cannot number "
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
