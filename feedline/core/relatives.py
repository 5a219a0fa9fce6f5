"""Finding equal values, and what is linked through them."""

import numpy as np

from feedline.core.batch import Array, Indices


def components(count: int, left: Indices, right: Indices) -> Indices:
    """For each of ``count`` things, the lowest that the links ``left[i], right[i]`` lead to."""
    lowest = np.arange(count)
    while (apart := lowest[left] != lowest[right]).any():
        left, right = lowest[left[apart]], lowest[right[apart]]
        np.minimum.at(lowest, np.maximum(left, right), np.minimum(left, right))
        while ((further := lowest[lowest]) != lowest).any():
            lowest = further
    return lowest


def neighbours_alike(values: Array) -> tuple[Indices, Indices]:
    """Links that join all places with equal values."""
    order = np.argsort(values)
    is_alike = values[order[1:]] == values[order[:-1]]
    return order[:-1][is_alike], order[1:][is_alike]


def has_repeats(values: Array) -> bool:
    ordered = np.sort(values)
    return bool((ordered[1:] == ordered[:-1]).any())


def is_among(values: Array, others: Array) -> Array:
    """As ``np.isin``, which takes many times as long for hashes."""
    if not len(ordered := np.sort(others)):
        return np.zeros(len(values), bool)
    return np.asarray(ordered[np.searchsorted(ordered, values) % len(ordered)] == values)
