"""Each sample several times running."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.errors import warn
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.combine.concat import Routing
from feedline.pipelines.nodes.draw.redraw import Redraw
from feedline.pipelines.nodes.select.subset import restricted_in_all_repeats
from feedline.pipelines.nodes.sequence.bucket import Bucket
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.nodes.transform import Transform
from feedline.pipelines.plan.node import Node, Wrapper
from feedline.pipelines.plan.tree import rekeyed, running, walk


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
                lambda node: isinstance(node, Transform | SourceNode) and node not in judged,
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


def repeat_each(node: Node, times: int) -> RepeatEach:
    if times > 1 and any(each.varies(None) for each in _judges(node)):
        warn(
            "The repeats of repeat_each() share whatever was random before redraw() or bucket(), "
            "since that is what it has judged. Put augmentation after redraw() or bucket()."
        )
    return RepeatEach(node, times)


def _judges(node: Node) -> list[Node]:
    """The nodes whose order follows what they find in the samples, as they read them."""
    return [
        each
        for each in running(node)
        if isinstance(each, Redraw) or (isinstance(each, Bucket) and each.sorts_by_random_values)
    ]
