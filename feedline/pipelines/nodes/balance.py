"""Classes in target shares: a mix of shuffled, cycling class subsets."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.batch import Indices, promoted
from feedline.core.digest import derive_key
from feedline.core.locks import cached_property
from feedline.pipelines.nodes.classes import Classes, find_classes
from feedline.pipelines.nodes.node import Node, NotFixedError, Wrapper, check_table_fits
from feedline.pipelines.nodes.shuffle import Shuffle, Windowed
from feedline.pipelines.nodes.tree import running, sources_among, walk
from feedline.pipelines.nodes.where import fixed_order, guarded
from feedline.pipelines.ordering.members import class_members
from feedline.pipelines.ordering.schedule import Schedule, ShortRuns, has_rare_part
from feedline.pipelines.ordering.tiers import Tiers
from feedline.pipelines.ordering.windowed import WindowedOrder

_PLANNED_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False)
class Balance(Wrapper):
    classes: Classes
    length: int
    key: int
    #: Whether rare classes get the schedule that mixes them well.
    in_tiers: bool

    @property
    def size(self) -> int:
        return self.length

    @cached_property
    def _schedule(self) -> Schedule:
        kind = Tiers if self.in_tiers else ShortRuns
        return kind(self.classes.weights, self.length, derive_key(self.key, "schedule"))

    @cached_property
    def _members_key(self) -> np.uint64:
        return np.uint64(derive_key(self.key, "members"))

    def locate(self, positions: Indices) -> Indices:
        return self._draw(positions)

    def _draw(self, positions: Indices) -> Indices:
        classes = self.classes
        parts, counters = self._schedule.choose(positions)
        pools = classes.starts, classes.members, self.parent.size, classes.overlapping
        return class_members(parts, counters, *pools, self._members_key)

    def unshuffled(self) -> Node:
        raise NotFixedError("balance()")


@dataclass(frozen=True)
class _GroupedDraws:
    draws: Indices
    order: WindowedOrder

    @property
    def nbytes(self) -> int:
        return self.draws.nbytes

    def __call__(self, indices: Indices) -> Indices:
        return self.draws[self.order(indices)]


@dataclass(frozen=True, eq=False)
class WindowedBalance(Windowed, Balance):
    """The same draws in each epoch as ``Balance``, grouped by block and window-shuffled."""

    window: int
    lanes: int

    def locate(self, positions: Indices) -> Indices:
        return self._orders.locate(positions, self._plan)

    def _plan(self, epoch: int) -> _GroupedDraws:
        draws = np.empty(self.length, np.int64)
        parent_size, first = self.parent.size, epoch * self.length
        steps = [
            slice(start, min(start + _PLANNED_AT_ONCE, self.length))
            for start in range(0, self.length, _PLANNED_AT_ONCE)
        ]
        # With the index as the high digit and the epoch as the low, one sort in place groups them.
        radix = 2**62 // parent_size
        for step in steps:
            epochs, indices = np.divmod(self._draw(first + np.r_[step]), parent_size)
            draws[step] = indices * radix + epochs
        draws.sort()
        blocks = np.diff(np.searchsorted(draws, np.cumsum(self.parent.blocks) * radix), prepend=0)
        for step in steps:
            indices, epochs = np.divmod(draws[step], radix)
            draws[step] = epochs * parent_size + indices
        key = derive_key(self.key, epoch)
        return _GroupedDraws(draws, WindowedOrder.plan(blocks, self.window, self.lanes, key))


def _loses_a_window(node: Node) -> bool:
    windowed = (each for each in running(node) if isinstance(each, Windowed))
    stores = (s.adapter.traits.store for each in windowed for s in sources_among(running(each)))
    return any(store and store.is_disk_cache for store in stores)


def balance(
    node: Node,
    field: str,
    weights: Any,
    length: int,
    key: int,
    windowing: dict[str, int],
    is_twin: bool,
) -> Balance:
    fixed = fixed_order(node, "balance()")
    if windowing:
        check_table_fits(length, "Lower size=, or leave out window=.")
    elif _loses_a_window(node):
        warnings.warn(
            "balance() takes the place of the shuffle() before it, and so of its window=. Each "
            "rank will fetch every file. Give window= to balance() itself.",
            stacklevel=4,
        )
    column = promoted(fixed.column(field))
    classes = find_classes(column, field, weights, fixed.meta)
    # The shuffles that balance replaces still lend it their seeds.
    shuffles = [each.key for each in walk(node) if isinstance(each, Shuffle)]
    parent = guarded(fixed, field, column, "balance()")
    kind = WindowedBalance if windowing else Balance
    # A window shuffles the draws of a whole epoch, so rare classes mix well without tiers.
    in_tiers = has_rare_part(classes.weights) and not (windowing or is_twin)
    return kind(parent, classes, length, derive_key(key, *shuffles), in_tiers, **windowing)
