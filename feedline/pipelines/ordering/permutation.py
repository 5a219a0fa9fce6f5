"""A keyed bijection of [0, size), computed one index at a time with no table."""

import numpy as np

from feedline.core.batch import Indices
from feedline.kernels.intrinsics import bit_length
from feedline.kernels.jit import U64, brief_kernel, i64, inlined, u64
from feedline.kernels.random import GOLDEN, MIX_1, MIX_2, subkey

# Small domains have few round functions to choose from, and need more rounds to mix evenly.
_TINY, _SMALL = 16, 1024


@inlined
def _round(half: U64, key: U64) -> U64:
    """32 keyed bits."""
    mixed = (half ^ key) * MIX_1
    return ((mixed ^ (mixed >> u64(32))) * MIX_2) >> u64(32)


@inlined
def permute(index: int, size: int, key: U64) -> int:
    """A Feistel network with cycle walking.

    The low half is a power of two and the high half any number, so the domain is barely larger
    than ``size`` and an index seldom has to walk.
    """
    if size == 1:
        return 0
    bits = max(bit_length(u64(size - 1)) >> u64(1), u64(1))
    mask = (u64(1) << bits) - u64(1)
    highs = max((u64(size) + mask) >> bits, u64(2))
    value = u64(index)
    while True:
        low, high, round_key = value & mask, value >> bits, key
        for _ in range(12 if size < _TINY else 6 if size < _SMALL else 2):
            low ^= _round(high, round_key) & mask
            high += (_round(low, round_key + GOLDEN) * highs) >> u64(32)
            high = min(high, high - highs)
            round_key += GOLDEN + GOLDEN
        value = (high << bits) | low
        if value < u64(size):
            return i64(value)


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
