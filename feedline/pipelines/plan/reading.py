"""Reading a whole pipeline, as its users, the loader and the writer do."""

import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from feedline.contract.request import PLAIN, Request
from feedline.core.batch import Batch, Indices, byte_count
from feedline.core.errors import SampleError, size_text, warn
from feedline.core.runtime.chunks import ChunkSizer
from feedline.core.runtime.parallel import in_order
from feedline.pipelines.nodes.draw.shuffle import windowed_orders
from feedline.pipelines.ordering.permutation import shuffled
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.threads import thread_count
from feedline.pipelines.plan.tree import blocks_read, code_of, reordered_by, running, sources_among

_CHUNK_BYTES = 4 * 2**20
_FIRST_CHUNK = 16
_LONGEST_CHUNK = 4096
# Statistics that stages measure follow these chunks in their last bits.
_LONGEST_FIXED_CHUNK = 64
_CHUNK_SECONDS = 0.25
_FEW_BLOCKS = 8


def read_at(node: Node, positions: Indices, request: Request = PLAIN) -> Batch:
    """A failure gets its position here: the stage that failed knows only its own numbering."""
    try:
        return node.read(positions, request)
    except SampleError as error:
        error.position = int(positions[error.row or 0])
        raise


def read_in_chunks(node: Node, positions: Indices | range, fixed: bool = False) -> Iterator[Batch]:
    """Some positions in order, a few megabytes at a time, on threads where that is safe.

    With ``fixed`` the chunks follow from the data alone; otherwise slow reads get short ones.
    """
    longest = _LONGEST_FIXED_CHUNK if fixed else _LONGEST_CHUNK
    sizer = ChunkSizer(_FIRST_CHUNK, longest, _CHUNK_BYTES, _CHUNK_SECONDS)
    first = read_at(node, np.asarray(positions[:_FIRST_CHUNK]))
    sizer.learn(_FIRST_CHUNK, byte_count(first))
    yield first

    def read(span: slice) -> Batch:
        part, began = positions[span], time.perf_counter()
        batch = read_at(node, np.arange(part.start, part.stop) if isinstance(part, range) else part)
        if not fixed:
            sizer.learn(len(part), byte_count(batch), time.perf_counter() - began)
        return batch

    spans = sizer.spans(_FIRST_CHUNK, len(positions))
    with closing(in_order(read, spans, thread_count(code_of(node), None))) as batches:
        yield from batches


class NodeUpstream:
    """A node as a stage's ``prepare`` sees it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.meta = node.meta

    def batches(self, most_samples: int) -> Iterator[Batch]:
        size = self._node.size
        positions = np.arange(min(most_samples, size))
        # The start of a random order is a fair sample already, and keeps to its windows.
        if most_samples < size and not reordered_by(self._node):
            positions = np.sort(shuffled(positions, size, np.uint64(0)))
        _warn_if_scattered(self._node, positions)
        return read_in_chunks(self._node, positions, fixed=True)


def _warn_if_scattered(node: Node, positions: Indices) -> None:
    """Every rank makes this read for itself."""
    sources = sources_among(running(node))
    stores = [(source, source.adapter.traits.store) for source in sources]
    remote = [(source, store) for source, store in stores if store and store.is_remote]
    if not remote or windowed_orders(node):
        return
    read = blocks_read(node, positions)
    for source, store in remote:
        blocks = set(read.get(source, ()))
        needed = len(read.get(source, ())) * len(source.blocks) / source.size
        if len(blocks) > 2 * needed + _FEW_BLOCKS:
            size = size_text(sum(store.block_bytes[block] for block in blocks))
            warn(
                f"Measuring {len(positions):,} samples downloads {len(blocks):,} files ({size}) on "
                "every rank. Put this stage after shuffle(window=...), or give it its figures, as "
                "mean= and std= are given to normalize."
            )
