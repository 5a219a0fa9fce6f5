"""The steps of a stream, and one run through them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.contract.calling import located
from feedline.contract.facts import Facts
from feedline.contract.secrets import as_private, without_credentials
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.traits import RunTraits
from feedline.contract.values.copies import copied
from feedline.contract.values.functions import verdicts
from feedline.contract.values.global_seeds import Draws, until_settled
from feedline.core.batch import Batch, Indices, collate, samples_of
from feedline.core.digest import call_text, derive_key
from feedline.core.errors import SampleError, UsageError, listing, unknown
from feedline.core.runtime.locks import cached_property
from feedline.kernels.random import row_keys
from feedline.pipelines.plan.calls import Built, Lineage
from feedline.pipelines.streams.source import Row, SourceIteration, StreamSource, name_row

_TakeRows: TypeAlias = Callable[[int], list[Row]]

_MOST_REJECTED = 1_000_000
# A class may run this many samples ahead, so that classes do not simply alternate.
_LEAD = 3


class Operator:
    """A step of a stream. It wraps ``take(n) -> rows``, which gives fewer only at the end."""

    #: Whether its output depends on earlier samples, so that resuming has to replay them.
    remembers = False
    code = RunTraits(thread_safe=False)
    stage: StageAdapter | None = None

    def wrap(self, take: _TakeRows) -> _TakeRows:
        raise NotImplementedError


def on_batch(stage: str, rows: list[Row], work: Callable[[Any, Indices], Any]) -> Any:
    by_position = dict(rows)

    def run(positions: Indices) -> Any:
        return work(collate([by_position[each] for each in positions.tolist()]), positions)

    positions = np.array([position for position, _ in rows])
    try:
        return run(positions)
    except Exception as error:
        failure = located(error, stage, positions, name_row, run)
        raise failure from failure.__cause__


class Apply(Operator):
    stage: StageAdapter

    def __init__(self, stage: StageAdapter, key: int) -> None:
        self.stage, self._key = stage, key
        self.code = stage.code

    def _apply(self, batch: Batch, positions: Indices) -> Batch:
        def attempt() -> Batch:
            # A stream cannot be read again, so a second try needs its input untouched.
            given = copied(batch) if self.stage.draws else batch
            return self.stage(given, row_keys(self._key, positions), len(positions))

        return until_settled(attempt)

    def wrap(self, take: _TakeRows) -> _TakeRows:
        def applied(wanted: int) -> list[Row]:
            if not (rows := take(wanted)):
                return []
            batch = on_batch(self.stage.name, rows, self._apply)
            return [(row[0], sample) for row, sample in zip(rows, samples_of(batch), strict=True)]

        return applied


def _keeping(
    stage: str, take: _TakeRows, choose: Callable[[list[Row]], list[Row]], why: Callable[[], str]
) -> _TakeRows:
    def kept(wanted: int) -> list[Row]:
        chosen: list[Row] = []
        rejected = 0
        while len(chosen) < wanted and (rows := take(wanted - len(chosen))):
            accepted = choose(rows)
            chosen += accepted
            rejected = 0 if accepted else rejected + len(rows)
            if rejected >= _MOST_REJECTED:
                raise SampleError(
                    stage, f"it rejected {rejected:,} samples in a row. {why()}", None
                )
        return chosen

    return kept


@dataclass(frozen=True)
class Filter(Operator):
    predicate: Callable[..., Any]
    key: int

    @cached_property
    def code(self) -> RunTraits:
        return RunTraits(thread_safe=False, draws=(Draws(self.predicate),))

    def wrap(self, take: _TakeRows) -> _TakeRows:
        def judge(batch: Any, positions: Indices) -> list[bool]:
            return verdicts(self.predicate, batch, row_keys(self.key, positions), *self.code.draws)

        def choose(rows: list[Row]) -> list[Row]:
            return list(itertools.compress(rows, on_batch("filter()", rows, judge)))

        return _keeping("filter()", take, choose, lambda: "Loosen the predicate.")


@dataclass(frozen=True)
class BufferedShuffle(Operator):
    size: int
    key: int
    remembers = True

    def wrap(self, take: _TakeRows) -> _TakeRows:
        buffer: list[Row] = []
        rng = None

        def shuffled(wanted: int) -> list[Row]:
            nonlocal rng
            arrivals = iter(take(self.size - len(buffer) + wanted))
            rows: list[Row] = []
            buffer.extend(itertools.islice(arrivals, self.size - len(buffer)))
            while buffer and len(rows) < wanted:
                # The first position differs between runs and ranks.
                rng = rng or np.random.default_rng(derive_key(self.key, buffer[0][0]))
                place = int(rng.random() * len(buffer))
                rows.append(buffer[place])
                buffer[place] = buffer[-1]
                buffer[-1:] = [] if (arrival := next(arrivals, None)) is None else [arrival]
            return rows

        return shuffled


@dataclass(frozen=True)
class BalanceByRejection(Operator):
    """Drops each sample whose class is too far ahead of the class that lags most."""

    field: str
    weights: Mapping[Any, float] | None
    remembers = True

    def wrap(self, take: _TakeRows) -> _TakeRows:
        weights = {name: weight for name, weight in (self.weights or {}).items() if weight}
        lightest = min(weights.values(), default=1)
        levels = dict.fromkeys(weights, 0.0)

        def accepts(sample: Any) -> bool:
            if self.field not in sample:
                raise unknown("field", self.field, sample, "balance()")
            if np.size(sample[self.field]) != 1:
                raise UsageError(
                    f"balance() of a stream needs one class a sample in {self.field!r}"
                )
            name = np.asarray(sample[self.field]).item()
            lowest = min(levels.values(), default=0)
            if self.weights is None:
                levels.setdefault(name, lowest)
            elif name not in self.weights:
                name = str(name)  # The keys of JSON and TOML are text.
            if name not in levels or levels[name] >= lowest + _LEAD:
                return False
            levels[name] += lightest / weights.get(name, 1)
            return True

        def why() -> str:
            lowest = min(levels.values())
            lagging = listing(name for name, level in levels.items() if level == lowest)
            return f"Class {lagging} no longer arrives. Leave it out of weights, or shuffle first."

        return _keeping("balance()", take, lambda rows: [r for r in rows if accepts(r[1])], why)


@dataclass(frozen=True)
class StreamChain:
    source: StreamSource
    operators: tuple[Operator, ...]

    @property
    def code(self) -> RunTraits:
        draws = (Draws(None, is_declared=True),) if self.source.seeds_globals else ()
        source = RunTraits(thread_safe=False, draws=draws)
        return RunTraits.together([source, *(operator.code for operator in self.operators)])

    def then(self, operator: Operator) -> "StreamChain":
        return StreamChain(self.source, (*self.operators, operator))

    def chunks(self, length: int, most: float = math.inf) -> Generator[list[Row], None, None]:
        """The first run, undivided."""
        with contextlib.closing(Run(self, Bookmark(0), 0, 1)) as run:
            while rows := run.take(int(min(length, most - run.done))):
                yield rows


def from_stream(source: StreamSource, arguments: dict[str, Any]) -> Built[StreamChain]:
    """``arguments`` are those that say what the data is."""
    given = as_private(without_credentials(arguments))
    return stream_called(call_text("stream", source.name, **given), source)


def stream_called(text: str, source: StreamSource) -> Built[StreamChain]:
    lineage, key = Lineage.of_source(text, 0, None).keyed("source", None)
    return Built(StreamChain(replace(source, key=key), ()), lineage, Facts())


class Bookmark(NamedTuple):
    """A place in a run: a state of the source, or else its start, and how much to replay."""

    run: int
    #: Samples that have come out in this run.
    done: int = 0
    source_state: Any = None
    #: Items that had been taken from the source, and samples that had come out, at that state.
    taken: int = 0
    done_then: int = 0


class Run:
    def __init__(
        self,
        chain: StreamChain,
        start: Bookmark,
        rank: int,
        world_size: int,
        follows_on: bool = False,
    ) -> None:
        """With ``follows_on``, the source has just ended a run and is left to begin its next."""
        state = start.source_state
        state = chain.source.first_state if state is None and not follows_on else state
        self._source = SourceIteration(
            chain.source, start.run, rank, world_size, state, start.taken
        )
        self._remembers = any(operator.remembers for operator in chain.operators)
        if self._remembers and start.source_state is None and self._source.has_begun:
            start = start._replace(source_state=self._source.source_state())
        self._start, self.done = start, start.done_then
        self._take: _TakeRows = self._source.take
        for operator in chain.operators:
            self._take = operator.wrap(self._take)

    def take(self, wanted: int) -> list[Row]:
        rows = self._take(wanted) if wanted else []
        self.done += len(rows)
        return rows

    def bookmark(self) -> Bookmark:
        state = None if self._remembers else self._source.source_state()
        if state is None:
            return self._start._replace(done=self.done)
        return Bookmark(self._start.run, self.done, state, self._source.count, self.done)

    def close(self) -> None:
        self._source.close()
