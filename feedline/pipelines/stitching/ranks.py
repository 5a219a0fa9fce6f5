"""Sending what every rank has added to rank 0, which writes the maps."""

import weakref
from typing import Any

from feedline.pipelines.stitching.canvas import Canvas

# Each lasts as long as its default group. Ending a gloo group straight after using it can hang:
# that waits, with the GIL held, for threads that need the GIL to let go of their tensors.
_gloo_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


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
