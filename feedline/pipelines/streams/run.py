"""A source and its operators, and one run through them."""

import contextlib
import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from feedline.contract.facts import Facts
from feedline.contract.secrets import without_credentials
from feedline.contract.traits import RunTraits
from feedline.core.digest import call_text
from feedline.pipelines.plan.calls import Built, Lineage
from feedline.pipelines.streams.operators import Operator, TakeRows
from feedline.pipelines.streams.source import Row, SourceIteration, StreamSource


@dataclass(frozen=True)
class StreamChain:
    source: StreamSource
    operators: tuple[Operator, ...]

    @property
    def code(self) -> RunTraits:
        source = RunTraits(thread_safe=False, seeds_globals=self.source.seeds_globals)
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
    return stream_called(call_text("stream", source.name, **without_credentials(arguments)), source)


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
        self._take: TakeRows = self._source.take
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
