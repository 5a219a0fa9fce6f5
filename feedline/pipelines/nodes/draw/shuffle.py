"""A new permutation each epoch, and what the draws that take the place of one share."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feedline.core.batch import Indices
from feedline.core.checking import whole_number
from feedline.core.digest import call_text, derive_key, digest
from feedline.core.errors import UsageError, warn
from feedline.core.runtime.locks import cached_property
from feedline.kernels.random import row_keys
from feedline.pipelines.ordering.epochs import EpochOrders, afresh
from feedline.pipelines.ordering.permutation import WindowedOrder, shuffled
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, NodeTraits, Order, Wrapper, walk
from feedline.pipelines.plan.tree import fixed_order, running, stores_of
from feedline.storage.blocks import needs_whole_blocks

_SHUFFLED = NodeTraits(Order.SHUFFLED, "shuffle()", forwards=True)


@dataclass(frozen=True, eq=False)
class Shuffle(Wrapper):
    key: int

    @property
    def traits(self) -> NodeTraits:
        return _SHUFFLED

    def locate(self, positions: Indices) -> Indices:
        return shuffled(positions, self.size, np.uint64(self.key))

    def fixed_index(self, positions: Indices) -> Indices:
        return self.parent.fixed_index(self.locate(positions))


class Windowed(Wrapper):
    """An order by windows of blocks, which is planned for each epoch."""

    lanes: int

    @cached_property
    def traits(self) -> NodeTraits:
        return replace(super().traits, lanes=self.lanes)

    @cached_property
    def _orders(self) -> EpochOrders:
        return EpochOrders(self.size)

    def with_parents(self, parents: tuple[Node, ...]) -> Self:
        node = super().with_parents(parents)
        if np.array_equal(node.parent.blocks, self.parent.blocks):
            vars(node)["_orders"] = self._orders  # The plans are the same, and may be large.
        return node


@dataclass(frozen=True, eq=False)
class WindowedShuffle(Windowed, Shuffle):
    window: int
    lanes: int

    def locate(self, positions: Indices) -> Indices:
        return positions // self.size * self.size + self._orders.locate(positions, self._plan)

    def _plan(self, epoch: int) -> WindowedOrder:
        key = derive_key(self.key, epoch)
        return WindowedOrder.plan(self.parent.blocks, self.window, self.lanes, key)


def shuffle(base: Built[Node], seed: int | None, window: int | None, lanes: int) -> Built[Node]:
    lineage, key = base.lineage.keyed("shuffle", seed)
    windowing = checked_windowing(window, lanes)
    node = (WindowedShuffle if windowing else Shuffle)(base.node, key, **windowing)
    call = call_text("shuffle", seed=lineage.seed, **windowing)
    return base.then(node, lineage.then_ordering(call, **blocks_stamp(node)))


def checked_windowing(window: int | None, lanes: int) -> dict[str, int]:
    lanes = whole_number("lanes", lanes)
    return {} if window is None else {"window": whole_number("window", window), "lanes": lanes}


def blocks_stamp(node: Wrapper) -> dict[str, str]:
    return {"blocks": digest(node.parent.blocks)} if node.traits.lanes else {}


def shuffles_in(node: Node) -> list[Any]:
    return [each for each in walk(node) if each.traits.order is Order.SHUFFLED]


@dataclass(frozen=True, eq=False)
class Drawing(Wrapper):
    @cached_property
    def _most_epochs(self) -> int:
        """Epochs wrap before a position in any node below could overflow."""
        return 2**62 // max(each.size for each in walk(self.parent))

    def afresh(self, epochs: Indices, indices: Indices, repeats: Indices) -> Indices:
        """The parent's positions. A repeat is read in a spare epoch, for new augmentation."""
        positions = afresh(epochs, indices, repeats, self.parent.size, self._most_epochs)
        if self.is_over_repeats and len(rows := np.flatnonzero(repeats)):
            # The node below has its repeats in the same spare epochs, so ours go far from those.
            far = row_keys(self._depth, positions[rows]) % np.uint64(self._most_epochs)
            positions[rows] = far.astype(np.int64) * self.parent.size + indices[rows]
        return positions

    @cached_property
    def _depth(self) -> int:
        return sum(each.traits.repeats for each in walk(self.parent))

    @property
    def is_over_repeats(self) -> bool:
        return self._depth > 0


def beneath_shuffles(node: Node, chooser: str, key: int, is_windowed: bool) -> tuple[Node, int]:
    """For a stage that replaces the shuffles before it: the node without them, and its new key.

    Their keys go into that key, so that their ``seed=`` still changes the order.
    """
    fixed = fixed_order(node, chooser)
    if not is_windowed and _loses_a_window(node):
        warn(
            f"{chooser} takes the place of the shuffle() before it, and so of its window=. Each "
            f"rank will fetch every file. Give window= to {chooser} itself."
        )
    return fixed, derive_key(key, *(each.key for each in shuffles_in(node)))


def _loses_a_window(node: Node) -> bool:
    windowed = [each for each in running(node) if each.traits.lanes]
    return any(needs_whole_blocks(store) for each in windowed for store in stores_of(each))


def refuse_shuffled(node: Node, chooser: str, given: str) -> None:
    """Numbers that the user worked out could be for the order before the shuffle, or after it."""
    if fixed_order(node, chooser) is not node:
        raise UsageError(
            f"{chooser} follows shuffle(), so it is unclear which samples its {given} mean. Leave "
            f"that shuffle() out: {chooser} decides the order anyway."
        )
