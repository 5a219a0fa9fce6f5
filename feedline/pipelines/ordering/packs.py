"""Which pieces of which documents make up each packed row. Only their lengths are needed.

Documents share rows only within a *group*, a run of neighbouring blocks, so that a row is cheap to
read. The number of rows is the same in every epoch, and the documents in them are not.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.runs import run_starts

# Each group wastes half a row on average, and one with few documents has few ways to mix them.
_LEAST_ROWS = 1024
# Planning takes memory for one group at a time.
_MOST_DOCUMENTS = 2**18


class Pieces(NamedTuple):
    """``sizes[i]`` tokens of ``documents[i]``, from ``starts[i]``, come next in ``rows[i]``."""

    rows: Indices
    documents: Indices
    starts: Indices
    sizes: Indices


@dataclass(frozen=True)
class Documents:
    lengths: Array
    #: The first document of each group, and then the number of documents.
    group_starts: Indices

    @classmethod
    def grouped(cls, lengths: Indices, blocks: Indices, row_length: int) -> "Documents":
        cuts = [0]
        tokens = 0
        for start, stop in _spans(blocks):
            tokens += int(lengths[start:stop].sum())
            if tokens >= _LEAST_ROWS * row_length or stop - cuts[-1] >= _MOST_DOCUMENTS:
                cuts.append(stop)
                tokens = 0
        if cuts[-1] < len(lengths):
            cuts.append(len(lengths))
        return cls(lengths.astype(np.int32), np.array(cuts))

    @property
    def groups(self) -> list[slice]:
        return [*map(slice, self.group_starts[:-1].tolist(), self.group_starts[1:].tolist())]


def _spans(blocks: Indices) -> list[tuple[int, int]]:
    """The blocks, with the longest ones cut."""
    starts = run_starts(blocks).tolist()
    return [
        (first, min(first + _MOST_DOCUMENTS, stop))
        for start, stop in itertools.pairwise(starts)
        for first in range(start, stop, _MOST_DOCUMENTS)
    ]


class Packs(Protocol):
    @property
    def row_starts(self) -> Indices:
        """The first row of each group, and then the number of rows."""

    def pieces(self, rows: Indices, key: int) -> Pieces:
        """Those of some rows in the epoch that has this key. They count ``rows`` from 0."""
