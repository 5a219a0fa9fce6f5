"""Where patches lie.

A tile is cut into squares, or is one. Every place for a patch has a number: tile by tile, square
by square, and row by row within a square.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window

from feedline.core.batch import Array, Indices
from feedline.core.digest import digest
from feedline.core.errors import UsageError
from feedline.core.runs import locate_in_runs, run_starts

# A panel's corners lie within this many pixels, and are at most this many along each side.
_PANEL_PIXELS, _PANEL_LINES = 2048, 512


class Lines(NamedTuple):
    """The rows of patches of a tile, or its columns."""

    #: The first pixel of each.
    starts: Indices
    #: How many lines come before its square, how many that has, and which of those it is.
    before: Indices
    counts: Indices
    offsets: Indices


@dataclass(frozen=True)
class Panel:
    """Some neighbouring patches, few enough to look at together."""

    rows: Lines
    columns: Lines
    columns_in_tile: int
    patch: tuple[int, int]
    #: Its patches' pixels, and any that lie between it and the next panel.
    window: Window

    @property
    def tops(self) -> Indices:
        return self.rows.starts

    @property
    def lefts(self) -> Indices:
        return self.columns.starts

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tops), len(self.lefts)

    def numbers(self) -> Indices:
        """Counted from the tile's first."""
        rows, columns = Lines(*(each[:, None] for each in self.rows)), self.columns
        firsts = rows.before * self.columns_in_tile + rows.counts * columns.before
        return firsts + rows.offsets * columns.counts + columns.offsets


@dataclass(frozen=True)
class Grid:
    """Patches every ``stride`` pixels, a square's last row and column flush with its edge."""

    patch: tuple[int, int]
    stride: tuple[int, int]
    block: tuple[int, int] | None

    def __post_init__(self) -> None:
        if self.block and np.less(self.block, self.patch).any():
            raise UsageError(f"block={self.block} has no room for a patch of {self.patch}.")

    def cuts(self, length: int, axis: int) -> Indices:
        """Where squares begin, and then the end. A rest too narrow for a patch joins the last."""
        step = self.block[axis] if self.block else length
        return np.append(np.arange(0, length - self.patch[axis] + 1, step), length)

    def counts(self, sides: Array, axis: int) -> Indices:
        return -((self.patch[axis] - sides) // self.stride[axis]) + 1

    def starts(self, sides: Array, offsets: Indices, axis: int) -> Indices:
        return np.minimum(offsets * self.stride[axis], sides - self.patch[axis])

    def panels(self, shape: tuple[int, int]) -> list[Panel]:
        down, across = (self._groups(shape[axis], axis) for axis in (0, 1))
        total = sum(len(columns.starts) for columns, _ in across)
        return [
            Panel(rows, columns, total, self.patch, Window.from_slices(height, width))
            for rows, height in down
            for columns, width in across
        ]

    def _groups(self, length: int, axis: int) -> list[tuple[Lines, tuple[int, int]]]:
        cuts = self.cuts(length, axis)
        sides = np.diff(cuts)
        counts = self.counts(sides, axis)
        firsts = run_starts(counts)
        squares, offsets = locate_in_runs(firsts, np.arange(firsts[-1]))
        starts = cuts[squares] + self.starts(sides[squares], offsets, axis)
        lines = Lines(starts, firsts[squares], counts[squares], offsets)
        pixels = min(_PANEL_PIXELS, _PANEL_LINES * self.stride[axis])
        groups = []
        for own in np.split(np.arange(len(starts)), np.flatnonzero(np.diff(starts // pixels)) + 1):
            end = max(starts[own[-1]] + self.patch[axis], *starts[own[-1] + 1 : own[-1] + 2], 0)
            groups.append((Lines(*(each[own] for each in lines)), (int(starts[own[0]]), int(end))))
        return groups


class Squares:
    """Those of all tiles, each with its tile, its top and left, and its height and width."""

    def __init__(self, grid: Grid, shapes: list[tuple[int, int]]) -> None:
        self._grid = grid
        parts = []
        for tile, shape in enumerate(shapes):
            down, across = (grid.cuts(shape[axis], axis) for axis in (0, 1))
            facts = tile, down[:-1, None], across[:-1], np.diff(down)[:, None], np.diff(across)
            parts.append(np.reshape(np.broadcast_arrays(*facts), (5, -1)))
        self.tiles, self.tops, self.lefts, self.heights, self.widths = np.hstack(parts)
        self._columns = grid.counts(self.widths, 1)
        #: The number of the first place in each square, and in each tile. Then the end.
        self.starts = run_starts(grid.counts(self.heights, 0) * self._columns)
        self.tile_starts = self.starts[np.searchsorted(self.tiles, np.arange(len(shapes) + 1))]

    def locate(self, numbers: Indices) -> tuple[Indices, Indices, Indices]:
        """The square of each place, and its top and left in the tile."""
        squares, within = locate_in_runs(self.starts, numbers)
        rows, columns = np.divmod(within, self._columns[squares])
        tops = self.tops[squares] + self._grid.starts(self.heights[squares], rows, 0)
        lefts = self.lefts[squares] + self._grid.starts(self.widths[squares], columns, 1)
        return squares, tops, lefts


class Kept:
    """The places that are samples, as runs, so that billions of them need no table."""

    def __init__(self, runs: Array) -> None:
        """``runs`` has the first number and the length of each, ascending."""
        self._firsts, self._lengths = np.vstack([[-1, 0], runs]).T
        self._starts = run_starts(self._lengths)
        self.count = int(self._starts[-1])
        self.key = digest(runs)

    def numbers(self, indices: Indices) -> Indices:
        runs, offsets = locate_in_runs(self._starts, indices)
        return self._firsts[runs] + offsets

    def before(self, numbers: Indices) -> Indices:
        """How many kept places have a lower number. For a kept one, that is its index."""
        runs, offsets = locate_in_runs(self._firsts, numbers)
        return self._starts[runs] + np.minimum(offsets, self._lengths[runs])


def joined(runs: Array) -> Array:
    """Runs in any order, as the fewest that ascend."""
    firsts, lengths = runs[np.argsort(runs[:, 0])].T
    ends = firsts + lengths
    opens = np.flatnonzero(firsts != np.append(-1, ends[:-1])[: len(firsts)])
    closes = np.append(opens[1:], len(firsts))[: len(opens)] - 1
    return np.stack([firsts[opens], ends[closes] - firsts[opens]], axis=1)
