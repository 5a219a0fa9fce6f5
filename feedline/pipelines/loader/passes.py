"""What the loaders of pipelines and of streams share."""

import collections
import contextlib
import functools
import inspect
import pickle
import time
import weakref
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from feedline.contract.source_adapter import SourceAdapter
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.values.evidence import is_installed
from feedline.core.batch import Batch
from feedline.core.checking import whole_number
from feedline.core.digest import derive_key
from feedline.core.errors import UsageError, unknown, warn
from feedline.core.runtime.callers import call_site, callers, module_of
from feedline.core.runtime.traffic import Traffic
from feedline.core.serialising import pickled_with_code
from feedline.integrations import accelerate, lightning
from feedline.pipelines.loader.collating import Collation
from feedline.pipelines.loader.epochs import Cursor, EpochKeeper
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.loader.state import STATE_VERSION, version_of
from feedline.pipelines.loader.steps import Step
from feedline.pipelines.plan.calls import Built

#: How many loaders have begun at epoch 0, by the place in the program and by what they read.
_beginnings = collections.Counter[Hashable]()


class Delivery(NamedTuple):
    """The arguments of a loader that say which rank gets its batches, and in what form."""

    batch_size: int | None
    placement: Placement
    device: Any
    channels_last: bool
    as_tuple: str | Sequence[str] | None
    collate_fn: Callable[[list[Any]], Any] | None


class Stats(NamedTuple):
    """What a loader has cost on this rank, over all its passes."""

    waited_seconds: float
    fetched_bytes: int
    requests: int
    skipped: int


class Passes:
    """The base class of both loaders. A subclass yields one pass's batches in ``_run_pass``."""

    #: The length of a pass, unless that is an epoch.
    _steps: int | None
    #: The attributes that cannot be pickled.
    _left_out_of_copies: tuple[str, ...] = ("_passes",)

    def __init__(self, built: Built[Any], delivery: Delivery, epochs: EpochKeeper) -> None:
        from feedline.pipelines.loader.handover import Handover

        size = delivery.batch_size
        self.batch_size: Any = None if size is None else whole_number("batch_size", size)
        #: How often an evaluation repeats a batch's loss, to gather it as rows.
        self._loss_repeats = self.batch_size
        #: How long the training loop has waited for batches, over all passes.
        self.waited_seconds = 0.0
        #: How many samples ``on_error="skip"`` has replaced on this rank, over all passes.
        self.skipped = 0
        self._traffic = Traffic()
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
        #: The world size and the answer when the user last asked ``len``, until a pass checks them.
        self._told_length: tuple[int, int] | None = None
        self._has_run = self._is_prepared = False
        accelerate.take_part(Passes)
        lightning.take_part(Passes)
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def __repr__(self) -> str:
        batches = f"{self.batch_size} samples a batch" if self.batch_size else "whole batches"
        return f"<Loader of {batches}: {self._built.lineage.shown_text}>"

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

    def __len__(self) -> int:
        """The batches in a whole pass. A pass that resumes a state yields only the rest.

        Under Accelerate it is that of all ranks together until ``prepare``, as for a DataLoader.
        """
        world_size = self._placement.count()
        length = self._length(world_size)
        # A library's length sets no schedule, and must not hide the user's.
        if is_installed(module_of(next(callers()))):
            return length
        accelerate.take_part(Passes)
        is_waiting = not (self._is_prepared or self._has_run or self._open_passes())
        if is_waiting and self._placement.is_found and accelerate.is_running_on(world_size):
            world_size, length = 1, length * world_size if self._steps else self._length(1)
        self._told_length = world_size, length
        return length

    def _length(self, world_size: int) -> int:
        raise NotImplementedError

    def _open_passes(self, state: str | None = None) -> list[Generator[Any, None, None]]:
        states = [state] if state else [inspect.GEN_CREATED, inspect.GEN_SUSPENDED]
        return [each for each in self._passes or () if inspect.getgeneratorstate(each) in states]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End any unfinished pass, and all threads and processes. The loader can be used again."""
        self._end_passes()

    def _end_passes(self) -> None:
        """An iterator that has not begun is no pass yet, and stays usable."""
        for batches in self._open_passes(inspect.GEN_SUSPENDED):
            batches.close()

    @property
    def sampler(self) -> SimpleNamespace:
        """An object with this loader's ``set_epoch``, where trainers like Lightning look for it."""
        return SimpleNamespace(set_epoch=functools.partial(lightning.set_epoch, self))

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """An object with this loader's ``batch_size``, where Lightning's DeepSpeed looks for it."""
        # Lightning 2.5.0 asks each batch sampler of a validation for its sampler.
        return SimpleNamespace(batch_size=self.batch_size, sampler=None)

    @property
    def stats(self) -> Stats:
        """A named tuple of what this loader has cost on this rank, over all passes.

        It has ``waited_seconds`` of the loop, ``fetched_bytes`` and ``requests`` to remote stores,
        and ``skipped`` samples. What a stream or your own code fetches is not counted.

        Example:
            >>> fl.source("gaussian", size=4).loader(2).stats
            Stats(waited_seconds=0.0, fetched_bytes=0, requests=0, skipped=0)
        """
        traffic = self._traffic
        return Stats(self.waited_seconds, traffic.fetched_bytes, traffic.requests, self.skipped)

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
            >>> loader.set_epoch(3)
            >>> loader.epoch, loader.state_dict()["position"]
            (3, 12)
        """
        if self._epochs.takes_back(epoch=(epoch := whole_number("epoch", epoch, least=0))):
            self._rewind()
        self._epochs.set_epoch(epoch, self._start_of)

    def _start_of(self, epoch: int, known: Cursor) -> int:
        """The first position of a pass of ``steps``, as reckoned from a place that is known."""
        raise NotImplementedError

    def _rewind(self) -> None:
        """For a loader that cannot tell its place from the cursor, once looks are taken back."""

    def _latest_step(self) -> Step:
        """That of the batch that is out."""
        raise NotImplementedError

    def _deliver_to(self, device: Any, is_prepared: bool = False) -> None:
        """For a framework that has been given this loader."""
        self._handover.default_to(device)
        if is_prepared:
            self._is_prepared, self._told_length = True, None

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
        return int(self._placement.count() * self.batch_size)

    def _run_pass(self) -> Generator[Batch, None, None]:
        raise NotImplementedError

    def _timed_pass(self) -> Generator[Any, None, None]:
        """A generator, so that nothing happens before the first ``next()``."""
        self._placement.refuse_tasks_in_doubt()
        self._handover.begin_pass()
        lightning.allow_uneven_ranks()
        epochs, site, count = self._epochs, call_site(), 0
        go_back = self._way_back() if self._open_passes(inspect.GEN_SUSPENDED) else None
        if epochs.takes_back(site):
            self._rewind()
        is_new = epochs.is_untouched
        self._note_place()
        epochs.may_look(site)
        began, batches = time.perf_counter(), self._run_pass()
        try:
            with accelerate.following(self) if self._is_prepared else contextlib.nullcontext():
                for batch in batches:
                    self.waited_seconds += (arrived := time.perf_counter()) - began
                    if self._collate_fn is not None:
                        yield self._handover.collated(batch)
                    else:
                        yield _as_tuple(batch, self._tuple_fields) if self._tuple_fields else batch
                    self._loop_seconds += (began := time.perf_counter()) - arrived
                    epochs.keep_looks()
                    if (count := count + 1) == 1:
                        self._check_after_first_batch(site, is_new)
            epochs.keep_looks()
        finally:
            batches.close()
            if go_back and not count and epochs.has_looked:
                go_back()

    def _way_back(self) -> Callable[[], None] | None:
        """Another pass is under way, whose place a look must leave as it is."""
        return functools.partial(vars(self._epochs).update, vars(self._epochs).copy())

    def _note_place(self) -> None:
        """Before each pass, for ``_rewind``."""

    def _check_after_first_batch(self, site: int, is_new: bool) -> None:
        """Once a pass has proved to be no look."""
        world_size, self._has_run = self._placement.count(), True
        told = self._told_length
        if told and told[0] != world_size and told[1] != (length := self._length(world_size)):
            is_in_accelerate = accelerate.is_running_on(world_size)
            advice = "Give the loader to prepare()" if is_in_accelerate else "Ask once they have"
            raise UsageError(
                f"len(loader) was {told[1]:,} before the ranks had divided the data, and is "
                f"{length:,} now, so a schedule that was made from it is wrong. {advice}, or give "
                f"the loader world_size={world_size}."
            )
        if self._is_for_training():
            key = site, repr(self), self._built.lineage, self._placement.resolve()
            # A sweep whose loaders go on to later epochs starts the count again.
            _beginnings[key] = _beginnings[key] + 1 if is_new else 0
            if _beginnings[key] == 3:
                warn(
                    "This is the third loader here that begins at epoch 0, with the same order and "
                    "draws. Make one loader before the loop over epochs. If each is a run of its "
                    "own, say so with set_epoch(0)."
                )

    def _is_for_training(self) -> bool:
        """Whether it reads an order that changes with the epoch, with gradients on."""
        return False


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
