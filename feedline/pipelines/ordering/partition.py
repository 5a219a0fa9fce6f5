"""Dividing groups of samples between parts of given sizes."""

import numpy as np

from feedline.core.batch import Array, Indices, Keys
from feedline.core.relatives import has_repeats
from feedline.core.runs import run_starts
from feedline.kernels.jit import kernel
from feedline.kernels.random import row_keys


def partition(
    ranks: Keys, strata: Array | None, shares: Array, counts: Array | None = None
) -> Array | None:
    """The part of each sample; None if there are too few groups. Equal ranks are one group.

    With ``counts``, each entry stands for that many samples.

    Each stratum is cut in order of rank, so a sample changes its part only if a cut moves past it.
    """
    stratum_count = 1 if strata is None else int(strata.max()) + 1
    bits = np.uint64(stratum_count.bit_length())
    keys = ranks >> bits
    if strata is not None:
        keys |= np.left_shift(
            commonest(strata, ranks), np.uint64(64) - bits, dtype=np.uint64, casting="unsafe"
        )
    ordered = np.sort(keys)
    firsts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    if len(firsts) <= len(shares):
        return None
    before = firsts if counts is None else run_starts(counts[np.argsort(keys)])[firsts]
    lowest = np.arange(stratum_count + 1, dtype=np.uint64) << (np.uint64(64) - bits)
    starts = np.searchsorted(firsts, np.searchsorted(ordered, lowest))
    tie_breaks = row_keys(0, ordered[np.minimum(firsts[starts[:-1]], len(keys) - 1)] << bits)
    cuts = _cuts(before, starts, tie_breaks, shares)
    bounds = ordered[np.minimum(firsts[cuts], len(keys) - 1)]
    bounds[cuts == starts[1:, None]] = np.iinfo(np.uint64).max
    return _parts(keys, np.uint64(64) - bits, bounds)


def _cuts(before: Indices, starts: Indices, tie_breaks: Keys, shares: Array) -> Indices:
    """For each stratum, the first group of every part but the first.

    ``before`` counts the samples before each group, and ``starts`` has each stratum's first group.
    The groups that a cut would go through are dealt by largest remainder.
    """
    firsts, stops = starts[:-1], starts[1:]
    totals, cuts = before[stops] - before[firsts], [firsts]
    for part, share in enumerate(np.cumsum(shares)[:-1]):
        wanted = before[firsts] + np.round(share * totals, 6)
        cut = np.searchsorted(before, wanted.astype(np.int64), "right") - 1
        cut = np.clip(cut, cuts[-1], stops)
        sizes = before[np.minimum(cut + 1, stops)] - before[cut]
        owed = np.round((wanted - before[cut]) / np.maximum(sizes, 1), 6)
        order = np.lexsort((tie_breaks, -owed))
        order = order[sizes[order] > 0]
        missing = round(share * before[-1], 6) - (before[cut] - before[firsts]).sum()
        is_taken = np.cumsum(sizes[order]) - sizes[order] / 2 < missing
        # Large groups could leave this part, or a later one, with none.
        is_taken[:1] |= (cut == cuts[-1]).all()
        cut[order[is_taken]] += 1
        while (stops - cut).sum() < len(shares) - 1 - part:
            cut[np.argmax(cut - cuts[-1])] -= 1
        cuts.append(cut)
    return np.stack(cuts, axis=1)[:, 1:]


@kernel
def _parts(keys: Keys, shift: np.uint64, bounds: Array) -> Array:
    parts = np.empty(len(keys), np.int32)
    for row in range(len(keys)):
        parts[row] = np.searchsorted(bounds[keys[row] >> shift], keys[row], side="right")
    return parts


def commonest(strata: Array, ranks: Keys) -> Array:
    """For each sample, the stratum to which most of its group belongs."""
    if not has_repeats(ranks):
        return strata
    groups, group_of = np.unique(ranks, return_inverse=True)
    width = int(strata.max()) + 1
    pairs, counts = np.unique(group_of * width + strata, return_counts=True)
    owners, found = np.divmod(pairs, width)
    # Of strata that are equally common, the last.
    best = np.maximum.reduceat(
        counts * width + found, np.searchsorted(owners, np.arange(len(groups)))
    )
    return np.asarray(best % width)[group_of]
