"""Noticing orders that would fetch the same files again and again."""

import math
import warnings

from feedline.core.errors import UsageError, size_text
from feedline.pipelines.loader.steps import Steps
from feedline.pipelines.nodes.node import Node
from feedline.pipelines.nodes.shuffle import Windowed
from feedline.pipelines.nodes.tree import blocks_read, running, sources_among
from feedline.storage.blocks import BlockStore

_SIMULATED_ROWS = 100_000
_MOST_FETCHES = 3


def check_refetching(node: Node, steps: Steps) -> None:
    """Warn if ranks would share downloads, and refuse a pass that would thrash a cache."""
    for source in sources_among(running(node)) if len(steps) else ():
        store = source.adapter.traits.store
        if store is None or not store.is_disk_cache:
            continue
        if store.is_remote:
            _warn_of_shared_lanes(node, steps.world_size)
        if sum(store.block_bytes) <= store.capacity:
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


def _warn_of_shared_lanes(node: Node, world_size: int) -> None:
    windowed = (n for n in running(node) if isinstance(n, Windowed))
    for lanes in {each.lanes for each in windowed if each.lanes % world_size}:
        warnings.warn(
            f"{world_size} ranks do not divide lanes={lanes}, so each shard is downloaded "
            f"by {world_size // math.gcd(lanes, world_size)} ranks. "
            f"Use lanes={world_size * max(1, round(lanes / world_size))}.",
            stacklevel=2,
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
