"""Batches of like samples. Each is made of consecutive members of one *band* of values.

The bands follow from the values alone, whatever their order. So while an epoch has the same
samples, it has as many batches, of the same sizes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.runs import locate_in_runs, run_starts
from feedline.kernels.jit import kernel
from feedline.kernels.random import row_keys

#: How far the lengths of a band lie below its longest, at most, if there are enough of them.
_SPREAD = 0.04
#: With one batch in a band, its samples would be together in every epoch.
_LEAST_BATCHES = 2


@dataclass(frozen=True)
class Bands:
    """In ascending order of their values."""

    #: The greatest value of each. The next band may have some samples of that value too.
    greatest: Array
    #: How many samples of just that value each has.
    ties: Indices
    sizes: Indices
    #: Of a full batch.
    rows: Indices

    @classmethod
    def within_budget(cls, lengths: Array, budget: float) -> Self:
        """From the longest down, so that all but the lowest band have only full batches."""
        ascending = lengths.astype(np.float64)
        ascending.sort()
        empty = int(ascending.searchsorted(0.0, "right"))
        shortest = ascending[empty] if empty < len(ascending) else budget / empty
        found, stop = [], len(ascending)
        while stop:
            longest = ascending[stop - 1]
            rows = int(min(budget // max(longest, shortest), stop))
            near = stop - int(ascending.searchsorted(longest * (1 - _SPREAD)))
            size = min(max(-(-near // rows), _LEAST_BATCHES) * rows, stop)
            ties = min(stop - int(ascending.searchsorted(longest)), size)
            found.append((longest, ties, size, rows))
            stop -= size
        return cls(*map(np.array, zip(*reversed(found), strict=True)))

    @classmethod
    def of_classes(cls, codes: Array, rows: int) -> Self:
        values, sizes = np.unique(codes, return_counts=True)
        return cls(values.astype(np.float64), sizes, sizes, np.full(len(sizes), rows))

    def batches(self, values: Iterable[Array], key: int) -> "Batches":
        """``values`` are an epoch's, in its order, a piece at a time."""
        starts = run_starts(self.sizes)
        members, done = np.empty(starts[-1], np.int32), 0
        filled, ties = starts[:-1].copy(), self.ties.copy()
        for piece in values:
            _deal(piece.astype(np.float64), done, self.greatest, ties, filled, members)
            done += len(piece)
        counts = -(-self.sizes // self.rows)
        bands, numbers = locate_in_runs(run_starts(counts), np.arange(counts.sum()))
        firsts = starts[bands] + numbers * self.rows[bands]
        sizes = np.minimum(self.rows[bands], starts[bands + 1] - firsts)
        # A batch comes where a random one of its samples came. By the first, all bands would
        # begin an epoch together.
        chosen = (row_keys(key, firsts) % sizes.astype(np.uint64)).astype(np.int64)
        order = np.argsort(members[firsts + chosen])
        return Batches(members, firsts[order], run_starts(sizes[order]))


@dataclass(frozen=True)
class Batches:
    """One epoch's bijection."""

    #: The parent's indices, band by band.
    members: Array
    #: Where each batch starts among the members, and in the epoch.
    firsts: Indices
    cuts: Indices

    @property
    def nbytes(self) -> int:
        return self.members.nbytes + self.firsts.nbytes + self.cuts.nbytes

    def __call__(self, indices: Indices) -> Indices:
        batches, rows = locate_in_runs(self.cuts, indices)
        return np.asarray(self.members[self.firsts[batches] + rows], np.int64)


@kernel
def _deal(
    values: Array, first: int, greatest: Array, ties: Indices, filled: Indices, members: Array
) -> None:
    for row in range(len(values)):
        band = np.searchsorted(greatest, values[row])
        while values[row] == greatest[band] and not ties[band]:
            band += 1
        ties[band] -= values[row] == greatest[band]
        members[filled[band]] = first + row
        filled[band] += 1
