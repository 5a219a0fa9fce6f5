"""The base of nodes that leave the order alone."""

from dataclasses import dataclass

from feedline.core.batch import Array, Indices
from feedline.pipelines.nodes.select.subset import restricted
from feedline.pipelines.plan.node import Node, Wrapper


@dataclass(frozen=True, eq=False)
class SamePositions(Wrapper):
    """A node whose position p is its parent's position p."""

    @property
    def blocks(self) -> Indices:
        return self.parent.blocks

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        return self.parent.lengths(name, positions)

    def fixed_index(self, positions: Indices) -> Indices:
        return self.parent.fixed_index(positions)

    def parent_stops(self, stop: int) -> list[int]:
        return [stop]

    def group_runs(self) -> Indices | None:
        return self.parent.group_runs()

    def restrict(self, keep: Array) -> Node:
        return self.with_parents((restricted(self.parent, keep),))
