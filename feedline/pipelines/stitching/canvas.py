"""What has been added to the maps so far, in square cells of which most lie in a scratch file."""

import collections
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from feedline.core.batch import Array

SIDE = 256
_HELD_BYTES = 128 * 2**20

#: A tile, and a row and column of cells in it.
Cell = tuple[int, int, int]


class Canvas:
    """A cell's last plane is a weight, which is 0 where nothing has been added.

    Floats are summed, with their count as the weight. Of class numbers, whose mean would be some
    other class, the one with the highest weight is kept.
    """

    def __init__(self, scratch: BinaryIO, planes: int, holds_classes: bool) -> None:
        self._scratch, self.holds_classes = scratch, holds_classes
        self._shape = planes + 1, SIDE, SIDE
        self.cell_bytes = 8 * (planes + 1) * SIDE**2
        self._held: collections.OrderedDict[Cell, Array] = collections.OrderedDict()
        #: Every cell that has been touched, and where it goes in the scratch file.
        self.offsets: dict[Cell, int] = {}

    def add_patch(self, tile: int, top: int, left: int, values: Array) -> None:
        _, height, width = values.shape
        weights = _depths(height, width) if self.holds_classes else np.ones((height, width))
        patch = np.concatenate([values, weights[None]])
        for row, in_cell_rows, own_rows in _spans(top, height):
            for column, in_cell_columns, own_columns in _spans(left, width):
                part = self.cell((tile, row, column))[:, in_cell_rows, in_cell_columns]
                self.merge(part, patch[:, own_rows, own_columns])

    def merge(self, kept: Array, new: Array) -> None:
        """The result does not depend on the order, nor on which rank had which patch."""
        if not self.holds_classes:
            kept += new
            return
        is_deeper = (new[-1] > kept[-1]) | ((new[-1] == kept[-1]) & (new > kept))
        np.copyto(kept, new, where=is_deeper)

    def cell(self, cell: Cell) -> Array:
        """To be changed in place, before the next is asked for."""
        if cell not in self._held:
            if len(self._held) >= max(_HELD_BYTES // self.cell_bytes, 4):
                oldest, planes = self._held.popitem(last=False)
                self._scratch.seek(self.offsets[oldest])
                self._scratch.write(planes.data)
            planes = np.zeros(self._shape)
            if cell in self.offsets:
                self._scratch.seek(self.offsets[cell])
                self._scratch.readinto(planes.data)  # type: ignore[attr-defined]
            self.offsets.setdefault(cell, len(self.offsets) * self.cell_bytes)
            self._held[cell] = planes
        self._held.move_to_end(cell)
        return self._held[cell]


def _spans(start: int, length: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis: each cell that a patch reaches, with the shared part of it and the patch."""
    for number in range(start // SIDE, (start + length - 1) // SIDE + 1):
        first, stop = max(start, number * SIDE), min(start + length, (number + 1) * SIDE)
        origin = number * SIDE
        yield number, slice(first - origin, stop - origin), slice(first - start, stop - start)


def _depths(height: int, width: int) -> Array:
    """Highest in the middle, where a network has seen most of a pixel's surroundings."""
    down, across = (
        np.minimum(np.arange(side), np.arange(side)[::-1]) + 1 for side in (height, width)
    )
    return np.outer(down, across).astype(np.float64)
