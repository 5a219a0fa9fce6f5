"""Getting what a pass will read before it does: whole blocks, or just its samples."""

import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np

from feedline.core.batch import Indices
from feedline.core.errors import ShardError, StoreError
from feedline.core.runtime.locks import Lock
from feedline.core.runtime.parallel import POLL_SECONDS, check_stopped, shut_down, stoppable
from feedline.pipelines.loader.fetching import (
    check_refetching,
    fields_read,
    fits,
    goes_by_ranges,
    thinning,
)
from feedline.pipelines.loader.whole_batches import AnySteps
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.tree import blocks_read, indices_read, running, sources_among
from feedline.storage.blocks import BlockStore, SampleStore

#: Samples that were fetched, by the number of their source among those of a pipeline.
Supplies = dict[int, Any]

_BLOCKS_AHEAD = 4
# Local files are read so fast that looking often would cost more than the reading.
_LEAST_LOCAL_ROWS = 2**16
_PROBED_ROWS = 2048
_FETCHING_THREADS = 4
# The rest of a cache is left to what has been read but not yet evicted.
_USABLE_SHARE = 0.75
# How far ahead samples are fetched, in how many pieces, and how fast that grows from the start.
_BYTES_AHEAD, _ROWS_AHEAD, _FETCHES_AT_ONCE, _GROWTH = 128 * 2**20, 16_384, 8, 4
# At most this much of a pass comes by ranges while its first blocks are on their way.
_OPENING_SHARE = 1 / 20


class _Fetch(NamedTuple):
    steps: range
    supplies: Future[Supplies]


class Lookahead:
    def __init__(self, node: Node, steps: AnySteps) -> None:
        self._node, self._steps, self._sources = node, steps, sources_among(running(node))
        self._stores = {
            source: store
            for source in self._sources
            if (store := source.adapter.traits.store) and store.fetches
        }
        self._remote = {
            source: store
            for source, store in self._stores.items()
            if isinstance(store, SampleStore) and store.is_remote
        }
        self._fields = fields_read(node) if self._remote else {}
        #: For each source that can give single samples, up to which step it does.
        self._ranged = {
            source: len(steps)
            for source in self._remote
            if goes_by_ranges(node, steps, source, self._fields[source])
        }
        self._stores = {s: store for s, store in self._stores.items() if s not in self._ranged}
        for source in dict.fromkeys(s for s in self._sources if s not in self._ranged):
            check_refetching(node, steps, source)

        rows = min((source.size / len(source.blocks) for source in self._stores), default=0)
        cached = any(store.is_disk_cache for store in self._stores.values())
        ahead = max(int(_BLOCKS_AHEAD * rows), 0 if cached else _LEAST_LOCAL_ROWS)
        self._horizon = max(4, ahead // steps.batch_size)
        #: Reads that are under way hold their blocks, so they must not get far ahead of a cache.
        self.most_steps_ahead = self._horizon // 2 if cached else sys.maxsize
        sizes = [sum(store.block_bytes) / s.size for s, store in self._remote.items()]
        self._far = max(
            2, int(min(_BYTES_AHEAD / max(sizes, default=1), _ROWS_AHEAD)) // steps.batch_size
        )
        if self._ranged:
            self.most_steps_ahead = min(self.most_steps_ahead, self._far // 2)
        for source, store in self._remote.items():
            if source not in self._ranged and len(steps) and store.takes_ranges():
                most = len(steps) if fits(store) else self._horizon // _BLOCKS_AHEAD
                self._ranged[source] = max(1, min(int(_OPENING_SHARE * len(steps)), most))

        self._pool = ThreadPoolExecutor(
            _FETCHING_THREADS * (2 if self._remote else 1), "feedline-fetch"
        )
        self._range_pool = ThreadPoolExecutor(_FETCHES_AT_ONCE, "feedline-fetch")
        self._asked: dict[tuple[BlockStore, int], Future[None]] = {}
        self._fetches: list[_Fetch] = []
        self._stopping, self._lock = threading.Event(), Lock()
        self._next_look = self._next_fetch = 0

    @property
    def is_remote(self) -> bool:
        return bool(self._remote)

    def close(self) -> None:
        self._stopping.set()
        shut_down(self._pool)
        shut_down(self._range_pool)
        self._fetches = []

    def advance(self, delivered: int, begun: int) -> None:
        """So many steps have been handed out, and so many are being read."""
        if self._ranged:
            self._fetch_ahead(delivered, begun)
        if delivered < self._next_look or not self._stores:
            return
        # Whoever only looks at one batch is spared the downloads.
        stores = {s: each for s, each in self._stores.items() if begun > 1 or s not in self._remote}
        if len(stores) == len(self._stores):
            self._next_look = delivered + self._horizon // 4
        if all(store.has_everything() for store in stores.values()):
            return
        every = thinning(self._horizon * self._steps.batch_size, _PROBED_ROWS)
        read = blocks_read(self._node, self._steps.positions(delivered, self._horizon, every))
        for source, store in stores.items():
            self._fetch_missing(store, read.get(source, []))

    def wait_for(self, first: int, count: int) -> None:
        """Until what some steps read of remote sets is at hand. Raises if a store has failed."""
        stop = first + count
        fetches = (e for e in self._fetches if e.steps.start < stop and first < e.steps.stop)
        # One that failed long ago is left to the read, since its store may be back.
        pending: list[Future[Any]] = [e.supplies for e in fetches if not e.supplies.done()]
        whole = [s for s in self._remote if self._ranged.get(s, 0) < first + count]
        read = blocks_read(self._node, self._positions(first, count)) if whole else {}
        for source in whole:
            pending += self._fetch_missing(self._remote[source], read.get(source, []))
        while pending:
            done, left = wait(pending, POLL_SECONDS, "FIRST_EXCEPTION")
            check_stopped()
            for failure in (each.exception() for each in done):
                if isinstance(failure, StoreError):
                    raise failure
            pending = list(left)

    def supplies(self, first: int, count: int) -> Supplies:
        """What another process must be given to read some steps."""
        return self._fetch_samples(range(first, first + count))

    def _positions(self, first: int, count: int) -> Indices:
        steps = self._steps
        is_even = count <= steps.most_together(first)
        return steps.rows(first, count).positions if is_even else steps.positions(first, count)

    def _fetch_ahead(self, delivered: int, begun: int) -> None:
        ahead = min(self._far, 2 + _GROWTH * delivered)
        length, stop = max(1, ahead // _FETCHES_AT_ONCE), max(self._ranged.values())
        fetches = [each for each in self._fetches if each.steps.stop > delivered]
        while self._next_fetch < min(stop, max(delivered + ahead - length + 1, begun)):
            steps = range(self._next_fetch, min(self._next_fetch + length, stop))
            fetch = stoppable(self._fetch_samples, self._stopping)
            fetches.append(_Fetch(steps, self._range_pool.submit(fetch, steps)))
            self._next_fetch = steps.stop
        self._fetches = fetches

    def _fetch_samples(self, steps: range) -> Supplies:
        sources = [source for source, stop in self._ranged.items() if steps.start < stop]
        read = indices_read(self._node, self._positions(steps.start, len(steps))) if sources else {}
        supplies = {}
        for source in filter(read.__contains__, sources):
            store = self._remote[source]
            if samples := store.fetch_samples(read[source], self._fields[source]):
                store.hold(samples)
                supplies[self._sources.index(source)] = samples
        return supplies

    def _fetch_missing(self, store: BlockStore, blocks: list[int]) -> list[Future[None]]:
        """A failure is dropped here: the read that needs the block meets it again, in its turn."""
        blocks = [*dict.fromkeys(blocks)]
        sizes = np.cumsum([store.block_bytes[block] for block in blocks])
        fitting = int(np.searchsorted(sizes, _USABLE_SHARE * store.capacity))
        missing = store.missing(blocks[:fitting], fitting == len(blocks))
        with self._lock:
            for block in missing:
                earlier = self._asked.get((store, block))
                if earlier is None or (earlier.done() and not _is_hopeless(earlier)):
                    fetch = stoppable(store.fetch, self._stopping)
                    self._asked[store, block] = self._pool.submit(fetch, block, self._stopping)
            return [self._asked[store, block] for block in missing]


def _is_hopeless(fetched: Future[None]) -> bool:
    """Whether a block is itself at fault."""
    error = fetched.exception()
    return isinstance(error, ShardError) and not isinstance(error, StoreError)


def hold(node: Node, supplies: Supplies) -> None:
    """For as long as the caller keeps them."""
    sources: list[SourceNode] = sources_among(running(node)) if supplies else []
    for number, samples in supplies.items():
        store = sources[number].adapter.traits.store
        assert isinstance(store, SampleStore)
        store.hold(samples)
