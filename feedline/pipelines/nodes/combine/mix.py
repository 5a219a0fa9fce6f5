"""Interleaving pipelines in proportions that may change."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from feedline.core import limits
from feedline.core.batch import Array, Indices
from feedline.core.checking import checked_weights, whole_number
from feedline.core.digest import digest
from feedline.core.errors import UsageError
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.combine.concat import Combination, independent
from feedline.pipelines.nodes.draw.shuffle import windowed_orders
from feedline.pipelines.ordering.phases import Phase, Phases
from feedline.pipelines.ordering.schedule import Schedule, forks
from feedline.pipelines.plan.node import Node, NotFixedError

#: The weights of all the pipelines from each position on, in order of position.
Weights: TypeAlias = dict[int, Array]


@dataclass(frozen=True, eq=False)
class Mix(Combination):
    phases: tuple[Phase, ...]
    #: As they were given, with those of pipelines that are never drawn from.
    weights: Weights
    length: int
    key: int

    @property
    def size(self) -> int:
        return self.length

    @cached_property
    def _schedule(self) -> Schedule:
        if len(self.phases) == 1:
            return self.phases[0].schedule(self.length, self.key)
        return Phases(self.phases, self.length, self.key)

    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        return self._schedule.choose(positions)

    def parent_stops(self, stop: int) -> list[int]:
        if not stop:
            return [0] * len(self.parts)
        return [*self._schedule.used_before(stop).stops.tolist()]

    def unshuffled(self) -> Node:
        raise NotFixedError("mix()")


def arranged(
    parts: Sequence[Node], weights: Weights, length: int, as_released: bool
) -> tuple[tuple[Node, ...], tuple[Phase, ...]]:
    """The parts that are drawn from, and the phases over those.

    Parts stand in order of their first use, so that later weights change nothing before them.
    """
    used = [*dict.fromkeys(n for each in weights.values() for n in np.flatnonzero(each).tolist())]
    drawn = independent([parts[number] for number in used])
    phases = []
    for start, each in weights.items():
        is_released = as_released and start == 0
        lanes = _common_lanes([drawn[n] for n in np.flatnonzero(each[used])], length)
        phases.append(Phase(start, each[used], 1 if is_released else lanes, is_released))
    return drawn, tuple(phases)


def lanes_of(parts: Sequence[Node]) -> int:
    """The least common multiple of the parts' ``lanes=``; 1 if none is windowed."""
    return math.lcm(*(each.lanes for part in parts for each in windowed_orders(part)))


def _common_lanes(parts: Sequence[Node], length: int) -> int:
    """1 if an epoch is too short for them."""
    lanes = lanes_of(parts)
    return lanes if lanes <= length and len(parts) > 1 else 1


def weights_stamp(weights: Array, *more: str) -> str:
    """Equal for weights in the same proportions."""
    return digest(forks(weights[weights > 0]), weights > 0, *more)


def checked_changes(given: Any, part_count: int) -> Weights:
    """From one list of weights, or from a list for each position. Only real changes are kept."""
    lists = given if isinstance(given, Mapping) else {0: given}
    by_position = {_position(start): weights for start, weights in lists.items()}
    if 0 not in by_position or len(by_position) < len(lists):
        raise UsageError(
            "weights that change need one list for position 0 and one for each change, as in "
            "{0: [9, 1], 50_000: [1, 9]}"
        )
    changes, latest = {}, None
    for start, each in sorted(by_position.items()):
        if isinstance(given, Mapping) and np.ndim(each) == 0:
            raise UsageError(
                "weights must be a list of numbers, in order, not a dict of numbers. For weights "
                "that change, give {position: list}."
            )
        weights = np.ones(part_count) if each is None else checked_weights(each, "weights")
        if len(weights) != part_count:
            raise UsageError(f"mix() got {len(weights)} weights for {part_count} pipelines")
        if (stamp := weights_stamp(weights)) != latest:
            changes[start], latest = weights, stamp
    return changes


def _position(given: Any) -> int:
    """The keys of a recipe or of JSON are text."""
    is_digits = isinstance(given, str) and given.replace("_", "").isdecimal()
    number = int(given.replace("_", "")) if is_digits else given
    return whole_number("a position in weights={position: list}", number, 0, limits.POSITION)
