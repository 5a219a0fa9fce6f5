"""One row into several samples."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.request import PLAIN, Request
from feedline.contract.stage_adapter import copy_if_mutable
from feedline.contract.values.functions import PART
from feedline.contract.values.mapped import Mapped
from feedline.core.batch import ORIGIN, Array, Batch, Column, Indices, take
from feedline.core.checking import whole_number
from feedline.core.digest import digest
from feedline.core.errors import UsageError, in_rows
from feedline.core.nested import map_leaves
from feedline.core.runs import locate_in_runs, run_starts
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.select.length import MOST_BLOCKS
from feedline.pipelines.nodes.select.where import guarded
from feedline.pipelines.nodes.sequence.steps import fixed_table
from feedline.pipelines.ordering.epochs import RecentPlans
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import LONGEST_EPOCH, Node, NodeTraits, Wrapper
from feedline.pipelines.plan.origins import origins
from feedline.pipelines.plan.scanning import Measure
from feedline.pipelines.plan.tree import code_of, fixed_order

_CALL = "expand()"


@dataclass(frozen=True, eq=False)
class Expansion(Wrapper):
    """Each row several times running. The stage that follows makes a sample of each."""

    #: One for all rows, or one for each by its ``fixed_index``.
    counts: int | Indices
    #: The field that they were taken from.
    by: Measure | None

    @cached_property
    def traits(self) -> NodeTraits:
        return NodeTraits(remade=self._remade)

    @cached_property
    def size(self) -> int:
        counts = self.counts
        return counts * self.parent.size if isinstance(counts, int) else int(counts.sum())

    @cached_property
    def _starts(self) -> RecentPlans[Indices]:
        return RecentPlans()

    @cached_property
    def _is_in_order(self) -> bool:
        return self.parent.is_fixed

    def _starts_in(self, epoch: int) -> Indices:
        """Where the parts of each row start. Epoch -1 is the order without shuffles."""
        assert not isinstance(self.counts, int)
        if epoch < 0:
            return run_starts(self.counts)
        rows = epoch * self.parent.size + np.arange(self.parent.size)
        return run_starts(self.counts[self.parent.fixed_index(rows)])

    def _located(self, positions: Indices) -> tuple[Indices, Indices]:
        """The parent's position of each, and its part."""
        if isinstance(self.counts, int):
            return np.divmod(positions, self.counts)
        epochs, indices = np.divmod(positions, self.size)
        orders = np.full_like(epochs, -1) if self._is_in_order else epochs
        rows, parts = np.empty_like(positions), np.empty_like(positions)
        for order in np.unique(orders).tolist():
            own, starts = orders == order, self._starts.get(order, self._starts_in)
            rows[own], parts[own] = locate_in_runs(starts, indices[own])
        return self.epoch_starts(epochs) + rows, parts

    def locate(self, positions: Indices) -> Indices:
        return self._located(positions)[0]

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        located, parts = self._located(positions)
        rows, firsts, places = np.unique(located, return_index=True, return_inverse=True)
        with in_rows(firsts):
            read = self.parent.read(rows, request)
        batch = {
            name: (_shared if name in request.mapped and name != ORIGIN else _own)(column, places)
            for name, column in read.items()
        }
        return batch | {PART: parts} if PART in request.fields else batch

    @property
    def blocks(self) -> Indices:
        """Without blocks of rows, the parts of one row are what is cheap to read together."""
        rows = self.parent.blocks
        if len(rows) == 1 and self._is_in_order and self.parent.size <= MOST_BLOCKS:
            rows = np.ones(self.parent.size, np.int64)
        if isinstance(self.counts, int):
            return rows * self.counts
        if not self._is_in_order:
            return np.array([self.size])
        sizes = np.diff(self._starts.get(-1, self._starts_in)[run_starts(rows)])
        return sizes[sizes > 0]

    def fixed_index(self, positions: Indices) -> Indices:
        rows, parts = self._located(positions)
        rows = self.parent.fixed_index(rows)
        if isinstance(self.counts, int):
            return rows * self.counts + parts
        return self._starts.get(-1, self._starts_in)[rows] + parts

    def restrict(self, keep: Array) -> Node:
        raise UsageError("where() follows shuffle() and then expand(). Put shuffle() after both.")

    def _remade(self, parent: Node) -> Node:
        if self.by:
            counts = self.by.numbers_for(_CALL, parent)
            return Expansion(parent, _checked(counts, parent.size), self.by)
        if not (isinstance(self.counts, int) or _has_same_rows(parent, self.parent)):
            raise UsageError(
                "statistics come from the training part, and the counts that expand() was given "
                "are for other rows. Give it the name of a field with the counts, or give the "
                "figures, as in apply('normalize', **train.meta['normalize'])."
            )
        return dataclasses.replace(self, parent=parent)


def _has_same_rows(one: Node, other: Node) -> bool:
    rows = np.arange(one.size)
    return one.size == other.size and np.array_equal(origins(one, rows), origins(other, rows))


def _own(column: Column, rows: Indices) -> Column:
    taken = take(column, rows)
    return map_leaves(copy_if_mutable, taken) if isinstance(taken, list) else taken


def _shared(column: Any, rows: Indices) -> Column:
    """The rows of a large array, without a copy for each of its parts."""
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return _own(column, rows)
    return [map_leaves(_read_only, column[row]) for row in rows.tolist()]


def _read_only(value: Any) -> Any:
    if not isinstance(value, np.ndarray | Mapped):
        return copy_if_mutable(value)
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def expand(base: Built[Node], counts: Any, staged: Callable[..., Built[Node]]) -> Built[Node]:
    """``staged`` adds the user's function."""
    node, by = base.node, None
    if code_of(node).follows_batch:
        raise UsageError("expand() follows a pad whose length follows the batch. Put pad last.")
    if isinstance(counts, str):
        by = Measure.as_number(fixed := fixed_order(node, _CALL), counts)
        if by.field == counts and isinstance(fixed.column(counts, np.arange(1))[0], str | bytes):
            raise UsageError(f"field {counts!r} holds text, and expand() needs counts or lists.")
        table = fixed_table(fixed, by.field, functools.partial(by.numbers_for, _CALL))
        if table is None:
            raise UsageError(
                f"a random stage changes the counts in field {counts!r}, so epochs would differ in "
                "length. Put that stage after expand()."
            )
        counts = _checked(table, node.size)
        node = guarded(node, by.field, table, _CALL, by.is_length)
    elif isinstance(counts, list | tuple | range) or np.ndim(counts):
        if fixed_order(node, _CALL) is not node:
            raise UsageError(
                "expand() follows shuffle(), so it is unclear which rows its counts mean. Name a "
                "field that holds them, or put shuffle() after expand()."
            )
        counts = _checked(np.asarray(counts), node.size)
    else:
        counts = whole_number("the counts of expand()", counts, most=LONGEST_EPOCH)
    stamp = str(counts) if isinstance(counts, int) else digest(counts)
    # The stage adds the call to the text.
    lineage = dataclasses.replace(
        base.lineage.then_ordering(_CALL, counts=stamp), text=base.lineage.text
    )
    return staged(Built(Expansion(node, counts, by), lineage, base.facts))


def _checked(counts: Array, size: int) -> Indices:
    if counts.shape != (size,):
        raise UsageError(
            f"expand() needs a count for each of its {size:,} rows, and got the shape "
            f"{counts.shape}."
        )
    if counts.dtype.kind not in "biuf":
        raise UsageError(f"the counts of expand() must be whole numbers, not {counts.dtype}")
    with np.errstate(invalid="ignore"):
        is_sound = (counts >= 0) & (counts % 1 == 0)
    if not is_sound.all():
        row = int(is_sound.argmin())
        raise UsageError(
            f"row {row:,} has the count {counts[row]}, and expand() takes whole numbers from 0 on. "
            "Round the counts, and give 0 to a row that is too short."
        )
    if not 0 < (total := counts.sum(dtype=float)) <= LONGEST_EPOCH:
        raise UsageError(
            f"the counts of expand() add up to {total:,.0f}, and an epoch has from 1 to "
            f"{LONGEST_EPOCH:,} samples."
        )
    return counts.astype(np.int64)
