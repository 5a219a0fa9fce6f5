"""Interleaving parts in exact proportion, without state: mix and balance both rest on this.

The weights are halved recursively. Of the first q draws at a fork, round(q·f) go left, f being
the left share. So any prefix holds each part's share to within the depth of the tree.
"""

import itertools
from fractions import Fraction

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.kernels.intrinsics import multiply_high
from feedline.kernels.jit import U64, brief_kernel, i64, inlined, u64
from feedline.kernels.random import draw, subkey

#: Draws are permuted within runs this long, or strided ranks would each get their own parts.
RUN_LENGTH = 64


def forks(weights: Array) -> Array:
    """Left shares as 64-bit fractions, for weights above zero.

    The fork over parts [low, high) is stored at the part where it cuts, (low + high) // 2.
    """
    totals = [Fraction(0), *itertools.accumulate(map(Fraction, weights.tolist()))]
    shares = np.zeros(len(weights), np.uint64)
    pending = [(0, len(weights))]
    while pending:
        low, high = pending.pop()
        if high - low > 1:
            cut = (low + high) // 2
            shares[cut] = int((totals[cut] - totals[low]) / (totals[high] - totals[low]) * 2**64)
            pending += [(low, cut), (cut, high)]
    return shares


def draws_before(position: int, shares: Array) -> Indices:
    """How often each part has been drawn before the start of an epoch."""
    counts = np.zeros(len(shares), np.int64)
    pending = [(0, len(shares), position)]
    while pending:
        low, high, draws = pending.pop()
        if high - low == 1:
            counts[low] = draws
        else:
            cut = (low + high) // 2
            left = (draws * int(shares[cut]) + 2**63) >> 64
            pending += [(low, cut, left), (cut, high, draws - left)]
    return counts


@inlined
def _slot_in_run(slot: int, length: int, first: U64, second: U64) -> int:
    """A 6-bit Feistel network whose round functions are looked up in two random words."""
    value = u64(slot)
    while True:
        low, high = value & u64(7), value >> u64(3)
        low ^= (first >> (high * u64(4))) & u64(7)
        high = (high + (first >> (low * u64(4) + u64(32)))) & u64(7)
        low ^= (second >> (high * u64(4))) & u64(7)
        high = (high + (second >> (low * u64(4) + u64(32)))) & u64(7)
        value = high * u64(8) + low
        if value < u64(length):
            return i64(value)


@brief_kernel
def schedule(positions: Indices, size: int, shares: Array, key: U64) -> tuple[Indices, Indices]:
    """For each position, its part and how many draws from that part come before it."""
    parts, counters = np.empty_like(positions), np.empty_like(positions)
    epoch_start, start, length = -size, 0, 0
    first = second = u64(0)
    for row in range(len(positions)):
        position = positions[row]
        if not 0 <= position - start < length:
            if not 0 <= position - epoch_start < size:
                epoch_start = position // size * size
            # Runs end with their epoch, so that each epoch has its exact shares.
            start = position - ((position - epoch_start) & (RUN_LENGTH - 1))
            length = min(RUN_LENGTH, epoch_start + size - start)
            run_key = subkey(key, start)
            first, second = draw(run_key, 0), draw(run_key, 1)
        counter = u64(start + _slot_in_run(position - start, length, first, second))
        low, high = u64(0), u64(len(shares))
        while high - low > u64(1):
            cut = (low + high) >> u64(1)
            share = shares[cut]
            # round(counter * share), and whether one more draw would raise it.
            fraction = counter * share
            went_left = multiply_high(counter, share) + (fraction >> u64(63))
            goes_left = (fraction ^ u64(2**63)) + share < share
            counter = went_left if goes_left else counter - went_left
            low, high = (low, cut) if goes_left else (cut, high)
        parts[row], counters[row] = low, counter
    return parts, counters
