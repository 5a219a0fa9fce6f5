"""Taking the stages that a loader runs on its device off the end of a pipeline or stream."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from feedline.contract.request import PLAIN, Request
from feedline.contract.stage_adapter import StageAdapter
from feedline.core.batch import Batch, Indices
from feedline.core.errors import warn
from feedline.pipelines.plan.node import Node, NodeTraits, Wrapper
from feedline.pipelines.plan.tree import running, sources_among, stages_among
from feedline.pipelines.streams.run import StreamChain

_INDICES = "__indices__"


class DeviceStage(NamedTuple):
    name: str
    #: Takes a batch of tensors on the device, and gives the whole batch that follows from it.
    run: Callable[[Batch], Batch]
    #: Refuses a batch before its transfer.
    check: Callable[[Batch], None] | None = None
    #: By default, true of any name.
    may_write: Callable[[str], bool] = bool


@dataclasses.dataclass(frozen=True, eq=False)
class _IndicesOnly(Wrapper):
    """Stands for a source that makes its samples on the device."""

    traits = NodeTraits(holds=True)

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        return {_INDICES: positions % self.size}


def split_pipeline(node: Node) -> tuple[Node, list[DeviceStage]]:
    """What is left for the host, and the stages for the device in their order."""
    left, stages = _peeled(node)
    _warn_of_those_left(stages_among(running(left)))
    for source in sources_among(running(left)):
        if source.adapter.traits.on_device:
            warn(
                f"{source.name} has on_device=True, but is read on the host, since a later step "
                "needs its samples there. Follow it only with orders and on_device stages."
            )
    return left, stages


def _peeled(node: Node) -> tuple[Node, list[DeviceStage]]:
    for source in sources_among([node]):
        if read := source.adapter.traits.on_device:
            stage = DeviceStage(source.name, functools.partial(_looked_up, read))
            return _IndicesOnly(node), [stage]
    if (last := node.traits.stage) and last.traits.on_device:
        left, stages = _peeled(node.parents[0])
        return left, [*stages, _for_device(last, stages)]
    # Such a stage uses no keys, so it may as well come after a step that only reorders.
    if node.traits.forwards:
        left, stages = _peeled(node.parents[0])
        return node.with_parents((left,)) if stages else node, stages
    return node, []


def split_stream(chain: StreamChain) -> tuple[StreamChain, list[DeviceStage]]:
    operators = list(chain.operators)
    adapters: list[StageAdapter] = []
    while operators and (last := operators[-1].stage) and last.traits.on_device:
        adapters.insert(0, last)
        operators.pop()
    stages: list[DeviceStage] = []
    for adapter in adapters:
        stages.append(_for_device(adapter, stages))
    _warn_of_those_left(each.stage for each in operators if each.stage)
    return dataclasses.replace(chain, operators=tuple(operators)) if stages else chain, stages


def _for_device(stage: StageAdapter, earlier: list[DeviceStage]) -> DeviceStage:
    """A check has to wait for the device if what it looks at is made there."""
    traits = stage.traits
    assert traits.on_device
    is_made = (not traits.reads or any(map(each.may_write, traits.reads)) for each in earlier)
    is_on_host = not any(is_made)
    check = traits.check_for_device
    ahead, late = (check, None) if is_on_host else (None, check)
    run = functools.partial(_updated, traits.on_device, late)
    return DeviceStage(stage.name, run, ahead, traits.may_write)


def _updated(
    work: Callable[[Batch], Batch], check: Callable[[Batch], None] | None, batch: Batch
) -> Batch:
    if check:
        check(batch)
    return batch | work(dict(batch))


def _looked_up(read: Callable[[Any], Batch], batch: Batch) -> Batch:
    return read(batch[_INDICES]) | {name: batch[name] for name in batch if name != _INDICES}


def _warn_of_those_left(stages: Iterable[StageAdapter]) -> None:
    if early := next((stage for stage in stages if stage.traits.on_device), None):
        warn(
            f"{early.name} has on_device=True, but runs on the host, since a later step needs its "
            "result. Put it last."
        )
