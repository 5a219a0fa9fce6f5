"""Noticing orders that would fetch the same files again and again."""

import math
import warnings
from dataclasses import replace

from feedline.core.errors import UsageError, size_text
from feedline.pipelines.loader.steps import Steps
from feedline.pipelines.nodes.node import Node
from feedline.pipelines.nodes.redraw import Redraw
from feedline.pipelines.nodes.shuffle import Windowed, windowed_orders
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.nodes.tree import blocks_read, running, sources_among
from feedline.storage.blocks import BlockStore

_SIMULATED_ROWS = 100_000
_MOST_FETCHES = 3


def check_refetching(node: Node, steps: Steps) -> None:
    """Warn if ranks would share downloads, and refuse a pass that would thrash a cache."""
    if not len(steps):
        return
    for source in sources_among(running(node)):
        store = source.adapter.traits.store
        if store is None or not store.is_disk_cache:
            continue
        is_windowed = _reads_through(node, Windowed, source)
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
    unfit = {each.lanes for each in windowed_orders(node) if each.lanes % world_size}
    for lanes in unfit:
        warnings.warn(
            f"{world_size} ranks do not divide lanes={lanes}, so each shard is downloaded "
            f"by {world_size // math.gcd(lanes, world_size)} ranks. "
            f"Use lanes={world_size * max(1, round(lanes / world_size))}.",
            stacklevel=2,
        )
    return bool(unfit)


def _reads_through(node: Node, kind: type, source: Node) -> bool:
    return any(isinstance(each, kind) and source in running(each) for each in running(node))


def _warn_of_redraws(node: Node, source: SourceNode) -> None:
    if _reads_through(node, Redraw, source):
        warnings.warn(
            f"redraw() takes its substitutes from anywhere, whatever window= is, so each rank may "
            f"fetch all {len(source.blocks):,} files of source {source.name!r}, and fetch them "
            "again if its cache is too small. Choose the samples with where(), or write() the "
            "pipeline to shards first.",
            stacklevel=2,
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
    lanes = sum(each.lanes for each in windowed_orders(node))
    shared = len(first & second)
    if shared > 2 * lanes / steps.world_size + 2 and 2 * shared > len(first):
        size = size_text(sum(store.block_bytes[block] for block in first))
        warnings.warn(
            f"A later step undoes window=, so each rank downloads at least {len(first):,} files "
            f"({size}) of source {source.name!r}, much the same as the other ranks. Give window= "
            "to the last shuffle() or balance() of the chain.",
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
