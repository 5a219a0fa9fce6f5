"""Keyed permutations: global ones that need no table, and ones by windows of blocks."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Indices, Keys
from feedline.core.digest import derive_key
from feedline.core.runs import locate_in_runs, run_starts
from feedline.kernels.intrinsics import bit_length
from feedline.kernels.jit import U64, brief_kernel, helper, i64, inlined, u64
from feedline.kernels.random import GOLDEN, MIX_1, MIX_2, subkey

# Small domains have few round functions to choose from, and need more rounds to mix evenly.
_TINY, _SMALL = 16, 1024
#: For small domains: an even mix, and enough for an order that is shuffled again afterwards.
THOROUGH, QUICK = 6, 3


@inlined
def _round(half: U64, key: U64) -> U64:
    """32 keyed bits."""
    mixed = (half ^ key) * MIX_1
    return ((mixed ^ (mixed >> u64(32))) * MIX_2) >> u64(32)


@inlined
def _halves(size: int) -> tuple[U64, U64]:
    """The bits of the low half, and the number of values of the high one."""
    bits = max(bit_length(u64(size - 1)) >> u64(1), u64(1))
    return bits, max((u64(size) + (u64(1) << bits) - u64(1)) >> bits, u64(2))


@inlined
def _rounds(size: int, care: int) -> int:
    return 2 * care if size < _TINY else care if size < _SMALL else 2


@inlined
def _mixed(low: U64, high: U64, mask: U64, highs: U64, key: U64) -> tuple[U64, U64]:
    low ^= _round(high, key) & mask
    high += (_round(low, key + GOLDEN) * highs) >> u64(32)
    return low, min(high, high - highs)


@inlined
def permute(index: int, size: int, key: U64) -> int:
    return _walked(index, size, key, _rounds(size, THOROUGH))


@inlined
def _walked(index: int, size: int, key: U64, rounds: int) -> int:
    """A Feistel network with cycle walking.

    The low half is a power of two and the high half any number, so the domain is barely larger
    than ``size`` and an index seldom has to walk.
    """
    if size == 1:
        return 0
    bits, highs = _halves(size)
    mask, value = (u64(1) << bits) - u64(1), u64(index)
    while True:
        low, high, round_key = value & mask, value >> bits, key
        for _ in range(rounds):
            low, high = _mixed(low, high, mask, highs, round_key)
            round_key += GOLDEN + GOLDEN
        value = (high << bits) | low
        if value < u64(size):
            return i64(value)


@helper
def permute_each(indices: Indices, sizes: Indices, keys: Keys, care: int) -> None:
    """``permute`` in place, a round at a time for all rows, which the compiler can vectorise."""
    bits, highs, most_rounds = np.empty_like(keys), np.empty_like(keys), 0
    for row in range(len(indices)):
        bits[row], highs[row] = _halves(sizes[row])
        most_rounds = max(most_rounds, _rounds(sizes[row], care))
    for number in range(most_rounds):
        step = u64(2 * number) * GOLDEN
        for row in range(len(indices)):
            value, mask = u64(indices[row]), (u64(1) << bits[row]) - u64(1)
            low, high = _mixed(value & mask, value >> bits[row], mask, highs[row], keys[row] + step)
            is_due = number < _rounds(sizes[row], care)
            indices[row] = (high << bits[row]) | low if is_due else value
    for row in range(len(indices)):
        if indices[row] >= sizes[row]:
            indices[row] = _walked(indices[row], sizes[row], keys[row], _rounds(sizes[row], care))


@brief_kernel
def shuffled(positions: Indices, size: int, key: U64) -> Indices:
    """Each position moved within its epoch, by a permutation of that epoch's own."""
    out = np.empty_like(positions)
    start, epoch_key = -size, u64(0)
    for row in range(len(positions)):
        if not 0 <= positions[row] - start < size:
            epoch = positions[row] // size
            start, epoch_key = epoch * size, subkey(key, epoch)
        out[row] = start + permute(positions[row] - start, size, epoch_key)
    return out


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
