"""Interleaving parts in exact proportion, without state: mix and balance both rest on this.

The weights are halved recursively. Of the first q draws at a fork, round(q·f) go left, f being
the left share. So any prefix holds each part's share to within the depth of the tree.
"""

import itertools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.kernels.intrinsics import bit_length, multiply_high
from feedline.kernels.jit import U64, allocation_free, brief_kernel, i64, inlined, u64
from feedline.kernels.random import draw, subkey

#: Draws are permuted within runs this long, or strided ranks would each get their own parts.
RUN_LENGTH = 64


@dataclass(frozen=True)
class Used:
    """A schedule that stops inside a run has made some of its draws, and not the first ones."""

    #: For each part, all draws below this number are used.
    firsts: Indices
    #: For some parts, further draws that are used, ascending.
    later: dict[int, Indices]

    @classmethod
    def of(cls, firsts: Indices, parts: Indices, draws: Indices) -> "Used":
        is_later = draws >= firsts[parts]
        parts, draws = parts[is_later], draws[is_later]
        return cls(firsts, {p: np.sort(draws[parts == p]) for p in np.unique(parts).tolist()})

    @property
    def stops(self) -> Indices:
        """For each part, the draw from which on none is used."""
        stops = self.firsts.copy()
        for part, draws in self.later.items():
            stops[part] = draws[-1] + 1
        return stops

    def pairs(self) -> tuple[Indices, Indices]:
        """The part and the number of each of the later draws."""
        parts = np.repeat(np.array(list(self.later), int), [*map(len, self.later.values())])
        return parts, np.concatenate([np.empty(0, np.int64), *self.later.values()])

    def unused(self, parts: Indices, counters: Indices) -> Indices:
        """Of each of ``parts``, the unused draw that has ``counters`` unused ones before it."""
        draws = self.firsts[parts] + counters
        for part in self.later.keys() & set(parts.tolist()):
            rows, later = parts == part, self.later[part]
            draws[rows] += np.searchsorted(later - np.arange(len(later)), draws[rows], "right")
        return draws

    def then(self, drawn: Indices, more: "Used") -> "Used":
        """With the draws of the next schedule, whose parts are ``drawn`` among these."""
        firsts = self.firsts.copy()
        firsts[drawn] = self.unused(drawn, more.firsts)
        (parts, draws), (new_parts, counters) = self.pairs(), more.pairs()
        new_draws = self.unused(drawn[new_parts], counters)
        return Used.of(firsts, np.append(parts, drawn[new_parts]), np.append(draws, new_draws))


class Schedule(Protocol):
    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        """For each position, its part and the number of its draw from that part."""

    def used_before(self, position: int) -> Used: ...


class ShortRuns:
    """The draws in the order of the forks, permuted within runs of 64.

    A part with less than one draw a run would keep its company and its ranks. That needs ``Tiers``.
    """

    def __init__(self, weights: Array, size: int, key: int) -> None:
        self._forks, self._size, self._key = forks(weights), size, u64(key)

    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        return schedule(positions, self._size, self._forks, self._key)

    def used_before(self, position: int) -> Used:
        start = position - position % self._size % RUN_LENGTH
        return Used.of(draws_before(start, self._forks), *self.choose(np.arange(start, position)))


def has_rare_part(weights: Array) -> bool:
    # A share that is 1/64 but for the rounding of its weights is not rare.
    return bool(weights.min() * RUN_LENGTH < math.fsum(weights) * (1 - 1e-12))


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
    """How often each part has been drawn before the start of a run."""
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


@inlined
def left_of(draws: U64, share: U64) -> U64:
    """How many of the first draws at a fork go left: round(draws * share)."""
    return multiply_high(draws, share) + ((draws * share) >> u64(63))


@allocation_free
def descend(firsts: Indices, counts: Indices, counters: Indices, shares: Array) -> None:
    """Turn draws from ``counts`` parts that start at ``firsts`` into draws from a single part.

    A level at a time for all rows, so that the processor need not wait for one row's next fork.
    """
    most = 1
    for row in range(len(counts)):
        most = counts[row] if counts[row] > most else most
    for _ in range(i64(bit_length(u64(most - 1)))):
        for row in range(len(counts)):
            first, count, counter = u64(firsts[row]), u64(counts[row]), u64(counters[row])
            half = count >> u64(1)
            share = shares[first + half] * u64(half > 0)
            went_left = left_of(counter, share)
            # All ones if one more draw would not raise that.
            right = u64(((counter * share) ^ u64(2**63)) + share < share) - u64(1)
            firsts[row] = first + (half & right)
            counts[row] = half + (count & right & u64(1))
            counters[row] = went_left + ((counter - went_left - went_left) & right)


@brief_kernel
def schedule(positions: Indices, size: int, shares: Array, key: U64) -> tuple[Indices, Indices]:
    """For each position, its part and how many draws from that part come before it."""
    parts, counters = np.empty_like(positions), np.empty_like(positions)
    counts = np.empty_like(positions)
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
        counters[row] = start + _slot_in_run(position - start, length, first, second)
        parts[row], counts[row] = 0, len(shares)
    descend(parts, counts, counters, shares)
    return parts, counters
