"""Passes over a stream, which runs on from one to the next."""

import contextlib
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

from feedline.contract.values.global_seeds import alone
from feedline.core.batch import VALID, Batch, Sample
from feedline.core.checking import whole_number
from feedline.core.digest import digest, literal
from feedline.core.errors import CheckpointError, FeedlineError, UsageError
from feedline.core.runtime.parallel import in_order
from feedline.pipelines.loader.device_stages import split_stream
from feedline.pipelines.loader.epochs import Cursor, EpochKeeper
from feedline.pipelines.loader.passes import Delivery, Passes
from feedline.pipelines.loader.state import checked_cursor, to_state
from feedline.pipelines.loader.steps import Step
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.reading import thread_count
from feedline.pipelines.streams.run import Bookmark, Run, StreamChain, on_batch
from feedline.pipelines.streams.source import Row

_REPLAYED_AT_ONCE = 256


class _Place(NamedTuple):
    """Where this rank is. Without a bookmark, it has to replay from the very start."""

    bookmark: Bookmark | None
    #: The latest sample, or its digest, to notice a replay that comes out differently.
    latest: Sample | str | None = None


class _Taken(NamedTuple):
    rows: list[Row]
    place: _Place


class StreamLoader(Passes):
    """This rank's batches of a stream, as dicts of tensors. Make one with ``Stream.loader``.

    Each pass over it yields ``steps`` full batches, and goes on where the last pass stopped. When
    the source ends it is started again. ``close``, or a ``with`` block, releases the source.

    Attributes:
        batch_size: The number of samples in a batch on this rank.
        waited_seconds: How long the training loop has waited for batches, over all passes.

    Example:
        >>> with fl.stream([{"x": x} for x in range(6)]).loader(2, steps=2) as loader:
        ...     [batch["x"] for batch in loader]
        [tensor([0, 1]), tensor([2, 3])]
    """

    _steps: int
    _left_out_of_copies = ("_passes", "_run", "_first_taken", "_held", "_latest_taken")

    def __init__(
        self,
        built: Built[StreamChain],
        delivery: Delivery,
        steps: int,
        workers: int | None,
        replay: bool,
    ) -> None:
        whole_number("batch_size", delivery.batch_size)
        self._steps = whole_number("steps", steps)
        epochs = EpochKeeper(None, self._steps)
        super().__init__(built, delivery, epochs)
        self._read_from(built.node)
        self._threads = min(1, thread_count(built.node.code, workers))
        self._place = self._before_looks = _Place(Bookmark(0))
        self._replays = replay
        self._run: Run | None = None
        #: The rows of the first look, and those that are to come again since it was taken back.
        self._first_taken: _Taken | None = None
        self._held: _Taken | None = None
        self._latest_taken: _Taken | None = None

    def _read_from(self, chain: StreamChain) -> None:
        self._collate = self._collation([o.stage for o in chain.operators[::-1] if o.stage], [])
        self._chain, self._handover.stages = (chain, []) if self._collate else split_stream(chain)

    def _length(self, world_size: int) -> int:
        return self._steps

    def _latest_step(self) -> Step:
        return Step(self._step_width(), self._epochs.cursor.step == self._steps)

    def close(self) -> None:
        """End any unfinished pass and its thread, and release the source's iterator.

        The loader can be used again. It then finds its place as it does after ``load_state_dict``,
        which may mean reading samples again. Leaving a ``with`` block calls this.
        """
        super().close()
        self._drop_run()

    def state_dict(self) -> dict[str, Any]:
        """Record how far the loader has come, for a checkpoint.

        It counts the batches that were delivered, not those that were read ahead. Any rank can
        resume from any rank's state, but does so fastest from its own.

        Returns:
            A dict for ``load_state_dict``. It may include the source's own state, so JSON can hold
            it only if it can hold that.

        Example:
            >>> loader = fl.stream([{"x": x} for x in range(6)]).loader(2, steps=3)
            >>> _ = next(iter(loader))
            >>> loader.state_dict()["step"]
            1
        """
        rank, world_size = self._placement.resolve()
        bookmark, latest = self._place
        # A tuple, which torch.distributed.checkpoint keeps whole whatever the source put in it.
        own = (rank, _digest(latest), *bookmark) if bookmark else ()
        state = to_state(self._epochs.cursor, self._steps, self._built.lineage)
        return state | {"world_size": world_size, "own": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state, on the same number of ranks.

        The next pass first finds its place. If the source has ``state_dict`` and
        ``load_state_dict``, and the stream has no ``shuffle`` or ``balance``, the source's own
        state is used. Otherwise the current run through the source is read again up to that place,
        and is refused if it comes out differently. With another rank's state, all earlier runs are
        read again too.

        Args:
            state: What ``state_dict`` returned.

        Raises:
            CheckpointError: If the state is damaged, from a newer release, from another stream, or
                was saved on another number of ranks.

        Example:
            >>> numbers = fl.stream([{"x": x} for x in range(6)])
            >>> loader, resumed = numbers.loader(2, steps=3), numbers.loader(2, steps=3)
            >>> _ = next(iter(loader))
            >>> resumed.load_state_dict(loader.state_dict())
            >>> [batch["x"] for batch in resumed]
            [tensor([2, 3]), tensor([4, 5])]
        """
        with self._loading(state) as (built, state):
            cursor = checked_cursor(state, built.lineage)
        rank, world_size = self._placement.resolve()
        if state.get("world_size") != world_size and cursor.position:
            raise CheckpointError(
                f"this stream's state was saved on {state.get('world_size')} ranks, and resumes on "
                f"no other number. Write the stream to shards to resume on {world_size}."
            )
        self.close()
        self._built = built
        self._read_from(built.node)
        own: Any = state.get("own") or (None,)
        self._place = _Place(Bookmark(*own[2:]), own[1]) if own[0] == rank else _Place(None)
        self._epochs.load(cursor)

    def _way_back(self) -> Callable[[], None] | None:
        """There is one iterator, which a pass that reads ahead cannot share."""
        if self._threads or self._handover.reads_ahead:
            if not self._epochs.has_looked:
                raise UsageError(
                    "another pass over this stream is under way, and has read ahead. Look at a "
                    "batch between passes, or end that pass with close()."
                )
            self._end_passes()
            return None
        of_epochs, place = super()._way_back(), self._place
        looks = self._before_looks, self._first_taken

        def go_back() -> None:
            assert of_epochs
            of_epochs()
            if self._place is not place:
                self._held, self._place = self._latest_taken, place
            self._before_looks, self._first_taken = looks

        return go_back

    def _check_after_first_batch(self, site: int, is_new: bool) -> None:
        self._end_passes()
        super()._check_after_first_batch(site, is_new)

    def _note_place(self) -> None:
        if not self._epochs.has_looked:
            self._before_looks, self._first_taken = self._place, None

    def _rewind(self) -> None:
        """The rows of one look come again from memory, since a replay may be long, or differ."""
        if self._threads or self._handover.reads_ahead:
            self._end_passes()
        if self._held:
            return
        if self._run and self._first_taken and self._first_taken.place is self._place:
            self._held = self._first_taken
        else:
            self._drop_run()
        self._place = self._before_looks

    def _run_pass(self) -> Generator[Batch, None, None]:
        epoch, position, step = start = self._epochs.next_start
        self._epochs.begin_pass(start)
        if self._run is None:
            self._resume()
        reads = self._reads(range(step, self._steps))
        places = []

        def batches() -> Generator[Batch, None, None]:
            for batch, place in reads:
                places.append(place)
                yield batch

        try:
            for batch in self._handover.deliver(batches()):
                position, step = position + self.batch_size, step + 1
                self._epochs.delivered(Cursor(epoch, position, step))
                self._place = places.pop(0)
                yield batch
        finally:
            reads.close()
            # What was read ahead, or failed halfway, is read again from the bookmark.
            delivered = (self._place.bookmark or ())[:2]
            if (self._run and self._run.bookmark()[:2] != delivered) or places:
                self._drop_run()

    def _reads(self, steps: range) -> Generator[tuple[Batch, _Place], None, None]:
        """The first is made while the loop waits, to see whether the user's code draws."""
        draws = (*self._chain.code.draws, *([self._collate.draws] if self._collate else []))
        if self._threads and draws and steps:
            with alone(draws):
                first, steps = self._read(steps[0]), steps[1:]
            yield first
        threads = 0 if any(each.may_draw for each in draws) else self._threads
        yield from in_order(self._read, steps, threads)

    def _read(self, step: int) -> tuple[Batch, _Place]:
        taken, self._held = self._held, None
        if taken is None:
            rows = self._take(self.batch_size)
            assert self._run is not None
            taken = _Taken(rows, _Place(self._run.bookmark(), rows[-1][1]))
        self._first_taken, self._latest_taken = self._first_taken or taken, taken
        rows, place = taken
        batch = on_batch("loader", rows, lambda batch, positions: batch | {VALID: positions >= 0})
        batch = self._collate(batch, rows[0][0]) if self._collate else batch
        return self._handover.ahead(batch, self.batch_size)[0], place

    def _take(self, wanted: int) -> list[Row]:
        if self._run is None:
            raise FeedlineError("this stream has failed")
        needed = self._steps * self.batch_size
        try:
            rows = self._run.take(wanted)
            while len(rows) < wanted:
                if self._run.done < needed:
                    raise FeedlineError(
                        f"the stream ended after {self._run.done:,} samples on rank "
                        f"{self._placement.resolve()[0]}, but a pass of {self._steps:,} steps "
                        f"needs {needed:,}. Lower steps=, or make the stream longer."
                    )
                self._start(Bookmark(self._run.bookmark().run + 1), follows_on=True)
                rows += self._run.take(wanted - len(rows))
        except BaseException:
            self._drop_run()
            raise
        return rows

    def _start(self, bookmark: Bookmark, follows_on: bool = False) -> None:
        self._drop_run()
        self._run = Run(self._chain, bookmark, *self._placement.resolve(), follows_on)

    def _drop_run(self) -> None:
        run, self._run, self._held = self._run, None, None
        if run:
            with contextlib.suppress(ValueError):  # A generator that another thread is running.
                run.close()

    def _resume(self) -> None:
        bookmark, latest = self._place
        left = bookmark.done - bookmark.done_then if bookmark else self._epochs.cursor.position
        if left and not self._replays:
            return self._start(Bookmark((bookmark.run if bookmark else self.epoch) + 1))
        self._start(bookmark or Bookmark(0))
        rows = []
        while left:
            rows = self._take(min(left, _REPLAYED_AT_ONCE))
            left -= len(rows)
        if rows and latest and _digest(rows[-1][1]) != _digest(latest):
            self._drop_run()
            raise CheckpointError(
                "this stream came out differently in its replay, so samples would be repeated or "
                "lost. Seed its shuffles, or give the loader replay=False to begin a new run."
            )


def _digest(sample: Sample | str | None) -> str:
    return digest(literal(sample)) if isinstance(sample, dict) else sample or ""
