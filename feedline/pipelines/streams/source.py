"""A stream's source: how it divides itself between ranks, and iterating one rank's part."""

import contextlib
import copy
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.contract.encoded import Encoded
from feedline.contract.signatures import parameters_of
from feedline.contract.values.global_seeds import Draws
from feedline.contract.values.returned import as_sample
from feedline.core.batch import Sample
from feedline.core.digest import derive_key
from feedline.core.errors import SampleError, UsageError, explain
from feedline.pipelines.streams import web_dataset

GIVEN_TO_FACTORIES = ("rank", "world_size", "epoch")

#: A sample, and its position: a number that no other sample of any run or rank has.
Row = tuple[int, Sample]
_RUN_POSITIONS = 2**44


@dataclass(frozen=True)
class StreamSource:
    name: str
    #: A function or class that makes an iterable, or else the iterable itself.
    what: Any
    arguments: dict[str, Any]
    fields: tuple[str, ...] | None
    #: Whether it yields only this rank's samples by itself; None to find out.
    partitioned: bool | None
    seeds_globals: bool
    #: Of an object that keeps its place, so that each use can begin where the first did.
    first_state: Any
    key: int = 0

    def make(self, epoch: int, rank: int, world_size: int) -> tuple[Any, bool]:
        """The iterable, and whether it holds this rank's samples alone."""
        made, given = self.what, {}
        if callable(made) and (isinstance(made, type) or not hasattr(made, "__iter__")):
            offered = zip(GIVEN_TO_FACTORIES, (rank, world_size, epoch), strict=True)
            given = {name: value for name, value in offered if name in parameters_of(made)}
            made = made(**self.arguments | given)
        if callable(getattr(made, "set_epoch", None)):
            made.set_epoch(epoch)
        if self.partitioned or {"rank", "world_size"} <= given.keys():
            return made, self.partitioned is not False
        if web_dataset.is_web_dataset(made):
            return web_dataset.part_of(made, rank, world_size), True
        if (
            self.partitioned is None
            and world_size > 1
            and ("rank" in given or not isinstance(made, Sequence))
        ):
            raise UsageError(
                f"nothing says whether {self.name} finds its own rank's samples, and they must not "
                "be divided twice. Tell fl.stream(): partitioned=True if it does, or False if it "
                f"yields the same samples on all {world_size} ranks."
            )
        return made, False


def _is_node(made: Any) -> bool:
    return isinstance(made, getattr(sys.modules.get("torchdata.nodes"), "BaseNode", ()))


def state_of(made: Any) -> Any:
    """None if it cannot save and load one."""
    has_state = _is_node(made) or (hasattr(made, "state_dict") and hasattr(made, "load_state_dict"))
    return copy.deepcopy(made.state_dict()) if has_state else None


class SourceIteration:
    """One run through the source. It never reads beyond the samples that were asked for."""

    def __init__(
        self, source: StreamSource, run: int, rank: int, world_size: int, state: Any, count: int
    ) -> None:
        self._source, self._run, self._rank, self._world_size = source, run, rank, world_size
        #: Items taken from the source, other ranks' included.
        self.count = count
        self._seeds = Draws(None)
        with self._seeding() as seed:
            if seed:
                seed(derive_key(source.key, "start", run))
            self._made, self._is_own = source.make(run, rank, world_size)
            self._items = self._started(state)
        self._seeds = Draws([source.what, self._made])

    def _started(self, state: Any) -> Iterator[Any]:
        made = self._made
        if _is_node(made):
            made.reset(copy.deepcopy(state))
            return made
        if state is not None:
            made.load_state_dict(copy.deepcopy(state))
        if not hasattr(made, "__iter__"):
            raise UsageError(
                f"{self._source.name} gave a {type(made).__name__}, which cannot be iterated"
            )
        return iter(made)

    def source_state(self) -> Any:
        return state_of(self._made)

    @property
    def has_begun(self) -> bool:
        """A generator's body, which may reset its object's state, has not run before ``take``."""
        return not inspect.isgenerator(self._items)

    def close(self) -> None:
        if inspect.isgenerator(self._items):
            self._items.close()

    def take(self, wanted: int) -> list[Row]:
        """Fewer only at the end."""
        with self._seeding() as seed:
            return list(itertools.islice(self._rows(seed), wanted))

    def _seeding(self) -> contextlib.AbstractContextManager[Callable[[int], None] | None]:
        return self._seeds.borrowed() if self._source.seeds_globals else contextlib.nullcontext()

    def _rows(self, seed: Callable[[int], None] | None) -> Iterator[Row]:
        while True:
            number = self.count * self._world_size + self._rank if self._is_own else self.count
            position = self._run * _RUN_POSITIONS + number
            is_ours = number % self._world_size == self._rank
            try:
                if seed:
                    seed(derive_key(self._source.key, position))
                item = web_dataset.without_places(next(self._items))
                sample = self._as_sample(item) if is_ours else None
            except StopIteration:
                return
            except Exception as error:
                stage = f"stream {self._source.name!r}"
                raise SampleError(stage, explain(error), 0, name_row(position)) from error
            self.count += 1
            if sample is not None:
                yield position, sample

    def _as_sample(self, item: Any) -> Sample:
        sample = as_sample(item, self._source.fields)
        return {n: v.decode() if isinstance(v, Encoded) else v for n, v in sample.items()}


def name_row(position: int) -> str:
    run, number = divmod(position, _RUN_POSITIONS)
    return f"sample {number} of run {run}"
