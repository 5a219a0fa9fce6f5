"""The value that users hold. Its methods check arguments and wrap a node in another."""

import copy
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import cloudpickle
import numpy as np
from numpy.typing import ArrayLike

from feedline.contract.signatures import takes
from feedline.contract.stage_adapter import StageAdapter
from feedline.core.batch import Array, Batch, Column, Sample, promoted, promoted_batch, samples_of
from feedline.core.checking import byte_size, whole_number
from feedline.core.digest import call_text, derive_key, digest
from feedline.core.errors import UsageError
from feedline.core.jsonable import as_plain_json
from feedline.core.machine import memory_share
from feedline.pipelines.loader.loader import Loader, Options
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.nodes.balance import balance
from feedline.pipelines.nodes.cache import cache
from feedline.pipelines.nodes.fusion import plan_fusion
from feedline.pipelines.nodes.length import Repeat, Take
from feedline.pipelines.nodes.lineage import Lineage
from feedline.pipelines.nodes.meta import with_meta
from feedline.pipelines.nodes.node import LONGEST_EPOCH, Node
from feedline.pipelines.nodes.reading import NodeUpstream, read_at
from feedline.pipelines.nodes.redraw import Redraw
from feedline.pipelines.nodes.shuffle import Shuffle, Windowed, WindowedShuffle
from feedline.pipelines.nodes.split import split
from feedline.pipelines.nodes.starting import from_name
from feedline.pipelines.nodes.transform import Transform
from feedline.pipelines.nodes.tree import running, sources_among
from feedline.pipelines.nodes.where import where
from feedline.pipelines.released import continues_as_twin, keeps_twin
from feedline.pipelines.staging import EXAMPLES, Staging
from feedline.pipelines.writing.claiming import destination
from feedline.pipelines.writing.job import Division, write_pipeline

if TYPE_CHECKING:
    from feedline.pipelines.torch_data import LoaderNode, PipelineDataset

_ITERATED_AT_ONCE = 32


class Pipeline(Staging):
    """An immutable sequence of N samples an epoch; position p lies in epoch p // N.

    Each position yields the same sample, augmentation included, however it is read.
    Make one with ``fl.source``, ``fl.open``, ``fl.mix`` or ``fl.concat``.
    """

    __slots__ = ("_lineage", "_node")

    def __init__(self, node: Node, lineage: Lineage) -> None:
        self._node = node
        self._lineage = lineage

    def __repr__(self) -> str:
        return f"<Pipeline of {len(self):,} samples: {self._lineage.shown_text}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Unlike pickle, cloudpickle carries lambdas and a script's own classes.
        return cloudpickle.loads, (cloudpickle.dumps(_Parts(self._node, self._lineage)),)

    def __len__(self) -> int:
        return self._node.size

    def __getitem__(self, index: int) -> Sample:
        """One sample of epoch 0."""
        if isinstance(index, str | slice):
            raise TypeError("a pipeline is indexed by one integer; see column(), read() and take()")
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is outside a pipeline of {len(self):,} samples")
        return next(samples_of(self.read([operator.index(index) % len(self)])))

    def __iter__(self) -> Iterator[Sample]:
        """The samples of epoch 0."""
        for start in range(0, len(self), _ITERATED_AT_ONCE):
            stop = min(start + _ITERATED_AT_ONCE, len(self))
            yield from samples_of(read_at(self._node, np.arange(start, stop)))

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of what the source says about its data, such as class names."""
        return dict(as_plain_json(self._node.meta))

    @property
    def blocks(self) -> list[int]:
        """Sizes of the runs of indices that are cheap to read together."""
        return [int(size) for size in self._node.blocks]

    def read(self, positions: ArrayLike) -> Batch:
        """The batch at some positions, which may lie in any epochs."""
        given = np.asarray(positions)
        if given.shape == (0,):
            return {name: column[:0] for name, column in self.read([0]).items()}
        if given.ndim != 1 or given.dtype.kind not in "iu" or given.astype(np.int64).min() < 0:
            raise UsageError("read() takes a flat sequence of whole numbers, none negative")
        return promoted_batch(read_at(self._node, given.astype(np.int64)))

    def column(self, name: str) -> Column:
        """One field of all epoch 0, without reading the samples where that can be avoided."""
        return copy.deepcopy(promoted(self._node.column(name)))

    @keeps_twin
    def shuffle(
        self, seed: int | None = None, *, window: int | None = None, lanes: int = 8
    ) -> "Pipeline":
        """A new permutation each epoch: global, or within ``window`` blocks of each lane."""
        lineage, key = self._lineage.keyed("shuffle", seed)
        windowing = _windowing(window, lanes)
        kind = WindowedShuffle if windowing else Shuffle
        call = call_text("shuffle", seed=lineage.seed, **windowing)
        node = kind(self._node, key, **windowing)
        return Pipeline(node, lineage.then_ordering(call, **_blocks_stamp(node)))

    @keeps_twin
    def balance(
        self,
        by: str = "label",
        weights: Mapping[Any, float] | Sequence[float] | Literal["equal", "sqrt"] | None = None,
        size: int | None = None,
        *,
        seed: int | None = None,
        window: int | None = None,
        lanes: int = 8,
    ) -> "Pipeline":
        """Shuffled draws with the classes in target shares, ``size`` to an epoch.

        No sample repeats before its whole class has been used, and each repeat is augmented
        afresh. A class that ``weights`` does not list is left out. Keeps 4 bytes a sample.
        """
        lineage, key = self._lineage.keyed("balance", seed)
        windowing = _windowing(window, lanes)
        length = len(self) if size is None else whole_number("size", size)
        node = balance(self._node, by, weights, length, key, windowing)
        settings = {"size": length, "seed": lineage.seed, **windowing}
        call = call_text("balance", by, weights=weights, **settings)
        deciding = call_text("balance", by, **settings)
        stamps = {"selection": node.classes.stamp, **_blocks_stamp(node)}
        return Pipeline(node, lineage.then_ordering(call, deciding, **stamps))

    @keeps_twin
    def split(
        self,
        fractions: Mapping[str, float],
        *,
        seed: int | None = None,
        stratify: str | None = None,
        group: str | Literal[False] | None = None,
    ) -> dict[str, "Pipeline"]:
        """Disjoint parts, the same in every epoch.

        Samples with one value of the field ``group`` stay together. By default those made from
        one original do; ``group=False`` turns that off.
        """
        lineage, key = self._lineage.keyed("split", seed)
        if self._node.group_runs() is not None:
            # Tiles are known by their content, so every grid over them can rank them alike.
            key = derive_key(lineage.seed, "split")
        call = call_text("split", fractions, seed=lineage.seed, stratify=stratify, group=group)
        return {
            name: Pipeline(part, lineage.part(f"{call}[{name!r}]", part.stamp))
            for name, part in split(self._node, fractions, stratify, group, key).items()
        }

    @keeps_twin
    def where(self, field: str, predicate: Callable[[Array], Any]) -> "Pipeline":
        """The samples for which ``predicate(whole column)`` is true."""
        if not callable(predicate):
            raise UsageError(f"where() takes a function, such as lambda v: v == {predicate!r}")
        node, keep = where(self._node, field, predicate)
        return Pipeline(node, self._lineage.part(call_text("where", field), digest(keep)))

    @keeps_twin
    def redraw(
        self,
        predicate: Callable[..., Any],
        *,
        seed: int | None = None,
        max_tries: int = 1000,
        thread_safe: bool = False,
    ) -> "Pipeline":
        """Replace each sample that ``predicate(sample)`` rejects with a keyed random draw.

        The predicate gets an ``rng`` if it names one.
        """
        takes(predicate, "rng")
        lineage, key = self._lineage.keyed("redraw", seed)
        tries = whole_number("max_tries", max_tries)
        node = Redraw(self._node, predicate, tries, thread_safe, key)
        call = call_text("redraw", predicate, seed=lineage.seed)
        return Pipeline(node, lineage.then_ordering(call))

    @keeps_twin
    def take(self, n: int) -> "Pipeline":
        """The first ``n`` samples of each epoch. After ``shuffle`` they change every epoch."""
        count = whole_number("the n of take()", n)
        if count >= len(self):
            return self
        return Pipeline(Take(self._node, count), self._lineage.then_ordering(f"take({count})"))

    @keeps_twin
    def repeat(self, k: int) -> "Pipeline":
        """``k`` epochs as one."""
        times = whole_number("the k of repeat()", k)
        if len(self) * times > LONGEST_EPOCH:
            raise UsageError(f"repeat({times}) gives more than {LONGEST_EPOCH:,} samples")
        node = Repeat(self._node, times)
        return Pipeline(node, self._lineage.then_ordering(f"repeat({times})"))

    @keeps_twin
    def cache(self, budget: int | str | None = None) -> "Pipeline":
        """Read every sample now and hold it in memory, compressed where that pays.

        ``budget``, such as ``"2GB"``, is by default half of this rank's share of the machine.
        """
        limit = memory_share() // 2 if budget is None else byte_size("budget", budget)
        return Pipeline(cache(self._node, limit), self._lineage.then("cache()"))

    def _with_entries(self, entries: dict[str, Any], lineage: Lineage) -> Self:
        return type(self)(with_meta(self._node, entries), lineage)

    def _examples(self) -> list[Sample]:
        stores = (source.adapter.traits.store for source in sources_among(running(self._node)))
        count = min(len(self), EXAMPLES)
        last = count - 1 if any(each and each.is_disk_cache for each in stores) else len(self) - 1
        return [self[step * last // max(1, count - 1)] for step in range(count)]

    def _upstream(self) -> NodeUpstream:
        return NodeUpstream(self._node)

    def _with_stage(
        self, stage: StageAdapter, key: int, meta: dict[str, Any], lineage: Lineage
    ) -> Self:
        fusion = plan_fusion(self._node, stage)
        return type(self)(Transform(self._node, stage, key, meta, fusion), lineage)

    @continues_as_twin
    def write(
        self,
        dest: str | os.PathLike[str],
        samples_per_shard: int | None = None,
        *,
        codecs: Mapping[str, str] | None = None,
        workers: int | None = None,
        overwrite: bool = False,
        part: tuple[int, int] | Literal["auto"] | None = None,
        executor: Literal["ray"] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Any:
        """Write epoch 0, in order, as WebDataset shards, and return the opened set.

        The bytes are the same however the work is divided. After a kill or damage, the same call
        continues or repairs. With ``part=(i, n)`` the result is None while parts are missing.
        """
        folder, division = destination(dest, storage_options), Division(part, executor, workers)
        settings = samples_per_shard, codecs or {}, overwrite, division
        if not write_pipeline(self._node, self._lineage, folder, *settings):
            return None
        opened = from_name("shards", {"path": dest, "storage_options": storage_options})
        return Pipeline(opened.node, opened.lineage)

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
        on_error: Literal["raise", "skip"] = "raise",
        max_errors: int = 100,
    ) -> Loader:
        """Batches of tensors for this rank. See ``docs/distributed.md``."""
        placement = Placement(rank, world_size, group)
        options = Options(workers, processes, tail, steps, on_error, max_errors)
        return Loader(
            self._node, self._lineage, batch_size, placement, device, channels_last, options
        )

    def dataset(self) -> "PipelineDataset":
        """A map-style torch dataset of single samples. Call its ``set_epoch`` for each epoch."""
        from feedline.pipelines.torch_data import PipelineDataset

        return PipelineDataset(self._node)

    def node(self, batch_size: int, **options: Any) -> "LoaderNode":
        """This rank's batches as a ``torchdata.nodes.BaseNode``. It takes the loader's options."""
        from feedline.pipelines.torch_data import LoaderNode

        return LoaderNode(self.loader(batch_size, **options))


class _Parts:
    """Unpickles as a pipeline."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, self._parts


def _blocks_stamp(node: Node) -> dict[str, str]:
    return {"blocks": digest(node.parent.blocks)} if isinstance(node, Windowed) else {}


def _windowing(window: int | None, lanes: int) -> dict[str, int]:
    lanes = whole_number("lanes", lanes)
    return {} if window is None else {"window": whole_number("window", window), "lanes": lanes}
