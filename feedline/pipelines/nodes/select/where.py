"""Choosing samples by a column, and checking at each read that it has not changed since."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.request import PLAIN, Request
from feedline.core.batch import Array, Batch, Column, Indices, promoted, same_values, take
from feedline.core.checking import field_name
from feedline.core.columns import lengths_of
from feedline.core.digest import call_text, digest
from feedline.core.errors import SampleError, UsageError, explain
from feedline.pipelines.nodes.select.lazy_column import CHUNK_ROWS, LazyColumn
from feedline.pipelines.nodes.select.subset import restricted
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, SamePositions, every_position, walk
from feedline.pipelines.plan.scanning import Measure, probed_positions, read_field
from feedline.pipelines.plan.tree import fixed_order, name_sample, rekeyed, running, sources_among
from feedline.storage.blocks import SampleStore


@dataclass(frozen=True, eq=False)
class Guard(SamePositions):
    """Checks that a field by which samples were chosen is still what it was then.

    A random stage that does not declare what it writes might change the field in any epoch.
    """

    field: str
    #: By ``fixed_index``.
    expected: Column
    chooser: str
    #: Whether only the lengths of its values must stay.
    of_lengths: bool = False

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        checked = [self.field]
        fields = request.fields if self.field in request.fields else request.fields.plus(checked)
        forms = {name: form for name, form in request.forms.items() if name != self.field}
        asked = request.asking(fields, request.encoded.minus(checked), forms)
        batch = self.parent.read(positions, asked)
        if (found := batch.get(self.field)) is None:
            return request.narrowed(batch)
        found = lengths_of(found, self.field) if self.of_lengths else found
        if same_values(found, expected := take(self.expected, self.fixed_index(positions))):
            return request.narrowed(batch)
        row = next(r for r in range(len(positions)) if not same_values(found[r], expected[r]))
        reason = (
            f"a random stage changes the field {self.field!r} from epoch to epoch, so samples "
            f"cannot be chosen by it. Put {self.chooser} before that stage, or use redraw()."
        )
        raise SampleError(self.chooser, reason, row, name_sample(self, int(positions[row])))

    def column(self, name: str, positions: Indices | None = None) -> Column:
        if not self._pins(name):
            return self.parent.column(name, positions)
        return take(self.expected, self.fixed_index(every_position(self, positions)))

    def varies(self, name: str | None) -> bool:
        return not self._pins(name) and self.parent.varies(name)

    def _pins(self, name: str | None) -> bool:
        return name == self.field and not self.of_lengths

    def restrict(self, keep: Array) -> Node:
        expected = take(self.expected, np.flatnonzero(keep))
        return dataclasses.replace(self, parent=restricted(self.parent, keep), expected=expected)


def guarded(
    node: Node, field: str, expected: Column, chooser: str, of_lengths: bool = False
) -> Node:
    """``node``, behind a guard if it needs one. A plain case of change is refused at once."""
    if not node.varies(field):
        return node
    guard = Guard(node, field, expected, chooser, of_lengths)
    try:
        read_field(guard, field, node.size + probed_positions(node))
    except SampleError as error:
        if error.stage == chooser:
            raise UsageError(error.reason) from None
        raise
    return guard


def where(base: Built[Node], field: str, predicate: Callable[[Array], Any]) -> Built[Node]:
    if not callable(predicate):
        raise UsageError(f"where() takes a function, such as lambda v: v == {predicate!r}")
    node, field = base.node, field_name("the field of where()", field)
    fixed = fixed_order(node, "where()")
    by = Measure.named(fixed, field)
    column = _as_array(by.of(fixed)) if by.is_length else _column_for_predicate(fixed, field)
    rule = (
        f"the predicate of where() gets the whole column {field!r} and must return one boolean a "
        f"sample, as `lambda {field}: np.isin({field}, [1, 2])` does."
    )
    try:
        keep = np.asarray(predicate(column))
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{rule} It raised {explain(error)}") from error
    if keep.dtype != bool or keep.shape != (fixed.size,):
        raise UsageError(f"{rule} It returned {keep.dtype} of shape {keep.shape}.")
    if not keep.any():
        raise UsageError(f"where({field!r}) matches none of the {fixed.size:,} samples.")
    # Stages above a shuffle now count the subset's positions, as they would its sibling's.
    untouched = set(walk(node))
    subset = rekeyed(restricted(node, keep), digest(keep), lambda each: each not in untouched)
    if subset.varies(by.field):
        expected = take(by.of(fixed), np.flatnonzero(keep))
        subset = guarded(subset, by.field, expected, "where()", by.is_length)
    return base.then(subset, base.lineage.part(call_text("where", field), digest(keep)))


def _column_for_predicate(node: Node, field: str) -> Any:
    """The text or JSON of a large shard set could fill the memory."""

    def whole() -> Array:
        return _as_array(promoted(node.column(field)))

    stores = (source.adapter.traits.store for source in sources_among(running(node)))
    if node.size <= CHUNK_ROWS or not all(isinstance(each, SampleStore) for each in stores):
        return whole()
    if not isinstance(promoted(node.column(field, probed_positions(node))), list):
        return whole()
    return LazyColumn(functools.partial(node.column, field), whole, node.size, field)


def _as_array(column: Column) -> Array:
    """A read-only array, so that ``==`` works row by row and the predicate can harm nothing."""
    if isinstance(column, np.ndarray):
        array = column.view()
    elif all(isinstance(value, str) for value in column):
        array = np.array(column, np.dtypes.StringDType())
    else:
        array = np.fromiter(column, object, len(column))
    array.flags.writeable = False
    return array
