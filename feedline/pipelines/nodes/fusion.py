"""Planning, as a chain is built, which stages run as one pass."""

import dataclasses

from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.traits import StageTraits
from feedline.pipelines.nodes.transform import Fusion, Transform, is_stage_without_partners
from feedline.pipelines.plan.node import Node


def plan_fusion(parent: Node, stage: StageAdapter) -> Fusion | None:
    """The longest run of stages up to a new one that it can do in one pass."""
    run, longest, fuse = [stage], None, stage.traits.fuse
    while fuse and is_stage_without_partners(parent) and parent.stage.traits.part is not None:
        run.insert(0, parent.stage)
        one_pass = fuse([earlier.traits.part for earlier in run[:-1]])
        if one_pass is None:
            break
        name = " + ".join(each.name for each in run)
        longest = Fusion(len(run), StageAdapter(one_pass, name, _traits_of(run)))
        parent = parent.parent
    return longest


def unfused(node: Node) -> Node:
    """The same pipeline, with each stage run by itself."""
    if not (node.parents and node.reads_parents):
        return node
    node = node.with_parents(tuple(map(unfused, node.parents)))
    return dataclasses.replace(node, fusion=None) if isinstance(node, Transform) else node


def _traits_of(run: list[StageAdapter]) -> StageTraits:
    """A pass promises what all its stages do."""
    traits = [stage.traits for stage in run]
    return StageTraits(
        thread_safe=all(stage.code.thread_safe for stage in run),
        row_wise=all(stage.code.row_wise for stage in run),
        returns_copies=all(each.returns_copies for each in traits),
        pure=all(each.pure for each in traits),
        shrinks=any(each.shrinks for each in traits),
        writes=_union([each.writes for each in traits]),
        reads=_union([each.reads for each in traits]),
        takes_encoded=traits[0].takes_encoded,
        takes_ragged=traits[0].takes_ragged,
        inspect=traits[0].inspect,
    )


def _union(lists: list[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    if None in lists:
        return None
    return tuple(dict.fromkeys(name for names in lists for name in names or ()))
