"""Several runs of consecutive samples, read side by side."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Indices
from feedline.core.errors import UsageError
from feedline.pipelines.nodes.draw.shuffle import Shuffle
from feedline.pipelines.nodes.sequence.pack import Pack
from feedline.pipelines.nodes.sequence.step_shaped import StepShaped
from feedline.pipelines.ordering.packs import EndToEnd
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.tree import reordered_by, walk


@dataclass(frozen=True, eq=False)
class Tracks(StepShaped):
    @property
    def purpose(self) -> str:
        return f"tracks({self.width}) lets each row continue the same row of the step before"

    def locate(self, positions: Indices) -> Indices:
        indices = positions % self.size
        steps, tracks = np.divmod(indices, self.width)
        # The first tracks have one more sample, so only the last step can be short.
        shortest, longer = divmod(self.size, self.width)
        return positions - indices + tracks * shortest + np.minimum(tracks, longer) + steps


def tracks(node: Node, count: int) -> Tracks:
    cause = reordered_by(node)
    if cause == "pack()" and any(isinstance(each, Shuffle) for each in walk(node)):
        cause = "shuffle()"
    elif cause == "pack()":
        is_one_line = all(isinstance(n.packs, EndToEnd) for n in walk(node) if isinstance(n, Pack))
        cause = None if is_one_line else "pack(whole=True)"
    if cause:
        raise UsageError(
            f"tracks() follows {cause}, after which no sample continues the one before. Leave that "
            "out. For documents in a new order each epoch, use pack(whole=False) and then tracks()."
        )
    return Tracks(node, count)
