"""Drawing each sample its expected number of times, rounded up or down: systematic sampling.

The samples lie on a line, each as wide as its expected count, and an epoch draws at points one
apart from a random offset. Each epoch also shuffles the samples within small groups, or neighbours
would always be rounded in the same few patterns. Widths are whole numbers, so nothing drifts.
"""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.runs import locate_in_runs, run_starts
from feedline.kernels.intrinsics import prefetch
from feedline.kernels.jit import U64, i64, inlined, kernel, u64
from feedline.kernels.random import draw, subkey
from feedline.pipelines.ordering.permutation import shuffled

_GROUP, _ORDERS, _AHEAD = 32, 256, 8


def fraction_bits(size: int) -> int:
    """A width of ``2**bits`` is one draw. Few enough that rounding errors of floats vanish."""
    return min(32, 62 - size.bit_length())


@kernel
def widths_of(weights: Array, size: int, bits: int) -> Indices:
    """In proportion to the weights, and exactly ``size`` draws in all."""
    largest, total, lost = weights.max(), 0.0, 0.0
    for weight in weights:  # Kahan's sum, in one order, so that all machines agree.
        term = weight / largest - lost
        lost, total = (total + term - total) - term, total + term
    widths, unit = np.empty(len(weights), np.int64), 1 << bits
    missing, fractional = size * unit, 0
    for index in range(len(weights)):
        widths[index] = i64(np.rint(weights[index] / largest / total * size * unit))
        missing -= widths[index]
        fractional += widths[index] % unit > 0
    # What rounding has lost is shared among the counts that are not whole, so the rest stay exact.
    most = abs(missing) // max(fractional, 1) + 1
    for index in range(len(weights)):
        fraction = widths[index] % unit
        if fraction > 0:
            change = min(max(missing, -most, -fraction), most, unit - fraction)
            widths[index] += change
            missing -= change
    widths[widths.argmax()] += missing
    return widths


@dataclass(frozen=True)
class Line:
    widths: Indices
    size: int
    key: U64
    #: The first sample of each group, and where the group starts on the line; then their ends.
    firsts: Indices
    starts: Indices
    #: Where each block starts on the line. No group crosses a block.
    block_starts: Indices
    #: Permutations of a group, of which each epoch picks one for each group.
    orders: Array

    @classmethod
    def of(cls, widths: Indices, size: int, blocks: Indices, key: int) -> "Line":
        groups = run_starts(-(-blocks // _GROUP))
        numbers, offsets = locate_in_runs(groups, np.arange(groups[-1]))
        firsts = run_starts(blocks)[numbers] + offsets * _GROUP
        starts = run_starts(np.add.reduceat(widths, firsts))
        orders = shuffled(np.arange(_ORDERS * _GROUP), _GROUP, u64(key)) % _GROUP
        tables = np.append(firsts, len(widths)), starts, starts[groups]
        return cls(widths, size, u64(key), *tables, orders.astype(np.uint8).reshape(-1, _GROUP))

    def draws(self, positions: Indices) -> tuple[Indices, Indices, Indices]:
        """Each draw's epoch, its sample, and how many of the epoch's draws of it come before."""
        tables = self.widths, self.firsts, self.starts, self.orders
        return _draws(positions, self.size, fraction_bits(self.size), self.key, *tables)

    def block_draws(self, epoch: int) -> Indices:
        """How many of an epoch's draws each block gets. They lie in the order of the blocks."""
        return _block_draws(self.block_starts, epoch, fraction_bits(self.size), self.key)


@inlined
def _offset(key: U64, epoch: int, bits: int) -> int:
    return i64(subkey(key, epoch) >> u64(64 - bits))


@kernel
def _draws(
    positions: Indices,
    size: int,
    bits: int,
    key: U64,
    widths: Indices,
    firsts: Indices,
    starts: Indices,
    orders: Array,
) -> tuple[Indices, Indices, Indices]:
    epochs, points = np.empty_like(positions), np.empty_like(positions)
    epoch, offset = -1, 0
    for row in range(len(positions)):
        if not 0 <= positions[row] - epoch * size < size:
            epoch = positions[row] // size
            offset = _offset(key, epoch, bits)
        epochs[row], points[row] = epoch, ((positions[row] - epoch * size) << bits) + offset
    # One step of the search for all rows, so that their cache misses overlap.
    found, count = np.zeros_like(positions), len(starts) - 1
    while count > 1:
        half = count >> 1
        for row in range(len(positions)):
            found[row] += half * (starts[u64(found[row] + half)] <= points[row])
        count -= half
    for row in range(len(positions)):
        ahead = i64(widths.ctypes.data) + 8 * firsts[found[min(row + _AHEAD, len(found) - 1)]]
        for line in range(_GROUP // 8 + 1):
            prefetch(ahead + 64 * line)
        group = found[row]
        first, length = u64(firsts[group]), u64(firsts[group + 1] - firsts[group])
        group_key, rest = draw(subkey(key, epochs[row]), group), points[row] - starts[group]
        order, flipped = (group_key >> u64(8)) % u64(_ORDERS), group_key % u64(_GROUP)
        for turn in range(_GROUP):
            member = u64(orders[order, u64(turn)]) ^ flipped
            width = widths[first + member] if member < length else 0
            if rest < width:
                break
            rest -= width
        found[row], points[row] = first + member, rest >> bits
    return epochs, found, points


@kernel
def _block_draws(block_starts: Indices, epoch: int, bits: int, key: U64) -> Indices:
    offset, counts = _offset(key, epoch, bits), np.empty(len(block_starts) - 1, np.int64)
    for block in range(len(counts)):
        first, stop = offset - block_starts[block], offset - block_starts[block + 1]
        counts[block] = (first >> bits) - (stop >> bits)
    return counts
