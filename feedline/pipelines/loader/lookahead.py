"""Telling sources which blocks a pass is about to need, and refusing orders that would thrash."""

import math
import sys
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from feedline.core.batch import Indices
from feedline.core.errors import UsageError
from feedline.core.machine import size_text
from feedline.pipelines.loader.steps import Steps
from feedline.pipelines.nodes.node import Node
from feedline.pipelines.nodes.source import SourceNode

_SIMULATED_ROWS = 100_000
_MOST_REFETCHING = 3
_BLOCKS_AHEAD = 4
# Local files are read so fast that looking often would cost more than the reading.
_LEAST_LOCAL_ROWS = 2**16
_PROBED_ROWS = 2048
_FETCHING_THREADS = 4
# The rest of a cache is left to what has been read but not yet evicted.
_USABLE_SHARE = 0.75


class Lookahead:
    """For sources with ``block_bytes`` and ``cache_bytes``, and perhaps ``fetch_block``."""

    def __init__(self, node: Node, steps: Steps) -> None:
        self._node, self._steps = node, steps
        sources = [each for each in node.running() if isinstance(each, SourceNode)]
        sized = [each for each in sources if hasattr(each.adapter.source, "block_bytes")]
        self._fetching = [each for each in sized if each.adapter.offers("fetch_block")]
        self._pool: ThreadPoolExecutor | None = None
        self._asked: dict[tuple[int, int], Future[None]] = {}
        self._stopping = threading.Event()
        self._next_look = 0
        rows = min((each.size / len(each.blocks) for each in self._fetching), default=0)
        cached = [each for each in self._fetching if each.adapter.source.needs_cache]
        ahead = max(int(_BLOCKS_AHEAD * rows), 0 if cached else _LEAST_LOCAL_ROWS)
        self._horizon = max(4, ahead // steps.batch_size)
        #: Reads that are under way hold their blocks, so they must not get far ahead of a cache.
        self.most_steps_ahead = self._horizon // 2 if cached else sys.maxsize
        for source in sized if len(steps) else ():
            self._check(source)

    def close(self) -> None:
        self._stopping.set()
        if self._pool:
            self._pool.shutdown(wait=not self._on_own_thread(), cancel_futures=True)

    def advance(self, step: int) -> None:
        if step < self._next_look or not self._fetching:
            return
        self._next_look = step + self._horizon // 4
        positions = self._positions(step, self._horizon, _PROBED_ROWS)
        for node in self._fetching:
            source = node.adapter.source
            blocks = [*dict.fromkeys(self._blocks(node, positions).tolist())]
            sizes = np.cumsum(np.asarray(source.block_bytes)[blocks])
            fitting = int(np.searchsorted(sizes, _USABLE_SHARE * source.cache_bytes))
            for block in source.foresee(blocks[:fitting], len(blocks)):
                self._fetch(source, block)

    def _fetch(self, source: Any, block: int) -> None:
        """A failure is dropped here: the read that needs the block meets it again, in its turn."""
        earlier = self._asked.get((id(source), block))
        if earlier is None or earlier.done():
            self._pool = self._pool or ThreadPoolExecutor(_FETCHING_THREADS, "feedline-fetch")
            fetch = self._pool.submit(source.fetch_block, block, self._stopping)
            self._asked[id(source), block] = fetch

    @staticmethod
    def _on_own_thread() -> bool:
        return threading.current_thread().name.startswith("feedline-")

    def _positions(self, step: int, count: int, most: int) -> Indices:
        """This rank's positions in some steps, thinned to about ``most``."""
        steps = self._steps
        begin = steps.start + step * steps.width + steps.rank
        stop = min(begin + count * steps.width, steps.stop)
        # A prime, so that thinning cannot fall into step with the lanes.
        wanted = -(-count * steps.batch_size // most)
        every = (
            wanted
            if wanted == 1
            else next(n for n in range(wanted, 2 * wanted + 11) if _is_prime(n))
        )
        return np.arange(begin, stop, every * steps.world_size)

    def _blocks(self, node: SourceNode, positions: Indices) -> Indices:
        traced = self._node.trace(positions) if len(positions) else ()
        indices = [np.zeros(0, np.int64), *(rows for each, rows in traced if each is node)]
        return np.searchsorted(np.cumsum(node.blocks), np.concatenate(indices), side="right")

    def _check(self, node: SourceNode) -> None:
        source, world_size = node.adapter.source, self._steps.world_size
        for lanes in {getattr(each, "lanes", world_size) for each in self._node.running()}:
            if lanes % world_size and getattr(source, "is_remote", False):
                warnings.warn(
                    f"{world_size} ranks do not divide lanes={lanes}, so each shard is downloaded "
                    f"by {world_size // math.gcd(lanes, world_size)} ranks. "
                    f"Use lanes={world_size * max(1, round(lanes / world_size))}.",
                    stacklevel=2,
                )
        if sum(source.block_bytes) <= source.cache_bytes or not getattr(
            source, "needs_cache", True
        ):
            return
        count = -(-_SIMULATED_ROWS // self._steps.batch_size)
        blocks = self._blocks(node, self._positions(0, count, 2 * count * self._steps.batch_size))
        # Later epochs of a long pass fetch again by right.
        factor = _refetching(blocks[: -(-self._node.size // world_size)], source)
        if factor > _MOST_REFETCHING:
            raise UsageError(
                f"in this order, source {node.name!r} would fetch each of its files at least "
                f"{factor:.0f} times, since its cache of {size_text(source.cache_bytes)} holds too "
                "few of them. Give shuffle() or balance() a window=, lower window= or lanes=, or "
                "raise cache_size."
            )


def _refetching(blocks: Indices, source: Any) -> float:
    """How often each block is fetched by a cache that evicts the least recently used."""
    held: dict[int, int] = {}
    used = fetches = 0
    for block in blocks.tolist():
        if block not in held:
            fetches, used = fetches + 1, used + source.block_bytes[block]
        held[block] = held.pop(block, source.block_bytes[block])
        while used > source.cache_bytes and len(held) > 1:
            used -= held.pop(next(iter(held)))
    return fetches / max(1, len(np.unique(blocks)))


def _is_prime(number: int) -> bool:
    return number > 10 and all(number % factor for factor in range(2, math.isqrt(number) + 1))
