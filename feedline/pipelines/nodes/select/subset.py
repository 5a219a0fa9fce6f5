"""Some of the samples of a fixed node."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Array, Column, Indices, take
from feedline.core.digest import digest
from feedline.core.errors import UsageError
from feedline.core.runs import locate_in_runs, run_starts
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.plan.node import Node, NodeTraits, Wrapper


@dataclass(frozen=True, eq=False)
class Subset(Wrapper):
    """What ``where`` and ``split`` keep. The method ``subset()`` makes a ``Listed`` instead."""

    #: Ascending, so that the parent's blocks stay runs.
    indices: Array

    traits = NodeTraits(forwards=True)

    @classmethod
    def of(cls, node: Node, keep: Array) -> "Subset":
        return cls(node, np.flatnonzero(keep).astype(np.int32))

    @property
    def size(self) -> int:
        return len(self.indices)

    @property
    def stamp(self) -> str:
        return digest(self.indices)

    def locate(self, positions: Indices) -> Indices:
        epochs = positions // self.size
        return self.epoch_starts(epochs) + self.indices[positions - epochs * self.size]

    def column(self, name: str, positions: Indices | None = None) -> Column:
        if positions is None and 2 * self.size >= self.parent.size:
            return take(self.parent.column(name), self.indices)
        return super().column(name, positions)

    @cached_property
    def blocks(self) -> Indices:
        sizes = np.diff(np.searchsorted(self.indices, np.cumsum(self.parent.blocks)), prepend=0)
        return sizes[sizes > 0]


@dataclass(frozen=True, eq=False)
class Runs(Wrapper):
    """A subset of long runs, with no entry for each sample."""

    firsts: Indices
    sizes: Indices

    traits = NodeTraits(forwards=True, whole_blocks=True)

    @cached_property
    def _starts(self) -> Indices:
        return run_starts(self.sizes)

    @property
    def size(self) -> int:
        return int(self._starts[-1])

    @property
    def stamp(self) -> str:
        return digest(self.firsts, self.sizes)

    def locate(self, positions: Indices) -> Indices:
        epochs, indices = np.divmod(positions, self.size)
        runs, offsets = locate_in_runs(self._starts, indices)
        return self.epoch_starts(epochs) + self.firsts[runs] + offsets

    @property
    def blocks(self) -> Indices:
        return self.sizes


@dataclass(frozen=True, eq=False)
class Span(Wrapper):
    """One unbroken run."""

    first: int
    count: int

    traits = NodeTraits(forwards=True)

    @property
    def size(self) -> int:
        return self.count

    @property
    def stamp(self) -> str:
        return digest(np.array([self.first, self.count]))

    def locate(self, positions: Indices) -> Indices:
        epochs, indices = np.divmod(positions, self.count)
        return self.epoch_starts(epochs) + self.first + indices

    @property
    def blocks(self) -> Indices:
        sizes = np.diff(run_starts(self.parent.blocks).clip(self.first, self.first + self.count))
        return sizes[sizes > 0]


def restricted(node: Node, keep: Array) -> Node:
    """The samples that ``keep`` marks in ``unshuffled(node)``, still shuffled as they were."""
    if node.is_fixed:
        return Subset.of(node, keep)
    return node.restrict(keep) or node.with_parents((restricted(node.parents[0], keep),))


def restricted_in_all_repeats(node: Node, keep: Array, repeater: str) -> Node:
    """As ``restricted``, where ``keep`` has a row for each repeat. The rows must agree."""
    if (keep != keep[0]).any():
        raise UsageError(
            "where() keeps a sample in one of its repeats but not in another. "
            f"Put where() before {repeater}."
        )
    return restricted(node, keep[0])
