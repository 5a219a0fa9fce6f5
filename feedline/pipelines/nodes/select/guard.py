"""Checking at each read that the field by which samples were chosen has not changed."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from feedline.contract.request import PLAIN, Request
from feedline.core.batch import Array, Batch, Column, Indices, same_values, take
from feedline.core.errors import SampleError, UsageError
from feedline.pipelines.nodes.same_positions import SamePositions
from feedline.pipelines.nodes.select.subset import restricted
from feedline.pipelines.plan.node import Node, every_position
from feedline.pipelines.plan.scanning import probed_positions, read_field
from feedline.pipelines.plan.tree import name_sample


@dataclass(frozen=True, eq=False)
class Guard(SamePositions):
    """Checks that a field by which samples were chosen is still what it was then.

    A random stage that does not declare what it writes might change the field in any epoch.
    """

    field: str
    #: In the order of ``unshuffled()``.
    expected: Column
    chooser: str

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        checked = [self.field]
        fields = request.fields if self.field in request.fields else request.fields.plus(checked)
        forms = {name: form for name, form in request.forms.items() if name != self.field}
        asked = request.asking(fields, request.encoded.minus(checked), forms)
        batch = self.parent.read(positions, asked)
        found = batch.get(self.field)
        expected = self.column(self.field, positions)
        if found is None or same_values(found, expected):
            return request.narrowed(batch)
        row = next(r for r in range(len(positions)) if not same_values(found[r], expected[r]))
        reason = (
            f"a random stage changes the field {self.field!r} from epoch to epoch, so samples "
            f"cannot be chosen by it. Put {self.chooser} before that stage, or use redraw()."
        )
        raise SampleError(self.chooser, reason, row, name_sample(self, int(positions[row])))

    def column(self, name: str, positions: Indices | None = None) -> Column:
        if name != self.field:
            return self.parent.column(name, positions)
        return take(self.expected, self.fixed_index(every_position(self, positions)))

    def varies(self, name: str | None) -> bool:
        return name != self.field and self.parent.varies(name)

    def restrict(self, keep: Array) -> Node:
        expected = take(self.expected, np.flatnonzero(keep))
        return dataclasses.replace(self, parent=restricted(self.parent, keep), expected=expected)


def guarded(node: Node, field: str, expected: Column, chooser: str) -> Node:
    """``node``, behind a guard if it needs one. A plain case of change is refused at once."""
    if not node.varies(field):
        return node
    guard = Guard(node, field, expected, chooser)
    try:
        read_field(guard, field, node.size + probed_positions(node))
    except SampleError as error:
        if error.stage == chooser:
            raise UsageError(error.reason) from None
        raise
    return guard
