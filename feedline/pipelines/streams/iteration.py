"""Iterating one rank's part of a stream's source, from its start or from a state."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from feedline.contract.encoded import Encoded
from feedline.contract.global_seeds import GlobalSeeds
from feedline.contract.returned import as_sample
from feedline.core.batch import Sample
from feedline.core.digest import derive_key
from feedline.core.errors import SampleError, UsageError, explain
from feedline.pipelines.streams import web_dataset
from feedline.pipelines.streams.source import StreamSource, is_node, state_of

#: A sample, and its position: a number that no other sample of any run or rank has.
Row = tuple[int, Sample]
_RUN_POSITIONS = 2**44


class SourceIteration:
    """One run through the source. It never reads beyond the samples that were asked for."""

    def __init__(
        self,
        source: StreamSource,
        run: int,
        rank: int,
        world_size: int,
        state: Any = None,
        count: int = 0,
    ) -> None:
        self._source, self._run, self._rank, self._world_size = source, run, rank, world_size
        #: Items taken from the source, other ranks' included.
        self.count = count
        self._seeds = GlobalSeeds(None)
        with self._seeding() as seed:
            if seed:
                seed(derive_key(source.key, "start", run))
            self._made, self._is_own = source.make(run, rank, world_size)
            self._items = self._started(state)
        self._seeds = GlobalSeeds([source.what, self._made])

    def _started(self, state: Any) -> Iterator[Any]:
        made = self._made
        if is_node(made):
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
