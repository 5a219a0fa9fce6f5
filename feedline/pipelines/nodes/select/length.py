"""Stages that shorten or lengthen an epoch."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.checking import whole_number
from feedline.core.errors import UsageError
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.combine.concat import Routing
from feedline.pipelines.nodes.select.subset import restricted_in_all_repeats
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, NodeTraits, Order, Wrapper, walk
from feedline.pipelines.plan.reading import differs_by_epoch
from feedline.pipelines.plan.tree import first_in_order, rekeyed, running, stages_among, unshuffled

MOST_BLOCKS = 10**8


@dataclass(frozen=True, eq=False)
class Take(Wrapper):
    count: int

    @property
    def size(self) -> int:
        return self.count

    def locate(self, positions: Indices) -> Indices:
        epochs = positions // self.count
        return positions - epochs * self.count + self.epoch_starts(epochs)

    @property
    def blocks(self) -> Indices:
        sizes = np.diff(np.minimum(np.cumsum(self.parent.blocks), self.count), prepend=0)
        return sizes[sizes > 0]

    def parent_stops(self, stop: int) -> list[int]:
        return [stop + max(stop - 1, 0) // self.count * (self.parent.size - self.count)]

    @cached_property
    def traits(self) -> NodeTraits:
        if self.parent.is_fixed or first_in_order(self.parent, Order.DRAWN):
            return NodeTraits(forwards=True)
        remedy = "For a fixed subset, use split() in place of take()."
        return NodeTraits(Order.DRAWN, "take() after shuffle()", remedy, forwards=True)


@dataclass(frozen=True, eq=False)
class Repeat(Wrapper):
    times: int

    traits = NodeTraits(forwards=True)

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


@dataclass(frozen=True, eq=False)
class RepeatEach(Routing, Wrapper):
    """Each repeat reads the same position of a copy of the parent that has other augmentation."""

    times: int

    @property
    def size(self) -> int:
        return self.parent.size * self.times

    @cached_property
    def _copies(self) -> dict[int, Node]:
        return {0: self.parent}

    @cached_property
    def _has_augmentation(self) -> bool:
        return self.parent.varies(None)

    def part(self, number: int) -> Node:
        if number not in self._copies:
            # Other draws would be judged otherwise, and give another sample.
            judged = {each for node in _judges(self.parent) for each in walk(node)}
            self._copies[number] = rekeyed(
                self.parent,
                f"repeat {number} of {self.size}",
                lambda node: node.traits.augments and node not in judged,
            )
        return self._copies[number]

    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        inner, numbers = np.divmod(positions, self.times)
        return numbers * self._has_augmentation, inner

    def locate(self, positions: Indices) -> Indices:
        return positions // self.times

    @property
    def blocks(self) -> Indices:
        return self.parent.blocks * self.times

    def parent_stops(self, stop: int) -> list[int]:
        return [-(-stop // self.times)]

    def fixed_index(self, positions: Indices) -> Indices:
        return self.parent.fixed_index(self.locate(positions)) * self.times + positions % self.times

    def restrict(self, keep: Array) -> Node:
        copies = keep.reshape(-1, self.times).T
        kept = restricted_in_all_repeats(self.parent, copies, "repeat_each()")
        return RepeatEach(kept, self.times)


def take_first(base: Built[Node], n: int) -> Built[Node]:
    if (count := whole_number("the n of take()", n)) >= base.node.size:
        return base
    return base.then(Take(base.node, count), base.lineage.then_ordering(f"take({count})"))


def repeat(base: Built[Node], k: int) -> Built[Node]:
    times = whole_number("the k of repeat()", k)
    return base.then(Repeat(base.node, times), base.lineage.then_ordering(f"repeat({times})"))


def repeat_each(base: Built[Node], k: int) -> Built[Node]:
    node, times = base.node, whole_number("the k of repeat_each()", k)
    judges = _judges(node) if times > 1 else []
    judged = {each for judge in judges for each in walk(judge)}
    later = stages_among(each for each in walk(node) if each not in judged)
    is_shared = (differs_by_epoch(unshuffled(each.parents[0])) for each in judges)
    if not any(stage.is_random for stage in later) and any(is_shared):
        raise UsageError(
            "the repeats of repeat_each() would be alike, since all that is random comes before "
            "the redraw() or bucket() that has judged it. Put augmentation after that step."
        )
    return base.then(RepeatEach(node, times), base.lineage.then_ordering(f"repeat_each({times})"))


def _judges(node: Node) -> list[Node]:
    return [each for each in running(node) if each.traits.judges]
