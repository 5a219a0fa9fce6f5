"""Adding to what a pipeline says about its data."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from feedline.core.errors import warn
from feedline.pipelines.nodes.same_positions import SamePositions
from feedline.pipelines.nodes.transform import Transform, stages_among
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.tree import walk


@dataclass(frozen=True, eq=False)
class Meta(SamePositions):
    entries: dict[str, Any]

    @property
    def meta(self) -> dict[str, Any]:
        return self.parent.meta | self.entries


def renumbered_classes(old: dict[str, int], new: dict[str, int]) -> list[str]:
    return [name for name, number in old.items() if new.get(name, number) != number]


def warn_of_renumbering(node: Node, entries: dict[str, Any]) -> None:
    old, new = node.meta.get("class_to_idx"), entries.get("class_to_idx")
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return
    moved = renumbered_classes(old, new)
    if moved and not any(stage.traits.may_write("label") for stage in stages_among(walk(node))):
        warn(
            f"with_meta() says that {moved[0]!r} is {new[moved[0]]}, but it changes no sample, and "
            f"those still have {old[moved[0]]}. Give the source classes=, or renumber with map()."
        )


def with_meta(node: Node, entries: dict[str, Any]) -> Node:
    # A node of its own between two stages would keep them from running as one pass.
    if isinstance(node, Transform):
        return dataclasses.replace(node, added_meta=node.added_meta | entries)
    return Meta(node, entries)
