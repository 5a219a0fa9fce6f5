"""A pipeline's loader in the shape that transformers' ``Trainer`` expects of a data loader."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from accelerate.utils import recursively_apply

from feedline.core.batch import VALID, Batch
from feedline.core.errors import UsageError
from feedline.pipelines.loader.loader import Loader
from feedline.pipelines.pipeline import Pipeline


class Share(NamedTuple):
    """How many rows of a step are not filler. A rank with none has one row of filler."""

    own: int
    total: int
    ranks: int

    @property
    def weight(self) -> float:
        """This rank's rows over those of the average rank."""
        return self.own * self.ranks / self.total


class Inputs(dict[str, Any]):
    """A batch for the model. The share is no item, since the model would be given that."""

    share: Share | None = None


class TrainerBatches:
    #: For Accelerate, which has no rows of its own adding to take off.
    remainder = -1

    def __init__(
        self,
        pipeline: Pipeline,
        loader: Loader,
        collate: Callable[[Batch], Mapping[str, Any]],
        accelerator: Any,
    ) -> None:
        self.dataset, self.loader = pipeline, loader
        self.end_of_dataloader = False
        self._collate, self._accelerator = collate, accelerator
        self._width = loader.batch_size * accelerator.num_processes
        self._steps_to_skip = 0
        self._share = Share(0, 0, 0)

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self._seek(epoch, 0)

    def skip(self, steps: int) -> None:
        """Begin the next pass after that many steps."""
        self._steps_to_skip = steps

    def _seek(self, epoch: int, step: int) -> None:
        place = {"epoch": epoch, "step": step}
        place["position"] = epoch * len(self.dataset) + step * self._width
        self.loader.load_state_dict(self.loader.state_dict() | place)

    def __iter__(self) -> Iterator[Inputs]:
        first, self._steps_to_skip = self._steps_to_skip, 0
        if first:
            self._seek(self.loader.epoch, first)
        rank, ranks = self._accelerator.process_index, self._accelerator.num_processes
        for step, batch in enumerate(self.loader, first):
            total = min(self._width, len(self.dataset) - step * self._width)
            del batch[VALID]
            inputs = Inputs(self._collate(batch))
            inputs.share = self._share = Share(len(range(rank, total, ranks)), total, ranks)
            self.end_of_dataloader = step == len(self) - 1
            yield inputs

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """``batch_eval_metrics`` asks Accelerate's current loader whether a step is the last."""
        self._accelerator.gradient_state._add_dataloader(self)
        try:
            with self.loader:
                yield
        finally:
            self._accelerator.gradient_state._remove_dataloader(self)

    def gather(self, outputs: Any) -> Any:
        """The latest step's outputs from all ranks, in the pipeline's order and without filler."""
        return recursively_apply(self._gathered, outputs, error_on_other_type=True)

    def _gathered(self, rows: torch.Tensor) -> torch.Tensor:
        (own, total, ranks), size = self._share, self.loader.batch_size
        rows = rows.expand(size) if rows.ndim == 0 else rows
        # The loss comes repeated for a full batch.
        if len(rows) not in (max(own, 1), size):
            raise UsageError(
                f"an output of shape {tuple(rows.shape)} does not have one row for each of the "
                f"{max(own, 1)} samples. Leave it out with ignore_keys=, or reshape it in "
                "preprocess_logits_for_metrics."
            )
        full = torch.cat([rows[:own], rows.new_zeros(size - own, *rows.shape[1:])])
        by_rank = self._accelerator.gather(full).unflatten(0, (ranks, size))
        return by_rank.transpose(0, 1).flatten(0, 1)[:total]
