"""A schedule whose weights change, while each part goes on where it was.

What comes before a change does not depend on it. That is what lets a running job take new weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.digest import derive_key
from feedline.pipelines.ordering.lanes import Laned
from feedline.pipelines.ordering.schedule import Schedule, ShortRuns
from feedline.pipelines.ordering.tiers import schedule_for
from feedline.pipelines.ordering.used import Used


class Phase(NamedTuple):
    start: int
    #: One for each part; 0 leaves it out for now.
    weights: Array
    lanes: int
    #: Whether it keeps the order of the first release, in which rare parts mix badly.
    is_released: bool = False

    def schedule(self, size: int, key: int) -> Schedule:
        weights = self.weights[self.weights > 0]
        if self.is_released:
            return ShortRuns(weights, size, key)
        if 1 < self.lanes <= size:
            return Laned(weights, size, key, self.lanes)
        return schedule_for(weights, size, key)


class _Piece(NamedTuple):
    start: int
    schedule: Schedule
    drawn: Indices
    earlier: Used

    def used_before(self, position: int) -> Used:
        return self.earlier.then(self.drawn, self.schedule.used_before(position - self.start))


class Phases:
    def __init__(self, phases: Sequence[Phase], size: int, key: int) -> None:
        self._pieces: list[_Piece] = []
        used = Used(np.zeros(len(phases[0].weights), np.int64), {})
        for phase, stop in zip(phases, [*(each.start for each in phases[1:]), None], strict=True):
            # The rest of a begun epoch is a piece of its own, so that later ones have exact shares.
            next_epoch = phase.start - phase.start % -size
            for start in sorted({phase.start, next_epoch}):
                if stop is not None and start >= stop:
                    break
                used = self._pieces[-1].used_before(start) if self._pieces else used
                piece_key = derive_key(key, "from", start) if start else key
                schedule = phase.schedule(size - start % size, piece_key)
                self._pieces.append(_Piece(start, schedule, np.flatnonzero(phase.weights), used))
        self._starts = np.array([piece.start for piece in self._pieces])

    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        numbers = np.searchsorted(self._starts, positions, "right") - 1
        parts, draws = np.empty_like(positions), np.empty_like(positions)
        for number in np.unique(numbers).tolist():
            rows, piece = numbers == number, self._pieces[number]
            picks, counters = piece.schedule.choose(positions[rows] - piece.start)
            parts[rows] = piece.drawn[picks]
            draws[rows] = piece.earlier.unused(parts[rows], counters)
        return parts, draws

    def used_before(self, position: int) -> Used:
        number = int(np.searchsorted(self._starts, position, "right")) - 1
        return self._pieces[number].used_before(position)
