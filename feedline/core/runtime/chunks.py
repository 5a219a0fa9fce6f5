"""Deciding how many rows to work on at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

_GROWTH = 4


@dataclass
class ChunkSizer:
    """Starts small, and moves to the longest chunk that keeps within its limits.

    Long chunks hide Python's share of the work, and short ones bound memory and delay. Lengths
    follow the clock only if ``learn`` is given times. Threads may share one sizer.
    """

    #: The length of the next chunk.
    rows: int
    most_rows: float = math.inf
    most_bytes: float = math.inf
    most_seconds: float = math.inf
    least_rows: int = 1

    def learn(self, rows: int, nbytes: float = 0, seconds: float = 0) -> None:
        """Note what a chunk cost. A cost of 0 is an unknown one."""
        fitting = min(
            self.most_bytes * rows / nbytes if nbytes else math.inf,
            self.most_seconds * rows / seconds if seconds else math.inf,
        )
        # A short last chunk's fixed costs say nothing against a longer one.
        if rows >= min(self.rows, fitting):
            longest = min(fitting, max(_GROWTH * rows, self.rows), self.most_rows)
            self.rows = max(self.least_rows, int(longest))

    def spans(self, start: int, stop: int) -> Iterator[slice]:
        """Consecutive spans, each of the length that is current when it is asked for."""
        while start < stop:
            end = min(start + self.rows, stop)
            yield slice(start, end)
            start = end
