"""Finding the samples that cannot be read, for a write that is to leave them out."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from feedline.core.batch import Indices, byte_count
from feedline.core.errors import SampleError, store_error_behind, warn
from feedline.core.runtime.chunks import ChunkSizer
from feedline.core.runtime.parallel import in_order
from feedline.core.terminal import progress
from feedline.pipelines.nodes.select.subset import Subset
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, check_table_fits
from feedline.pipelines.plan.reading import let_go_of, read_at, thread_count
from feedline.pipelines.plan.tree import code_of
from feedline.shards.format.index import LEFT_OUT

_FIRST_CHUNK, _LONGEST_CHUNK, _CHUNK_BYTES = 16, 1024, 16 * 2**20
#: Every reader of the set loads that list.
_MOST_LISTED = 10_000


def without_bad_samples(built: Built[Node]) -> Built[Node]:
    """All are read first, since a sample's key and shard follow from how many come before it."""
    node = built.node
    check_table_fits(node.size)
    sizer = ChunkSizer(_FIRST_CHUNK, _LONGEST_CHUNK, _CHUNK_BYTES)
    keep = np.ones(node.size, bool)
    faults: list[str] = []

    def check(span: slice) -> list[SampleError]:
        found: list[SampleError] = []
        pending: list[Indices] = [np.arange(span.start, span.stop)]
        while pending:
            if len(positions := pending.pop()):
                try:
                    sizer.learn(len(positions), byte_count(read_at(node, positions)))
                except SampleError as error:
                    if error.row is None or store_error_behind(error):
                        raise
                    let_go_of(error)
                    found.append(error)
                    pending += [positions[: error.row], positions[error.row + 1 :]]
        advance(span.stop - span.start)
        return sorted(found, key=lambda error: error.position or 0)

    chunks = in_order(check, sizer.spans(0, node.size), thread_count(code_of(node), None))
    with progress("Looking for bad samples", node.size) as advance, closing(chunks):
        for error in (error for chunk in chunks for error in chunk):
            keep[error.position] = False
            faults += [str(error)] if len(faults) < _MOST_LISTED else []
            if not keep[-1] and not keep.any():
                raise error
    if not faults:
        return built
    kept = Subset.of(node, keep)
    count = node.size - kept.size
    warn(
        f"{count:,} of {node.size:,} samples are left out of this write, and the set lists them in "
        f"meta[{LEFT_OUT!r}]. The first: {faults[0]}"
    )
    faults += [f"and {count - len(faults):,} more"] if count > len(faults) else []
    facts = built.facts.given({LEFT_OUT: [*built.facts.meta.get(LEFT_OUT, ()), *faults]})
    lineage = built.lineage.then_ordering(f"subset(<{kept.size:,} sound>)", selection=kept.stamp)
    return replace(built.then(kept, lineage), facts=facts)
