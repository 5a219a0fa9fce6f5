"""A keyed bijection of [0, size), computed one index at a time with no table."""

import numpy as np

from feedline.core.batch import Indices, Keys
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
