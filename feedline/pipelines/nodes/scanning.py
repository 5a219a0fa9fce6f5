"""Getting one field of many samples by reading it."""

import numpy as np

from feedline.contract.request import ALL_FIELDS, FieldSet, Request, Scan
from feedline.core.batch import Batch, Column, Indices, byte_count
from feedline.core.columns import scan
from feedline.core.errors import unknown
from feedline.pipelines.nodes.node import Node


def read_field(node: Node, name: str, positions: Indices) -> tuple[Batch, int]:
    """A batch with that field alone if there is one, and how many bytes were read for it."""
    tally = Scan()
    batch = node.read(positions, Request(FieldSet.of([name]), scan=tally))
    return batch, byte_count(batch) + tally.dropped_bytes


def field_names(node: Node, position: int = 0) -> list[str]:
    """Those of one sample, which is read but not decoded."""
    return list(node.read(np.array([position]), Request(encoded=ALL_FIELDS)))


def scanned(node: Node, name: str, positions: Indices) -> Column:
    def read(rows: Indices) -> tuple[Column, int]:
        batch, nbytes = read_field(node, name, rows)
        if name not in batch:
            raise unknown("field", name, field_names(node, int(rows[0])))
        return batch[name], nbytes

    return scan(read, name, positions)
