"""The samples that statistics are measured on, which are the same for all parts of a split."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.contract.request import ALL_FIELDS, FieldSet, Request
from feedline.core.batch import Batch, Indices, byte_count, cut
from feedline.core.digest import derive_key
from feedline.core.errors import SampleError, UsageError
from feedline.core.runs import run_starts
from feedline.pipelines.nodes.combine.concat import Concat
from feedline.pipelines.ordering.permutation import shuffled
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, Order, walk
from feedline.pipelines.plan.reading import fair_sample, read_in_chunks, read_sound
from feedline.pipelines.plan.scanning import field_names
from feedline.pipelines.plan.tree import sources_among, stores_of

#: Pictures come at their full size, so there may be fewer than were asked for.
_MOST_BYTES, _LEAST_SAMPLES = 2**30, 256
_LEAST_REMOTE_BLOCKS = _TRIED_SAMPLES = 8


def training_sample(built: Built[Node], most: int, fields: Sequence[str]) -> Iterator[Batch]:
    node, held_out = built.node, built.facts.held_out
    if not (_parts_in(node) or held_out):
        return fair_sample(node, most)
    trained = _training_data(node, FieldSet.of(fields), is_seen=False)
    is_at_hand = {*_parts_in(trained)} - {*_parts_in(node)} and not all(
        source.adapter.facts().held_out for source in sources_among(walk(trained))
    )
    if held_out and not is_at_hand:
        raise _not_at_hand(held_out)
    try:
        row_bytes = byte_count(trained.read(np.arange(1)))
    except SampleError:
        some = read_sound(trained, np.arange(min(trained.size, _TRIED_SAMPLES)))[1]
        row_bytes = byte_count(cut(some, slice(1)))
    most = min(most, max(_MOST_BYTES // max(row_bytes, 1), _LEAST_SAMPLES))
    if any(store.is_remote for store in stores_of(trained)):
        positions = _of_few_blocks(trained.blocks, most)
        return read_in_chunks(trained, positions, fixed=True, skips_bad=True)
    return fair_sample(trained, most)


def _not_at_hand(part: str) -> UsageError:
    return UsageError(
        f"these are the {part!r} samples, and statistics must come from the training data. Give "
        "its figures, as in apply('normalize', **train.meta['normalize']). If these are what you "
        "train on, say with_meta(feedline_notes={'held_out': None})."
    )


def _parts_in(node: Node) -> list[Node]:
    return [each for each in walk(node) if each.traits.is_part]


def _has_held_out_part(nodes: Sequence[Node]) -> bool:
    return any(each.traits.trained for each in nodes)


def _training_data(node: Node, needed: FieldSet, is_seen: bool) -> Node:
    """The training part with the stages that give some fields their values, and no order.

    ``is_seen`` says that a user's function follows, which may count on a crop before it.
    """
    if node.traits.is_part and not _has_held_out_part(_parts_in(node)[1:]):
        return node.traits.trained or node
    if len(node.parents) > 1:
        return _of_several(node, needed, is_seen)
    if not node.parents:
        return node
    stage, parent = node.traits.stage, node.parents[0]
    if node.traits.remade:
        return node.traits.remade(_training_data(parent, ALL_FIELDS, is_seen=True))
    if not stage or stage.traits.partners or not stage.affects(needed):
        return _training_data(parent, needed, is_seen)
    if stage.traits.augments and not is_seen:
        return _training_data(parent, needed, is_seen)
    is_opaque = stage.traits.function is not None or stage.traits.reads is None
    is_seen |= is_opaque and not stage.traits.projects
    below = _training_data(parent, stage.needs(Request(needed)).fields, is_seen)
    # Each part has keys of its own, which would give each other figures.
    changes: dict[str, Any] = {"parent": below, "key": derive_key(stage.name), "fusion": None}
    return dataclasses.replace(node, **changes)


def _of_several(node: Node, needed: FieldSet, is_seen: bool) -> Node:
    parents = node.parents
    if node.traits.order is not Order.KEPT:
        return Concat(tuple(_training_data(each, needed, is_seen) for each in parents))
    if needed is not ALL_FIELDS:
        holders = [each for each in parents if needed.names & {*field_names(each)}]
        if len(holders) == 1:
            return _training_data(holders[0], needed, is_seen)
    found = tuple(_training_data(each, needed, is_seen) for each in parents)
    if len({each.size for each in found}) == 1:
        return node.with_parents(found)
    if _has_held_out_part(_parts_in(node)):
        raise _not_at_hand("held-out")
    return node


def _of_few_blocks(blocks: Indices, most: int) -> Indices:
    """Every rank downloads these for itself."""
    starts = run_starts(blocks)
    order = shuffled(np.arange(len(blocks)), len(blocks), np.uint64(0))
    count = max(int(np.searchsorted(np.cumsum(blocks[order]), most)) + 1, _LEAST_REMOTE_BLOCKS)
    rows = np.concatenate([np.arange(starts[n], starts[n + 1]) for n in sorted(order[:count])])
    return rows[np.unique(np.linspace(0, len(rows) - 1, most).astype(np.int64))]
