"""A new permutation each epoch, global or by windows of blocks."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.digest import derive_key
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.select.subset import restricted
from feedline.pipelines.ordering.epochs import EpochOrders
from feedline.pipelines.ordering.permutation import WindowedOrder, shuffled
from feedline.pipelines.plan.node import Node, Wrapper
from feedline.pipelines.plan.tree import running


@dataclass(frozen=True, eq=False)
class Shuffle(Wrapper):
    key: int

    def locate(self, positions: Indices) -> Indices:
        return shuffled(positions, self.size, np.uint64(self.key))

    def unshuffled(self) -> Node:
        return self.parent.unshuffled()

    def fixed_index(self, positions: Indices) -> Indices:
        return self.parent.fixed_index(self.locate(positions))

    def restrict(self, keep: Array) -> Node:
        return self.with_parents((restricted(self.parent, keep),))


class Windowed(Wrapper):
    """An order by windows of blocks, which is planned for each epoch."""

    lanes: int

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


def windowed_orders(node: Node) -> list[Windowed]:
    """The steps with ``window=`` that a read of this node goes through."""
    return [each for each in running(node) if isinstance(each, Windowed)]
