"""Telling sources which blocks a pass will need, and noticing orders that fetch them again."""

import math
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from feedline.core.errors import UsageError, size_text, warn
from feedline.core.runtime.parallel import shut_down, stoppable
from feedline.pipelines.loader.steps import Steps
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.plan.node import Node, NodeTraits
from feedline.pipelines.plan.tree import blocks_read, running, sources_among, windowed_orders
from feedline.storage.blocks import BlockStore

_BLOCKS_AHEAD = 4
# Local files are read so fast that looking often would cost more than the reading.
_LEAST_LOCAL_ROWS = 2**16
_PROBED_ROWS = 2048
_FETCHING_THREADS = 4
# The rest of a cache is left to what has been read but not yet evicted.
_USABLE_SHARE = 0.75
_SIMULATED_ROWS = 100_000
_MOST_FETCHES = 3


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


def check_refetching(node: Node, steps: Steps) -> None:
    """Warn if ranks would share downloads, and refuse a pass that would thrash a cache."""
    if not len(steps):
        return
    for source in sources_among(running(node)):
        store = source.adapter.traits.store
        if store is None or not store.is_disk_cache:
            continue
        is_windowed = any(traits.lanes for traits in _above(source, node))
        fits = sum(store.block_bytes) <= store.capacity
        if is_windowed and (not fits or (store.is_remote and steps.world_size > 1)):
            _warn_of_redraws(node, source)
        if is_windowed and store.is_remote and not _warn_of_shared_lanes(node, steps.world_size):
            _warn_of_shared_blocks(node, steps, source, store)
        if fits:
            continue
        positions = steps.positions(0, -(-_SIMULATED_ROWS // steps.batch_size))
        blocks = blocks_read(node, positions).get(source, [])
        # Later epochs of a long pass fetch again by right.
        fetches = _fetches_a_block(blocks[: -(-node.size // steps.world_size)], store)
        if fetches > _MOST_FETCHES:
            raise UsageError(
                f"in this order, source {source.name!r} would fetch each of its files at least "
                f"{fetches:.0f} times, since its cache of {size_text(store.capacity)} holds too "
                "few of them. Give shuffle() or balance() a window=, lower window= or lanes=, or "
                "raise cache_size."
            )


def _warn_of_shared_lanes(node: Node, world_size: int) -> bool:
    """Returns whether it has warned."""
    unfit = {lanes for lanes in windowed_orders(node) if lanes % world_size}
    for lanes in unfit:
        warn(
            f"{world_size} ranks do not divide lanes={lanes}, so each shard is downloaded "
            f"by {world_size // math.gcd(lanes, world_size)} ranks. "
            f"Use lanes={world_size * max(1, round(lanes / world_size))}."
        )
    return bool(unfit)


def _above(source: Node, node: Node) -> list[NodeTraits]:
    """Of the nodes that a read goes through on its way to a source."""
    return [each.traits for each in running(node) if source in running(each)]


def _warn_of_redraws(node: Node, source: SourceNode) -> None:
    if any(traits.substitutes for traits in _above(source, node)):
        warn(
            f"redraw() takes its substitutes from anywhere, whatever window= is, so each rank may "
            f"fetch all {len(source.blocks):,} files of source {source.name!r}, and fetch them "
            "again if its cache is too small. Choose the samples with where(), or write() the "
            "pipeline to shards first."
        )


def _warn_of_shared_blocks(node: Node, steps: Steps, source: SourceNode, store: BlockStore) -> None:
    """Whatever follows a window and undoes it, two ranks then begin on the same blocks."""
    if steps.world_size == 1:
        return
    count = min(-(-_SIMULATED_ROWS // steps.batch_size), node.size // steps.width + 1)
    first, second = (
        set(blocks_read(node, replace(steps, rank=rank).positions(0, count)).get(source, ()))
        for rank in (0, 1)
    )
    # Even in a sound order a lane shares the block at each of its ends.
    lanes = sum(windowed_orders(node))
    shared = len(first & second)
    if shared > 2 * lanes / steps.world_size + 2 and 2 * shared > len(first):
        size = size_text(sum(store.block_bytes[block] for block in first))
        warn(
            f"A later step undoes window=, so each rank downloads at least {len(first):,} files "
            f"({size}) of source {source.name!r}, much the same as the other ranks. Give window= "
            "to the last shuffle() or balance() of the chain."
        )


def _fetches_a_block(blocks: list[int], store: BlockStore) -> float:
    """By a cache that evicts the least recently used."""
    held: dict[int, int] = {}
    used = fetches = 0
    for block in blocks:
        if block not in held:
            fetches, used = fetches + 1, used + store.block_bytes[block]
        held[block] = held.pop(block, store.block_bytes[block])
        while used > store.capacity and len(held) > 1:
            used -= held.pop(next(iter(held)))
    return fetches / max(1, len(set(blocks)))
