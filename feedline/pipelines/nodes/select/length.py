"""Stages that shorten or lengthen an epoch."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.errors import UsageError
from feedline.pipelines.nodes.select.subset import restricted_in_all_repeats
from feedline.pipelines.plan.node import Node, NotFixedError, Wrapper

MOST_BLOCKS = 10**8


@dataclass(frozen=True, eq=False)
class Take(Wrapper):
    count: int

    @property
    def size(self) -> int:
        return self.count

    def locate(self, positions: Indices) -> Indices:
        epochs = positions // self.count
        # Epochs of a huge parent wrap, far beyond any real run, before positions can overflow.
        wrapped = epochs % max(1, 2**62 // self.parent.size)
        return positions - epochs * self.count + wrapped * self.parent.size

    @property
    def blocks(self) -> Indices:
        sizes = np.diff(np.minimum(np.cumsum(self.parent.blocks), self.count), prepend=0)
        return sizes[sizes > 0]

    def parent_stops(self, stop: int) -> list[int]:
        return [stop + max(stop - 1, 0) // self.count * (self.parent.size - self.count)]

    def unshuffled(self) -> Node:
        if self.parent.unshuffled() is not self.parent:
            raise NotFixedError("take() after shuffle()")
        return self


@dataclass(frozen=True, eq=False)
class Repeat(Wrapper):
    times: int

    @property
    def size(self) -> int:
        return self.parent.size * self.times

    @property
    def blocks(self) -> Indices:
        if len(self.parent.blocks) * self.times > MOST_BLOCKS:
            raise UsageError(
                f"window= takes at most {MOST_BLOCKS:,} blocks, and repeat({self.times}) makes "
                "more. Put repeat() after the step with window=."
            )
        return np.tile(self.parent.blocks, self.times)

    def parent_stops(self, stop: int) -> list[int]:
        return [stop]

    def fixed_index(self, positions: Indices) -> Indices:
        copy_start = positions % self.size - positions % self.parent.size
        return copy_start + self.parent.fixed_index(positions)

    def restrict(self, keep: Array) -> Node:
        copies = keep.reshape(self.times, -1)
        return Repeat(restricted_in_all_repeats(self.parent, copies, "repeat()"), self.times)
