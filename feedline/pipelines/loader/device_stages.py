"""Taking the stages that a loader runs on its device off the end of a pipeline or stream."""

import dataclasses
import warnings
from collections.abc import Iterable

from feedline.contract.stage_adapter import StageAdapter
from feedline.pipelines.nodes.node import Node, Wrapper
from feedline.pipelines.nodes.transform import Transform
from feedline.pipelines.nodes.tree import running
from feedline.pipelines.streams.operators import Apply
from feedline.pipelines.streams.run import StreamChain


def split_pipeline(node: Node) -> tuple[Node, list[StageAdapter]]:
    """What is left for the host, and the stages for the device in their order."""
    left, stages = _peeled(node)
    _warn_of_those_left(each.stage for each in running(left) if isinstance(each, Transform))
    return left, stages


def _peeled(node: Node) -> tuple[Node, list[StageAdapter]]:
    if isinstance(node, Transform) and node.stage.traits.on_device:
        left, stages = _peeled(node.parent)
        return left, [*stages, node.stage]
    # Such a stage uses no keys, so it may as well come after a step that only reorders.
    if isinstance(node, Wrapper) and type(node).read is Wrapper.read:
        left, stages = _peeled(node.parent)
        return node.with_parents((left,)) if stages else node, stages
    return node, []


def split_stream(chain: StreamChain) -> tuple[StreamChain, list[StageAdapter]]:
    operators = list(chain.operators)
    stages: list[StageAdapter] = []
    while operators and isinstance(last := operators[-1], Apply) and last.stage.traits.on_device:
        stages.insert(0, last.stage)
        operators.pop()
    _warn_of_those_left(each.stage for each in operators if isinstance(each, Apply))
    return dataclasses.replace(chain, operators=tuple(operators)) if stages else chain, stages


def _warn_of_those_left(stages: Iterable[StageAdapter]) -> None:
    if early := next((stage for stage in stages if stage.traits.on_device), None):
        warnings.warn(
            f"{early.name} has on_device=True, but runs on the host, since a later step needs its "
            "result. Put it last.",
            stacklevel=2,
        )
