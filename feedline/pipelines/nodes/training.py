"""The samples that statistics are measured on, which are the same for all parts of a split."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.contract.request import ALL_FIELDS, FieldSet, Request
from feedline.core.batch import Batch, Indices, byte_count
from feedline.core.digest import derive_key
from feedline.core.errors import UsageError
from feedline.core.runs import run_starts
from feedline.pipelines.nodes.combine.concat import Concat
from feedline.pipelines.ordering.permutation import shuffled
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, Order, walk
from feedline.pipelines.plan.reading import fair_sample, read_in_chunks
from feedline.pipelines.plan.scanning import field_names
from feedline.pipelines.plan.tree import running, sources_among

#: Pictures come at their full size, so there may be fewer than were asked for.
_MOST_BYTES, _LEAST_SAMPLES = 2**30, 256
_LEAST_REMOTE_BLOCKS = 8


def training_sample(built: Built[Node], most: int, fields: Sequence[str]) -> Iterator[Batch]:
    node, held_out = built.node, built.facts.held_out
    if not (_parts_in(node) or held_out):
        return fair_sample(node, most)
    trained = _Training(node).data(node, FieldSet.of(fields), is_seen=False)
    is_at_hand = any(each.traits.is_part for each in walk(trained)) and not all(
        source.adapter.facts().held_out for source in sources_among(walk(trained))
    )
    if held_out and not is_at_hand:
        raise _not_at_hand(held_out)
    row_bytes = byte_count(trained.read(np.arange(1)))
    most = min(most, max(_MOST_BYTES // max(row_bytes, 1), _LEAST_SAMPLES))
    stores = (source.adapter.traits.store for source in sources_among(running(trained)))
    if any(store and store.is_remote for store in stores):
        return read_in_chunks(trained, _of_few_blocks(trained.blocks, most), fixed=True)
    return fair_sample(trained, most)


def _not_at_hand(part: str) -> UsageError:
    return UsageError(
        f"these are the {part!r} samples, and statistics must come from the training data. Give "
        "its figures, as in apply('normalize', **train.meta['normalize']). If these are what you "
        "train on, say with_meta(feedline_notes={'held_out': None})."
    )


def _parts_in(node: Node) -> list[Node]:
    return [each for each in walk(node) if each.traits.is_part]


class _Training:
    def __init__(self, node: Node) -> None:
        pools = collections.defaultdict(set)
        for part in _parts_in(node):
            pools[part.traits.trained].add(part)
        #: Smaller parts that together outweigh the largest are trained on, as k - 1 folds are.
        self._pooled = {
            part
            for trained, parts in pools.items()
            if trained and trained not in walk(node) and len(parts) > 1
            if sum(each.size for each in parts) > trained.size
            for part in parts
        }

    def _is_held_out(self, part: Node) -> bool:
        return part.traits.trained is not None and part not in self._pooled

    def data(self, node: Node, needed: FieldSet, is_seen: bool) -> Node:
        """The training part with the stages that give some fields their values, and no order.

        ``is_seen`` says that a user's function follows, which may count on a crop before it.
        """
        if node.traits.is_part and not any(map(self._is_held_out, _parts_in(node)[1:])):
            return (self._is_held_out(node) and node.traits.trained) or node
        if len(node.parents) > 1:
            return self._of_several(node, needed, is_seen)
        if not node.parents:
            return node
        stage, parent = node.traits.stage, node.parents[0]
        if not stage or stage.traits.partners or not stage.affects(needed):
            return self.data(parent, needed, is_seen)
        if stage.traits.augments and not is_seen:
            return self.data(parent, needed, is_seen)
        is_seen |= not stage.traits.projects and bool(
            stage.traits.function or stage.traits.reads is None
        )
        below = self.data(parent, stage.needs(Request(needed)).fields, is_seen)
        # Each part has keys of its own, which would give each other figures.
        changes: dict[str, Any] = {"parent": below, "key": derive_key(stage.name), "fusion": None}
        return dataclasses.replace(node, **changes)

    def _of_several(self, node: Node, needed: FieldSet, is_seen: bool) -> Node:
        parents = node.parents
        if node.traits.order is not Order.KEPT:
            return Concat(tuple(self.data(each, needed, is_seen) for each in parents))
        if needed is not ALL_FIELDS:
            holders = [each for each in parents if needed.names & {*field_names(each)}]
            if len(holders) == 1:
                return self.data(holders[0], needed, is_seen)
        found = tuple(self.data(each, needed, is_seen) for each in parents)
        if len({each.size for each in found}) == 1:
            return node.with_parents(found)
        if any(map(self._is_held_out, _parts_in(node))):
            raise _not_at_hand("held-out")
        return node


def _of_few_blocks(blocks: Indices, most: int) -> Indices:
    """Every rank downloads these for itself."""
    starts = run_starts(blocks)
    order = shuffled(np.arange(len(blocks)), len(blocks), np.uint64(0))
    count = max(int(np.searchsorted(np.cumsum(blocks[order]), most)) + 1, _LEAST_REMOTE_BLOCKS)
    rows = np.concatenate([np.arange(starts[n], starts[n + 1]) for n in sorted(order[:count])])
    return rows[np.unique(np.linspace(0, len(rows) - 1, most).astype(np.int64))]
