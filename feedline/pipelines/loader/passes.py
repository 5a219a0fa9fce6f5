"""What the loaders of pipelines and of streams share."""

import inspect
import time
import weakref
from collections.abc import Generator, Iterator
from typing import Any, Self

from feedline.contract.notes import FieldNotes
from feedline.core.batch import Batch
from feedline.core.checking import whole_number
from feedline.pipelines.loader.epochs import EpochKeeper
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.loader.state import belongs_to
from feedline.pipelines.nodes.lineage import Lineage
from feedline.pipelines.released import warn_of_twin


class Passes:
    #: Lightning expects one of whatever has a ``sampler``.
    batch_sampler = None

    def __init__(
        self,
        lineage: Lineage,
        batch_size: int,
        placement: Placement,
        device: Any,
        channels_last: bool,
        epochs: EpochKeeper,
        notes: FieldNotes,
    ) -> None:
        from feedline.pipelines.loader.handover import Handover

        self.batch_size = whole_number("batch_size", batch_size)
        #: How long the training loop has waited for batches, over all passes.
        self.waited_seconds = 0.0
        self._lineage = self._own_lineage = lineage
        self._placement = placement
        self._epochs = epochs
        self._handover = Handover(device, channels_last, notes.final)
        self._passes: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()

    def __repr__(self) -> str:
        return f"<Loader of {self.batch_size} samples a batch: {self._lineage.shown_text}>"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batches = self._timed_pass()
        self._passes.add(batches)
        return batches

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End any unfinished pass, and all threads and processes. The loader can be used again."""
        self._end_passes()

    def _end_passes(self) -> None:
        """An iterator that has not begun is no pass yet, and stays usable."""
        for batches in list(self._passes) if self._passes else ():
            if inspect.getgeneratorstate(batches) == inspect.GEN_SUSPENDED:
                batches.close()

    @property
    def sampler(self) -> "_Sampler":
        """Where trainers look for ``set_epoch``."""
        return _Sampler(self)

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way; once its last batch is out, that of the next."""
        return self._epochs.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. That of a state just loaded keeps its position."""
        self._epochs.set_epoch(whole_number("epoch", epoch, least=0), self._step_width)

    def _twin_for(self, state: Any) -> Any:
        """The pipeline or stream as an earlier release built it, if the state belongs to that."""
        build = self._own_lineage.as_released
        if build is None or belongs_to(state, self._own_lineage):
            return None
        if not belongs_to(state, (twin := build())._lineage):
            return None
        warn_of_twin("This state was saved", twin)
        return twin

    def _step_width(self) -> int:
        return self._placement.resolve()[1] * self.batch_size

    def _run_pass(self) -> Generator[Batch, None, None]:
        raise NotImplementedError

    def _timed_pass(self) -> Generator[Batch, None, None]:
        """A generator, so that nothing happens before the first ``next()``."""
        began, batches = time.perf_counter(), self._run_pass()
        try:
            for batch in batches:
                self.waited_seconds += time.perf_counter() - began
                yield batch
                began = time.perf_counter()
        finally:
            batches.close()


class _Sampler:
    def __init__(self, loader: Passes) -> None:
        self.set_epoch = loader.set_epoch
