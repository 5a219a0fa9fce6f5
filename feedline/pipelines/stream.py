"""The value that users hold for a source that can only be iterated."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from feedline.contract.argument_types import as_optional_names
from feedline.contract.arguments import bind
from feedline.contract.registry import registry
from feedline.contract.secrets import without_credentials
from feedline.contract.signatures import parameters_of, takes
from feedline.contract.stage_adapter import StageAdapter
from feedline.core.batch import Batch, Sample, collate, samples_of
from feedline.core.checking import checked_weights, whole_number
from feedline.core.digest import call_text
from feedline.core.errors import UsageError
from feedline.pipelines.entry import open as open_shards
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.loader.stream_loader import StreamLoader
from feedline.pipelines.nodes.lineage import Lineage
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.released import continues_as_twin, keeps_twin, with_twin
from feedline.pipelines.staging import EXAMPLES, Staging
from feedline.pipelines.streams.operators import (
    Apply,
    BalanceByRejection,
    BufferedShuffle,
    Filter,
    Operator,
)
from feedline.pipelines.streams.run import StreamChain
from feedline.pipelines.streams.source import GIVEN_TO_FACTORIES, StreamSource, state_of
from feedline.pipelines.streams.web_dataset import folders_of, is_web_dataset
from feedline.pipelines.writing.claiming import destination, refuse_to_replace_input
from feedline.pipelines.writing.job import folders_read_by
from feedline.pipelines.writing.streams import write_stream


def stream(
    what: Any,
    /,
    *,
    fields: str | Sequence[str] | None = None,
    partitioned: bool | None = None,
    seed_globals: bool | None = None,
    **arguments: Any,
) -> "Stream":
    """A generator function, an iterable dataset, a torchdata node, a WebDataset or a plugin.

    A function or class that names ``rank`` and ``world_size`` is given them, and must yield that
    part alone; one that names ``epoch`` is told which run this is. ``partitioned=True`` says that
    the source finds its part by itself. Of any other, each rank keeps every world_size-th sample.
    """
    name = what if isinstance(what, str) else getattr(what, "__name__", type(what).__name__)
    what = registry().find("source", what).factory if isinstance(what, str) else what
    is_factory = isinstance(what, type) or not hasattr(what, "__iter__")
    if is_factory and not callable(what):
        raise UsageError(f"a {name} cannot be iterated. If it has items by index, use fl.source().")
    first_state = None if is_factory else state_of(what)
    if not is_factory and hasattr(what, "__next__") and first_state is None:
        raise UsageError(f"a {type(what).__name__} runs only once. Give a function that makes it.")
    ours = [each for each in GIVEN_TO_FACTORIES if is_factory and each in parameters_of(what)]
    if clash := arguments.keys() & ours:
        raise UsageError(f"{clash.pop()}= is given to {name} by the loader. Leave it out here.")
    bound = bind(f"stream {name!r}", what if is_factory else lambda: None, arguments, ours)
    if seed_globals is None:
        # A source that divides itself may rely on the seeds that its user has set on each rank.
        seed_globals = not (partitioned or "rank" in ours or is_web_dataset(what))
    settings = as_optional_names(fields), partitioned, seed_globals

    def started(identifying: dict[str, Any]) -> Stream:
        call = call_text("stream", name, **identifying)
        lineage, key = Lineage.of_source(call, 0, None).keyed("source", None)
        source = StreamSource(name, what, bound.values, *settings, key, first_state)
        return Stream(StreamChain(source, ()), lineage, {})

    identifying = without_credentials(bound.identifying)
    if len(identifying) == len(bound.identifying):
        return started(identifying)
    return with_twin(started(identifying), lambda: started(bound.identifying))


class Stream(Staging):
    """Samples in the order in which they come. Writing them to shards gives a full pipeline."""

    def __init__(self, chain: StreamChain, lineage: Lineage, meta: dict[str, Any]) -> None:
        self._chain, self._lineage, self._meta = chain, lineage, meta

    def __repr__(self) -> str:
        return f"<Stream: {self._lineage.shown_text}>"

    def __iter__(self) -> Iterator[Sample]:
        """The samples of the first run, for all ranks."""
        return (sample for rows in self._chain.chunks(1) for _, sample in rows)

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of what its stages say about the data."""
        return copy.deepcopy(self._meta)

    @keeps_twin
    def filter(self, predicate: Callable[..., Any], *, seed: int | None = None) -> Self:
        """The samples that ``predicate(sample)`` accepts. It gets an ``rng`` if it names one."""
        takes(predicate, "rng")
        lineage, key = self._lineage.keyed("filter", seed)
        call = call_text("filter", predicate, seed=lineage.seed)
        return self._then(Filter(predicate, key), lineage.then_ordering(call))

    @keeps_twin
    def shuffle(self, *, buffer: int = 1000, seed: int | None = None) -> Self:
        """Draw each sample at random from the next ``buffer``."""
        lineage, key = self._lineage.keyed("shuffle", seed)
        call = call_text("shuffle", seed=lineage.seed, buffer=buffer)
        operator = BufferedShuffle(whole_number("buffer", buffer), key)
        return self._then(operator, lineage.then_ordering(call))

    @keeps_twin
    def balance(self, by: str = "label", weights: Mapping[Any, float] | None = None) -> Self:
        """Drop samples of common classes: to ``{class: weight}``, or equal among those seen."""
        if weights is not None:
            if not isinstance(weights, Mapping):
                raise UsageError(f"a stream's weights must be {{class: weight}}, not {weights!r}")
            checked_weights(weights.values(), "weights")
        call = call_text("balance", by, weights=weights)
        return self._then(BalanceByRejection(by, weights), self._lineage.then_ordering(call))

    @continues_as_twin
    def write(
        self,
        dest: str | os.PathLike[str],
        samples_per_shard: int | None = None,
        *,
        codecs: Mapping[str, str] | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Pipeline:
        """Write the first run, to its end, as shards, and return the opened set."""
        folder = destination(dest, storage_options)
        what = self._chain.source.what
        read_from = folders_read_by(what._node) if isinstance(what, Pipeline) else folders_of(what)
        refuse_to_replace_input(read_from, folder)
        settings = (samples_per_shard, codecs or {}, overwrite)
        write_stream(self._chain, self._lineage, self.meta, folder, *settings)
        return open_shards(dest, storage_options=storage_options)

    def loader(
        self,
        batch_size: int,
        *,
        steps: int | None = None,
        workers: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        device: Any = None,
        channels_last: bool = False,
    ) -> StreamLoader:
        """Passes of ``steps`` full batches. With ``workers``, one thread reads ahead."""
        if steps is None:
            raise UsageError(
                "a stream has no length, so its loader needs steps= for ranks to agree on"
            )
        placement = Placement(rank, world_size, group)
        return StreamLoader(
            self._chain, self._lineage, batch_size, placement, device, channels_last, steps, workers
        )

    def _then(
        self, operator: Operator, lineage: Lineage, meta: dict[str, Any] | None = None
    ) -> Self:
        chain = StreamChain(self._chain.source, (*self._chain.operators, operator))
        return type(self)(chain, lineage, self.meta | (meta or {}))

    def _with_entries(self, entries: dict[str, Any], lineage: Lineage) -> Self:
        return type(self)(self._chain, lineage, self.meta | entries)

    def _examples(self) -> list[Sample]:
        rows = (rows[0] for rows in self._chain.chunks(1, EXAMPLES))
        return [next(samples_of(collate([sample]))) for _, sample in rows]

    def _upstream(self) -> "_StreamUpstream":
        return _StreamUpstream(self._chain, self.meta)

    def _with_stage(
        self, stage: StageAdapter, key: int, meta: dict[str, Any], lineage: Lineage
    ) -> Self:
        return self._then(Apply(stage, key), lineage, meta)


class _StreamUpstream:
    def __init__(self, chain: StreamChain, meta: dict[str, Any]) -> None:
        self._chain, self.meta = chain, meta

    def batches(self, most_samples: int) -> Iterator[Batch]:
        for rows in self._chain.chunks(32, most_samples):
            yield collate([sample for _, sample in rows])
