"""Dividing groups of samples between parts of given sizes."""

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.random import row_keys

_GOLDEN_FRACTION = 0.6180339887498949


def partition(
    groups: Array, strata: Array | None, shares: Array, key: int, counts: Array | None = None
) -> Array:
    """The part of each sample. Samples with equal ``groups`` get the same part.

    With ``counts``, each entry stands for that many samples.

    Each group gets a place in [0, 1) by spreading its stratum's groups, shuffled, over that
    range. Cutting the groups in order of place then gives every part its share of every stratum.
    """
    ids, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sizes = sizes if counts is None else np.bincount(group_of, counts)
    order = np.argsort(row_keys(key, ids))
    if strata is not None:
        stratum_of = _commonest(strata, group_of, len(ids))
        order = order[np.argsort(stratum_of[order], kind="stable")]
        stratum, size = stratum_of[order], sizes[order]
        totals = np.bincount(stratum, size)
        before = np.cumsum(size) - size - (np.cumsum(totals) - totals)[stratum]
        # Strata are offset from each other, or all the small ones would round the same way.
        offset = (stratum * _GOLDEN_FRACTION + key / 2**64) % 1
        order = order[np.argsort((before + offset * size) / totals[stratum], kind="stable")]

    middles = np.cumsum(sizes[order]) - sizes[order] / 2
    cuts = np.searchsorted(middles, np.cumsum(shares)[:-1] * sizes.sum()).tolist()
    # Large groups can leave a part with none; it then takes one from its neighbour.
    for part in range(len(cuts)):
        lowest = cuts[part - 1] + 1 if part else 1
        cuts[part] = min(max(cuts[part], lowest), len(ids) - len(cuts) + part)
    part_of = np.empty(len(ids), np.int32)
    part_of[order] = np.searchsorted(cuts, np.arange(len(ids)), side="right")
    return part_of[group_of]


def _commonest(strata: Array, group_of: Array, group_count: int) -> Array:
    """The stratum to which most of each group's samples belong."""
    width = int(strata.max()) + 1
    pairs, counts = np.unique(group_of * width + strata, return_counts=True)
    pairs = pairs[np.lexsort((counts, pairs // width))]
    lasts = np.searchsorted(pairs // width, np.arange(group_count), side="right") - 1
    return np.asarray(pairs[lasts] % width)
