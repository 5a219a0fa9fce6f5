"""Telling sources which blocks a pass is about to need."""

import math
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from feedline.core.parallel import shut_down
from feedline.core.stopping import stoppable
from feedline.pipelines.loader.steps import Steps
from feedline.pipelines.nodes.node import Node
from feedline.pipelines.nodes.tree import blocks_read, running, sources_among
from feedline.storage.blocks import BlockStore

_BLOCKS_AHEAD = 4
# Local files are read so fast that looking often would cost more than the reading.
_LEAST_LOCAL_ROWS = 2**16
_PROBED_ROWS = 2048
_FETCHING_THREADS = 4
# The rest of a cache is left to what has been read but not yet evicted.
_USABLE_SHARE = 0.75


class Lookahead:
    def __init__(self, node: Node, steps: Steps) -> None:
        self._node, self._steps = node, steps
        self._stores = {
            source: store
            for source in sources_among(running(node))
            if (store := source.adapter.traits.store) and store.fetches
        }
        self._pool: ThreadPoolExecutor | None = None
        self._asked: dict[tuple[BlockStore, int], Future[None]] = {}
        self._stopping = threading.Event()
        self._next_look = 0
        rows = min((source.size / len(source.blocks) for source in self._stores), default=0)
        cached = any(store.is_disk_cache for store in self._stores.values())
        ahead = max(int(_BLOCKS_AHEAD * rows), 0 if cached else _LEAST_LOCAL_ROWS)
        self._horizon = max(4, ahead // steps.batch_size)
        #: Reads that are under way hold their blocks, so they must not get far ahead of a cache.
        self.most_steps_ahead = self._horizon // 2 if cached else sys.maxsize

    def close(self) -> None:
        self._stopping.set()
        if self._pool:
            shut_down(self._pool)

    def advance(self, step: int) -> None:
        if step < self._next_look or not self._stores:
            return
        self._next_look = step + self._horizon // 4
        if all(store.has_everything() for store in self._stores.values()):
            return
        every = _thinning(self._horizon * self._steps.batch_size)
        read = blocks_read(self._node, self._steps.positions(step, self._horizon, every))
        for source, store in self._stores.items():
            blocks = [*dict.fromkeys(read.get(source, ()))]
            sizes = np.cumsum([store.block_bytes[block] for block in blocks])
            fitting = int(np.searchsorted(sizes, _USABLE_SHARE * store.capacity))
            for block in store.missing(blocks[:fitting], fitting == len(blocks)):
                self._fetch(store, block)

    def _fetch(self, store: BlockStore, block: int) -> None:
        """A failure is dropped here: the read that needs the block meets it again, in its turn."""
        earlier = self._asked.get((store, block))
        if earlier is None or earlier.done():
            self._pool = self._pool or ThreadPoolExecutor(_FETCHING_THREADS, "feedline-fetch")
            fetch = stoppable(store.fetch, self._stopping)
            self._asked[store, block] = self._pool.submit(fetch, block, self._stopping)


def _thinning(rows: int) -> int:
    """One in how many rows to look at: a prime above 10, so as not to keep step with the lanes."""
    if rows <= _PROBED_ROWS:
        return 1
    every = max(-(-rows // _PROBED_ROWS), 11)
    while any(every % factor == 0 for factor in range(2, math.isqrt(every) + 1)):
        every += 1
    return every
