"""Passes, epochs and checkpoints."""

import contextlib
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

from feedline.core import limits
from feedline.core.batch import SKIPPED, VALID, Batch, Indices
from feedline.core.checking import whole_number
from feedline.core.errors import UsageError, unknown, warn
from feedline.core.runtime.locks import cached_property
from feedline.core.runtime.machine import default_threads
from feedline.integrations.lightning import hide_length, recount_steps
from feedline.pipelines.loader.device_stages import split_pipeline
from feedline.pipelines.loader.epochs import Cursor, EpochKeeper
from feedline.pipelines.loader.filler import WatchedBatch, hidden_filler
from feedline.pipelines.loader.mixing import refuse_unmixed_classes
from feedline.pipelines.loader.passes import Delivery, Passes
from feedline.pipelines.loader.prefetch import Prefetcher
from feedline.pipelines.loader.skipping import ErrorBudget
from feedline.pipelines.loader.state import from_state, notes_on, to_state
from feedline.pipelines.loader.step_reader import StepReader
from feedline.pipelines.loader.steps import Step, Steps
from feedline.pipelines.loader.whole_batches import (
    AnySteps,
    Bounds,
    WholeSteps,
    batching_of,
    check_even,
    goes_whole,
    refuse_batch_size,
)
from feedline.pipelines.nodes.sequence.steps import check_steps, step_shape
from feedline.pipelines.plan.calls import HOLDERS, Built
from feedline.pipelines.plan.node import Batching, Node, walk
from feedline.pipelines.plan.reading import gains_from_processes, thread_count
from feedline.pipelines.plan.tree import code_of, sources_among, stages_among

_LONG_WAIT, _MUCH_WAITING = 2.0, 1 / 3
_TAILS = ("keep", "pad", "drop")
_BEGINNING = Cursor(0, 0, 0)


@dataclass(frozen=True)
class Options:
    """The arguments of ``Pipeline.loader`` that only a pipeline's loader takes."""

    workers: int | None
    processes: bool | str
    tail: str
    steps: int | None
    on_error: str
    max_errors: int | None

    def __post_init__(self) -> None:
        if self.tail not in _TAILS:
            raise unknown("tail", self.tail, _TAILS, "loader()")
        if self.on_error not in ("raise", "skip"):
            raise unknown("on_error", self.on_error, ("raise", "skip"), "loader()")
        if self.max_errors is not None:
            whole_number("max_errors", self.max_errors, least=0)

    def worker_count(self, node: Node) -> int:
        if not self.processes:
            return thread_count(code_of(node), self.workers)
        if self.workers is None:
            return default_threads()
        return whole_number("workers", self.workers, least=0, most=limits.WORKER_PROCESSES)


class Loader(Passes):
    """This rank's batches, as dicts of tensors. Each pass over it is the next epoch.

    Make one with ``Pipeline.loader``, which describes the batches. Every rank gets the same number
    of them, and the ranks never communicate. A batch that was handed out is never overwritten, and
    changing it changes no stored data.

    A look at one batch, as with ``next(iter(loader))``, moves no later pass. Leaving a loop early
    ends its workers. ``close``, or a ``with`` block, also ends the worker processes that stay
    between finished passes.

    Attributes:
        batch_size: The number of samples in a full batch on this rank, if that was given.
        skipped: How many samples ``on_error="skip"`` has replaced on this rank, over all passes.
        waited_seconds: How long the training loop has waited for batches, over all passes.

    Example:
        >>> with fl.source("gaussian", size=10).shuffle().loader(4) as loader:
        ...     for epoch in range(loader.epoch, 2):
        ...         print(epoch, [len(batch["x"]) for batch in loader])
        0 [4, 4, 2]
        1 [4, 4, 2]
    """

    def __init__(self, built: Built[Node], delivery: Delivery, options: Options) -> None:
        if delivery.batch_size is not None:
            whole_number("batch_size", delivery.batch_size, most=limits.COUNT)
        steps = options.steps
        self._steps = None if steps is None else whole_number("steps", steps, most=limits.POSITION)
        epochs = EpochKeeper(built.node.size, self._steps)
        super().__init__(built, delivery, epochs)
        self._options = options
        self._resumed_at = _BEGINNING
        self._is_order_checked = False
        self._first_wait: float | None = None
        self._may_suggest_processes = True
        #: The steps of the batch that is out, and its number among them.
        self._latest: tuple[AnySteps, int] | None = None
        #: Whether filler is harmless, since whoever takes the batches gives it no weight.
        self._discounts_filler = False
        self._read_from(built.node)
        HOLDERS.add(self)

    def _read_from(self, node: Node) -> None:
        options = self._options
        self._node, self._size = node, node.size
        sources = [source.adapter for source in sources_among(walk(node))]
        collation = self._collation(stages_among(walk(node)), sources)
        # collate_fn comes last, so nothing can be left for the device.
        on_host, self._handover.stages = (node, []) if collation else split_pipeline(node)
        self._batching = batching_of(on_host)
        refuse_batch_size(self._batching, self.batch_size)
        reader = StepReader(on_host, options.on_error == "skip", collation)
        self._prefetcher = Prefetcher(
            reader, options.worker_count(node), options.processes, options.workers is None
        )

    def _switch_to(self, built: Built[Node]) -> None:
        self.close()
        self._built, self._epochs = built, EpochKeeper(built.node.size, self._steps)
        vars(self).pop("_notes", None)
        self._read_from(built.node)

    def _rebuilt(self, built: Built[Node]) -> None:
        epoch = self.epoch
        self._own = built
        self._switch_to(built)
        if epoch:
            self.set_epoch(epoch)

    @cached_property
    def _notes(self) -> str:
        return notes_on(self._node)

    def _length(self, world_size: int) -> int:
        if self._steps is not None:
            return self._steps
        epoch = 0
        if self._batching and not self._batching.is_steady:
            hide_length(self._batching.name)
            epoch = self.epoch
        return len(self._plan(Cursor(epoch, epoch * self._size, 0), (0, world_size)))

    def _latest_step(self) -> Step:
        assert self._latest
        steps, step = self._latest
        return steps.step(step)

    def _is_for_training(self) -> bool:
        import torch

        is_unshuffled = self._batching.is_unshuffled if self._batching else self._node.is_fixed
        return not is_unshuffled and torch.is_grad_enabled()

    def _skip_to(self, step: int, epoch: int | None = None) -> None:
        """For a trainer that counts the steps of an epoch itself; by default, of the coming one."""
        epoch = self.epoch if epoch is None else epoch
        steps = self._plan(Cursor(epoch, self._start_of(epoch, _BEGINNING), 0))
        self._epochs.load(Cursor(epoch, steps.position_at(min(step, len(steps))), step))

    def _start_of(self, epoch: int, known: Cursor) -> int:
        if self._steps is None:
            return epoch * self._size
        steps_away, world_size = (
            (epoch - known.epoch) * self._steps - known.step,
            self._placement.count(),
        )
        if not (batching := self._whole_batches(world_size)):
            return known.position + steps_away * self._step_width()
        start, steps = (known.position, steps_away) if steps_away >= 0 else (0, epoch * self._steps)
        return int(Bounds(batching.cuts, self._size, start)(0, steps * world_size)[-1])

    def _whole_batches(self, world_size: int) -> Batching | None:
        batching = self._batching
        return batching if batching and goes_whole(batching, self.batch_size, world_size) else None

    def close(self) -> None:
        """End any unfinished pass, and all worker threads and processes.

        The loader can be used again, and its state stays as it is. Leaving a ``with`` block calls
        this.

        Example:
            >>> loader = fl.source("gaussian", size=10).loader(4)
            >>> batches = iter(loader)
            >>> _ = next(batches)
            >>> loader.close()
            >>> list(batches)
            []
        """
        super().close()
        self._prefetcher.close()

    def state_dict(self) -> dict[str, Any]:
        """Record how far the loader has come, for a checkpoint.

        It counts the batches that were delivered, not those that were read ahead. It is the same on
        all ranks at the same step, so one rank's copy is enough.

        Returns:
            A small dict that JSON can hold, for ``load_state_dict``.

        Example:
            >>> loader = fl.source("gaussian", size=10).loader(4)
            >>> _ = next(iter(loader))
            >>> state = loader.state_dict()
            >>> state["epoch"], state["position"]
            (0, 4)
        """
        cursor, lineage = self._epochs.cursor, self._built.lineage
        return to_state(cursor, self._steps, lineage, self._notes)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state, under any world size, worker count and batch size.

        No samples are read to get there. Any unfinished pass is ended, and the next pass yields the
        rest of the saved one, or the next epoch in full if that was finished.

        You can change augmentation and still resume. Two cases change the order: it comes before
        ``redraw``, or a later step such as ``shuffle`` inherits its ``seed``.

        Args:
            state: What ``state_dict`` returned, on any rank.

        Raises:
            CheckpointError: If the state is damaged or from a newer release, or the source, its
                data, the steps that decide the order or their seeds have changed.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(6)})
            >>> loader, resumed = data.loader(2), data.loader(3)
            >>> _ = next(iter(loader))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [batch["x"] for batch in resumed]
            [tensor([2, 3, 4]), tensor([5])]
        """
        with self._loading(state) as (built, state):
            notes = self._notes if built is self._built else notes_on(built.node)
            cursor = from_state(state, self._steps, built.lineage, built.node, notes)
        self._end_passes()
        if built is not self._built:
            self._switch_to(built)
        self._epochs.load(cursor)
        self._resumed_at = cursor
        if self._steps is None:
            recount_steps(self, cursor.step, lambda: len(self._plan(cursor)))

    def positions_at(self, step: int, epoch: int = 0) -> Indices:
        """Get the positions of this rank's batch at some step, for ``Pipeline.names`` or ``read``.

        It is arithmetic, so it works for past and future steps, and in another process. After
        ``load_state_dict``, steps count on from the state's, whatever layout it was saved under.

        Args:
            step: The batch's number in its pass, from 0.
            epoch: The epoch or, with ``steps``, the number of the pass.

        Returns:
            A position for each row of the batch, filler included. For a sample that ``on_error``
            skipped it is that sample's, not its substitute's.

        Raises:
            UsageError: If the pass has no such step, or the step came before a state that was saved
                under another world size or batch size.

        Example:
            >>> fl.source("gaussian", size=100).loader(3, rank=1, world_size=2).positions_at(1)
            array([ 7,  9, 11])
        """
        step, epoch = whole_number("step", step, least=0), whole_number("epoch", epoch, least=0)
        start = self._start_before(step, epoch)
        steps = self._plan(start)
        if step - start.step >= len(steps):
            raise UsageError(
                f"epoch {epoch:,} has the steps 0 to {start.step + len(steps) - 1:,}, and not "
                f"{step:,}. For a step that counts on across epochs, use "
                "epoch, step = divmod(step, len(loader))."
            )
        return steps.rows(step - start.step, 1).positions

    def _start_before(self, step: int, epoch: int) -> Cursor:
        """Where the pass that held a step began, or was resumed."""
        resumed = self._resumed_at
        if epoch == resumed.epoch and step >= resumed.step:
            return resumed
        start = Cursor(epoch, self._start_of(epoch, resumed), 0)
        first = Cursor(resumed.epoch, self._start_of(resumed.epoch, _BEGINNING), 0)
        is_known = epoch > resumed.epoch or (
            resumed.position == self._plan(first).position_after(resumed.step - 1)
        )
        if not is_known:
            raise UsageError(
                f"step {step:,} of epoch {epoch:,} came before the state that was loaded, under "
                "another world size or batch size. Ask a new loader that has those."
            )
        return start

    def _plan(self, cursor: Cursor, place: tuple[int, int] | None = None) -> AnySteps:
        rank, world_size = place or self._placement.resolve()
        if batching := self._whole_batches(world_size):
            return self._plan_whole(batching, cursor, rank, world_size)
        if self._batching:
            epoch = cursor.position // self._size
            check_even(self._batching, epoch, self._size, crosses_epochs=self._steps is not None)
        width = world_size * self.batch_size
        if self._steps is not None:
            first, stop = cursor.position, cursor.position + (self._steps - cursor.step) * width
        else:
            first, stop = cursor.epoch * self._size, (cursor.epoch + 1) * self._size
            if self._options.tail == "drop" and self._size < width:
                raise UsageError(
                    f"tail='drop' leaves no batches: a step takes {width:,} samples, and an epoch "
                    f"has {self._size:,}. Lower batch_size, or use tail='keep' or steps=."
                )
        # A row of tracks() continues the same row of the step before, so it cannot be moved.
        shape, tail = step_shape(self._node), self._options.tail
        may_borrow = not self._discounts_filler and (shape is None or shape.is_divisible)
        return Steps(
            first, cursor.position, stop, rank, world_size, self.batch_size, tail, may_borrow
        )

    def _plan_whole(
        self, batching: Batching, cursor: Cursor, rank: int, world_size: int
    ) -> WholeSteps:
        import torch

        size, tail = self._size, self._options.tail
        bounds, end = Bounds(batching.cuts, size, cursor.position), None
        in_epoch = len(batching.cuts(cursor.position // size if self._steps else cursor.epoch)) - 1
        if self._steps is not None:
            count = (self._steps - cursor.step) * world_size
        else:
            if tail == "drop" and in_epoch < world_size:
                raise UsageError(
                    f"tail='drop' leaves no batches: a step takes {world_size:,}, and an epoch has "
                    f"{in_epoch:,}. Make smaller ones, or use tail='keep' or steps=."
                )
            bounds.to_end_of(cursor.epoch)
            # Filler does no harm in training, where batches must not follow the world size.
            if tail == "keep" and not (batching.is_given or torch.is_grad_enabled()):
                bounds.divide_last(world_size)
            count, end = len(bounds.to_end_of(cursor.epoch)) - 1, (cursor.epoch + 1) * size
            count -= count % world_size * (tail == "drop")
        return WholeSteps(bounds, count, rank, world_size, -(-size // in_epoch), end)

    def _run_pass(self) -> Generator[Batch, None, None]:
        start = self._epochs.next_start
        steps = self._plan(start)
        check_steps(self._node, steps.width, crosses_epochs=self._steps is not None)
        # A run that has begun goes on as it was.
        if not (self._is_order_checked or self._resumed_at.position) and self._is_for_training():
            self._traffic.counted(refuse_unmixed_classes, self._node, steps.world_size)
            self._is_order_checked = True
        watched_step = len(steps) - 1 if self._may_count_filler(steps) else None
        for draws in code_of(self._node).draws:
            draws.look_again()
        if self._options.workers is None:  # The launcher may have spoken since this was made.
            self._prefetcher = self._prefetcher.with_workers(self._options.worker_count(self._node))
        self._epochs.begin_pass(start if len(steps) else start._replace(position=steps.stop))
        budget = ErrorBudget(self._options.max_errors)
        batches = self._prefetcher.batches(steps, self._handover.ahead, self._traffic)
        with contextlib.closing(batches):
            for step, batch in enumerate(self._handover.deliver(batches)):
                for failure in batch.pop(SKIPPED, ()):
                    budget.spend(failure, (step + 1) * steps.batch_size)
                    self.skipped += 1
                done = start.step + step + 1
                self._epochs.delivered(Cursor(start.epoch, steps.position_after(step), done))
                self._latest = steps, step
                if step == watched_step and not batch[VALID].all():
                    yield (watched := WatchedBatch(self._built.facts.marked(batch)))
                    watched.warn_if_counted()
                else:
                    yield self._built.facts.marked(batch)
                if self._may_suggest_processes:
                    self._warn_if_waiting()

    def _warn_if_waiting(self) -> None:
        """The wait for the very first batch goes on opening files and loading kernels."""
        if self._first_wait is None:
            self._first_wait = self.waited_seconds
            is_default = self._options.workers is None and not self._options.processes
            self._may_suggest_processes = is_default and gains_from_processes(code_of(self._node))
        waited = self.waited_seconds - self._first_wait
        share = waited / (waited + self._loop_seconds)
        if self._may_suggest_processes and waited > _LONG_WAIT and share > _MUCH_WAITING:
            self._may_suggest_processes = False
            warn(
                f"The loop has spent {share:.0%} of its time waiting for your own code, which runs "
                "inside it. Give loader() processes=True to read ahead, or workers=0 to keep that."
            )

    def _may_count_filler(self, steps: AnySteps) -> bool:
        """Whether the loop has to be watched for that. It is refused where it could not know."""
        # Accelerate's gather_for_metrics leaves it out.
        if not steps.filler or self._discounts_filler or self._is_prepared:
            return False
        if self._is_for_training():  # To train on it does no harm.
            return False
        is_dict = not (self._tuple_fields or self._collate_fn)
        if not is_dict and VALID not in (self._tuple_fields or ()):
            raise hidden_filler(steps.filler)
        return is_dict
