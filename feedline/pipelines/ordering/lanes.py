"""A mix in which every lane of a windowed order keeps to its own blocks.

An epoch has the very draws that ``schedule`` gives it, in another order. Each part's draws are cut
into rows of one draw a lane, and each lane interleaves the parts' rows by itself. What is left over
of the parts makes rows too, which is all that a lane reads of other lanes' blocks.
"""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.digest import derive_key
from feedline.core.runs import locate_in_runs, run_starts
from feedline.kernels.jit import U64, u64
from feedline.pipelines.ordering.schedule import draws_before, forks, schedule


@dataclass(frozen=True)
class LanedEpoch:
    lanes: int
    key: U64
    #: Each part's first draw of the epoch, and its number of whole rows.
    firsts: Indices
    rows: Indices
    #: Where each part starts among the leftovers.
    leftovers: Indices
    #: The parts that have rows, with -1 for the leftovers; the rows of each, and their forks.
    drawn: Indices
    drawn_rows: Indices
    forks: Array

    @classmethod
    def plan(cls, shares: Array, size: int, lanes: int, key: int, epoch: int) -> "LanedEpoch":
        firsts = draws_before(epoch * size, shares)
        rows, left = np.divmod(draws_before((epoch + 1) * size, shares) - firsts, lanes)
        every = np.append(rows, left.sum() // lanes)
        drawn = np.flatnonzero(every)
        tables = np.where(drawn < len(rows), drawn, -1), every[drawn], forks(every[drawn])
        return cls(lanes, u64(derive_key(key, epoch)), firsts, rows, run_starts(left), *tables)

    def choose(self, indices: Indices) -> tuple[Indices, Indices]:
        """For each index in the epoch, its part and its position there."""
        steps, lanes = np.divmod(indices, self.lanes)
        length = int(self.drawn_rows.sum())
        is_in_row = steps < length
        # Each lane is an epoch of the schedule, and so has an order of its own.
        turns = lanes * length + np.where(is_in_row, steps, 0)
        picks, counters = schedule(turns, length, self.forks, self.key)
        draws = (counters - lanes * self.drawn_rows[picks]) * self.lanes + lanes
        parts = np.where(is_in_row, self.drawn[picks], -1)
        # The last, short row ends the leftovers.
        draws[~is_in_row] = self.leftovers[-1] // self.lanes * self.lanes + lanes[~is_in_row]
        is_left = parts < 0
        parts[is_left], offsets = locate_in_runs(self.leftovers, draws[is_left])
        draws[is_left] = self.rows[parts[is_left]] * self.lanes + offsets
        return parts, np.add(self.firsts[parts], draws)
