"""What has been added to the maps so far, and gathering that from all ranks."""

import collections
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from feedline.core.batch import Array

SIDE = 256
_HELD_BYTES = 128 * 2**20

#: A tile, and a row and column of cells in it.
Cell = tuple[int, int, int]
# Each lasts as long as its default group. Ending a gloo group straight after using it can hang:
# that waits, with the GIL held, for threads that need the GIL to let go of their tensors.
_gloo_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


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


class RankGroup:
    """The processes that make one set of maps: those of torch's default group, or this alone."""

    def __init__(self, alone: bool) -> None:
        import torch.distributed

        self._distributed: Any = torch.distributed
        is_job = self._distributed.is_available() and self._distributed.is_initialized()
        is_shared = is_job and not alone and self._distributed.get_world_size() > 1
        self._group = self._gloo_group() if is_shared else None
        self.is_first = self._group is None or self._distributed.get_rank() == 0

    def _gloo_group(self) -> Any:
        """Arrays in main memory cannot go through NCCL."""
        world = self._distributed.group.WORLD
        if world not in _gloo_groups:
            _gloo_groups[world] = self._distributed.new_group(backend="gloo")
        return _gloo_groups[world]

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order of rank. All ranks must call it."""
        if self._group is None:
            return [value]
        values = [None] * self._distributed.get_world_size()
        self._distributed.all_gather_object(values, value, self._group)
        return values

    def merge_into_first(self, canvas: Canvas) -> None:
        """One cell at a time, so that memory does not follow the size of the map."""
        import torch

        cells = self.all_gather(sorted(canvas.offsets))
        if not self.is_first:
            for cell in cells[self._distributed.get_rank()]:
                self._distributed.send(torch.from_numpy(canvas.cell(cell)), 0, self._group)
            return
        for rank, own in enumerate(cells[1:], 1):
            for cell in own:
                received = torch.empty(canvas.cell(cell).shape, dtype=torch.float64, device="cpu")
                self._distributed.recv(received, rank, self._group)
                canvas.merge(canvas.cell(cell), received.numpy())
