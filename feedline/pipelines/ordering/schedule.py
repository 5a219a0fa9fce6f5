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
from feedline.core.digest import derive_key
from feedline.core.runs import run_starts
from feedline.kernels.intrinsics import bit_length, multiply_high, quotient
from feedline.kernels.jit import (
    U64,
    allocation_free,
    brief_kernel,
    helper,
    i64,
    inlined,
    kernel,
    u64,
)
from feedline.kernels.random import MIX_1, below, draw, subkey
from feedline.pipelines.ordering.permutation import THOROUGH, permute_each, shuffled

#: Draws are permuted within runs this long, or strided ranks would each get their own parts.
RUN_LENGTH = 64
#: The shares in a tier differ by at most this factor, and a run draws each part at least so often.
_SPREAD, _LEAST_DRAWS = 16, 16
#: Between tiers, about so many draws of the rarer side are scattered over each stretch.
_SCATTERED = 8
_LONGEST = 2**61
# The columns of the table of tiers. A tier's share is of itself and all that follow.
_FIRST_PART, _PART_COUNT, _RUN, _IS_EVEN, _SHARE, _STRETCH = range(6)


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
        return Used.of(_draws_before(start, self._forks), *self.choose(np.arange(start, position)))


def schedule_for(weights: Array, size: int, key: int) -> Schedule:
    return (Tiers if has_rare_part(weights) else ShortRuns)(weights, size, key)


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


def _draws_before(position: int, shares: Array) -> Indices:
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
def _left_of(draws: U64, share: U64) -> U64:
    """How many of the first draws at a fork go left: round(draws * share)."""
    return multiply_high(draws, share) + ((draws * share) >> u64(63))


@allocation_free
def _descend(firsts: Indices, counts: Indices, counters: Indices, shares: Array) -> None:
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
            went_left = _left_of(counter, share)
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
    _descend(parts, counts, counters, shares)
    return parts, counters


class Tiers:
    """A schedule in which rare parts find company and ranks as they would under a shuffle.

    A rare part needs long runs, and those would scramble the order of a common part, windows and
    all. So parts of like share form a tier, whose runs are just long enough for its own rarest
    part. The tiers are interleaved at random places, in a way that keeps the order of each.
    """

    def __init__(self, weights: Array, size: int, key: int) -> None:
        self._size, self._key = size, u64(key)
        # An epoch that is too short for all parts takes neighbours, so the key picks those too.
        left = shuffled(np.arange(len(weights)), len(weights), u64(derive_key(key, "parts")))
        tiers = []
        while len(left):
            is_in_tier = weights[left] * _SPREAD >= weights[left].max()
            tiers.append(left[is_in_tier])
            left = left[~is_in_tier]
        self._parts = np.concatenate(tiers)
        self._forks = np.concatenate([forks(weights[tier]) for tier in tiers])
        self._table = _table([weights[tier] for tier in tiers])

    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        return _choose(positions, self._size, self._table, self._forks, self._parts, self._key)

    def used_before(self, position: int) -> Used:
        starts, leaves, draws = _begun_runs(
            position, self._size, self._table, self._forks, self._key
        )
        firsts = np.empty_like(self._parts)
        for start, tier in zip(starts.tolist(), self._table.tolist(), strict=True):
            count = tier[_PART_COUNT]
            span = slice(tier[_FIRST_PART], tier[_FIRST_PART] + count)
            if tier[_IS_EVEN]:
                firsts[self._parts[span]] = start // count + (np.arange(count) < start % count)
            else:
                firsts[self._parts[span]] = _draws_before(start, self._forks[span])
        return Used.of(firsts, self._parts[leaves], draws)


def _table(tiers: list[Array]) -> Array:
    totals = [sum(map(Fraction, tier.tolist()), Fraction()) for tier in tiers]
    starts, rows = run_starts([*map(len, tiers)]).tolist(), []
    for number, tier in enumerate(tiers):
        shortest = math.ceil(_LEAST_DRAWS * totals[number] / Fraction(tier.min().item()))
        run = 2 ** (shortest - 1).bit_length() if len(tier) > 1 else 1
        share = totals[number] / sum(totals[number:])
        row = [starts[number], len(tier), run, int(tier.min() == tier.max())]
        if share == 1:
            rows.append([*row, 0, 0])
        else:
            stretch = min(math.ceil(_SCATTERED / min(share, 1 - share)), _LONGEST)
            rows.append([*row, int(share * 2**64), stretch])
    return np.array(rows, np.uint64)


@inlined
def _fork(
    draws: tuple[int, int, int], table: Array, tier: int, key: U64, slots: Array
) -> tuple[bool, tuple[int, int, int]]:
    """Whether a draw goes to this tier and not to a later one, and the draws of this tier.

    Draws are given as the first of the epoch, the one in question, and the first of the next epoch.
    ``slots`` keeps those of each tier's latest stretch, and then that stretch's start.
    """
    first, counter, stop = draws
    share, stretch = table[tier, _SHARE], i64(table[tier, _STRETCH])
    start = counter - (counter - first) % stretch
    length = min(stretch, stop - start)
    own_before = i64(_left_of(u64(start), share))
    own = i64(_left_of(u64(start + length), share)) - own_before
    few = min(own, length - own)
    if slots[tier, -1] != start:
        slots[tier, -1], stretch_key = start, subkey(draw(key, tier), start)
        for number in range(few):  # Floyd's way to draw distinct numbers.
            highest = length - few + number
            slot = below(draw(stretch_key, number), highest + 1)
            for earlier in range(number):
                slot = highest if slots[tier, earlier] == slot else slot
            slots[tier, number] = slot
    offset, few_before, is_few = counter - start, 0, False
    for number in range(few):
        few_before += slots[tier, number] < offset
        is_few |= slots[tier, number] == offset
    own_before += few_before if few == own else offset - few_before
    own_draws = i64(_left_of(u64(first), share)), own_before, i64(_left_of(u64(stop), share))
    return is_few == (few == own), own_draws


@inlined
def _without(draws: tuple[int, int, int], own: tuple[int, int, int]) -> tuple[int, int, int]:
    return draws[0] - own[0], draws[1] - own[1], draws[2] - own[2]


@helper
def _in_tiers(
    tiers: Indices, draws: Array, table: Array, shares: Array, key: U64
) -> tuple[Indices, Indices]:
    """From draws of tiers, each a row as for ``_fork``, to draws of parts.

    Runs end with their epoch, so that each epoch has its exact shares.
    """
    starts, counts, counters = np.empty_like(tiers), np.empty_like(tiers), np.empty_like(tiers)
    keys = np.empty(len(tiers), np.uint64)
    for row in range(len(tiers)):
        run = i64(table[u64(tiers[row]), _RUN])
        counters[row] = (draws[row, 1] - draws[row, 0]) & (run - 1)
        starts[row] = draws[row, 1] - counters[row]
        counts[row] = min(run, draws[row, 2] - starts[row])
        keys[row] = draw(key + u64(tiers[row]) * MIX_1, starts[row])
    permute_each(counters, counts, keys, THOROUGH)
    leaves = np.empty_like(tiers)
    for row in range(len(tiers)):
        tier, counter = u64(tiers[row]), starts[row] + counters[row]
        leaf, count = i64(table[tier, _FIRST_PART]), i64(table[tier, _PART_COUNT])
        if table[tier, _IS_EVEN]:  # They simply take turns, which spares a long descent.
            lap = quotient(counter, count)
            leaf, count, counter = leaf + counter - lap * count, 1, lap
        leaves[row], counts[row], counters[row] = leaf, count, counter
    _descend(leaves, counts, counters, shares)
    return leaves, counters


@brief_kernel
def _choose(
    positions: Indices, size: int, table: Array, shares: Array, order: Indices, key: U64
) -> tuple[Indices, Indices]:
    tiers, found = np.empty_like(positions), np.empty((len(positions), 3), np.int64)
    slots = np.full((len(table), 2 * _SCATTERED), -1)
    first = -size
    for row in range(len(positions)):
        if not 0 <= positions[row] - first < size:
            first = positions[row] // size * size
        draws, tier = (first, positions[row], first + size), 0
        while tier < len(table) - 1:
            is_own, own = _fork(draws, table, tier, key, slots)
            draws = own if is_own else _without(draws, own)
            if is_own:
                break
            tier += 1
        tiers[row] = tier
        found[row, 0], found[row, 1], found[row, 2] = draws
    parts, counters = _in_tiers(tiers, found, table, shares, key)
    for row in range(len(positions)):
        parts[row] = order[u64(parts[row])]
    return parts, counters


@kernel
def _begun_runs(
    position: int, size: int, table: Array, shares: Array, key: U64
) -> tuple[Indices, Indices, Indices]:
    """Where the run of each tier starts, and the draws that have been made of those runs."""
    starts, most = np.empty(len(table), np.int64), i64(table[:, _RUN].sum())
    tiers, found, made = np.empty(most, np.int64), np.empty((most, 3), np.int64), 0
    slots = np.full((len(table), 2 * _SCATTERED), -1)
    draws = position // size * size, position, (position // size + 1) * size
    for tier in range(len(table)):
        own = draws
        if tier < len(table) - 1:
            _, own = _fork(draws, table, tier, key, slots)
            draws = _without(draws, own)
        starts[tier] = own[1] - (own[1] - own[0]) % i64(table[tier, _RUN])
        for counter in range(starts[tier], own[1]):
            tiers[made] = tier
            found[made, 0], found[made, 1], found[made, 2] = own[0], counter, own[2]
            made += 1
    leaves, counters = _in_tiers(tiers[:made], found[:made], table, shares, key)
    return starts, leaves, counters
