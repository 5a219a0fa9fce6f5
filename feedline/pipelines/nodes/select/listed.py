"""Orders that the user lists: one for all epochs, or one for each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.traits import RunTraits
from feedline.contract.values.global_seeds import Draws, Seed, until_settled
from feedline.core.batch import Indices
from feedline.core.checking import whole_number
from feedline.core.digest import Private, call_text, derive_key, digest
from feedline.core.errors import UsageError, explain
from feedline.core.runs import even_size, locate_in_runs, run_starts
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.draw.shuffle import Drawing, refuse_shuffled
from feedline.pipelines.ordering.epochs import EpochOrders, earlier_repeats
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Batching, Node, NodeTraits, Order, check_table_fits
from feedline.pipelines.plan.tree import fixed_order

Sampler = Callable[[int, np.random.Generator], Any]


@dataclass(frozen=True, eq=False)
class Listed(Drawing):
    """The same indices in every epoch, in any order. Each repeat gets its own augmentation.

    ``Subset`` is the cheaper node for indices that ascend and never repeat.
    """

    indices: Indices

    @cached_property
    def traits(self) -> NodeTraits:
        return NodeTraits(forwards=True, repeats=bool(self._repeats.any()))

    @property
    def size(self) -> int:
        return len(self.indices)

    @cached_property
    def _repeats(self) -> Indices:
        return earlier_repeats(self.indices)

    def locate(self, positions: Indices) -> Indices:
        epochs, places = np.divmod(positions, self.size)
        return self.afresh(epochs, self.indices[places], self._repeats[places])

    @cached_property
    def blocks(self) -> Indices:
        numbers = locate_in_runs(run_starts(self.parent.blocks), self.indices)[0]
        return np.diff(np.flatnonzero(np.diff(numbers, prepend=-1, append=-1)))


def subset(base: Built[Node], given: Any) -> Built[Node]:
    """After a shuffle, the samples that stand at those indices in epoch 0."""
    node, fixed = base.node, fixed_order(base.node, "subset()")
    indices = _as_array(given, "subset() takes")
    if indices.dtype == bool and indices.shape == (node.size,):
        indices = np.flatnonzero(indices)
    elif indices.shape == (node.size,) and node.size > 2 and np.isin(indices, (0, 1)).all():
        raise UsageError(
            "subset() got a 0 or 1 for each sample, which may be a mask or the indices of the "
            "first two. For a mask, give booleans, as in mask == 1. For indices, take(2) first."
        )
    indices = node.fixed_index(_checked(indices, node.size, "subset() got"))
    lineage = base.lineage.part(f"subset(<{len(indices):,} indices>)", digest(indices))
    return base.then(Listed(fixed, indices), lineage)


@dataclass(frozen=True)
class _Positions:
    table: Indices
    #: Where each batch starts, and then where the last ends, if the sampler gave batches.
    cuts: Indices | None

    @property
    def nbytes(self) -> int:
        return self.table.nbytes

    def __call__(self, indices: Indices) -> Indices:
        return self.table[indices]


@dataclass(frozen=True, eq=False)
class Reorder(Drawing):
    sampler: Sampler
    length: int
    key: int
    draws: Draws
    #: Those of epoch 0.
    cuts: Indices | None

    @property
    def size(self) -> int:
        return self.length

    @cached_property
    def traits(self) -> NodeTraits:
        # Epochs are planned one at a time, so the sampler never runs beside itself.
        code = RunTraits(objects=(self.sampler,), draws=(self.draws,))
        batching = None
        if self.cuts is not None:
            size = even_size(self.cuts)
            batching = Batching("reorder()", self._cuts, size, size is not None, is_given=True)
        return NodeTraits(Order.DRAWN, "reorder()", forwards=True, code=code, batching=batching)

    @cached_property
    def _orders(self) -> EpochOrders:
        return EpochOrders(self.length)

    def locate(self, positions: Indices) -> Indices:
        return self._orders.locate(positions, self._plan)

    def _cuts(self, epoch: int) -> Indices:
        cuts: Indices | None = (
            self._orders.plans.get(epoch, self._plan).cuts if epoch else self.cuts
        )
        if cuts is None:
            raise UsageError(
                f"the function of reorder() gave batches for epoch 0, and none for epoch "
                f"{epoch:,}. Give them for every epoch."
            )
        return cuts

    def _plan(self, epoch: int) -> _Positions:
        given = _sampled(self.sampler, self.draws, epoch, self.key, self.parent.size, self.length)
        indices, epochs = given.table, np.full_like(given.table, epoch)
        return _Positions(self.afresh(epochs, indices, earlier_repeats(indices)), given.cuts)


def reorder(base: Built[Node], sampler: Sampler, size: int | None, seed: int | None) -> Built[Node]:
    lineage, key = base.lineage.keyed("reorder", seed)
    node, length = base.node, None if size is None else whole_number("size", size)
    if not callable(sampler):
        raise UsageError(
            "reorder() takes a function of (epoch, rng). For one fixed order, use subset()."
        )
    refuse_shuffled(node, "reorder()", "indices")
    draws = Draws(sampler)
    given, again = (_sampled(sampler, draws, 0, key, node.size, length) for _ in range(2))
    if not np.array_equal(first := given.table, again.table):
        raise UsageError(
            "the function of reorder() gave two orders for epoch 0, so ranks would disagree. Draw "
            "from its rng or the global generators, or seed your sampler from the epoch each time."
        )
    settings = {"size": len(first), "seed": lineage.seed}
    call, deciding = (
        call_text("reorder", Private(sampler), **settings),
        call_text("reorder", **settings),
    )
    lineage = lineage.then_ordering(call, deciding, first=digest(first))
    return base.then(Reorder(node, sampler, len(first), key, draws, given.cuts), lineage)


def _sampled(
    sampler: Sampler, draws: Draws, epoch: int, key: int, most: int, length: int | None
) -> _Positions:
    def sample(seed: Seed | None) -> Any:
        if seed:
            seed(derive_key(key, epoch, "globals"))
        given = sampler(epoch, np.random.default_rng(derive_key(key, epoch)))
        if getattr(given, "num_replicas", 1) > 1:
            raise UsageError(
                "it gives one rank's part, which a loader divides again. Use shuffle()."
            )
        return list(given) if _is_lazy(given) else given

    subject = f"for epoch {epoch:,}, the function of reorder()"
    try:
        given = until_settled(draws.by_sample, sample)
    except Exception as error:
        raise UsageError(f"{subject} raised {explain(error)}") from error
    is_list = isinstance(given, list | tuple) and all(np.ndim(each) == 1 for each in given)
    cuts = None
    if (is_list or getattr(given, "ndim", 0) == 2) and (batches := [*filter(len, given)]):
        given, cuts = np.concatenate(batches), run_starts([*map(len, batches)])
    indices = _checked(_as_array(given, f"{subject} must give"), most, f"{subject} gave")
    if length not in (None, len(indices)):
        raise UsageError(
            f"{subject} gave {len(indices):,} indices, but every epoch must have {length:,}. Cut "
            "them to that length, or fill up with repeats."
        )
    return _Positions(indices, cuts)


def _is_lazy(given: Any) -> bool:
    return isinstance(given, Iterable) and not hasattr(given, "__getitem__")


def _as_array(given: Any, subject: str) -> Indices:
    if isinstance(given, set | frozenset):
        raise UsageError(f"{subject} indices in order, and a set has none. Use sorted().")
    if isinstance(given, range) or getattr(given, "ndim", 0) == 1:
        check_table_fits(len(given))
    try:
        return np.asarray(list(given) if _is_lazy(given) else given)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{subject} a flat list of indices ({error})") from error


def _checked(indices: Indices, size: int, subject: str) -> Indices:
    if not indices.size:
        raise UsageError(f"{subject} no indices, and an epoch needs at least one sample.")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise UsageError(
            f"{subject} {indices.dtype} of shape {indices.shape}. Give a list of whole numbers."
        )
    check_table_fits(len(indices))
    for index in (int(indices.min()), int(indices.max())):
        if not 0 <= index < size:
            raise UsageError(
                f"{subject} the index {index:,}, but the {size:,} samples count from 0 to "
                f"{size - 1:,}."
            )
    return indices.astype(np.int64)
