"""Giving each repeat of a sample an epoch of its parent to itself, and so its own augmentation."""

import numpy as np

from feedline.core.batch import Indices
from feedline.kernels.jit import brief_kernel, i64, u64

#: First draws keep their own epoch, and repeats take those from here on.
_FIRST_SPARE_EPOCH = 2**20


@brief_kernel
def afresh(
    epochs: Indices, indices: Indices, repeats: Indices, parent_size: int, most_epochs: int
) -> Indices:
    """The parent's position for each index, which has come ``repeats`` times in its epoch."""
    positions = np.empty_like(indices)
    for row in range(len(indices)):
        epoch, repeat = u64(epochs[row]), u64(repeats[row])
        if repeat:
            diagonal = epoch + repeat  # Cantor's pairing, which keeps small pairs small.
            epoch = u64(_FIRST_SPARE_EPOCH) + diagonal * (diagonal + u64(1)) // u64(2) + repeat
        if epoch >= u64(most_epochs):
            epoch %= u64(most_epochs)
        positions[row] = i64(epoch) * parent_size + indices[row]
    return positions


def earlier_repeats(indices: Indices) -> Indices:
    """For each entry, how often its value has come before."""
    order = np.argsort(indices, kind="stable")
    ascending, repeats = indices[order], np.empty_like(order)
    repeats[order] = np.arange(len(order)) - np.searchsorted(ascending, ascending)
    return repeats
