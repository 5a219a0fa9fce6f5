"""An order that reads a few blocks at a time in each of several lanes."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Indices
from feedline.core.digest import derive_key
from feedline.core.runs import locate_in_runs, run_starts
from feedline.kernels.jit import U64, brief_kernel, u64
from feedline.kernels.random import subkey
from feedline.pipelines.ordering.permutation import permute, shuffled


@dataclass(frozen=True)
class WindowedOrder:
    """One epoch's bijection. Its tables have an entry a block, not a sample.

    The blocks are laid end to end in a random order, and that line is cut into equal lanes and
    each lane into windows of blocks. Index i reads lane i % lanes, shuffled within its windows.
    """

    key: U64
    lane_starts: Indices
    window_starts: Indices
    #: Where each block starts on the line, and where it starts in the parent.
    line_starts: Indices
    block_starts: Indices

    @classmethod
    def plan(cls, blocks: Indices, window: int, lanes: int, key: int) -> "WindowedOrder":
        starts = run_starts(blocks)[:-1][blocks > 0]
        sizes = blocks[blocks > 0]
        order = shuffled(np.arange(len(sizes)), len(sizes), u64(derive_key(key, "blocks")))
        line_starts = run_starts(sizes[order])
        size = int(line_starts[-1])
        lanes = min(lanes, size)
        lane_starts = run_starts((size - np.arange(lanes) - 1) // lanes + 1)
        firsts, _ = locate_in_runs(line_starts, lane_starts)
        cuts = [line_starts[firsts[i] + window : firsts[i + 1] + 1 : window] for i in range(lanes)]
        window_starts = np.unique(np.concatenate([lane_starts, *cuts]))
        return cls(u64(key), lane_starts, window_starts, line_starts, starts[order])

    @property
    def nbytes(self) -> int:
        return self.window_starts.nbytes + self.line_starts.nbytes + self.block_starts.nbytes

    def __call__(self, indices: Indices) -> Indices:
        tables = self.lane_starts, self.window_starts, self.line_starts, self.block_starts
        return _locate(indices, self.key, *tables)


@brief_kernel
def _locate(
    indices: Indices, key: U64, lanes: Indices, windows: Indices, line: Indices, blocks: Indices
) -> Indices:
    out = np.empty_like(indices)
    for row in range(len(indices)):
        step, lane = divmod(indices[row], len(lanes) - 1)
        place = lanes[lane] + step
        window = np.searchsorted(windows, place, side="right") - 1
        start = windows[window]
        place = start + permute(place - start, windows[window + 1] - start, subkey(key, 2 * window))
        # Permuted within its block too, so that two lanes never divide a block the same way twice.
        block = np.searchsorted(line, place, side="right") - 1
        size = line[block + 1] - line[block]
        out[row] = blocks[block] + permute(place - line[block], size, subkey(key, 2 * block + 1))
    return out
