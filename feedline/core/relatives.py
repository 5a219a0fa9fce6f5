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


def places_among(wanted: Array, distinct: Array) -> Indices:
    """Where each wanted value is, or -1. Both are sorted first, so that memory is read in order."""
    order, wanted_order = np.argsort(distinct), np.argsort(wanted)
    ordered, sought = distinct[order], wanted[wanted_order]
    found = np.searchsorted(ordered, sought) % len(ordered)
    places = np.empty(len(wanted), np.int64)
    places[wanted_order] = np.where(ordered[found] == sought, order[found], -1)
    return places
