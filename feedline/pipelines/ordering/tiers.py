"""A schedule in which rare parts find company and ranks as they would under a shuffle.

A rare part needs long runs, and those would scramble the order of a common part, windows and all.
So parts of like share form a tier, whose runs are just long enough for its own rarest part. The
tiers are interleaved at random places, in a way that keeps the order of each.
"""

import math
from fractions import Fraction

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.digest import derive_key
from feedline.core.runs import run_starts
from feedline.kernels.jit import U64, brief_kernel, i64, inlined, kernel, u64
from feedline.kernels.random import below, draw, subkey
from feedline.pipelines.ordering.permutation import permute, shuffled
from feedline.pipelines.ordering.schedule import (
    Schedule,
    ShortRuns,
    descend,
    draws_before,
    forks,
    has_rare_part,
    left_of,
)
from feedline.pipelines.ordering.used import Used

#: The shares in a tier differ by at most this factor, and a run draws each part at least so often.
_SPREAD, _LEAST_DRAWS = 16, 16
#: Between tiers, about so many draws of the rarer side are scattered over each stretch.
_SCATTERED = 8
_LONGEST = 2**61
# The columns of the table of tiers. A tier's share is of itself and all that follow.
_FIRST_PART, _PART_COUNT, _RUN, _SHARE, _STRETCH = range(5)


def schedule_for(weights: Array, size: int, key: int) -> Schedule:
    return (Tiers if has_rare_part(weights) else ShortRuns)(weights, size, key)


class Tiers:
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
        tiers = np.split(self._forks, self._table[1:, _FIRST_PART].tolist())
        firsts = np.empty_like(self._parts)
        firsts[self._parts] = np.concatenate([*map(draws_before, starts.tolist(), tiers)])
        return Used.of(firsts, self._parts[leaves], draws)


def _table(tiers: list[Array]) -> Array:
    totals = [sum(map(Fraction, tier.tolist()), Fraction()) for tier in tiers]
    starts, rows = run_starts([*map(len, tiers)]).tolist(), []
    for number, tier in enumerate(tiers):
        shortest = math.ceil(_LEAST_DRAWS * totals[number] / Fraction(tier.min().item()))
        run = 2 ** (shortest - 1).bit_length() if len(tier) > 1 else 1
        share = totals[number] / sum(totals[number:])
        if share == 1:
            rows.append([starts[number], len(tier), run, 0, 0])
        else:
            stretch = min(math.ceil(_SCATTERED / min(share, 1 - share)), _LONGEST)
            rows.append([starts[number], len(tier), run, int(share * 2**64), stretch])
    return np.array(rows, np.uint64)


@inlined
def _fork(
    draws: tuple[int, int, int], tier: Array, key: U64, slots: Indices
) -> tuple[bool, tuple[int, int, int]]:
    """Whether a draw goes to this tier and not to a later one, and the draws of this tier.

    Draws are given as the first of the epoch, the one in question, and the first of the next epoch.
    ``slots`` keeps those of the latest stretch, whose start is its last entry.
    """
    first, counter, stop = draws
    share, stretch = tier[_SHARE], i64(tier[_STRETCH])
    start = counter - (counter - first) % stretch
    length = min(stretch, stop - start)
    own_before = i64(left_of(u64(start), share))
    own = i64(left_of(u64(start + length), share)) - own_before
    few = min(own, length - own)
    if slots[-1] != start:
        slots[-1], stretch_key = start, subkey(key, start)
        for number in range(few):  # Floyd's way to draw distinct numbers.
            highest = length - few + number
            slot = below(draw(stretch_key, number), highest + 1)
            for earlier in range(number):
                slot = highest if slots[earlier] == slot else slot
            slots[number] = slot
    offset, few_before, is_few = counter - start, 0, False
    for number in range(few):
        few_before += slots[number] < offset
        is_few |= slots[number] == offset
    own_before += few_before if few == own else offset - few_before
    own_draws = i64(left_of(u64(first), share)), own_before, i64(left_of(u64(stop), share))
    return is_few == (few == own), own_draws


@inlined
def _without(draws: tuple[int, int, int], own: tuple[int, int, int]) -> tuple[int, int, int]:
    return draws[0] - own[0], draws[1] - own[1], draws[2] - own[2]


@inlined
def _in_run(draws: tuple[int, int, int], run: int, key: U64) -> int:
    """Runs end with their epoch, so that each epoch has its exact shares."""
    first, counter, stop = draws
    start = counter - ((counter - first) & (run - 1))
    return start + permute(counter - start, min(run, stop - start), subkey(key, start))


@brief_kernel
def _choose(
    positions: Indices, size: int, table: Array, shares: Array, order: Indices, key: U64
) -> tuple[Indices, Indices]:
    parts, counters = np.empty_like(positions), np.empty_like(positions)
    slots = np.full((len(table), 2 * _SCATTERED), -1)
    first = -size
    for row in range(len(positions)):
        if not 0 <= positions[row] - first < size:
            first = positions[row] // size * size
        draws, tier = (first, positions[row], first + size), 0
        while tier < len(table) - 1:
            is_own, own = _fork(draws, table[tier], draw(key, 2 * tier), slots[tier])
            draws = own if is_own else _without(draws, own)
            if is_own:
                break
            tier += 1
        parts[row] = tier
        counters[row] = _in_run(draws, i64(table[tier, _RUN]), draw(key, 2 * tier + 1))
    # A loop of its own, so that the processor overlaps the descents of several rows.
    for row in range(len(positions)):
        offset, count = table[parts[row], _FIRST_PART], table[parts[row], _PART_COUNT]
        leaf, counters[row] = descend(u64(counters[row]), shares, offset, count)
        parts[row] = order[offset + leaf]
    return parts, counters


@kernel
def _begun_runs(
    position: int, size: int, table: Array, shares: Array, key: U64
) -> tuple[Indices, Indices, Indices]:
    """Where the run of each tier starts, and the draws that have been made of those runs."""
    starts, most = np.empty(len(table), np.int64), i64(table[:, _RUN].sum())
    leaves, counters, made = np.empty(most, np.int64), np.empty(most, np.int64), 0
    draws = position // size * size, position, (position // size + 1) * size
    for tier in range(len(table)):
        own, run = draws, i64(table[tier, _RUN])
        if tier < len(table) - 1:
            _, own = _fork(draws, table[tier], draw(key, 2 * tier), np.full(2 * _SCATTERED, -1))
            draws = _without(draws, own)
        starts[tier] = own[1] - (own[1] - own[0]) % run
        offset, count = table[tier, _FIRST_PART], table[tier, _PART_COUNT]
        for counter in range(starts[tier], own[1]):
            drawn = _in_run((own[0], counter, own[2]), run, draw(key, 2 * tier + 1))
            leaf, counters[made] = descend(u64(drawn), shares, offset, count)
            leaves[made] = offset + leaf
            made += 1
    return starts, leaves[:made], counters[:made]
