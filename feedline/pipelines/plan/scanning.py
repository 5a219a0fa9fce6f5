"""Getting one field of many samples by reading it."""

import functools
from typing import NamedTuple

import numpy as np

from feedline.contract.request import ALL_FIELDS, FieldSet, Request, Scan
from feedline.contract.traits import Form
from feedline.core.batch import NUMBERS, Array, Batch, Column, Indices, byte_count, promoted
from feedline.core.columns import lengths_of, scan
from feedline.core.errors import UnknownNameError, UsageError, unknown
from feedline.pipelines.plan.node import Node, every_position

#: How many samples stand for all, where a check would otherwise have to read a whole epoch.
PROBED_ROWS = 64


def read_field(
    node: Node, name: str, positions: Indices, form: Form | None = None
) -> tuple[Batch, int]:
    """A batch with that field alone if there is one, and how many bytes were read for it."""
    tally, forms = Scan(), {name: form} if form else {}
    batch = node.read(positions, Request(FieldSet.of([name]), scan=tally, forms=forms))
    return batch, byte_count(batch) + tally.dropped_bytes


def field_names(node: Node, position: int = 0) -> list[str]:
    """Those of one sample, which is read but not decoded."""
    return list(node.read(np.array([position]), Request(encoded=ALL_FIELDS)))


class Measure(NamedTuple):
    """What a step goes by: a field's values, or their lengths."""

    field: str
    is_length: bool = False

    @classmethod
    def named(cls, node: Node, name: str) -> "Measure":
        """``<field>_length`` means the lengths of that field, unless it is a column itself."""
        if (stem := name.removesuffix("_length")) != name:
            try:
                node.column(name, np.arange(1))
            except UnknownNameError:
                if stem not in field_names(node):
                    raise
                return cls(stem, is_length=True)
        return cls(name)

    @classmethod
    def as_number(cls, node: Node, name: str) -> "Measure":
        """As ``named``, and a sequence counts by its length."""
        field, is_length = cls.named(node, name)
        return cls(field, is_length or not isinstance(node.column(field, np.arange(1))[0], NUMBERS))

    def of(self, node: Node, positions: Indices | None = None) -> Column:
        if self.is_length:
            return node.lengths(self.field, positions)
        return promoted(node.column(self.field, positions))

    def numbers_for(self, call: str, node: Node, positions: Indices | None = None) -> Array:
        column = self.of(node, positions)
        if not isinstance(column, np.ndarray) or column.ndim > 1 or column.dtype.kind not in "biuf":
            raise UsageError(
                f"{call} needs a sequence or one number a sample in field {self.field!r}"
            )
        return column


def probed_positions(node: Node) -> Indices:
    """The first few of epoch 0. Add ``node.size`` to see the same samples in epoch 1."""
    return np.arange(min(node.size, PROBED_ROWS))


def scanned(node: Node, name: str, positions: Indices | None = None) -> Column:
    """``Node.column`` for a node that has no cheaper way than to read the field."""
    return scan(functools.partial(_read_column, node, name), name, every_position(node, positions))


def scanned_lengths(node: Node, name: str, positions: Indices | None = None) -> Indices:
    """``Node.lengths`` for a node that has no cheaper way than to read the field."""

    def read(rows: Indices) -> tuple[Column, int]:
        column, nbytes = _read_column(node, name, rows, Form.RAGGED)
        return lengths_of(column, name), nbytes

    return np.asarray(scan(read, name, every_position(node, positions)))


def _read_column(
    node: Node, name: str, rows: Indices, form: Form | None = None
) -> tuple[Column, int]:
    batch, nbytes = read_field(node, name, rows, form)
    if name not in batch:
        raise unknown("field", name, field_names(node, int(rows[0])))
    return batch[name], nbytes
