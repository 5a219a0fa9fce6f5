"""Orders that do their job only if a loader's steps fall on their runs of positions."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from feedline.core.errors import warn
from feedline.pipelines.plan.node import Node, Wrapper
from feedline.pipelines.plan.tree import running

_PROBED_POSITIONS = 1024


@dataclass(frozen=True, eq=False)
class StepShaped(Wrapper):
    #: The positions of one step, over all ranks.
    width: int

    @property
    @abstractmethod
    def purpose(self) -> str:
        """Its call, and what that is meant to bring about."""

    def suits(self, step_width: int) -> bool:
        return step_width == self.width


def warn_if_out_of_step(node: Node, step_width: int, crosses_epochs: bool) -> None:
    shaped = next((each for each in running(node) if isinstance(each, StepShaped)), None)
    if shaped is None:
        return
    if not _keeps_steps(node, step_width):
        fault = "a later stage moves its rows. Put it after all that orders or chooses samples"
    elif not shaped.suits(step_width):
        fault = f"a step has {step_width:,} rows over all ranks. Give it batch_size × world_size"
    elif crosses_epochs and node.size % step_width:
        fault = (
            f"steps= runs on across epochs, whose {node.size:,} rows are no whole number of steps. "
            f"Add take({node.size // step_width * step_width}), or leave out steps="
        )
    else:
        return
    warn(f"{shaped.purpose}, but {fault}.")


def _keeps_steps(node: Node, step_width: int) -> bool:
    """Whether the first positions reach the shaped node as they are."""
    positions = np.arange(min(node.size, max(step_width, _PROBED_POSITIONS)))
    while not isinstance(node, StepShaped) and node.parents:
        route = node.route(positions)[0]
        node, positions = route.parent, route.positions
        if not (np.array_equal(route.rows, positions) and positions[-1] == len(positions) - 1):
            return False
    return True
