"""Bringing what every rank has added to the first."""

from typing import Any

from feedline.pipelines.stitching.canvas import Canvas


class Company:
    """The processes that make one set of maps: those of torch's default group, or this alone."""

    def __init__(self, alone: bool) -> None:
        import torch.distributed

        self._torch: Any = torch.distributed
        is_job = self._torch.is_available() and self._torch.is_initialized()
        is_shared = is_job and not alone and self._torch.get_world_size() > 1
        # Arrays in main memory cannot go through NCCL.
        self._group = self._torch.new_group(backend="gloo") if is_shared else None
        self.is_first = self._group is None or self._torch.get_rank() == 0

    def close(self) -> None:
        if self._group is not None:
            self._torch.destroy_process_group(self._group)

    def everyones(self, value: Any) -> list[Any]:
        if self._group is None:
            return [value]
        values = [None] * self._torch.get_world_size()
        self._torch.all_gather_object(values, value, self._group)
        return values

    def gather(self, canvas: Canvas) -> None:
        """One cell at a time, so that memory does not follow the size of the map."""
        import torch

        cells = self.everyones(sorted(canvas.offsets))
        if not self.is_first:
            for cell in cells[self._torch.get_rank()]:
                self._torch.send(torch.from_numpy(canvas.cell(cell)), 0, self._group)
            return
        for rank, own in enumerate(cells[1:], 1):
            for cell in own:
                received = torch.empty(canvas.cell(cell).shape, dtype=torch.float64, device="cpu")
                self._torch.recv(received, rank, self._group)
                canvas.merge(canvas.cell(cell), received.numpy())
