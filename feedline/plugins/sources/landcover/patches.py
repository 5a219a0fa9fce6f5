"""Where the patches of each tile lie, and what they contain."""

import functools
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.errors import UsageError
from feedline.core.runs import locate_in_runs, run_starts
from feedline.plugins.sources.landcover.layers import ImageLayer, LabelLayer, ValidLayer
from feedline.plugins.sources.landcover.strips import count_values
from feedline.storage.bundle import read_bundle, write_bundle

_COUNTED_AT_ONCE = 2**22
_HIGHEST_CLASS = 2**16 - 1


@dataclass(frozen=True)
class Grid:
    """Patches every ``stride`` pixels, the last row and column flush with the edge."""

    patch: tuple[int, int]
    stride: tuple[int, int]

    def counts(self, shapes: Array) -> Array:
        return -((self.patch - shapes) // self.stride) + 1

    def corners(self, shapes: Array, numbers: Indices) -> tuple[Indices, Indices]:
        """Top and left of patches by their numbers in their tiles, row by row."""
        places = np.divmod(numbers, self.counts(shapes)[..., 1])
        top, left = (
            np.minimum(places[axis] * self.stride[axis], shapes[..., axis] - self.patch[axis])
            for axis in (0, 1)
        )
        return top, left

    def lines(self, shape: tuple[int, int]) -> tuple[Indices, Indices]:
        """The top of each row of patches, and the left of each column."""
        rows, columns = self.counts(np.array(shape))
        tops, _ = self.corners(np.array(shape), np.arange(rows) * columns)
        return tops, self.corners(np.array(shape), np.arange(columns))[1]


class PatchIndex:
    """From an index to a tile and a patch in it, with an entry for each run of patches."""

    def __init__(self, runs: list[Array]) -> None:
        """``runs`` has, for each tile, the first number and the length of each of its runs."""
        self._tiles = np.repeat(np.arange(len(runs)), [len(each) for each in runs])
        self._firsts, lengths = np.concatenate(runs).T
        self._starts = run_starts(lengths)
        self.blocks = np.array([each[:, 1].sum() for each in runs])

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        runs, offsets = locate_in_runs(self._starts, indices)
        return self._tiles[runs], self._firsts[runs] + offsets


def valid_runs(image: ImageLayer, grid: Grid, least_share: float) -> Array:
    """The runs of patches with enough valid pixels."""
    layer = ValidLayer(image.cache, image.imagery, 1, np.dtype(np.uint8), image.bands)

    def make(file: BinaryIO) -> None:
        plane, (tops, lefts) = layer.load()[0], grid.lines(image.imagery.shape)
        step, runs = max(1, _COUNTED_AT_ONCE // len(lefts)), []
        for first in range(0, len(tops), step):
            counts = np.empty((len(tops[first : first + step]), len(lefts), 2), np.uint32)
            count_values(plane, np.arange(2), tops[first : first + step], lefts, grid.patch, counts)
            kept = counts[..., 1].reshape(-1) / np.prod(grid.patch) >= least_share
            changes = np.flatnonzero(np.diff(kept, prepend=False, append=False))
            starts, stops = changes.reshape(-1, 2).T
            runs.append(np.stack([starts + first * len(lefts), stops - starts], axis=1))
        write_bundle(file, runs=np.concatenate(runs))

    key = f"runs {layer.key} {grid} {least_share}"
    return read_bundle(image.cache.get(key, make))["runs"].copy()


def values_in(layer: LabelLayer) -> Array:
    """The distinct values of a label layer, ascending."""

    def make(file: BinaryIO) -> None:
        strips, width = layer.load()[0], layer.imagery.shape[1]
        parts = [strip[:, : width - number * strip.shape[1]] for number, strip in enumerate(strips)]
        if not 0 <= min(p.min() for p in parts) <= max(p.max() for p in parts) <= _HIGHEST_CLASS:
            raise UsageError(
                f"{layer.labels.path} has values outside 0 to {_HIGHEST_CLASS}, which cannot "
                "number the classes of a column. Give remap= or nodata=."
            )
        found = (np.flatnonzero(np.bincount(part.astype(np.intp).reshape(-1))) for part in parts)
        write_bundle(file, values=functools.reduce(np.union1d, found))

    return read_bundle(layer.cache.get(f"values {layer.key}", make))["values"].copy()


def pixel_counts(layer: LabelLayer, values: Array, grid: Grid) -> Array:
    """For each patch of the tile, how many of its pixels hold each of ``values``."""

    def make(file: BinaryIO) -> None:
        tops, lefts = grid.lines(layer.imagery.shape)
        slots = np.zeros(values[-1] + 1, np.int64)
        slots[values] = np.arange(len(values))
        counts = np.empty((len(tops), len(lefts), len(values)), np.uint32)
        count_values(layer.load()[0], slots, tops, lefts, grid.patch, counts)
        write_bundle(file, counts=counts.reshape(-1, len(values)))

    return read_bundle(layer.cache.get(f"counts {layer.key} {grid}", make))["counts"]
