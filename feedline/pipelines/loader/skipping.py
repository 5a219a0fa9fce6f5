"""What stands in for a bad sample, and how many a pass may have."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Indices
from feedline.core.digest import derive_key
from feedline.core.errors import SampleError, warn
from feedline.core.runs import locate_in_runs, run_starts
from feedline.kernels.random import row_keys
from feedline.pipelines.nodes.combine.mix import lanes_of
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.tree import (
    routes_read,
    running,
    sources_among,
    traced,
    windowed_orders,
)

_CANDIDATES = 64
# A whole block may be bad, or a whole window.
_TRIES_IN_BLOCK, _TRIES_NEARBY = 4, 12
_LEAST_ERRORS, _SHARE_OF_ERRORS = 100, 0.05
_EACH_REPORTED = 100


def substitute(node: Node, position: int, attempt: int) -> int:
    """A position of the same epoch. In a windowed order, it is one of the same window."""
    key, size = derive_key("substitute", position, attempt), node.size
    first = position - position % size
    if attempt > _TRIES_NEARBY or not windowed_orders(node):
        return first + key % size
    block_rows = max(each.size // len(each.blocks) for each in sources_among(running(node)))
    radius = block_rows * max(1, attempt - _TRIES_IN_BLOCK)
    steps = (row_keys(key, np.arange(_CANDIDATES)) % np.uint64(2 * radius + 1)).astype(np.int64)
    near = position + (steps - radius) * lanes_of([node])
    near = near[(near != position) & (near >= first) & (near < first + size)]
    if not len(near):
        return first + key % size
    own, *others = _blocks_at(node, np.concatenate([[position], near]))
    is_in_block = attempt <= _TRIES_IN_BLOCK and own in others
    return int(near[others.index(own) if is_in_block else 0])


def _blocks_at(node: Node, positions: Indices) -> list[tuple[Node, int] | None]:
    """Of each row's main sample."""
    blocks: list[tuple[Node, int] | None] = [None] * len(positions)
    for source, rows, found in traced(node, positions, routes_read):
        numbers = locate_in_runs(run_starts(source.blocks), found % source.size)[0]
        for row, number in zip(rows.tolist(), numbers.tolist(), strict=True):
            blocks[row] = blocks[row] or (source, number)
    return blocks


@dataclass
class ErrorBudget:
    """Of one pass on one rank."""

    max_errors: int | None
    skipped: int = 0

    def spend(self, failure: str, samples_read: int) -> None:
        most, limit = self.max_errors, f"max_errors={self.max_errors}"
        if most is None:
            most = _LEAST_ERRORS + int(_SHARE_OF_ERRORS * samples_read)
            limit = f"{most:,} of the first {samples_read:,}"
        if self.skipped >= most:
            reason = (
                f"more than {limit} samples of one pass are bad. Fix the data, or raise "
                f"max_errors. The latest: {failure}"
            )
            raise SampleError("on_error='skip'", reason, None)
        self.skipped += 1
        if self.skipped <= _EACH_REPORTED:
            warn(f"Skipped a sample: {failure}")
        elif self.skipped.bit_count() == 1:
            warn(f"Skipped a sample, which makes {self.skipped:,} in this pass: {failure}")
