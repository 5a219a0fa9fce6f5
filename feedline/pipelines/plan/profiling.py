"""Where a pipeline's time goes, measured on a copy of it that has a clock between its stages."""

import itertools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feedline.contract.request import PLAIN, Request
from feedline.core.batch import Batch, Indices
from feedline.pipelines.plan.node import Node, Wrapper, walk
from feedline.pipelines.plan.reading import read_sound
from feedline.pipelines.plan.tree import sources_among


@dataclass
class _Clock:
    name: str
    inner: list["_Clock"]
    seconds: float = 0


@dataclass(frozen=True, eq=False)
class _Timed(Wrapper):
    clock: _Clock

    @property
    def blocks(self) -> Indices:
        return self.parent.blocks

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        began = time.perf_counter()
        batch = self.parent.read(positions, request)
        self.clock.seconds += time.perf_counter() - began
        return batch


def stage_seconds(
    node: Node, batch_size: int, seconds: float, supply: Callable[[int], None] = lambda step: None
) -> list[tuple[str, float]]:
    """Each stage's own time a sample on one thread, from the source on.

    ``supply`` fetches what a step needs, which is not timed.
    """
    clocks: list[_Clock] = []
    timed, samples = _with_clocks(node, clocks), 0
    supply(0)
    read_sound(timed, np.arange(batch_size))  # Kernels load, and files open.
    for clock in clocks:
        clock.seconds = 0
    end = time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        samples += batch_size
        supply(samples // batch_size)
        read_sound(timed, np.arange(samples, samples + batch_size))
    return [(c.name, (c.seconds - sum(each.seconds for each in c.inner)) / samples) for c in clocks]


def _with_clocks(node: Node, clocks: list[_Clock]) -> _Timed:
    """Stages that run as one pass are timed as one."""
    run = list(itertools.islice(walk(node), node.traits.fused))[::-1]
    parents = [] if node.traits.holds else [_with_clocks(each, clocks) for each in run[0].parents]
    copy = run[0].with_parents(tuple(parents)) if parents else node
    for later in run[1:]:
        copy = later.with_parents((copy,))
    clocks.append(_Clock(" + ".join(map(_name, run)), [parent.clock for parent in parents]))
    return _Timed(copy, clocks[-1])


def _name(node: Node) -> str:
    if stage := node.traits.stage:
        return re.sub(r"^stage '(.*)'$", r"\1", stage.name)
    if sources := sources_among([node]):
        return f"source {sources[0].name}"
    return re.sub(r"(?<=.)([A-Z])", r" \1", type(node).__name__).lower()
