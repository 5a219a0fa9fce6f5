"""Getting one field of many samples by reading it."""

import functools

import numpy as np

from feedline.contract.request import ALL_FIELDS, FieldSet, Request, Scan
from feedline.contract.traits import Form
from feedline.core.batch import Batch, Column, Indices, byte_count
from feedline.core.columns import lengths_of, scan
from feedline.core.errors import unknown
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
