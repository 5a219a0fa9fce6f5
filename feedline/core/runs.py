"""Runs of indices that lie end to end, as shards, tiles and the parts of a concat do."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline.core.batch import Indices


def run_starts(lengths: ArrayLike) -> Indices:
    """Where each run starts, and then where the last one ends."""
    return np.concatenate([[0], np.asarray(lengths).cumsum(dtype=np.int64)])


def locate_in_runs(starts: Indices, indices: Any) -> tuple[Any, Any]:
    """The run of each index, and its offset there. Empty runs are passed over."""
    runs = np.searchsorted(starts, indices, side="right") - 1
    return runs, indices - starts[runs]


def even_size(starts: Indices) -> int | None:
    """The size of the runs, if all have one but perhaps for a shorter last."""
    sizes = np.diff(starts)
    return int(sizes[0]) if (sizes[:-1] == sizes[0]).all() and sizes[-1] <= sizes[0] else None
