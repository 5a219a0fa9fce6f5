"""The value that users hold for a source that can only be iterated."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from feedline.contract.argument_types import as_optional_names
from feedline.contract.arguments import bind
from feedline.contract.registry import registry
from feedline.contract.signatures import parameters_of, takes
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.usual_names import with_advice_on_arguments
from feedline.core.batch import Batch, Sample, collate, samples_of
from feedline.core.checking import checked_weights, whole_number
from feedline.core.digest import Private, call_text
from feedline.core.errors import UsageError
from feedline.pipelines.entry import open as open_shards
from feedline.pipelines.loader.passes import Delivery
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.plan.calls import Built, called
from feedline.pipelines.plan.node import check_limits
from feedline.pipelines.staging import EXAMPLES, Staging
from feedline.pipelines.streams.loader import StreamLoader
from feedline.pipelines.streams.run import (
    Apply,
    BalanceByRejection,
    BufferedShuffle,
    Filter,
    StreamChain,
    from_stream,
)
from feedline.pipelines.streams.source import GIVEN_TO_FACTORIES, StreamSource, state_of
from feedline.pipelines.streams.web_dataset import folders_of, is_web_dataset
from feedline.pipelines.writing.claiming import Write, destination
from feedline.pipelines.writing.job import folders_read_by, write_stream


def stream(
    what: Any,
    /,
    *,
    fields: str | Sequence[str] | None = None,
    partitioned: bool | None = None,
    seed_globals: bool | None = None,
    **arguments: Any,
) -> "Stream":
    """Start a stream from a source that can only be iterated.

    Each time through the source is called a *run*. Ranks divide a run in one of these ways. A
    function or class with parameters named ``rank`` and ``world_size`` is given them, and must
    yield only that rank's samples. A WebDataset is divided by shards, or by samples if it has fewer
    shards than there are ranks. Any other source is read whole by every rank, which keeps every
    ``world_size``-th sample, so it must come out the same on all of them.

    Args:
        what: A function or class that makes an iterable, such as a generator function; an iterable
            such as an ``IterableDataset``, a torchdata node or a WebDataset; or the name of a
            registered source. The number of the run is passed to a parameter named ``epoch``, and
            to a ``set_epoch`` method, if there is one.
        fields: Names for the parts of samples that are tuples.
        partitioned: True if the source finds its own rank's samples by itself, and False if it does
            not. Without it, on several ranks, a source is refused unless it is a list, a
            ``WebDataset``, or takes ``rank`` and ``world_size``.
        seed_globals: Whether to seed the global random generators for each sample, and then restore
            them. By default this is done if every rank reads the whole source. It costs time, and
            keeps a loader from reading ahead.
        **arguments: The arguments of the function, class or registered source.

    Returns:
        A ``Stream``. No sample is read until it is used.

    Raises:
        UsageError: If ``what`` cannot be iterated, or only once, as a generator object can, or an
            argument is invalid.

    Example:
        >>> def numbers(rank, world_size, size):
        ...     for number in range(rank, size, world_size):
        ...         yield {"x": number}
        >>> loader = fl.stream(numbers, size=8).loader(2, steps=2, rank=1, world_size=2)
        >>> [batch["x"] for batch in loader]
        [tensor([1, 3]), tensor([5, 7])]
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
    parts = as_optional_names(fields)
    source = StreamSource(name, what, bound.values, parts, partitioned, seed_globals, first_state)
    return Stream(called(from_stream, source=source, arguments=bound.identifying))


class Stream(Staging[StreamChain]):
    """Samples in the order in which a source yields them, with no length and no index.

    Make one with ``fl.stream``. Its methods return a new stream and leave this one as it is. It
    promises less than a ``Pipeline``: its batches depend on the number of ranks, it shuffles only
    within a buffer, and resuming may have to read samples again. Writing it to shards once gives a
    pipeline.

    Example:
        >>> words = fl.stream(lambda: ({"word": word} for word in ["a", "b", "c"]))
        >>> [sample["word"] for sample in words]
        ['a', 'b', 'c']
    """

    def __init__(self, built: Built[StreamChain]) -> None:
        check_limits(0, len(built.node.operators))
        super().__init__(built)

    @property
    def _chain(self) -> StreamChain:
        return self._built.node

    def __repr__(self) -> str:
        return f"<Stream: {self._built.lineage.shown_text}>"

    def __iter__(self) -> Iterator[Sample]:
        """Yield the samples of the first run through the source, not divided between ranks."""
        return (sample for rows in self._chain.chunks(1) for _, sample in rows)

    def filter(self, predicate: Callable[..., Any], *, seed: int | None = None) -> Self:
        """Drop the samples that a test rejects.

        Reading raises ``SampleError`` once a million samples in a row have been rejected.

        Args:
            predicate: ``predicate(sample)``, which returns whether to keep the sample. If it has a
                parameter named ``rng``, it gets a NumPy generator seeded for that sample.
            seed: Seeds the random draws. By default, the last seed given earlier in the chain, else
                0.

        Returns:
            A stream of the accepted samples.

        Example:
            >>> words = fl.stream([{"word": word} for word in ["a", "bb", "c"]])
            >>> list(words.filter(lambda sample: len(sample["word"]) == 1))
            [{'word': 'a'}, {'word': 'c'}]
        """
        return self._then(_filter, predicate=predicate, seed=seed)

    def shuffle(self, *, buffer: int = 1000, seed: int | None = None) -> Self:
        """Shuffle roughly, by drawing each sample at random from a buffer of the next ones.

        The order differs in each run through the source. A loader that resumes has to read the
        current run again from its start.

        Args:
            buffer: How many samples each rank holds in memory. More gives a better shuffle.
            seed: Seeds the order. By default, the last seed given earlier in the chain, else 0.

        Returns:
            A stream of the same samples in another order.

        Example:
            >>> letters = fl.stream([{"letter": letter} for letter in "abcdef"])
            >>> "".join(sample["letter"] for sample in letters.shuffle(buffer=4, seed=1))
            'dceabf'
        """
        return self._then(_shuffle, buffer=buffer, seed=seed)

    def balance(self, by: str = "label", weights: Mapping[Any, float] | None = None) -> Self:
        """Even out the classes by dropping samples of those that are ahead of their share.

        No sample is repeated, so the rarest class sets how many are kept. Shuffle first if the
        source is sorted by class. Reading raises ``SampleError`` once a million samples in a row
        have been dropped. A loader that resumes has to read the current run again from its start.

        Args:
            by: The field that holds each sample's class, as a single value.
            weights: ``{class: weight}``, with classes given by value. One that is not listed is
                dropped. By default, equal shares for the classes seen so far.

        Returns:
            A stream of the samples that are kept, in their order.

        Raises:
            UsageError: If ``weights`` is not a dict, or its values are negative or all zero.

        Example:
            >>> rare = fl.stream([{"label": int(n % 10 == 0)} for n in range(1000)])
            >>> np.bincount([sample["label"] for sample in rare.balance("label")])
            array([102, 100])
        """
        return self._then(_balance, by=by, weights=weights)

    def write(
        self,
        dest: str | os.PathLike[str],
        samples_per_shard: int | None = None,
        *,
        codecs: Mapping[str, str] | None = None,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Pipeline:
        """Write one whole run through the source as WebDataset shards, from this one process.

        The source must end. After a kill, the same call continues the set, but it reads the source
        from its start, and compares the finished shards with what it makes again.

        Args:
            dest: A folder, or its URL in an object store. Without ``overwrite`` it must be new, be
                empty, or hold this same stream's output.
            samples_per_shard: By default, as many as make shards of about 128 MB.
            codecs: ``{field: codec}``, with codecs such as ``"png"``, ``"jpg(quality=90)"`` or
                ``"npy.zst(level=9)"``, as for ``Pipeline.write``. By default each field gets one
                that gives its values back exactly.
            overwrite: Whether to replace another shard set in ``dest``. Only that set's own files
                are removed.
            storage_options: Passed to fsspec for a remote store, such as credentials or an
                endpoint.
            timeout: How many seconds a remote store may fail or stay silent, retries included. By
                default ``FEEDLINE_TIMEOUT``, else 60.

        Returns:
            The written set as a pipeline, as ``fl.open`` gives it.

        Raises:
            ShardError: If ``dest`` holds something else, is a folder that this stream reads, or
                cannot be written to.
            SampleError: If a sample cannot be read, or a value cannot be stored with its codec.
            UsageError: If the stream is empty, or ``codecs`` names an unknown field or codec.

        Example:
            >>> pipeline = fl.stream([{"x": x} for x in range(5)]).write("shards")
            >>> len(pipeline), pipeline.column("x")
            (5, array([0, 1, 2, 3, 4]))
        """
        folder = destination(dest, storage_options, timeout)
        what = self._chain.source.what
        read_from = folders_read_by(what._node) if isinstance(what, Pipeline) else folders_of(what)
        write = Write(self._built, read_from, folder, samples_per_shard, codecs or {}, overwrite)
        write_stream(write)
        return open_shards(dest, storage_options=storage_options, timeout=timeout)

    @with_advice_on_arguments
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
        as_tuple: str | Sequence[str] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        replay: bool = True,
    ) -> StreamLoader:
        """Make a loader of this rank's batches, as dicts of tensors.

        Each pass over it yields ``steps`` full batches, and goes on where the last pass stopped.
        When the source ends it is started again. If all of this rank's samples are too few for one
        pass, the loop raises ``FeedlineError``. Values become tensors as for ``Pipeline.loader``,
        and the ``__valid__`` column is always true.

        Args:
            batch_size: The number of samples in a batch on each rank.
            steps: The number of batches in a pass. It is required, since a stream has no length for
                the ranks to agree on.
            workers: With 1 or more, one thread reads ahead, unless the global generators are being
                seeded. By default, or with 0, samples are read in the loop itself.
            rank: This process's number. By default it comes from ``group``, else the default
                process group, else the launcher's variables, else it is 0. It is looked up when
                it is first needed, so the process group may be initialised after this call.
            world_size: The number of ranks. By default it is found as ``rank`` is, else it is 1.
                Under srun or mpirun with no process group, giving it makes the task's number the
                rank.
            group: The process group, or ``DeviceMesh`` dimension such as ``mesh["data"]``, whose
                ranks divide the data.
            device: Where the tensors are delivered. By default, the CPU. ``"cuda"`` is the GPU
                that is current when a pass begins.
            channels_last: Whether tensors with four or five axes get torch's channels-last memory
                format. Their shape stays N×C×H×W, or N×C×D×H×W.
            as_tuple: Makes each batch a tuple of these fields, as in ``("image", "label")``.
            collate_fn: Makes each batch from a list of its samples, as for a pipeline.
            replay: Whether a resume reads the source again up to its place, if it has to. With
                False it begins a new run, which suits a source that never gives the same twice.

        Returns:
            A loader with the same methods as a pipeline's ``Loader``.

        Raises:
            UsageError: If ``steps`` is missing, an argument is invalid, or ``device`` cannot be
                used here.

        Example:
            >>> loader = fl.stream([{"x": x} for x in range(6)]).loader(2, steps=2)
            >>> for _ in range(2):
            ...     print([batch["x"].tolist() for batch in loader])
            [[0, 1], [2, 3]]
            [[4, 5], [0, 1]]
        """
        if steps is None:
            raise UsageError(
                "a stream has no length, so its loader needs steps= for ranks to agree on"
            )
        placement = Placement(rank, world_size, group)
        delivery = Delivery(batch_size, placement, device, channels_last, as_tuple, collate_fn)
        return StreamLoader(self._built, delivery, steps, workers, replay)

    def _examples(self) -> list[Sample]:
        rows = (rows[0] for rows in self._chain.chunks(1, EXAMPLES))
        return [next(samples_of(collate([sample]))) for _, sample in rows]

    @staticmethod
    def _attached(base: Built[StreamChain], stage: StageAdapter, key: int) -> StreamChain:
        if stage.traits.partners:
            raise UsageError(
                f"{stage.name} takes partners from other positions, which a stream does not have. "
                "write() the stream to shards, and apply it to those."
            )
        return base.node.then(Apply(stage, key))

    @staticmethod
    def _fair_sample(chain: StreamChain, most_samples: int) -> Iterator[Batch]:
        for rows in chain.chunks(32, most_samples):
            yield collate([sample for _, sample in rows])

    @staticmethod
    def _stages_of(chain: StreamChain) -> list[StageAdapter]:
        return [each.stage for each in chain.operators if each.stage]


def _filter(
    base: Built[StreamChain], predicate: Callable[..., Any], seed: int | None
) -> Built[StreamChain]:
    takes(predicate, "rng")
    lineage, key = base.lineage.keyed("filter", seed)
    call = call_text("filter", Private(predicate), seed=lineage.seed)
    return base.then(base.node.then(Filter(predicate, key)), lineage.then_ordering(call))


def _shuffle(base: Built[StreamChain], buffer: int, seed: int | None) -> Built[StreamChain]:
    lineage, key = base.lineage.keyed("shuffle", seed)
    call = call_text("shuffle", seed=lineage.seed, buffer=buffer)
    operator = BufferedShuffle(whole_number("buffer", buffer), key)
    return base.then(base.node.then(operator), lineage.then_ordering(call))


def _balance(base: Built[StreamChain], by: str, weights: Any) -> Built[StreamChain]:
    if weights is not None:
        if not isinstance(weights, Mapping):
            raise UsageError(f"a stream's weights must be {{class: weight}}, not {weights!r}")
        checked_weights(weights.values(), "weights")
    lineage = base.lineage.then_ordering(call_text("balance", by, weights=weights))
    return base.then(base.node.then(BalanceByRejection(by, weights)), lineage)
