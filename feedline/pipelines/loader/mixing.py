"""Refusing a windowed order whose batches would hold only a few of the classes."""

import numpy as np

from feedline.core.batch import Indices
from feedline.core.errors import UsageError
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.ordering.permutation import shuffled
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.tree import indices_read, running, sources_among, windowed_orders
from feedline.storage.blocks import SampleStore

_ROWS = 64
#: A suspicion that one batch raises must be borne out by many.
_BATCHES = 1, 16


def refuse_unmixed_classes(node: Node, world_size: int) -> None:
    """Judged by rank 0, so that all ranks agree, and only by labels that cost no block."""
    # Batches may be meant to have one class each.
    node = next((each.parents[0] for each in running(node) if each.traits.batching), node)
    if node.size < 2 * _ROWS * world_size:
        return
    windowed = (each for each in running(node) if each.traits.lanes)
    for source in dict.fromkeys(s for each in windowed for s in sources_among(running(each))):
        if not isinstance(store := source.adapter.traits.store, SampleStore):
            continue
        names = source.adapter.facts().records.playing("label", "cls")
        if field := next(filter(store.has_column, names), None):
            _check(node, world_size, source, store, field)


def _check(node: Node, world_size: int, source: SourceNode, store: SampleStore, field: str) -> None:
    def classes(batches: Indices) -> float:
        found = [indices_read(node, each).get(source, each[:0])[:_ROWS] for each in batches]
        every = np.concatenate(found)
        labels = store.column_at(field, every) if len(every) else None
        if labels is None or labels.ndim > 1 or labels.dtype.kind == "f":
            return _ROWS
        by_batch = np.split(labels, np.cumsum([*map(len, found)])[:-1])
        return float(np.mean([len(np.unique(each)) for each in by_batch]))

    for count in _BATCHES:
        firsts = np.arange(count) * (node.size // world_size - _ROWS) // count
        near = classes((firsts[:, None] + np.arange(_ROWS)) * world_size)
        if 2 * near > _ROWS:
            return
        anywhere = shuffled(np.arange(count * _ROWS), node.size, np.uint64(0))
        if not 0 < 2 * near <= (far := classes(anywhere.reshape(count, _ROWS))):
            return
    raise UsageError(
        f"the shards of source {source.name!r} are sorted by {field!r}, so with window= and "
        f"lanes={windowed_orders(node)[0]}, {_ROWS} samples of a rank hold about {near:.0f} of its "
        f"classes, where a global shuffle() gives {far:.0f}. Leave window= out, which works on a "
        "set of any size, or write the set after a shuffle()."
    )
