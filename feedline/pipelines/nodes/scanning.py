"""Getting one field of many samples by reading it."""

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


def scanned(node: Node, name: str, positions: Indices) -> Column:
    def read(rows: Indices) -> tuple[Column, int]:
        batch, nbytes = read_field(node, name, rows)
        if name not in batch:
            raise unknown("field", name, node.read(rows[:1], Request(encoded=ALL_FIELDS)))
        return batch[name], nbytes

    return scan(read, name, positions)
