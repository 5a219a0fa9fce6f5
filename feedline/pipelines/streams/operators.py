"""The steps of a stream. Each wraps ``take(n) -> rows``, which gives fewer only at the end."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from feedline.contract.calling import located
from feedline.contract.signatures import takes
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.traits import RunTraits
from feedline.contract.values.functions import for_each_sample
from feedline.core.batch import Batch, Indices, collate, samples_of
from feedline.core.digest import derive_key
from feedline.core.errors import SampleError, UsageError, listing, unknown
from feedline.kernels.random import row_keys
from feedline.pipelines.streams.source import Row, name_row

TakeRows: TypeAlias = Callable[[int], list[Row]]

_MOST_REJECTED = 1_000_000
# A class may run this many samples ahead, so that classes do not simply alternate.
_LEAD = 3


class Operator:
    #: Whether its output depends on earlier samples, so that resuming has to replay them.
    remembers = False
    code = RunTraits(thread_safe=False)
    stage: StageAdapter | None = None

    def wrap(self, take: TakeRows) -> TakeRows:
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
        return self.stage(batch, row_keys(self._key, positions), len(positions))

    def wrap(self, take: TakeRows) -> TakeRows:
        def applied(wanted: int) -> list[Row]:
            if not (rows := take(wanted)):
                return []
            batch = on_batch(self.stage.name, rows, self._apply)
            return [(row[0], sample) for row, sample in zip(rows, samples_of(batch), strict=True)]

        return applied


def _keeping(
    stage: str, take: TakeRows, choose: Callable[[list[Row]], list[Row]], why: Callable[[], str]
) -> TakeRows:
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

    def wrap(self, take: TakeRows) -> TakeRows:
        keyed = takes(self.predicate, "rng")

        def judge(batch: Any, positions: Indices) -> list[bool]:
            keys = row_keys(self.key, positions) if keyed else None
            return for_each_sample(self.predicate, batch, keys, bool)

        def choose(rows: list[Row]) -> list[Row]:
            return list(itertools.compress(rows, on_batch("filter()", rows, judge)))

        return _keeping("filter()", take, choose, lambda: "Loosen the predicate.")


@dataclass(frozen=True)
class BufferedShuffle(Operator):
    size: int
    key: int
    remembers = True

    def wrap(self, take: TakeRows) -> TakeRows:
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

    def wrap(self, take: TakeRows) -> TakeRows:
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
