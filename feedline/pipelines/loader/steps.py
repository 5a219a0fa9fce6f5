"""Which positions a rank reads at each step of a pass. Pure arithmetic."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline.core import limits
from feedline.core.batch import Array, Indices
from feedline.core.errors import UsageError
from feedline.core.runtime.locks import cached_property
from feedline.kernels.jit import brief_kernel


class Rows(NamedTuple):
    """What one rank reads in some steps."""

    positions: Indices
    #: False on filler.
    valid: Array
    #: The number of rows in each step.
    sizes: list[int]
    #: The batch size. None if each step is a whole batch of the pipeline's own.
    batch_size: int | None

    @property
    def spans(self) -> list[slice]:
        ends = [*itertools.accumulate(self.sizes)]
        return [*map(slice, [0, *ends], ends)]


class Step(NamedTuple):
    """One step of all ranks."""

    #: Without filler.
    samples: int
    is_last: bool
    #: If they have whole batches, each rank's rows, and how many of those are no filler.
    whole: list[tuple[int, int]] | None = None

    def rows_of(self, rank: int, ranks: int) -> tuple[int, int]:
        """A rank's rows, and how many of those are no filler."""
        if self.whole:
            return self.whole[rank]
        dealt = len(range(rank, self.samples, ranks))
        return max(dealt, 1), dealt


@dataclass(frozen=True)
class Steps:
    """A pass over the positions from ``start`` to ``stop``, of an epoch that began at ``first``."""

    first: int
    start: int
    stop: int
    rank: int
    world_size: int
    batch_size: int
    tail: str
    #: Whether a last step with too few samples for all ranks may take some from the one before.
    may_borrow: bool = True

    def __post_init__(self) -> None:
        if self.start + self.width > limits.POSITION:
            raise UsageError(
                f"this pass starts at position {self.start:,}, and the limit is "
                f"{limits.POSITION:,}. Give set_epoch() a lower number."
            )

    @cached_property
    def _last(self) -> int:
        return len(self) - 1

    @cached_property
    def width(self) -> int:
        return self.world_size * self.batch_size

    @property
    def full(self) -> int:
        """The number of steps in which every rank has a full batch."""
        return (self.stop - self.start) // self.width

    def __len__(self) -> int:
        return self.full + (self.tail != "drop" and (self.stop - self.start) % self.width > 0)

    @cached_property
    def borrows(self) -> bool:
        can = self.may_borrow and self.tail == "keep" and self.full > 0 and self.batch_size > 1
        return can and 0 < (self.stop - self.start) % self.width < self.world_size

    @property
    def filler(self) -> int:
        """The number of filler rows in the last step, over all ranks."""
        left = (self.stop - self.start) % self.width
        if not left or self.tail == "drop" or self.borrows:
            return 0
        return max((self.width if self.tail == "pad" else self.world_size) - left, 0)

    def position_after(self, step: int) -> int:
        if step == self._last:
            return self.stop
        if self.borrows and step == self._last - 1:
            return self.stop - self.world_size
        return self.start + (step + 1) * self.width

    def position_at(self, step: int) -> int:
        return self.position_after(step - 1) if step else self.start

    def step(self, step: int) -> Step:
        samples = min(self.position_after(step) - self.position_at(step), self.width)
        return Step(samples, step == self._last)

    def most_together(self, step: int) -> int:
        """Of steps that are read together, only the last may be short."""
        return max(self._last - self.borrows + 1 - step, 1)

    def positions(self, step: int, count: int, every: int = 1) -> Indices:
        """One in ``every`` of this rank's positions in ``count`` steps, without filler."""
        begin = self.start + step * self.width + self.rank
        return np.arange(begin, min(begin + count * self.width, self.stop), every * self.world_size)

    def rows(self, step: int, count: int) -> Rows:
        positions, valid = self._rows(step, count)
        size = self.batch_size
        return Rows(
            positions, valid, [size] * (count - 1) + [len(valid) - size * (count - 1)], size
        )

    def _rows(self, step: int, count: int) -> tuple[Indices, Array]:
        begin, rows = self.position_at(step) + self.rank, count * self.batch_size
        stop = min(self.position_after(step + count - 1), begin + rows * self.world_size)
        positions, valid = _strided(begin, self.world_size, rows, stop)
        if step + count <= self.full - self.borrows:
            return positions, valid
        if self.tail == "keep":
            rows = max(int(valid.sum()), (count - 1) * self.batch_size + 1)
            positions, valid = positions[:rows], valid[:rows]
        # Filler repeats this rank's previous step, whose blocks it has at hand.
        earlier = positions[~valid] - self.width
        wrapped = self.first + (positions[~valid] - self.first) % (self.stop - self.first)
        positions[~valid] = np.where(earlier >= self.first, earlier, wrapped)
        return positions, valid


@brief_kernel
def _strided(begin: int, stride: int, count: int, stop: int) -> tuple[Indices, Array]:
    positions, valid = np.empty(count, np.int64), np.empty(count, np.bool_)
    for row in range(count):
        positions[row] = begin + row * stride
        valid[row] = positions[row] < stop
    return positions, valid
