"""Adding to what a pipeline says about its data."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from feedline.pipelines.nodes.node import Node
from feedline.pipelines.nodes.same_positions import SamePositions
from feedline.pipelines.nodes.transform import Transform


@dataclass(frozen=True, eq=False)
class Meta(SamePositions):
    entries: dict[str, Any]

    @property
    def meta(self) -> dict[str, Any]:
        return self.parent.meta | self.entries


def with_meta(node: Node, entries: dict[str, Any]) -> Node:
    # A node of its own between two stages would keep them from running as one pass.
    if isinstance(node, Transform):
        return dataclasses.replace(node, added_meta=node.added_meta | entries)
    return Meta(node, entries)
