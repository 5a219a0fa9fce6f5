"""The value that users hold. Each method hands its call to the builder beside its node."""

import contextlib
import copy
import functools
import operator
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.usual_names import with_advice_on_arguments
from feedline.contract.values.functions import PerPart
from feedline.contract.values.transforms import is_transform
from feedline.core.batch import (
    Array,
    Batch,
    Column,
    Indices,
    Sample,
    promoted_batch,
    samples_of,
)
from feedline.core.checking import field_name
from feedline.core.errors import (
    SampleError,
    UsageError,
    listing,
    store_error_behind,
)
from feedline.core.serialising import pickled_with_code
from feedline.core.terminal import printable
from feedline.pipelines.loader.loader import Loader, Options
from feedline.pipelines.loader.passes import Delivery
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.loader.whole_batches import refuse_data_loader
from feedline.pipelines.nodes.cache import cache
from feedline.pipelines.nodes.combine.views import views
from feedline.pipelines.nodes.draw.balance import balance
from feedline.pipelines.nodes.draw.redraw import redraw
from feedline.pipelines.nodes.draw.shuffle import shuffle
from feedline.pipelines.nodes.draw.weighted import sample
from feedline.pipelines.nodes.select.length import repeat, repeat_each, take_first
from feedline.pipelines.nodes.select.listed import reorder, subset
from feedline.pipelines.nodes.select.split import split
from feedline.pipelines.nodes.select.where import where
from feedline.pipelines.nodes.sequence.batches import batch
from feedline.pipelines.nodes.sequence.expand import expand
from feedline.pipelines.nodes.sequence.pack import pack
from feedline.pipelines.nodes.sequence.steps import bucket, tracks
from feedline.pipelines.nodes.source import from_name
from feedline.pipelines.nodes.training import training_sample
from feedline.pipelines.nodes.transform import transformed
from feedline.pipelines.plan.calls import Built, called
from feedline.pipelines.plan.node import Node, check_limits, depth_of, walk
from feedline.pipelines.plan.reading import fair_sample, read_at
from feedline.pipelines.plan.scanning import Measure, field_names
from feedline.pipelines.plan.tree import (
    stages_among,
    stores_of,
    true_names,
)
from feedline.pipelines.staging import EXAMPLES, Fields, Staging, named_entry
from feedline.pipelines.writing.claiming import Write, destination
from feedline.pipelines.writing.job import folders_read_by, write_pipeline
from feedline.storage.blocks import BlockStore, needs_whole_blocks

if TYPE_CHECKING:
    from feedline.integrations.torch_data import LoaderNode, PipelineDataset

_ITERATED_AT_ONCE = 32


class WriteOptions(TypedDict, total=False):
    """The arguments of ``write`` that have no bearing on the type of its result."""

    codecs: Mapping[str, str] | None
    workers: int | None
    overwrite: bool
    append: bool
    executor: Literal["ray"] | None
    ray_options: Mapping[str, Any] | None
    storage_options: Mapping[str, Any] | None
    timeout: float | None
    on_error: Literal["raise", "skip"]


class Pipeline(Staging[Node]):
    """An immutable sequence of samples, with new order and augmentation in each epoch.

    Make one with ``fl.source``, ``fl.open``, ``fl.load``, ``fl.mix``, ``fl.concat`` or ``fl.join``.
    A sample is a dict of fields. A batch is a dict of columns: an array where the values are
    numbers of one shape and dtype, and otherwise a list. Only the loader makes tensors.

    An epoch has ``len(pipeline)`` samples, and positions run on without end: position p lies in
    epoch ``p // len(pipeline)``. Each position yields the same sample, augmentation included, under
    any world size, worker count or batch size, as long as your own code draws only from the ``rng``
    or ``keys`` that it is given.

    Methods such as ``shuffle`` and ``map`` return a new pipeline and leave this one as it is.
    Pipelines can be pickled, lambdas included.

    Example:
        >>> data = fl.source("gaussian", size=100, shape=4).shuffle(seed=1)
        >>> len(data), data[0]["x"].shape
        (100, (4,))
        >>> [len(batch["x"]) for batch in data.loader(40)]
        [40, 40, 20]
    """

    __slots__ = ()

    def __init__(self, built: Built[Node]) -> None:
        check_limits(built.node.size, depth_of(built.node))
        super().__init__(built)

    @property
    def _node(self) -> Node:
        return self._built.node

    def __repr__(self) -> str:
        fields = ""
        if not any(store.is_remote for store in self._stores()):  # Printing downloads nothing.
            # A pipeline whose first sample fails must still print.
            with contextlib.suppress(Exception):
                fields = f" ({printable(listing(field_names(self._node)))})"
        return f"<Pipeline of {len(self):,} samples{fields}: {self._built.lineage.shown_text}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickled_with_code(_AsPipeline(self._built)),)

    def __len__(self) -> int:
        """The number of samples in an epoch."""
        return self._node.size

    def __getitem__(self, index: int) -> Sample:
        """Read one sample of epoch 0. For several samples, or later epochs, use ``read``.

        Args:
            index: One integer. A negative one counts from the end.

        Returns:
            The sample, as a dict of fields.

        Raises:
            IndexError: If the index is outside the epoch.
            TypeError: If it is a slice or a field's name. Use ``take`` or ``column``.
            SampleError: If the source or a stage fails.

        Example:
            >>> fl.source("arrays", data={"word": ["a", "b"]})[-1]
            {'word': 'b'}
        """
        if isinstance(index, str | slice):
            raise TypeError("a pipeline is indexed by one integer; see column(), read() and take()")
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is outside a pipeline of {len(self):,} samples")
        return next(samples_of(self.read([operator.index(index) % len(self)])))

    def __getitems__(self, indices: list[int]) -> list[Sample]:
        """What a ``DataLoader`` calls, if it is given the pipeline and not its ``dataset()``."""
        from feedline.integrations.torch_data import epoch_of_bare

        refuse_data_loader(self._node)
        within = np.array([range(len(self))[at] for at in indices], np.int64)
        start = epoch_of_bare(self, self._node, within) * len(self)
        return [next(samples_of(self.read([start + at]))) for at in within.tolist()]

    def __iter__(self) -> Iterator[Sample]:
        """Yield the samples of epoch 0, every time. To go through the epochs, use ``loader``."""
        for start in range(0, len(self), _ITERATED_AT_ONCE):
            stop = min(start + _ITERATED_AT_ONCE, len(self))
            yield from samples_of(self._read(np.arange(start, stop)))

    @property
    def blocks(self) -> list[int]:
        """The sizes of the runs of samples that are cheap to read together, such as shards.

        They add up to the length. The ``window`` of ``shuffle`` and ``balance`` counts these
        blocks. A source that declares none is one block, and so is a shuffled pipeline.

        Example:
            >>> fl.source("gaussian", size=10).write("shards", samples_per_shard=4).blocks
            [4, 4, 2]
        """
        return [int(size) for size in self._node.blocks]

    def read(self, positions: ArrayLike) -> Batch:
        """Read the samples at some positions as one batch.

        Args:
            positions: A flat sequence of whole numbers, none negative. They may repeat, and may lie
                in any epochs.

        Returns:
            A dict of columns, with a row for each position. Changing it changes no stored data.

        Raises:
            UsageError: If ``positions`` is not such a sequence.
            SampleError: If the source or a stage fails.

        Example:
            >>> data = fl.source("arrays", data={"x": [10, 11, 12]})
            >>> data.read([2, 0, 4])  # Position 4 is the second sample of epoch 1.
            {'x': array([12, 10, 11])}
        """
        given = _checked_positions("read()", positions)
        if not len(given):
            return {name: column[:0] for name, column in self.read([0]).items()}
        return self._built.facts.marked(promoted_batch(self._read(given)))

    def names(self, positions: ArrayLike) -> list[str]:
        """Say which samples of the sources stand at some positions, as errors would.

        A name has the sample's file where its source knows one, and shards know it from a ``file``
        field. This reads no samples, except for that field and to see what ``redraw`` accepts.

        Args:
            positions: As for ``read``. ``Loader.positions_at`` gives those of a step.

        Returns:
            A line of text for each position. It lists all the samples that a row is made from.

        Example:
            >>> fl.source("arrays", data={"x": [10, 11, 12]}).subset([2, 0]).names([0, 1])
            ['sample 2 of arrays', 'sample 0 of arrays']
        """
        given = _checked_positions("names()", positions)
        return ["; ".join(each) for each in true_names(self._node, given)] if len(given) else []

    def column(self, name: str) -> Column:
        """Get one field of all the samples of epoch 0, in order.

        This is quick if the source can give the field by itself, as most do for labels, and no
        stage may have changed it. Otherwise it takes a pass over the data.

        Args:
            name: A field, or a further column that the source offers, such as the ``classes`` of
                ``landcover``. ``<field>_length`` gives the lengths of a field of sequences, which
                shards and arrays know without reading them.

        Returns:
            A new array, or a list if the values are not numbers of one shape.

        Raises:
            UsageError: If there is no such field, or an epoch has 2**31 samples or more.

        Example:
            >>> fl.source("arrays", data={"x": [5, 6, 7], "label": [0, 1, 1]}).column("label")
            array([0, 1, 1])
        """
        return copy.deepcopy(Measure.named(self._node, field_name("a column", name)).of(self._node))

    def split(
        self,
        fractions: Mapping[str, float],
        *,
        seed: int | None = None,
        stratify: str | None = None,
        group: str | Literal[False] | None = None,
        key: str | None = None,
        contiguous: bool = False,
        gap: int = 0,
    ) -> dict[str, Self]:
        """Divide the samples into disjoint parts, which are the same in every epoch.

        A sample's rank follows from ``seed`` and its origin alone: its file's name, its place on
        the ground, its tar and key, or else its row's number. So parts last through corrections
        and a trip through shards, and growth moves only the few samples that exact sizes force.

        Args:
            fractions: ``{name: share}``. The shares add up to 1, or are counts that add up to the
                length. Sizes are approximate where samples must stay together.
            seed: Seeds the division. By default 0, whatever seeds came before.
            stratify: A field whose classes are each divided in those shares.
            group: A field whose samples stay in one part if they have the same value. Relatives do
                so anyway: repeats, copies of a file, patches that overlap, and the groups of an
                earlier split. False keeps none together.
            key: A field of ids, such as file names or patients. A sample's part then follows from
                its id, so no sample moves as the data grows or is sorted anew. Sizes are
                approximate, and ``stratify``, a field for ``group`` and counts cannot be given.
            contiguous: Whether the parts are unbroken runs, in the order of ``fractions``, as for
                a time series or for ``tracks``.
            gap: With ``contiguous``, how many samples to leave out between two parts. The
                fractions divide the rest.

        Returns:
            ``{name: pipeline}``. Each part keeps its samples in their present order.

        Raises:
            UsageError: If the shares do not add up, or there are fewer groups than parts. Also if
                samples would leak between the parts: after ``shuffle`` or another random order,
                or on stored rows that each mix several samples.

        Example:
            >>> parts = fl.source("gaussian", size=100).split({"train": 0.8, "valid": 0.2})
            >>> len(parts["train"]), len(parts["valid"])
            (80, 20)
            >>> days = fl.source("arrays", data={"day": np.arange(6)})
            >>> days.split({"past": 3, "future": 2}, contiguous=True, gap=1)["future"].column("day")
            array([4, 5])
        """
        settings = {"seed": seed, "stratify": stratify, "group": group, "key": key}
        parts = called(
            split, self._built, fractions=fractions, **settings, contiguous=contiguous, gap=gap
        )
        return {name: type(self)(part) for name, part in parts.items()}

    def subset(self, indices: Sequence[int] | Array) -> Self:
        """Keep the samples at some indices, in that order, in every epoch.

        Args:
            indices: Whole numbers from 0 on, or one boolean for each sample. An index that comes
                again is augmented afresh. After ``shuffle`` they mean the order of epoch 0.

        Returns:
            A pipeline with a sample for each index.

        Raises:
            UsageError: If there is no index, one is outside the epoch, or this follows a step that
                gives other samples in each epoch, such as ``balance`` or ``mix``.

        Example:
            >>> fl.source("arrays", data={"x": [10, 11, 12]}).subset([2, 0]).column("x")
            array([12, 10])
        """
        return self._then(subset, given=indices)

    def where(self, field: str, predicate: Callable[[Array], Any]) -> Self:
        """Keep just the samples whose value of a field passes a test.

        This reads the column now, and keeps 4 bytes for each chosen sample. To judge whole samples,
        or values that augmentation changes, use ``redraw``.

        Args:
            field: The field or column to choose by.
            predicate: Called once, with the whole column as a read-only array. It returns one
                boolean for each sample.

        Returns:
            A pipeline of the matching samples.

        Raises:
            UsageError: If no sample matches, the predicate returns something else, a random stage
                changes the field, or this follows a step that gives other samples in each epoch,
                such as ``balance``, ``mix`` or ``shuffle().take()``.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(6)})
            >>> data.where("x", lambda x: x % 2 == 0).column("x")
            array([0, 2, 4])
        """
        return self._then(where, field=field, predicate=predicate)

    def shuffle(
        self, seed: int | None = None, *, window: int | None = None, lanes: int = 8
    ) -> Self:
        """Put the samples in a new random order in each epoch.

        By default the order is global, and is computed without a table, so it needs no memory. For
        remote shards, or data that outgrows the disk cache, give ``window``. The ``blocks`` are
        then permuted and cut into lanes, and each lane is shuffled a few blocks at a time. A rank
        needs about ``window * lanes / world_size`` blocks at once.

        Args:
            seed: Seeds the order. By default, the last seed given earlier in the chain, else 0.
            window: How many blocks of a lane are shuffled together. None gives a global order.
            lanes: How many lanes a windowed order has. Ranks read different blocks if it is a
                multiple of the world size.

        Returns:
            A pipeline that has each sample once in every epoch.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(5)}).shuffle(seed=1)
            >>> data.read(range(10))["x"].reshape(2, 5)  # Two epochs.
            array([[4, 2, 1, 3, 0],
                   [0, 3, 1, 4, 2]])
        """
        return self._then(shuffle, seed=seed, window=window, lanes=lanes)

    def balance(
        self,
        by: str | Sequence[str] = "label",
        weights: Mapping[Any, float] | Sequence[float] | Literal["equal", "sqrt"] | None = None,
        size: int | None = None,
        *,
        seed: int | None = None,
        window: int | None = None,
        lanes: int = 8,
        max_repeats: int | None = None,
        background: float | None = None,
    ) -> Self:
        """Draw samples in random order, with the classes in chosen shares.

        Each class is used up before its samples come again, also across epochs, except that a
        repeat may overtake up to 512 of the class's draws. Each repeat is augmented afresh. Shares
        are exact to within a few samples in each epoch. This reads the column ``by`` now, and keeps
        4 bytes a sample.

        For a column of shares, or with ``max_repeats``, it fits a weight for each sample instead,
        and draws as ``sample`` does. The delivered shares then come as near to the target as
        ``max_repeats`` allows, and ``meta["expected_shares"]`` says what they are. The share of
        no data in land cover's ``shares`` is left out, unless ``weights`` gives it one.

        Args:
            by: The field that holds each sample's class. It may also be a row of booleans or a
                list of labels, and a sample then belongs to each of those classes; or a row of
                floats, with each class's share of the sample. With a list of fields, each
                combination of their values is a class, named by a tuple.
            weights: None or ``"equal"`` for equal shares; ``"sqrt"`` for shares that follow the
                square root of each class's size; a list with a weight for every class from 0 on; or
                ``{class: weight}``. In a dict, a class is given by its value or by its name in
                ``meta["class_to_idx"]``, and one that is not listed is left out.
            size: The number of samples in an epoch. By default, as many as now.
            seed: Seeds the random draws. By default, the last seed given earlier in the chain, else
                0.
            window: As for ``shuffle``. Shares then hold over an epoch, but only roughly in a batch,
                and each draw of an epoch takes 8 more bytes.
            lanes: As for ``shuffle``.
            max_repeats: The most draws of one sample in an epoch as long as the data. By default 20
                for a column of shares, and otherwise no limit.
            background: The share of the draws that goes to samples with no class. It is needed if
                there are any, and 0 leaves them out.

        Returns:
            A pipeline of ``size`` samples, which needs no further ``shuffle``.

        Raises:
            UsageError: If a class has a weight but no samples, a random stage changes ``by``, or
                this follows a step that gives other samples in each epoch, such as ``balance``,
                ``mix`` or ``shuffle().take()``.

        Example:
            >>> data = fl.source("arrays", data={"label": [0] * 9 + [1]})
            >>> np.bincount(data.balance("label").column("label"))
            array([5, 5])
            >>> np.bincount(data.balance("label", {0: 1, 1: 3}, size=20).column("label"))
            array([ 5, 15])
        """
        draws = {"size": size, "seed": seed, "window": window, "lanes": lanes}
        extras = {"max_repeats": max_repeats, "background": background}
        return self._then(balance, by=by, weights=weights, **draws, **extras)

    def sample(
        self,
        weights: str | Sequence[float] | Array,
        size: int | None = None,
        *,
        seed: int | None = None,
        window: int | None = None,
        lanes: int = 8,
    ) -> Self:
        """Draw samples in random order, in proportion to a weight for each.

        In every epoch a sample comes ``size * weight / sum(weights)`` times, rounded up or down at
        random, and each repeat is augmented afresh. This keeps under 9 bytes a sample.

        Args:
            weights: The field that holds each sample's weight, or an array of them in the order of
                the samples. A sample with weight 0 is never drawn.
            size: The number of samples in an epoch. By default, as many as now. For repeat factors,
                give their sum, rounded.
            seed: Seeds the random draws. By default, the last seed given earlier in the chain, else
                0.
            window: As for ``shuffle``.
            lanes: As for ``shuffle``.

        Returns:
            A pipeline of ``size`` samples, which needs no further ``shuffle``.

        Raises:
            UsageError: If the weights are negative, all zero or not one for each sample, an array
                of them follows ``shuffle``, or this follows a step that gives other samples in each
                epoch, such as ``balance`` or ``mix``.

        Example:
            >>> data = fl.source("arrays", data={"id": [0, 1, 2]})
            >>> np.bincount(data.sample([3, 0, 1], size=8).column("id"))
            array([6, 0, 2])
        """
        return self._then(sample, given=weights, size=size, seed=seed, window=window, lanes=lanes)

    def reorder(
        self,
        fn: Callable[[int, np.random.Generator], Any],
        size: int | None = None,
        *,
        seed: int | None = None,
    ) -> Self:
        """Let a sampler of your own give each epoch's order, as for a curriculum.

        Every rank calls it for itself, possibly on a worker and ahead of time, so its result must
        follow from its arguments alone. The global generators are seeded for it, so torch's
        samplers work. An index that comes again is augmented afresh.

        Args:
            fn: ``fn(epoch, rng)``, which returns that epoch's indices, or a list of batches of
                them, which ``loader()`` delivers whole. ``rng`` is a NumPy generator seeded for
                that epoch.
            size: How many indices every epoch has. By default, as many as epoch 0.
            seed: Seeds ``rng``. By default, the last seed given earlier in the chain, else 0.

        Returns:
            A pipeline of ``size`` samples.

        Raises:
            UsageError: If ``fn`` fails, gives a bad index or another number of them, or gives two
                orders for epoch 0; or if this follows ``shuffle`` or another random order.

        Example:
            >>> data = fl.source("arrays", data={"x": [10, 11, 12]})
            >>> data.reorder(lambda epoch, rng: [epoch, 0]).read(range(6))["x"]
            array([10, 10, 11, 10, 12, 10])
        """
        return self._then(reorder, sampler=fn, size=size, seed=seed)

    def redraw(
        self,
        predicate: Callable[..., Any],
        *,
        seed: int | None = None,
        max_tries: int = 1000,
        thread_safe: bool = False,
    ) -> Self:
        """Replace each sample that a test rejects with another, drawn at random.

        Samples are judged as they are read, so nothing is scanned first, and each rejection costs
        one more read. Replacements are augmented afresh and judged in turn. A sample may therefore
        occur several times in an epoch.

        Args:
            predicate: ``predicate(sample)``, which returns whether to keep the sample. If it has a
                parameter named ``rng``, it gets a NumPy generator seeded for that position.
            seed: Seeds the random draws. By default, the last seed given earlier in the chain, else
                0.
            max_tries: How many samples in a row may be rejected for one position. After that,
                reading it raises ``SampleError``.
            thread_safe: Whether the predicate may be called from several threads at once.

        Returns:
            A pipeline of the same length, all of whose samples pass the test.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(6)})
            >>> large = data.redraw(lambda sample: sample["x"] >= 4)
            >>> len(large), np.unique(large.column("x"))
            (6, array([4, 5]))
        """
        return self._then(
            redraw, predicate=predicate, seed=seed, max_tries=max_tries, thread_safe=thread_safe
        )

    def take(self, n: int) -> Self:
        """Keep the first ``n`` samples of each epoch.

        After ``shuffle`` they are other samples in every epoch. For a fixed random subset, use
        ``split``.

        Args:
            n: How many to keep, at least 1.

        Returns:
            A pipeline of ``n`` samples, or of all if there are no more than that.

        Example:
            >>> fl.source("arrays", data={"x": np.arange(6)}).take(2).column("x")
            array([0, 1])
        """
        return self._then(take_first, n=n)

    def repeat(self, k: int) -> Self:
        """Join ``k`` epochs into one, as for writing several augmented copies of each sample.

        Args:
            k: How many epochs to join, at least 1. Each keeps its own order and augmentation.

        Returns:
            A pipeline that is ``k`` times as long.

        Raises:
            UsageError: If an epoch would have more than 10**15 samples.

        Example:
            >>> fl.source("arrays", data={"x": [7, 8]}).repeat(3).column("x")
            array([7, 8, 7, 8, 7, 8])
        """
        return self._then(repeat, k=k)

    def repeat_each(self, k: int) -> Self:
        """Give each sample ``k`` times running, augmented afresh each time.

        The repeats are at consecutive positions, so they go to different ranks of one step.

        Args:
            k: How many times, at least 1.

        Returns:
            A pipeline that is ``k`` times as long.

        Raises:
            UsageError: If an epoch would have more than 10**15 samples.

        Example:
            >>> fl.source("arrays", data={"x": [7, 8]}).repeat_each(3).column("x")
            array([7, 7, 7, 8, 8, 8])
        """
        return self._then(repeat_each, k=k)

    def expand(
        self,
        counts: int | str | Sequence[int] | Array,
        fn: Callable[..., Sample],
        *,
        seed: int | None = None,
        reads: Fields = None,
        writes: Fields = None,
        thread_safe: bool = False,
    ) -> Self:
        """Make several samples of each row, such as chunks, windows or patches.

        The parts of a row follow each other, and ``split`` keeps them together. One read gets a row
        once for all its parts. After ``shuffle(window=...)`` they stay near each other.

        Args:
            counts: How many samples a row gives: one number, an array with one for each row, or a
                column of them. A field of sequences gives a sample for each item. A count may be 0.
            fn: ``fn(sample, part)``, which returns the new sample. ``part`` counts from 0 in each
                row. If it has a parameter named ``rng``, it gets a NumPy generator seeded for that
                position. The row's arrays are read-only, since its parts share them.
            seed: Seeds the random draws. By default, the last seed given earlier in the chain, else
                0.
            reads: The only fields that it needs, as for ``map``. The others pass to every part.
            writes: The only fields that it changes or adds, as for ``map``.
            thread_safe: Whether it may be called from several threads at once.

        Returns:
            A pipeline with the sum of the counts as its length.

        Raises:
            UsageError: If a count is no whole number from 0 on, or the counts would differ from
                epoch to epoch, as those of a field do after ``balance`` or ``mix``.

        Example:
            >>> rows = fl.source("arrays", data={"x": [[1, 2, 3, 4], [5, 6]]})
            >>> pairs = rows.expand([2, 1], lambda row, n: {"x": row["x"][2 * n : 2 * n + 2]})
            >>> pairs.column("x").tolist()
            [[1, 2], [3, 4], [5, 6]]
        """
        stage = PerPart(fn, reads, writes, thread_safe, False)
        staged = functools.partial(self._map, kind="expand", stage=stage, seed=seed)
        return self._then(expand, counts=counts, staged=staged)

    def views(
        self,
        branches: Mapping[str, Callable[[Self], Self] | Sequence[str | Mapping[str, Any]]],
        *,
        seed: int | None = None,
    ) -> Self:
        """Put each sample through several chains of stages, with other random draws in each.

        The sample is read and decoded once. A field that a branch writes comes as
        ``<name>_<field>``, so masks and boxes go with their view. The other fields come once. If a
        function does not say what it ``writes``, a few samples are read now to see that.

        Args:
            branches: ``{name: branch}``. A branch is a function that adds stages to the pipeline it
                is given; a list of stages as in a recipe, each a name or a dict with ``name`` and
                the arguments; or one of torchvision's transforms.
            seed: Seeds the branches. By default, the last seed given earlier in the chain, else 0.

        Returns:
            A pipeline of the same samples in the same order.

        Raises:
            UsageError: If a branch does more than add stages, or two fields would have one name.

        Example:
            >>> def small(view):
            ...     return view.apply("random_crop", size=8).apply("flip")
            >>> images = fl.source("gaussian", size=4, as_image=True)
            >>> sorted(images.views({"a": small, "b": small})[0])
            ['a_image', 'b_image', 'label']
        """
        if not (isinstance(branches, Mapping) and branches and {*map(type, branches)} == {str}):
            raise UsageError("views() takes a dict of names and branches, as in {'a': fn, 'b': fn}")
        builders = {n: functools.partial(self._branch, n, each) for n, each in branches.items()}
        return self._then(views, branches=builders, seed=seed)

    @classmethod
    def _branch(cls, name: str, branch: Any, stem: Built[Node]) -> Built[Node]:
        view = cls(stem)
        if isinstance(branch, list | tuple):
            for stage, arguments in (named_entry(each, f"a stage of {name!r}") for each in branch):
                view = view.apply(stage, **arguments)
        elif is_transform(branch):
            view = view.map(branch)
        elif not (callable(branch) and isinstance(view := branch(view), Pipeline)):
            raise UsageError(
                f"the view {name!r} must be a list of stages, or a function from pipeline to "
                "pipeline, as in lambda view: view.apply('flip')."
            )
        return view._built

    def pack(
        self,
        field: str | Sequence[str],
        length: int,
        whole: bool = True,
        pad: float | Mapping[str, float] | None = None,
        *,
        lengths: str | None = None,
        seed: int | None = None,
        too_long: Literal["cut", "truncate", "drop"] | None = None,
    ) -> Self:
        """Pack documents into rows of one length, with every token exactly once in an epoch.

        The number of rows is fixed, and other documents share them in each epoch. Add ``shuffle``
        to change the order of the rows too. Planning needs each document's length: shards and
        arrays know it, as does a source with a ``<field>_length`` column, and anything else is
        read once now. A few documents show which fields there are. The plan keeps about 20
        bytes a document.

        Args:
            field: The field of tokens, or a list of fields that are equally long in each sample.
                Any other field with a number for each token is packed too, and the rest left out.
            length: The number of tokens in a row.
            whole: If true, only a document that is longer than a row is cut, and rows end in a
                little padding. If false, documents are joined and cut anywhere, and only the last
                row is padded.
            pad: What to pad the tokens with, or ``{field: value}``. By default ``labels`` get -100,
                and other fields 0.
            lengths: A column that holds each document's length, to spare reading them.
            seed: Seeds the packs. By default, the last seed given earlier in the chain, else 0.
            too_long: Whether to ``"cut"`` a document that is longer than a row into pieces, to
                ``"truncate"`` it or to ``"drop"`` it. By default it is cut, unless its labels hide
                a prompt: that is refused.

        Returns:
            A pipeline of rows. Each has the packed fields in their own dtypes; ``position_ids``
            (int64), which count from 0 in each piece and in the padding; and ``document_ids``
            (int32), which number the pieces of the row from 0, with -1 on padding.

        Raises:
            UsageError: If a random stage changes the lengths, or this follows a step that gives
                other samples in each epoch, such as ``mix`` or ``balance``. Pack each part instead.

        Example:
            >>> documents = fl.source("arrays", data={"tokens": [[5, 6, 7], [8, 9]]})
            >>> row = documents.pack("tokens", 6)[0]
            >>> row["tokens"], row["position_ids"]
            (array([5, 6, 7, 8, 9, 0]), array([0, 1, 2, 0, 1, 0]))
            >>> row["document_ids"]
            array([ 0,  0,  0,  1,  1, -1], dtype=int32)
        """
        options = {"lengths": lengths, "seed": seed, "too_long": too_long}
        return self._then(pack, field=field, length=length, whole=whole, pad=pad, **options)

    def bucket(self, by: str, size: int, pool: int = 50, *, seed: int | None = None) -> Self:
        """Give each run of ``size`` positions samples of like length, so that little is padded.

        The order is cut into pools. Each pool is sorted and cut into runs, and its runs are
        shuffled. Put it after ``shuffle``, ``balance`` or ``mix``, and before ``pad``.

        Args:
            by: A field of sequences, to sort by their length, or a column of numbers.
            size: The batch size times the world size, or a multiple of that. All ranks then get
                like lengths at each step.
            pool: How many runs are sorted together. More give less padding and a less random order.
                An epoch's last pool also takes the runs that are left over.
            seed: Seeds the order of the runs. By default, the last seed given earlier in the chain,
                else 0.

        Returns:
            A pipeline with the same samples in each epoch, in another order.

        Raises:
            UsageError: If there is no such field, or it holds neither sequences nor numbers.

        Example:
            >>> data = fl.source("arrays", data={"text": ["a", "bbbb", "cc", "ddddd"]})
            >>> sorted(batch["text"] for batch in data.shuffle().bucket("text", 2).loader(2))
            [['a', 'cc'], ['bbbb', 'ddddd']]
        """
        return self._then(bucket, by=by, size=size, pool=pool, seed=seed)

    def batch(
        self,
        by: str,
        *,
        budget: float | None = None,
        size: int | None = None,
        seed: int | None = None,
    ) -> Self:
        """Plan batches within a budget, or of samples that share a value. Follow with ``loader()``.

        Each sample comes once an epoch, in other batches each time, whatever the world size. The
        batches keep roughly to the order before, and one that is fixed is shuffled. Planning reads
        only lengths or a column, and keeps about 20 bytes a sample. Put it after all that orders or
        chooses samples, and before ``pad``.

        Args:
            by: With ``budget``, a field of sequences, or a column of lengths such as seconds. With
                ``size``, a column of numbers, texts or rows of numbers, such as height and width.
            budget: The most that a batch's rows times its longest length may be, on one rank.
            size: The rows of a batch. Each value's last batch of an epoch may be short.
            seed: Seeds the order. By default, the last seed given earlier in the chain, else 0.

        Returns:
            A pipeline with the same samples in each epoch, whose batches are runs of positions.

        Raises:
            UsageError: If there is no such field, or a sample alone is over the budget.

        Example:
            >>> words = fl.source("arrays", data={"text": ["a", "b", "c", "long", "word", "d"]})
            >>> sorted(len(batch["text"]) for batch in words.batch("text", budget=4).loader())
            [1, 1, 4]
        """
        return self._then(batch, by=by, budget=budget, size=size, seed=seed)

    def tracks(self, n: int) -> Self:
        """Let position p + n continue position p, for a model that carries a state between steps.

        The epoch is cut into ``n`` runs of consecutive samples, which are read side by side. If
        they cannot be equally long, the first have one more sample, and the last step is short.

        Args:
            n: The batch size times the world size. Each row of a batch then continues the same row
                of the batch before, until the epoch ends.

        Returns:
            A pipeline of the same samples.

        Raises:
            UsageError: If this follows ``shuffle`` or another order in which no sample continues
                the one before.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(7)}).tracks(2)
            >>> [batch["x"].tolist() for batch in data.loader(2)]
            [[0, 4], [1, 5], [2, 6], [3]]
        """
        return self._then(tracks, n=n)

    @overload
    def write(
        self,
        dest: str | os.PathLike[str],
        samples_per_shard: int | None = ...,
        *,
        part: None = ...,
        **options: Unpack[WriteOptions],
    ) -> Self: ...

    @overload
    def write(
        self,
        dest: str | os.PathLike[str],
        samples_per_shard: int | None = ...,
        *,
        part: tuple[int, int] | Literal["auto"] | None,
        **options: Unpack[WriteOptions],
    ) -> Self | None: ...

    def write(
        self,
        dest: str | os.PathLike[str],
        samples_per_shard: int | None = None,
        *,
        codecs: Mapping[str, str] | None = None,
        workers: int | None = None,
        overwrite: bool = False,
        append: bool = False,
        part: tuple[int, int] | Literal["auto"] | None = None,
        executor: Literal["ray"] | None = None,
        ray_options: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> Self | None:
        """Write epoch 0, in order, as WebDataset shards.

        The bytes are the same however the work is divided. After a kill or damage, the same call
        keeps the good shards and writes the rest. A half-written set cannot be opened. If data or
        code may have changed, the shards are first compared with what the pipeline gives now.

        By default each field gets a codec that gives its values back exactly. Values that are still
        files, such as the JPEG and PNG files of ``image_folder``, go in untouched, unless a stage
        may have changed them or ``codecs`` names another codec for them.

        Args:
            dest: A folder, or its URL in an object store. Without ``overwrite`` or ``append`` it
                must be new, be empty, or hold this same pipeline's output.
            samples_per_shard: By default, as many as make shards of about 128 MB.
            codecs: ``{field: codec}``, with codecs such as ``"png"``, ``"npy.gz"``,
                ``"jpg(quality=90)"`` or ``"npy.zst(level=9)"``. A value that the codec would change
                is refused, unless the codec is lossy, as ``jpg`` is. A plugin's codec that does not
                say what it holds is only tried on the first value, and a change is a warning.
            workers: How many threads write shards; 0 writes on this thread. By default, this rank's
                share of the cores, up to 8, if all the pipeline's code is thread-safe, and
                otherwise 0. With Ray, the number of tasks.
            overwrite: Whether to replace another shard set in ``dest``. Only that set's own files
                are removed.
            append: Whether to add these samples to the set in ``dest`` as new shards, if there is
                one. Their fields, dtypes, fixed shapes and class names must agree with it. The set
                opens as it was until the append is finished. Samples that it has are left out.
            part: ``(i, n)`` writes only part i of n, counted from 0, so that n processes that see
                the same ``dest`` share the work. ``"auto"`` takes both numbers from torchrun, srun
                or mpirun, else from a Slurm array. It goes with neither ``overwrite`` nor
                ``executor``.
            executor: ``"ray"`` writes on a Ray cluster, and needs the ``ray`` extra.
            ray_options: What each Ray task asks for, as in ``ray.remote``: ``{"num_gpus": 1}``,
                ``{"memory": 2**33}`` or ``{"runtime_env": {"env_vars": {"NAME": "value"}}}``.
            storage_options: Passed to fsspec for a remote store, such as credentials or an
                endpoint.
            timeout: How many seconds a remote store may fail or stay silent, retries included. By
                default ``FEEDLINE_TIMEOUT``, else 60.
            on_error: ``"skip"`` first reads every sample, and leaves out those that fail. It warns,
                and the set lists them in ``meta["left_out"]``.

        Returns:
            The set as it stood after this write, as ``fl.open`` gives it. With ``part``, None while
            other parts are missing.

        Raises:
            ShardError: If ``dest`` holds something else, is a folder that this pipeline reads, or
                cannot be written to.
            SampleError: If a sample cannot be read, or a value cannot be stored with its codec.
            UsageError: If ``codecs`` names an unknown field or codec, or arguments conflict.

        Example:
            >>> data = fl.source("gaussian", size=10, as_image=True)
            >>> shards = data.write("train", codecs={"image": "jpg(quality=90)"})
            >>> len(shards), shards[0]["image"].shape
            (10, (3, 32, 32))
        """
        read_from, folder = folders_read_by(self._node), destination(dest, storage_options, timeout)
        write = Write(self._built, read_from, folder, samples_per_shard, codecs or {}, overwrite)
        version = write_pipeline(write, append, part, executor, workers, ray_options, on_error)
        if version is None:
            return None
        arguments = {"path": dest, "storage_options": storage_options, "timeout": timeout}
        return type(self)(from_name("shards", arguments | {"version": version}))

    def cache(self, budget: int | str | None = None) -> Self:
        """Read every sample now and hold it in memory, compressed where that pays.

        Put it after costly steps that are not random, such as decoding and resizing, and before
        shuffling and augmentation. Each rank holds a whole copy of its own.

        Args:
            budget: The most memory to use, in bytes or as in ``"2GB"``. By default, half of this
                rank's share of the machine's memory.

        Returns:
            A pipeline of the same samples in the same order.

        Raises:
            UsageError: If the samples do not fit the budget, or this follows anything random, which
                would be frozen at its first epoch, or a ``pad`` without ``length``.

        Example:
            >>> held = fl.source("gaussian", size=100).cache("10MB")
            >>> len(held.shuffle())
            100
        """
        return self._then(cache, budget=budget)

    @with_advice_on_arguments
    def loader(
        self,
        batch_size: int | None = None,
        *,
        workers: int | None = None,
        processes: bool | Literal["fork", "spawn", "forkserver"] = False,
        tail: Literal["keep", "pad", "drop"] = "keep",
        steps: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        device: Any = None,
        channels_last: bool = False,
        as_tuple: str | Sequence[str] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_errors: int | None = None,
    ) -> Loader:
        """Make a loader of this rank's batches, as dicts of tensors.

        A step covers ``world_size * batch_size`` consecutive positions, and rank r takes every
        ``world_size``-th of them from the r-th on. Every rank gets the same number of batches, and
        the ranks never communicate. The loader does not shuffle: call ``shuffle`` first.

        Arrays of numbers become tensors, also inside dicts, lists and tuples, and so do Pillow
        images, except those straight from the ``to_pil`` stage. Text, nested values, and arrays
        whose shapes differ come as a list with an item for each sample. Every batch also has a
        boolean ``__valid__`` column, which is false on filler and substitutes. Those are real
        samples, so they are safe to train on, but metrics must leave them out.

        Args:
            batch_size: The number of samples in a batch on each rank. Leave it out after ``batch``,
                or a ``reorder`` that gives batches: each rank then gets one of those a step.
            workers: How many threads or processes read ahead; 0 reads in the loop itself. By
                default, this rank's share of the cores, up to 32. Threads are used by default only
                if all the pipeline's code is thread-safe and they turn out to be the faster way,
                and never if it may draw from the global generators.
            processes: Whether the workers are processes, which suits code that spends its time in
                Python. True uses the default start method; or name one. The processes stay between
                finished passes, until the loader is closed or your code or its values change.
            tail: What to do with an epoch's incomplete last step. ``"keep"`` gives a short batch.
                If that has too few samples for all ranks, it borrows some from the step before, or
                else has filler. ``"pad"`` fills the batch with filler. ``"drop"`` leaves it out.
            steps: Makes each pass this many full batches in place of one epoch. Passes then run on
                across epochs and drop nothing, and ``tail`` has no effect.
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
            as_tuple: Makes each batch a tuple of these fields, as in ``("image", "label")``. An
                evaluation that has filler is refused unless ``"__valid__"`` is among them.
            collate_fn: As for a ``DataLoader``, it gets a step's samples as a list, and returns the
                batch. They are dicts, or what ``as_tuple`` makes of them: tuples, or for a single
                name its values. It runs last, in the workers, and its draws follow from the step.
            on_error: ``"raise"`` lets a failing sample raise ``SampleError`` in the loop.
                ``"skip"`` substitutes another sample, warns, and counts it in ``loader.skipped``.
            max_errors: How many samples this rank may skip in one pass. One more raises. By
                default 100, and 5% of those that it has read.

        Returns:
            A ``Loader``. No batch is read until it is iterated.

        Raises:
            UsageError: If an argument is invalid, or ``device`` cannot be used here.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(6)})
            >>> for batch in data.loader(2, rank=1, world_size=2, tail="pad"):
            ...     print(batch["x"], batch["__valid__"])
            tensor([1, 3]) tensor([True, True])
            tensor([5, 3]) tensor([ True, False])
        """
        placement = Placement(rank, world_size, group)
        delivery = Delivery(batch_size, placement, device, channels_last, as_tuple, collate_fn)
        options = Options(workers, processes, tail, steps, on_error, max_errors)
        return Loader(self._built, delivery, options)

    def dataset(self) -> "PipelineDataset":
        """Wrap this pipeline as a map-style torch dataset, for use with a ``DataLoader``.

        Feedline does not divide it between ranks: a ``DistributedSampler`` or a framework does
        that, as for any dataset. Call its ``set_epoch`` before each epoch: a random
        pipeline refuses to serve an epoch twice without that. Under Accelerate the epoch follows
        the prepared loader's.

        Returns:
            A ``torch.utils.data.Dataset`` whose items are single samples.

        Example:
            >>> from torch.utils.data import DataLoader
            >>> dataset = fl.source("arrays", data={"x": np.arange(3)}).dataset()
            >>> [batch["x"] for batch in DataLoader(dataset, batch_size=2)]
            [tensor([0, 1]), tensor([2])]
        """
        from feedline.integrations.torch_data import PipelineDataset

        refuse_data_loader(self._node)
        return PipelineDataset(self._built)

    def node(self, batch_size: int | None = None, **options: Any) -> "LoaderNode":
        """Wrap this rank's batches as a node of a ``torchdata.nodes`` graph.

        Args:
            batch_size: The number of samples in a batch on each rank, as for ``loader``.
            **options: Any other arguments of ``loader``.

        Returns:
            A ``torchdata.nodes.BaseNode`` whose state can be saved and loaded.

        Example:
            >>> from torchdata import nodes
            >>> node = fl.source("arrays", data={"x": np.arange(3)}).node(2)
            >>> list(nodes.Loader(nodes.Mapper(node, lambda batch: batch["x"] * 10)))
            [tensor([ 0, 10]), tensor([20])]
        """
        from feedline.integrations.torch_data import LoaderNode

        return LoaderNode(self.loader(batch_size, **options))

    def _read(self, positions: Indices) -> Batch:
        self._built.facts.refuse_disputes()
        return read_at(self._node, positions)

    def _examples(self) -> list[Sample]:
        count = min(len(self), EXAMPLES)
        last = count - 1 if any(store.is_disk_cache for store in self._stores()) else len(self) - 1
        return self._sound_samples([step * last // max(1, count - 1) for step in range(count)])

    def _sound_samples(self, positions: Iterable[int]) -> list[Sample]:
        """Each as it is when it is read alone. Bad ones are left out, unless all are."""
        samples: list[Sample] = []
        failures = []
        for position in positions:
            try:
                samples += samples_of(promoted_batch(read_at(self._node, np.array([position]))))
            except SampleError as error:
                if store_error_behind(error):
                    raise
                failures.append(error)
        if not samples:
            raise failures[0]
        return samples

    def _spread_over(self, count: int) -> "Pipeline":
        """Samples from all over an epoch, or its first if the order is random already."""
        if not self._node.is_fixed:
            return self.take(count)
        if any(store.is_remote and needs_whole_blocks(store) for store in self._stores()):
            return self.shuffle(window=1, lanes=1).take(count)
        return self.shuffle().take(count)

    def _stores(self) -> list[BlockStore]:
        return stores_of(self._node)

    _attached, _fair_sample = staticmethod(transformed), staticmethod(fair_sample)
    _training_sample = staticmethod(training_sample)

    @staticmethod
    def _stages_of(node: Node) -> list[StageAdapter]:
        return stages_among(walk(node))


class _AsPipeline:
    """Unpickles as a pipeline."""

    def __init__(self, built: Built[Node]) -> None:
        self._built = built

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self._built,)


def _checked_positions(method: str, positions: ArrayLike) -> Indices:
    given = np.asarray(positions)
    is_whole = given.ndim == 1 and given.dtype.kind in "iu"
    if given.shape != (0,) and not (is_whole and given.astype(np.int64).min() >= 0):
        raise UsageError(f"{method} takes a flat sequence of whole numbers, none negative")
    return given.astype(np.int64)
