"""Runs of positions whose samples are alike in length."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import NUMBERS, Array, Indices, promoted
from feedline.core.digest import derive_key, digest
from feedline.core.errors import UsageError, warn
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.combine.mix import lanes_of
from feedline.pipelines.nodes.sequence.step_shaped import StepShaped
from feedline.pipelines.ordering.epochs import RecentPlans
from feedline.pipelines.ordering.permutation import shuffled
from feedline.pipelines.plan.node import Node, NotFixedError
from feedline.pipelines.plan.scanning import probed_positions, read_field


@dataclass(frozen=True)
class SortKey:
    field: str
    is_length: bool

    def of(self, node: Node, positions: Indices | None = None) -> Array:
        if self.is_length:
            return node.lengths(self.field, positions)
        column = promoted(node.column(self.field, positions))
        if not isinstance(column, np.ndarray) or column.ndim > 1 or column.dtype.kind not in "biuf":
            raise UsageError(
                f"bucket() needs a sequence or one number a sample in field {self.field!r}"
            )
        return column


@dataclass(frozen=True, eq=False)
class Bucket(StepShaped):
    by: SortKey
    #: The values in the order of ``parent.unshuffled()``, if there is one.
    table: Array | None
    pool_size: int
    lanes: int
    key: int

    @property
    def purpose(self) -> str:
        return f"bucket() gives each run of {self.width:,} rows like lengths"

    @property
    def stamp(self) -> str:
        """Without a table, the first pool stands for all."""
        return digest(self._pools.get(0, self._pool) if self.table is None else self.table)

    @property
    def sorts_by_random_values(self) -> bool:
        return self.table is None and self.parent.varies(self.by.field)

    def suits(self, step_width: int) -> bool:
        return self.width % step_width == 0

    @cached_property
    def _pools(self) -> RecentPlans[Indices]:
        return RecentPlans()

    @property
    def _last_start(self) -> int:
        """The last pool takes what is left over, which alone would be too few to sort well."""
        return max(self.size // self.pool_size - 1, 0) * self.pool_size

    def locate(self, positions: Indices) -> Indices:
        within = positions % self.size
        starts = positions - within + np.minimum(within - within % self.pool_size, self._last_start)
        out = np.empty_like(positions)
        for start in np.unique(starts).tolist():
            rows = starts == start
            out[rows] = self._pools.get(start, self._pool)[positions[rows] - start]
        return out

    def _pool(self, start: int) -> Indices:
        """An epoch's short last run is not sorted, or tail="drop" would always drop the longest."""
        is_last = start % self.size == self._last_start
        pool = start + np.arange(self.size - self._last_start if is_last else self.pool_size)
        if not (count := len(pool) // self.width):
            return pool
        full = pool[: count * self.width]
        if self.table is None:
            values = self.by.of(self.parent, full)
        else:
            values = self.table[self.parent.fixed_index(full)]
        # Each sample keeps its lane, and so stays with the ranks that have its block.
        order = np.argsort(values.reshape(-1, self.lanes), axis=0, kind="stable")
        runs = np.take_along_axis(full.reshape(-1, self.lanes), order, 0).reshape(count, -1)
        full[:] = runs[
            shuffled(np.arange(count), count, np.uint64(derive_key(self.key, start)))
        ].flat
        return pool

    def parent_stops(self, stop: int) -> list[int]:
        within = stop % self.size
        if within > self._last_start:
            return [stop - within + self.size]
        return [stop + -within % self.pool_size]

    def unshuffled(self) -> Node:
        raise NotFixedError("bucket()")


def bucket(node: Node, field: str, width: int, pool: int, key: int) -> Bucket:
    first = read_field(node, field, np.arange(1))[0].get(field)
    by = SortKey(field, is_length=first is not None and not isinstance(first[0], NUMBERS))
    table = _table(node, by)
    if table is not None and len(table) > width and table.min() == table.max():
        warn(
            f"bucket() has nothing to sort by: field {field!r} has the "
            f"{'length' if by.is_length else 'value'} {table[0]} in every sample. Put bucket() "
            "before pad, or add a field with each sample's size and name that."
        )
    lanes = lanes_of([node])
    return Bucket(node, width, by, table, width * pool, 1 if width % lanes else lanes, key)


def _table(node: Node, by: SortKey) -> Array | None:
    """None if each pool must be looked at: its samples are drawn, or their values are random."""
    try:
        fixed = node.unshuffled()
    except NotFixedError:
        return None
    if fixed.varies(by.field):
        probed = probed_positions(fixed)
        if not np.array_equal(by.of(fixed, probed), by.of(fixed, fixed.size + probed)):
            return None
    return by.of(fixed)
