"""Interleaving pipelines in proportions that may change."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from feedline.contract.facts import Facts
from feedline.core import limits
from feedline.core.batch import Array, Indices
from feedline.core.checking import checked_weights, whole_number
from feedline.core.digest import digest, literal
from feedline.core.errors import UsageError
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.combine.concat import Apart, Combination, independent
from feedline.pipelines.nodes.combine.renumbering import numbered_alike
from feedline.pipelines.ordering.phases import Phase, Phases
from feedline.pipelines.ordering.schedule import Schedule, forks, has_rare_part
from feedline.pipelines.plan.calls import Built, Lineage
from feedline.pipelines.plan.node import Node, NodeTraits, Order
from feedline.pipelines.plan.tree import windowed_orders

#: The weights of all the pipelines from each position on, in order of position.
Weights: TypeAlias = Mapping[int, Array]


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

    @cached_property
    def traits(self) -> NodeTraits:
        remedy = "Put {chooser} on each part before mix(), or join the parts with concat()."
        return NodeTraits(Order.DRAWN, "mix()", remedy, weights=self.weights)


def mixed(
    *parts: Built[Node], weights: Any, size: int | None, apart: Apart = independent
) -> Built[Node]:
    shared, changes = numbered_alike("mix", parts), checked_changes(weights, len(parts))
    length = sum(part.node.size for part in parts) if size is None else whole_number("size", size)
    # Parts stand in order of their first use, so that later weights change nothing before them.
    used = [*dict.fromkeys(n for each in changes.values() for n in np.flatnonzero(each).tolist())]
    drawn = apart([shared[number].node for number in used])
    phases = tuple(
        Phase(start, w[used], _common_lanes([drawn[n] for n in np.flatnonzero(w[used])], length))
        for start, w in changes.items()
    )
    lists = ", ".join(f"{start}: {literal(each.tolist())}" for start, each in changes.items())
    shown = f"{{{lists}}}" if len(changes) > 1 else literal(changes[0].tolist())
    # Later weights are no part of the order's text, since a state may be given other ones.
    stamp = weights_stamp(changes[0], str(length))
    if phases[0].lanes > 1:
        stamp += f" in {phases[0].lanes} lanes"
    elif has_rare_part(changes[0][changes[0] > 0]):
        stamp += " in tiers"
    lineages, arguments = [part.lineage for part in parts], f", weights={shown}, size={length}"
    lineage, key = Lineage.of_parts("mix", lineages, arguments, stamp).keyed("mix", None)
    facts = Facts.of_parts([shared[number].facts for number in used])
    return Built(Mix(drawn, phases, changes, length, key), lineage, facts)


def lanes_of(parts: Sequence[Node]) -> int:
    """The least common multiple of the parts' ``lanes=``; 1 if none is windowed."""
    return math.lcm(*(lanes for part in parts for lanes in windowed_orders(part)))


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
