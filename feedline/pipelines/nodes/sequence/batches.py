"""Batches of varying size: planned within a budget, or of samples that share a value."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core import limits
from feedline.core.batch import NUMBERS, Array, Indices
from feedline.core.checking import field_name, whole_number
from feedline.core.digest import call_text, derive_key, digest
from feedline.core.errors import UsageError
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.draw.shuffle import Shuffle
from feedline.pipelines.nodes.select.split import value_codes
from feedline.pipelines.nodes.select.where import guarded
from feedline.pipelines.nodes.sequence.steps import fixed_table
from feedline.pipelines.ordering.bands import Bands, Batches
from feedline.pipelines.ordering.epochs import EpochOrders
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import (
    Batching,
    Node,
    NodeTraits,
    Order,
    Wrapper,
    check_table_fits,
)
from feedline.pipelines.plan.scanning import Measure, read_field
from feedline.pipelines.plan.tree import code_of, name_sample, unshuffled

_CALL = "batch()"
_DEALT_AT_ONCE = 2**18
_KEPT_BYTES = 64 * 2**20
_PROBED_SHAPES = 8


@dataclass(frozen=True)
class _Budget:
    by: Measure
    budget: float

    size = None

    def values(self, node: Node, positions: Indices | None = None) -> Array:
        lengths = self.by.numbers_for(_CALL, node, positions)
        if not (lengths.min() >= 0 and lengths.max() <= self.budget):
            raise self._refusal(node, positions, lengths)
        return lengths

    def bands(self, values: Array) -> Bands:
        return Bands.within_budget(values, self.budget)

    def _refusal(self, node: Node, positions: Indices | None, lengths: Array) -> UsageError:
        is_over = lengths > self.budget
        row = int(lengths.argmax() if is_over.any() else (lengths >= 0).argmin())
        sample = name_sample(node, row if positions is None else int(positions[row]))
        fault = f"{sample} has the length {lengths[row]:,g} in field {self.by.field!r}"
        if not lengths[row] > self.budget:
            return UsageError(f"{fault}, and batch() needs numbers from 0 on. Fix that sample.")
        return UsageError(
            f"{fault}, so no batch within budget={self.budget:,g} holds it. {is_over.sum():,} of "
            f"{len(lengths):,} samples are too long. Raise budget, cut them with expand(), or "
            "leave them out with where()."
        )


@dataclass(frozen=True)
class _Shared:
    by: Measure
    size: int

    def values(self, node: Node, positions: Indices | None = None) -> Array:
        """A number for each distinct value."""
        return value_codes(self.by.of(node, positions), self.by.field)

    def bands(self, values: Array) -> Bands:
        return Bands.of_classes(values, self.size)


@dataclass(frozen=True, eq=False)
class Batched(Wrapper):
    """Its parent's epoch, dealt into batches that keep roughly to that order."""

    rule: _Budget | _Shared
    #: The values by ``fixed_index`` and their bands, unless each epoch has others.
    fixed: tuple[Array, Bands] | None
    is_unshuffled: bool
    key: int

    @cached_property
    def traits(self) -> NodeTraits:
        is_steady = self.fixed is not None
        batching = Batching(
            _CALL, self._cuts, self.rule.size, is_steady, is_unshuffled=self.is_unshuffled
        )
        judges = not is_steady and self.parent.varies(self.rule.by.field)
        return NodeTraits(Order.DRAWN, _CALL, forwards=True, judges=judges, batching=batching)

    @cached_property
    def _orders(self) -> EpochOrders:
        return EpochOrders(self.size, _KEPT_BYTES)

    @property
    def stamp(self) -> str:
        """Without a table, the first epoch stands for all."""
        return digest(self.fixed[0] if self.fixed else self._batches(0).members)

    def locate(self, positions: Indices) -> Indices:
        return positions // self.size * self.size + self._orders.locate(positions, self._plan)

    def _cuts(self, epoch: int) -> Indices:
        return self._batches(epoch).cuts

    def _batches(self, epoch: int) -> Batches:
        batches: Batches = self._orders.plans.get(epoch, self._plan)
        return batches

    def _plan(self, epoch: int) -> Batches:
        first, key = epoch * self.size, derive_key(self.key, epoch)
        if self.fixed is None:
            values = self.rule.values(self.parent, first + np.arange(self.size))
            return self.rule.bands(values).batches([values], key)
        table, bands = self.fixed
        return bands.batches(self._looked_up(table, first), key)

    def _looked_up(self, table: Array, first: int) -> Iterator[Array]:
        for start in range(0, self.size, _DEALT_AT_ONCE):
            indices = np.arange(start, min(start + _DEALT_AT_ONCE, self.size))
            yield table[self.parent.fixed_index(first + indices)]


def batch(
    base: Built[Node], by: Any, budget: float | None, size: int | None, seed: int | None
) -> Built[Node]:
    remedy = " For batches of one size, give that to loader()."
    node, field = base.node, field_name("the by of batch()", by, remedy)
    if (budget is None) == (size is None):
        raise UsageError(
            "batch() takes either budget=, for rows × longest, or size=, for samples that share "
            f"a value.{remedy}"
        )
    if code_of(node).follows_batch:
        raise UsageError("batch() follows a pad whose length follows the batch. Put batch() first.")
    check_table_fits(node.size)
    rule: _Budget | _Shared
    if budget is None:
        rows = whole_number("the size of batch()", size, most=limits.COUNT)
        rule = _Shared(Measure.named(node, field), rows)
    else:
        rule = _Budget(_lengths_of(node, field), _checked_budget(budget))
    lineage, key = base.lineage.keyed("batch", seed)
    by = rule.by
    table = fixed_table(node, by.field, rule.values)
    if table is not None and node.varies(by.field):
        expected = table if budget else by.of(unshuffled(node))
        node = guarded(node, by.field, expected, _CALL, by.is_length)
    fixed = None if table is None else (table, rule.bands(table))
    ordered = Shuffle(node, derive_key(key, "order")) if node.is_fixed else node
    batched = Batched(ordered, rule, fixed, node.is_fixed, key)
    given = {"size": rule.size} if isinstance(rule, _Shared) else {"budget": rule.budget}
    call = call_text("batch", field, **given, seed=lineage.seed)
    return base.then(batched, lineage.then_ordering(call, values=batched.stamp))


def _checked_budget(given: Any) -> float:
    """The same however it is spelled, since a state records it."""
    is_number = isinstance(given, NUMBERS) and not isinstance(given, bool | complex)
    if not (is_number and 0 < given < math.inf):
        raise UsageError(f"the budget of batch() must be a number above 0, not {given!r}")
    return int(given) if given % 1 == 0 else float(given)


def _lengths_of(node: Node, field: str) -> Measure:
    """Sound of C×T would have its number of channels for a length."""
    by = Measure.as_number(node, field)
    if by.is_length and by.field == field:
        values = read_field(node, field, np.arange(min(node.size, _PROBED_SHAPES)))[0][field]
        shapes = [value.shape[1:] for value in values if isinstance(value, np.ndarray)]
        if len(set(shapes)) > 1 or isinstance(values[0], bytes | dict):
            raise UsageError(
                f"batch() goes by the length of field {field!r} along its first axis, which is not "
                "what makes these samples larger. Name a column with each sample's size, such as "
                "its seconds."
            )
    return by
