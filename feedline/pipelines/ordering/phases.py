"""The schedule of a mix: its lanes, and weights that change while each part goes on.

What comes before a change does not depend on it. That is what lets a running job take new weights.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.digest import derive_key
from feedline.core.runs import locate_in_runs, run_starts
from feedline.kernels.jit import u64
from feedline.pipelines.ordering.permutation import shuffled
from feedline.pipelines.ordering.schedule import Schedule, Used, schedule_for

_KEPT_EPOCHS = 256


class _Laned:
    """For windowed parts: position p reads the same lane of each as position p + lanes.

    So every lane keeps to its own blocks. An epoch has the very draws that a plain schedule gives
    it, in another order. Each part's draws are cut into rows of one draw a lane, and each lane
    interleaves the parts' rows by itself. What is left over of the parts makes rows too, which is
    all that a lane reads of other lanes' blocks.
    """

    def __init__(self, weights: Array, size: int, key: int, lanes: int) -> None:
        plain = schedule_for(weights, size, key)

        def plan(epoch: int) -> _Epoch:
            firsts, stops = (plain.used_before(n * size).firsts for n in (epoch, epoch + 1))
            return _Epoch(firsts, stops, lanes, derive_key(key, epoch))

        self._size, self._plan = size, functools.lru_cache(_KEPT_EPOCHS)(plan)

    def choose(self, positions: Indices) -> tuple[Indices, Indices]:
        epochs, indices = np.divmod(positions, self._size)
        parts, draws = np.empty_like(positions), np.empty_like(positions)
        for epoch in np.unique(epochs).tolist():
            rows = epochs == epoch
            parts[rows], draws[rows] = self._plan(epoch).choose(indices[rows])
        return parts, draws

    def used_before(self, position: int) -> Used:
        epoch, index = divmod(position, self._size)
        return self._plan(epoch).used_before(index)


class _Epoch:
    def __init__(self, firsts: Indices, stops: Indices, lanes: int, key: int) -> None:
        self._firsts, self._lanes, self._key = firsts, lanes, key
        #: Each part's number of whole rows, and where it starts among the leftovers.
        self._rows, left = np.divmod(stops - firsts, lanes)
        self._leftovers = run_starts(left)
        every = np.append(self._rows, left.sum() // lanes)
        drawn = np.flatnonzero(every)
        #: The parts that have rows, with -1 for the leftovers, and the rows of each.
        self._drawn, self._drawn_rows = np.where(drawn < len(left), drawn, -1), every[drawn]
        self._length = int(every.sum())
        # Each lane is an epoch of this schedule, and so has an order of its own.
        self._schedule = schedule_for(every[drawn], self._length, key)

    def choose(self, indices: Indices) -> tuple[Indices, Indices]:
        steps, lanes = np.divmod(indices, self._lanes)
        is_in_row = steps < self._length
        picks, counters = self._schedule.choose(lanes * self._length + steps * is_in_row)
        parts = np.where(is_in_row, self._drawn[picks], -1)
        # The last, short row ends the leftovers.
        last_row = self._leftovers[-1] // self._lanes
        rows = np.where(is_in_row, counters - lanes * self._drawn_rows[picks], last_row)
        return self._placed(parts, rows * self._lanes + lanes)

    def _placed(self, parts: Indices, draws: Indices) -> tuple[Indices, Indices]:
        """From draws that count within the epoch, or within the leftovers."""
        if (is_left := parts < 0).any():
            # Or a part too rare for a row would always reach the same ranks.
            places = shuffled(draws[is_left], int(self._leftovers[-1]), u64(self._key))
            parts[is_left], offsets = locate_in_runs(self._leftovers, places)
            draws[is_left] = self._rows[parts[is_left]] * self._lanes + offsets
        return parts, np.add(self._firsts[parts], draws)

    def used_before(self, index: int) -> Used:
        lanes, length = range(self._lanes), self._length
        steps = [min(len(range(lane, index, self._lanes)), length) for lane in lanes]
        used = [self._schedule.used_before(lane * length + steps[lane]) for lane in lanes]
        done = np.array([used[lane].firsts - lane * self._drawn_rows for lane in lanes])
        is_part = self._drawn >= 0
        done_by_all = done.min(axis=0) * is_part
        firsts = self._firsts.copy()
        firsts[self._drawn[is_part]] += done_by_all[is_part] * self._lanes
        found = [self.choose(np.arange(length * self._lanes, index))]
        for lane in lanes:
            picks, counters = used[lane].pairs()
            ahead = done[lane] - done_by_all
            early, offsets = locate_in_runs(run_starts(ahead), np.arange(ahead.sum()))
            rows = np.append(
                counters - lane * self._drawn_rows[picks], done_by_all[early] + offsets
            )
            parts = self._drawn[np.append(picks, early)]
            found.append(self._placed(parts, rows * self._lanes + lane))
        return Used.of(firsts, *map(np.concatenate, zip(*found, strict=True)))


class Phase(NamedTuple):
    start: int
    #: One for each part; 0 leaves it out for now.
    weights: Array
    lanes: int

    def schedule(self, size: int, key: int) -> Schedule:
        weights = self.weights[self.weights > 0]
        if 1 < self.lanes <= size:
            return _Laned(weights, size, key, self.lanes)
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
