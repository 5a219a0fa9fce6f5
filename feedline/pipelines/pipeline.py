"""The value that users hold. Its methods check arguments and wrap a node in another."""

import contextlib
import copy
import dataclasses
import operator
import pickle
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.usual_names import with_advice_on_arguments
from feedline.core.batch import Batch, Column, Indices, Sample, promoted, promoted_batch, samples_of
from feedline.core.checking import byte_size, field_name
from feedline.core.errors import UsageError, listing
from feedline.core.runtime.machine import memory_share
from feedline.core.serialising import as_plain_json, pickled_with_code
from feedline.pipelines.loader.loader import Loader, Options
from feedline.pipelines.loader.passes import Delivery
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.nodes.cache import cache
from feedline.pipelines.nodes.fusion import plan_fusion
from feedline.pipelines.nodes.meta import warn_of_renumbering, with_meta
from feedline.pipelines.nodes.partnered import Partnered
from feedline.pipelines.nodes.transform import Transform
from feedline.pipelines.plan.lineage import Lineage
from feedline.pipelines.plan.reading import NodeUpstream, read_at
from feedline.pipelines.plan.scanning import field_names
from feedline.pipelines.plan.tree import reordered_by, running, sources_among, true_names
from feedline.pipelines.released import keeps_twin
from feedline.pipelines.staging import EXAMPLES
from feedline.pipelines.storing import Storing
from feedline.storage.blocks import BlockStore

if TYPE_CHECKING:
    from feedline.integrations.torch_data import LoaderNode, PipelineDataset

_ITERATED_AT_ONCE = 32


class Pipeline(Storing):
    """An immutable sequence of samples, with new order and augmentation in each epoch.

    Make one with ``fl.source``, ``fl.open``, ``fl.load``, ``fl.mix`` or ``fl.concat``. A sample is
    a dict of fields. A batch is a dict of columns: an array where the values are numbers of one
    shape and dtype, and otherwise a list. Only the loader makes tensors.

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

    def __repr__(self) -> str:
        fields = ""
        if not any(store.is_remote for store in self._stores()):  # Printing downloads nothing.
            # A pipeline whose first sample fails must still print.
            with contextlib.suppress(Exception):
                fields = f" ({listing(field_names(self._node))})"
        return f"<Pipeline of {len(self):,} samples{fields}: {self._lineage.shown_text}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickled_with_code(_Parts(self._node, self._lineage)),)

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
        from feedline.integrations.dataset_epochs import epoch_of_bare

        start = epoch_of_bare(self, self._node) * len(self)
        return [next(samples_of(self.read([start + range(len(self))[at]]))) for at in indices]

    def __iter__(self) -> Iterator[Sample]:
        """Yield the samples of epoch 0, every time. To go through the epochs, use ``loader``."""
        for start in range(0, len(self), _ITERATED_AT_ONCE):
            stop = min(start + _ITERATED_AT_ONCE, len(self))
            yield from samples_of(read_at(self._node, np.arange(start, stop)))

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of what the source and stages say about the data, such as class names.

        It holds only what JSON can hold, and shard sets keep it. Add to it with ``with_meta``.

        Example:
            >>> fl.source("gaussian", classes=3).meta
            {'classes': 3}
        """
        return dict(as_plain_json(self._node.meta))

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
        return promoted_batch(read_at(self._node, given))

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
                ``landcover``.

        Returns:
            A new array, or a list if the values are not numbers of one shape.

        Raises:
            UsageError: If there is no such field, or an epoch has 2**31 samples or more.

        Example:
            >>> fl.source("arrays", data={"x": [5, 6, 7], "label": [0, 1, 1]}).column("label")
            array([0, 1, 1])
        """
        return copy.deepcopy(promoted(self._node.column(field_name("a column", name))))

    @keeps_twin
    def cache(self, budget: int | str | None = None) -> "Pipeline":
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
        limit = memory_share() // 2 if budget is None else byte_size("budget", budget)
        return Pipeline(cache(self._node, limit), self._lineage.then("cache()"))

    def _with_entries(self, entries: dict[str, Any], lineage: Lineage) -> Self:
        warn_of_renumbering(self._node, entries)
        return type(self)(with_meta(self._node, entries), lineage)

    def _as_twin(self) -> Self:
        return type(self)(self._node, dataclasses.replace(self._lineage, is_twin=True))

    def _examples(self) -> list[Sample]:
        count = min(len(self), EXAMPLES)
        last = count - 1 if any(store.is_disk_cache for store in self._stores()) else len(self) - 1
        return [self[step * last // max(1, count - 1)] for step in range(count)]

    def _spread_over(self, count: int) -> "Pipeline":
        """Samples from all over an epoch, or its first if the order is random already."""
        return (self if reordered_by(self._node) else self.shuffle()).take(count)

    def _stores(self) -> list[BlockStore]:
        stores = (source.adapter.traits.store for source in sources_among(running(self._node)))
        return [store for store in stores if store is not None]

    def _upstream(self) -> NodeUpstream:
        return NodeUpstream(self._node)

    def _with_stage(
        self, stage: StageAdapter, key: int, meta: dict[str, Any], lineage: Lineage
    ) -> Self:
        if stage.traits.partners:
            return type(self)(Partnered(self._node, stage, key, meta), lineage)
        fusion = plan_fusion(self._node, stage)
        return type(self)(Transform(self._node, stage, key, meta, fusion), lineage)

    @with_advice_on_arguments
    def loader(
        self,
        batch_size: int,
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
        on_error: Literal["raise", "skip"] = "raise",
        max_errors: int = 100,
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
            batch_size: The number of samples in a batch on each rank.
            workers: How many threads or processes read ahead; 0 reads in the loop itself. By
                default, this rank's share of the cores, up to 8. Threads are used by default only
                if all the pipeline's code is thread-safe and they turn out to be the faster way,
                and never if it seeds the global generators.
            processes: Whether the workers are processes, which suits code that spends its time in
                Python. True uses the default start method; or name one. The processes stay between
                finished passes, until the loader is closed.
            tail: What to do with an epoch's incomplete last step. ``"keep"`` gives a short batch,
                and one filler row to a rank that would get none. ``"pad"`` fills the batch with
                filler. ``"drop"`` leaves the step out.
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
            as_tuple: Makes each batch a tuple of these fields, as in ``("image", "label")``. If a
                pass has filler and ``"__valid__"`` is not among them, there is a warning.
            on_error: ``"raise"`` lets a failing sample raise ``SampleError`` in the loop.
                ``"skip"`` substitutes another sample, warns, and counts it in ``loader.skipped``.
            max_errors: How many samples this rank may skip in one pass. One more raises.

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
        delivery = Delivery(device, channels_last, as_tuple)
        options = Options(workers, processes, tail, steps, on_error, max_errors)
        return Loader(self._node, self._lineage, batch_size, placement, delivery, options)

    def dataset(self) -> "PipelineDataset":
        """Wrap this pipeline as a map-style torch dataset, for use with a ``DataLoader``.

        Feedline does not divide it between ranks: a ``DistributedSampler`` or a framework does
        that, as for any dataset. Call its ``set_epoch`` before each epoch, or the order and
        augmentation stay those of epoch 0, with a warning. Under Accelerate the epoch follows the
        prepared loader's.

        Returns:
            A ``torch.utils.data.Dataset`` whose items are single samples.

        Example:
            >>> from torch.utils.data import DataLoader
            >>> dataset = fl.source("arrays", data={"x": np.arange(3)}).dataset()
            >>> [batch["x"] for batch in DataLoader(dataset, batch_size=2)]
            [tensor([0, 1]), tensor([2])]
        """
        from feedline.integrations.torch_data import PipelineDataset

        return PipelineDataset(self._node)

    def node(self, batch_size: int, **options: Any) -> "LoaderNode":
        """Wrap this rank's batches as a node of a ``torchdata.nodes`` graph.

        Args:
            batch_size: The number of samples in a batch on each rank.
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


class _Parts:
    """Unpickles as a pipeline."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, self._parts


def _checked_positions(method: str, positions: ArrayLike) -> Indices:
    given = np.asarray(positions)
    is_whole = given.ndim == 1 and given.dtype.kind in "iu"
    if given.shape != (0,) and not (is_whole and given.astype(np.int64).min() >= 0):
        raise UsageError(f"{method} takes a flat sequence of whole numbers, none negative")
    return given.astype(np.int64)
