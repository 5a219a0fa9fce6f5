"""Orders that do their job only if a loader's steps fall on their runs: buckets and tracks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feedline.core import limits
from feedline.core.batch import Array, Indices
from feedline.core.checking import field_name, whole_number
from feedline.core.digest import call_text, derive_key, digest
from feedline.core.errors import UsageError, warn
from feedline.core.runtime.locks import cached_property
from feedline.kernels.origins import LOT, SCATTERED
from feedline.pipelines.nodes.combine.mix import lanes_of
from feedline.pipelines.ordering.epochs import RecentPlans
from feedline.pipelines.ordering.permutation import shuffled
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, NodeTraits, Order, StepShape, Wrapper
from feedline.pipelines.plan.origins import origins
from feedline.pipelines.plan.scanning import Measure, probed_positions
from feedline.pipelines.plan.tree import first_in_order, running, scattered_by, unshuffled

_PROBED_POSITIONS = 1024
_PROBED_ORIGINS = 8


def step_shape(node: Node) -> StepShape | None:
    return next((step for each in running(node) if (step := each.traits.step)), None)


def check_steps(node: Node, step_width: int, crosses_epochs: bool) -> None:
    """Buckets that are out of step only cost padding, but tracks would be wrong."""
    if (shape := step_shape(node)) is None:
        return
    if not _keeps_steps(node, step_width):
        fault = "a later stage moves its rows. Put it after all that orders or chooses samples"
    elif shape.width % step_width if shape.is_divisible else shape.width != step_width:
        fault = f"a step has {step_width:,} rows over all ranks. Give it batch_size × world_size"
    elif crosses_epochs and node.size % step_width:
        fault = (
            f"steps= runs on across epochs, whose {node.size:,} rows are no whole number of steps. "
            f"Add take({node.size // step_width * step_width}), or leave out steps="
        )
    else:
        return
    if not shape.is_divisible:
        raise UsageError(f"{shape.purpose}, but {fault}.")
    warn(f"{shape.purpose}, but {fault}.")


def _keeps_steps(node: Node, step_width: int) -> bool:
    """Whether the first positions reach the shaped node as they are."""
    positions = np.arange(min(node.size, max(step_width, _PROBED_POSITIONS)))
    while node.parents and not node.traits.step:
        route = node.route(positions)[0]
        node, positions = route.parent, route.positions
        if not (np.array_equal(route.rows, positions) and positions[-1] == len(positions) - 1):
            return False
    return True


@dataclass(frozen=True, eq=False)
class Bucket(Wrapper):
    #: The positions of one run, over all ranks.
    width: int
    by: Measure
    #: The values by ``fixed_index``, if the parent's order is not drawn.
    table: Array | None
    pool_size: int
    lanes: int
    key: int

    @cached_property
    def traits(self) -> NodeTraits:
        purpose = f"bucket() gives each run of {self.width:,} rows like lengths"
        step = StepShape(self.width, True, purpose)
        judges = self.table is None and self.parent.varies(self.by.field)
        return NodeTraits(Order.DRAWN, "bucket()", forwards=True, judges=judges, step=step)

    @property
    def stamp(self) -> str:
        """Without a table, the first pool stands for all."""
        return digest(self._pools.get(0, self._pool) if self.table is None else self.table)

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
            values = self.by.numbers_for("bucket()", self.parent, full)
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


def bucket(base: Built[Node], by: str, size: int, pool: int, seed: int | None) -> Built[Node]:
    node, field = base.node, field_name("the by of bucket()", by)
    width = whole_number("the size of bucket()", size, most=limits.COUNT)
    runs = whole_number("the pool of bucket()", pool, most=limits.COUNT)
    lineage, key = base.lineage.keyed("bucket", seed)
    sort_key = Measure.as_number(node, field)
    table = fixed_table(node, sort_key.field, functools.partial(sort_key.numbers_for, "bucket()"))
    if table is not None and len(table) > width and table.min() == table.max():
        warn(
            f"bucket() has nothing to sort by: field {field!r} has the "
            f"{'length' if sort_key.is_length else 'value'} {table[0]} in every sample. Put "
            "bucket() before pad, or add a field with each sample's size and name that."
        )
    lanes = lanes_of([node])
    buckets = Bucket(node, width, sort_key, table, width * runs, 1 if width % lanes else lanes, key)
    call = call_text("bucket", field, size=width, pool=runs, seed=lineage.seed)
    return base.then(buckets, lineage.then_ordering(call, values=buckets.stamp))


def fixed_table(node: Node, field: str, values_of: Callable[..., Array]) -> Array | None:
    """The values by ``fixed_index``. None if the samples are drawn, or their values are random."""
    if first_in_order(node, Order.DRAWN):
        return None
    fixed = unshuffled(node)
    if fixed.varies(field):
        probed = probed_positions(fixed)
        if not np.array_equal(values_of(fixed, probed), values_of(fixed, fixed.size + probed)):
            return None
    return values_of(fixed)


@dataclass(frozen=True, eq=False)
class Tracks(Wrapper):
    """Several runs of consecutive samples, read side by side."""

    width: int

    @cached_property
    def traits(self) -> NodeTraits:
        purpose = f"tracks({self.width}) lets each row continue the same row of the step before"
        return NodeTraits(forwards=True, step=StepShape(self.width, False, purpose))

    def locate(self, positions: Indices) -> Indices:
        indices = positions % self.size
        steps, tracks = np.divmod(indices, self.width)
        # The first tracks have one more sample, so only the last step can be short.
        shortest, longer = divmod(self.size, self.width)
        return positions - indices + tracks * shortest + np.minimum(tracks, longer) + steps


def tracks(base: Built[Node], n: int) -> Built[Node]:
    count = whole_number("the n of tracks()", n, most=limits.COUNT)
    if cause := scattered_by(base.node):
        raise UsageError(
            f"tracks() follows {cause}, after which no sample continues the one before. Leave that "
            "out. For documents in a new order each epoch, use pack(whole=False) and then tracks()."
        )
    probed = np.linspace(0, base.node.size - 1, _PROBED_ORIGINS).astype(np.int64)
    if (origins(base.node, probed)[:, LOT] & SCATTERED).any():
        raise UsageError(
            "tracks() follows a split() at random, or shards in a random order, so its samples do "
            "not continue each other. Give split() contiguous=True, and write without shuffling."
        )
    return base.then(Tracks(base.node, count), base.lineage.then_ordering(f"tracks({count})"))
