"""Pipelines one after another, and what that shares with a mix."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from feedline.contract.facts import Facts
from feedline.contract.request import PLAIN, Request
from feedline.core.batch import ORIGIN, Array, Batch, Column, Indices, interleave
from feedline.core.errors import UsageError, in_rows, listing
from feedline.core.runs import locate_in_runs, run_starts
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.combine.renumbering import numbered_alike
from feedline.pipelines.nodes.select.subset import restricted
from feedline.pipelines.plan.calls import Built, Lineage
from feedline.pipelines.plan.node import Node, Route, every_position, walk
from feedline.pipelines.plan.tree import key_of, rekeyed

Apart = Callable[[list[Node]], tuple[Node, ...]]


class Routing(Node):
    """A node whose every row is a sample of one of several others."""

    @abstractmethod
    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        """For each position, the number of its part and its position there."""

    @abstractmethod
    def part(self, number: int) -> Node: ...

    def route(self, positions: Indices) -> list[Route]:
        numbers, inner = self.choose(positions)
        routes = []
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            routes.append(Route(self.part(number), rows, inner[rows]))
        return routes

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        routes, batches = self.route(positions), []
        for route in routes:
            with in_rows(route.rows):
                batches.append(route.parent.read(route.positions, request))
            if batches[-1].keys() != batches[0].keys():
                first, other = (listing(sorted(batches[n].keys() - {ORIGIN})) for n in (0, -1))
                raise UsageError(
                    f"{type(self).__name__.lower()}() needs the same fields in every pipeline, but "
                    f"one has {first} and another has {other}. Make them agree with map()."
                )
        rows = [route.rows for route in routes]
        return {name: interleave([b[name] for b in batches], rows, name) for name in batches[0]}

    def column(self, name: str, positions: Indices | None = None) -> Column:
        routes = self.route(every_position(self, positions))
        columns = [route.parent.column(name, route.positions) for route in routes]
        return interleave(columns, [route.rows for route in routes], name)

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        positions = every_position(self, positions)
        lengths = np.empty(len(positions), np.int64)
        for route in self.route(positions):
            lengths[route.rows] = route.parent.lengths(name, route.positions)
        return lengths


@dataclass(frozen=True, eq=False)
class Combination(Routing):
    parts: tuple[Node, ...]

    def part(self, number: int) -> Node:
        return self.parts[number]

    @property
    def parents(self) -> tuple[Node, ...]:
        return self.parts

    def with_parents(self, parents: tuple[Node, ...]) -> Self:
        return dataclasses.replace(self, parts=parents)


@dataclass(frozen=True, eq=False)
class Concat(Combination):
    @cached_property
    def _starts(self) -> Indices:
        return run_starts([part.size for part in self.parts])

    @property
    def size(self) -> int:
        return int(self._starts[-1])

    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        epochs, indices = np.divmod(positions, self.size)
        numbers, offsets = locate_in_runs(self._starts, indices)
        return numbers, epochs * np.diff(self._starts)[numbers] + offsets

    @property
    def blocks(self) -> Indices:
        return np.concatenate([part.blocks for part in self.parts])

    def fixed_index(self, positions: Indices) -> Indices:
        indices = positions % self.size
        for route in self.route(positions):
            part_starts = indices[route.rows] - route.positions % route.parent.size
            indices[route.rows] = part_starts + route.parent.fixed_index(route.positions)
        return indices

    def restrict(self, keep: Array) -> Node:
        pairs = zip(self.parts, np.split(keep, self._starts[1:-1]), strict=True)
        return Concat(tuple(restricted(part, kept) for part, kept in pairs if kept.any()))


def concatenated(*parts: Built[Node], apart: Apart | None = None) -> Built[Node]:
    """Flat, so that a concat may be built up in a loop."""
    shared = numbered_alike("concat", parts)
    nodes = (apart or independent)([part.node for part in shared])
    nested = (node.parts if isinstance(node, Concat) else [node] for node in nodes)
    return Built(
        Concat(tuple(itertools.chain.from_iterable(nested))),
        Lineage.of_parts("concat", [part.lineage for part in parts]),
        Facts.of_parts([part.facts for part in shared]),
    )


def independent(parts: list[Node]) -> tuple[Node, ...]:
    """The parts, with new draws for any stage that would repeat those of an earlier part.

    Its other stages keep theirs, or adding augmentation could change a part's order.
    """
    seen: set[int] = set()
    result = []
    for number, part in enumerate(parts):
        salt, count = f"part {number}", len(keys := keys_of(part))
        while seen & keys:
            changed = rekeyed(part, salt, lambda node: key_of(node) in seen)
            # A concat or mix within it may have made its own keys with the same salt.
            if len(keys_of(changed)) < count:
                salt += " again"
            else:
                part, keys = changed, keys_of(changed)
        seen.update(keys)
        result.append(part)
    return tuple(result)


def keys_of(node: Node) -> set[int]:
    return {key for each in walk(node) if (key := key_of(each)) is not None}
