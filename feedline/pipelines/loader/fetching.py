"""Choosing between whole blocks and ranges for a pass, and refusing one that would thrash."""

import math
from collections.abc import Iterator
from dataclasses import replace

from feedline.contract.request import ALL_FIELDS, PLAIN, FieldSet
from feedline.core.errors import UsageError, size_text, warn
from feedline.pipelines.loader.whole_batches import AnySteps
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.plan.node import Node, NodeTraits
from feedline.pipelines.plan.tree import blocks_read, running, sources_among, windowed_orders
from feedline.storage.blocks import WORTHWHILE_SHARE, BlockStore, SampleStore, needs_whole_blocks

_SIMULATED_ROWS, _SIMULATED_BLOCKS = 100_000, 1024
_MOST_FETCHES = 3
# A set that fits the cache is downloaded for training, unless less than this is read of it.
_LEAST_SAMPLES, _LEAST_FIELDS = 1 / 16, 1 / 4


def fields_read(node: Node) -> dict[SourceNode, FieldSet]:
    """What each source is asked for, as far as the stages tell."""
    found: dict[SourceNode, FieldSet] = {}
    pending = [(node, PLAIN)]
    while pending:
        node, request = pending.pop()
        for source in sources_among([node]):
            # A source that is reached in two ways may be asked for anything.
            found[source] = (
                request.fields if found.get(source) in (None, request.fields) else ALL_FIELDS
            )
        if stage := node.traits.stage:
            request = stage.needs(request)
        elif node.traits.inner_stages or node.traits.substitutes:
            request = PLAIN
        pending += [] if node.traits.holds else [(each, request) for each in node.parents]
    return found


def goes_by_ranges(node: Node, steps: AnySteps, source: SourceNode, fields: FieldSet) -> bool:
    store = source.adapter.traits.store
    if not isinstance(store, SampleStore) or store.fetch_by == "shards" or not len(steps):
        return False
    if store.fetch_by == "auto" and _blocks_pay(node, steps, source, store, fields):
        return False
    return store.takes_ranges(may_index=True)


def _blocks_pay(
    node: Node, steps: AnySteps, source: SourceNode, store: SampleStore, fields: FieldSet
) -> bool:
    in_epoch = min(len(steps) * steps.batch_size, -(-node.size // steps.world_size))
    rows = min(in_epoch, _SIMULATED_BLOCKS * source.size // len(source.blocks))
    every = thinning(rows, _SIMULATED_ROWS // 2)
    positions = steps.positions(0, -(-rows // steps.batch_size), every)
    if not (blocks := blocks_read(node, positions).get(source, [])):
        return False
    wanted = store.wanted_share(fields)
    if fits(store) and not node.is_fixed:  # Later epochs bring this rank the other samples.
        in_use = node.size * len(blocks) / len(positions) / source.size
        return in_use >= _LEAST_SAMPLES and wanted >= _LEAST_FIELDS
    fetched = int(source.blocks[[*_fetches(blocks, store)]].sum())
    return wanted * every * len(blocks) >= WORTHWHILE_SHARE * fetched


def fits(store: BlockStore) -> bool:
    return sum(store.block_bytes) <= store.capacity


def thinning(rows: int, most: int) -> int:
    """One in how many rows to look at: a prime above 10, so as not to keep step with the lanes."""
    if rows <= most:
        return 1
    every = max(-(-rows // most), 11)
    while any(every % factor == 0 for factor in range(2, math.isqrt(every) + 1)):
        every += 1
    return every


def check_refetching(node: Node, steps: AnySteps, source: SourceNode) -> None:
    """Warn if ranks would share downloads, and refuse a pass that would thrash a cache."""
    store = source.adapter.traits.store
    if not len(steps) or store is None or not store.is_disk_cache:
        return
    is_windowed = any(traits.lanes for traits in _above(source, node))
    if is_windowed and (not fits(store) or (store.is_remote and steps.world_size > 1)):
        _warn_of_redraws(node, source)
    if is_windowed and store.is_remote and not _warn_of_shared_lanes(node, steps.world_size):
        _warn_of_shared_blocks(node, steps, source, store)
    if fits(store):
        return
    positions = steps.positions(0, -(-_SIMULATED_ROWS // steps.batch_size))
    # Later epochs of a long pass fetch again by right.
    blocks = blocks_read(node, positions).get(source, [])[: -(-node.size // steps.world_size)]
    fetches = len([*_fetches(blocks, store)]) / max(1, len(set(blocks)))
    if fetches > _MOST_FETCHES:
        why = ""
        if isinstance(store, SampleStore) and store.is_remote:
            why = " Single samples need a server with byte ranges, unzipped tars and fetch='auto'."
        raise UsageError(
            f"in this order, source {source.name!r} would fetch each of its files at least "
            f"{fetches:.0f} times, since its cache of {size_text(store.capacity)} holds too "
            "few of them. Give shuffle() or balance() a window=, lower window= or lanes=, or "
            f"raise cache_size.{why}"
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
    substitutes = any(traits.substitutes for traits in _above(source, node))
    if substitutes and needs_whole_blocks(source.adapter.traits.store):
        warn(
            f"redraw() takes its substitutes from anywhere, whatever window= is, so each rank may "
            f"fetch all {len(source.blocks):,} files of source {source.name!r}, and fetch them "
            "again if its cache is too small. Choose the samples with where(), or write() the "
            "pipeline to shards first."
        )


def _warn_of_shared_blocks(
    node: Node, steps: AnySteps, source: SourceNode, store: BlockStore
) -> None:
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


def _fetches(blocks: list[int], store: BlockStore) -> Iterator[int]:
    """By a cache that evicts the least recently used."""
    held: dict[int, int] = {}
    used = 0
    for block in blocks:
        if block not in held:
            yield block
            used += store.block_bytes[block]
        held[block] = held.pop(block, store.block_bytes[block])
        while used > store.capacity and len(held) > 1:
            used -= held.pop(next(iter(held)))
