"""Interleaving pipelines in proportion."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.locks import cached_property
from feedline.pipelines.nodes.combine import Combination
from feedline.pipelines.nodes.node import Node, NotFixedError
from feedline.pipelines.nodes.shuffle import Windowed
from feedline.pipelines.nodes.tree import (
    running,
)
from feedline.pipelines.ordering.lanes import LanedEpoch
from feedline.pipelines.ordering.schedule import schedule

_KEPT_EPOCHS = 256


@dataclass(frozen=True, eq=False)
class Mix(Combination):
    forks: Array
    length: int
    key: int

    @property
    def size(self) -> int:
        return self.length

    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        return schedule(positions, self.length, self.forks, np.uint64(self.key))

    def unshuffled(self) -> Node:
        raise NotFixedError("mix()")


@dataclass(frozen=True, eq=False)
class LanedMix(Mix):
    """For windowed parts: position p reads the same lane of each as position p + lanes."""

    lanes: int

    @cached_property
    def _plan(self) -> Callable[[int], LanedEpoch]:
        plan = functools.partial(LanedEpoch.plan, self.forks, self.length, self.lanes, self.key)
        return functools.lru_cache(_KEPT_EPOCHS)(plan)

    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        epochs, indices = np.divmod(positions, self.length)
        numbers, inner = np.empty_like(positions), np.empty_like(positions)
        for epoch in np.unique(epochs).tolist():
            rows = epochs == epoch
            numbers[rows], inner[rows] = self._plan(epoch).choose(indices[rows])
        return numbers, inner


def common_lanes(parts: Sequence[Node], length: int) -> int:
    """The fewest that the lanes of every part divide; 1 if an epoch is too short for them."""
    windowed = (each for part in parts for each in running(part) if isinstance(each, Windowed))
    lanes = math.lcm(*(each.lanes for each in windowed))
    return lanes if lanes <= length and len(parts) > 1 else 1
