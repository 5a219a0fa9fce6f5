"""What the loaders of pipelines and of streams share."""

import contextlib
import inspect
import pickle
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from feedline.contract.source_adapter import SourceAdapter
from feedline.contract.stage_adapter import StageAdapter
from feedline.core.batch import Batch
from feedline.core.checking import whole_number
from feedline.core.digest import derive_key
from feedline.core.errors import UsageError, unknown
from feedline.core.serialising import pickled_with_code
from feedline.pipelines.loader.collating import Collation
from feedline.pipelines.loader.epochs import EpochKeeper
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.loader.state import STATE_VERSION, version_of
from feedline.pipelines.plan.calls import Built


class Delivery(NamedTuple):
    """The arguments of a loader that say which rank gets its batches, and in what form."""

    batch_size: int
    placement: Placement
    device: Any
    channels_last: bool
    as_tuple: str | Sequence[str] | None
    collate_fn: Callable[[list[Any]], Any] | None


class Passes:
    """The base class of both loaders. A subclass yields one pass's batches in ``_run_pass``."""

    #: Lightning expects one of whatever has a ``sampler``.
    batch_sampler = None
    #: The attributes that cannot be pickled.
    _left_out_of_copies: tuple[str, ...] = ("_passes",)

    def __init__(self, built: Built[Any], delivery: Delivery, epochs: EpochKeeper) -> None:
        from feedline.pipelines.loader.handover import Handover

        self.batch_size = whole_number("batch_size", delivery.batch_size)
        #: How long the training loop has waited for batches, over all passes.
        self.waited_seconds = 0.0
        built.facts.refuse_disputes()
        #: What it was made from, and what it reads: an older state may have asked for its order.
        self._own = self._built = built
        self._placement = delivery.placement
        self._epochs = epochs
        final = {name for name, record in built.facts.records.items() if record.is_final}
        self._handover = Handover(delivery.device, delivery.channels_last, final)
        self._tuple_fields = _checked_fields(delivery.as_tuple)
        self._as_tuple, self._collate_fn = delivery.as_tuple, delivery.collate_fn
        #: How long the loop has taken over the batches.
        self._loop_seconds = 0.0
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def __repr__(self) -> str:
        return f"<Loader of {self.batch_size} samples a batch: {self._built.lineage.shown_text}>"

    def __getstate__(self) -> bytes:
        """A copy has this loader's place, and none of its passes, threads or processes."""
        return pickled_with_code(vars(self) | dict.fromkeys(self._left_out_of_copies))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state), _passes=weakref.WeakSet())

    def __iter__(self) -> Iterator[Any]:
        """Yield the batches of the next pass, which begins at the first ``next()``."""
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
        for batches in list(self._passes or ()):
            if inspect.getgeneratorstate(batches) == inspect.GEN_SUSPENDED:
                batches.close()

    @property
    def sampler(self) -> SimpleNamespace:
        """An object with this loader's ``set_epoch``, where trainers like Lightning look for it."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass or, once its last batch is out, that of the next.

        It counts from 0, and with ``steps`` it counts passes. After ``load_state_dict`` it is the
        epoch to go on with, so a training loop can run over ``range(loader.epoch, epochs)``.

        Example:
            >>> loader = fl.source("gaussian", size=4).loader(2)
            >>> [loader.epoch for batch in loader], loader.epoch
            ([0, 1], 1)
        """
        return self._epochs.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this, each pass is the one after the last.

        The pass starts at the beginning of that epoch, except that the epoch of a state that was
        just loaded keeps its position. So it is safe to call this at the top of every epoch. A
        stream cannot jump: its loader takes the number, and goes on from where it is.

        Args:
            epoch: The epoch, counted from 0. With ``steps``, the number of the pass.

        Raises:
            UsageError: If it is negative, or not a whole number.

        Example:
            >>> loader = fl.source("arrays", data={"x": np.arange(4)}).loader(2)
            >>> _ = next(iter(loader))
            >>> loader.set_epoch(0)
            >>> loader.epoch, next(iter(loader))["x"]
            (0, tensor([0, 1]))
        """
        self._catch_up(whole_number("epoch", epoch, least=0))
        self._epochs.set_epoch(int(epoch), self._step_width)

    def _catch_up(self, epoch: int) -> None:
        """For a loader that cannot tell its place from the epoch alone."""

    @contextlib.contextmanager
    def _loading(self, state: Any) -> Iterator[tuple[Built[Any], Mapping[str, Any]]]:
        """Gives what a state belongs to, and the state as it is written today."""
        if version_of(state) < STATE_VERSION:
            from feedline.migrations.states import migrating

            with migrating(state, self._own) as found:
                yield found
        else:
            yield self._own, state

    def _collation(
        self, stages: Sequence[StageAdapter], sources: Sequence[SourceAdapter]
    ) -> Collation | None:
        if self._collate_fn is None:
            return None
        seed = derive_key(self._built.lineage.seed, self._built.lineage.identity)
        return Collation(self._collate_fn, self._as_tuple, seed, stages, sources)

    def _step_width(self) -> int:
        return self._placement.count() * self.batch_size

    def _run_pass(self) -> Generator[Batch, None, None]:
        raise NotImplementedError

    def _timed_pass(self) -> Generator[Any, None, None]:
        """A generator, so that nothing happens before the first ``next()``."""
        self._placement.warn_if_tasks_are_alike()
        self._handover.begin_pass()
        began, batches = time.perf_counter(), self._run_pass()
        try:
            for batch in batches:
                self.waited_seconds += (arrived := time.perf_counter()) - began
                if self._collate_fn is not None:
                    yield self._handover.collated(batch)
                else:
                    yield _as_tuple(batch, self._tuple_fields) if self._tuple_fields else batch
                self._loop_seconds += (began := time.perf_counter()) - arrived
        finally:
            batches.close()


def _checked_fields(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = (given,) if isinstance(given, str) else given
    if not (isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names)):
        raise UsageError(
            f"as_tuple must name the fields in order, as in ('image', 'label'), not be {given!r}"
        )
    return tuple(names)


def _as_tuple(batch: Batch, fields: tuple[str, ...]) -> tuple[Any, ...]:
    try:
        return tuple(batch[name] for name in fields)
    except KeyError as error:
        raise unknown("field", error.args[0], batch, "as_tuple") from None
