"""What follows from the nodes' parents and routes, whatever kinds of node they are."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.traits import RunTraits
from feedline.core.batch import Indices
from feedline.core.digest import derive_key
from feedline.core.errors import UsageError, listing
from feedline.core.runs import locate_in_runs, run_starts
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.plan.node import Node, NodeTraits, Order, Route, walk
from feedline.storage.blocks import BlockStore


def running(node: Node) -> Iterator[Node]:
    """The nodes whose code a read runs."""
    yield node
    if not node.traits.holds:
        for parent in node.parents:
            yield from running(parent)


def sources_among(nodes: Iterable[Node]) -> list[SourceNode]:
    return [node for node in nodes if isinstance(node, SourceNode)]


def stages_among(nodes: Iterable[Node]) -> list[StageAdapter]:
    traits = (node.traits for node in nodes)
    return [stage for each in traits for stage in (each.stage, *each.inner_stages) if stage]


def stores_of(node: Node) -> list[BlockStore]:
    """Those that a read may go to."""
    stores = (source.adapter.traits.store for source in sources_among(running(node)))
    return [store for store in stores if store is not None]


def windowed_orders(node: Node) -> list[int]:
    """The ``lanes=`` of each step with ``window=`` that a read of this node goes through."""
    return [each.traits.lanes for each in running(node) if each.traits.lanes]


def code_of(node: Node) -> RunTraits:
    """How all the code that a read runs may be run."""
    return RunTraits.together(each.traits.code for each in running(node))


def first_in_order(node: Node, order: Order) -> NodeTraits | None:
    return next((each.traits for each in walk(node) if each.traits.order is order), None)


def reordered_by(node: Node) -> str | None:
    """The step that gives each epoch another order or other samples; None if it is fixed."""
    step = first_in_order(node, Order.DRAWN) or first_in_order(node, Order.SHUFFLED)
    return step.name if step else None


def scattered_by(node: Node) -> str | None:
    """The step after which no sample continues the one before, if there is one."""
    steps = (
        each.traits for each in walk(node) if each.traits.order in (Order.SHUFFLED, Order.DRAWN)
    )
    return next((step.name for step in steps if not step.continues), None)


def unshuffled(node: Node) -> Node:
    """The same samples in a fixed order; the node itself if it is fixed. Nothing may be drawn."""
    parents = tuple(map(unshuffled, node.parents))
    if node.traits.order is Order.SHUFFLED:
        return parents[0]
    return node if parents == node.parents else node.with_parents(parents)


def fixed_order(node: Node, chooser: str) -> Node:
    """As ``unshuffled``, for a step that chooses among the samples, and so refuses a draw."""
    if drawn := first_in_order(node, Order.DRAWN):
        raise UsageError(
            f"{chooser} follows {drawn.name}, which gives other samples in each epoch. "
            + drawn.remedy.format(chooser=chooser)
        )
    return unshuffled(node)


def has_whole_blocks(node: Node) -> bool:
    """Whether each block has one origin."""
    while node.traits.order is Order.KEPT:
        node = node.parents[0]
    return node.traits.whole_blocks


def key_of(node: Node) -> int | None:
    """None for a node that draws nothing."""
    return getattr(node, "key", None)


def rekeyed(node: Node, salt: str, chosen: Callable[[Node], bool]) -> Node:
    """The same stages, with other random draws in those that are chosen."""
    parents = tuple(rekeyed(parent, salt, chosen) for parent in node.parents)
    rebuilt = node if parents == node.parents else node.with_parents(parents)
    if (key := key_of(node)) is None or not chosen(node):
        return rebuilt
    changes = {"key": derive_key(key, salt)}
    return dataclasses.replace(rebuilt, **changes)


def traced(
    node: Node, positions: Indices, route: Callable[[Node, Indices], list[Route]]
) -> Iterator[tuple[SourceNode, Indices, Indices]]:
    """Each source that some rows are made from, with those rows and their positions there.

    A row's main sample comes before its others. Nothing is read, so this can look far ahead.
    """
    pending = [Route(node, np.arange(len(positions)), positions)]
    while pending:
        node, rows, positions = pending.pop()
        for source in sources_among([node]):
            yield source, rows, positions
        pending += [r._replace(rows=rows[r.rows]) for r in reversed(route(node, positions))]


def name_sample(node: Node, position: int) -> str:
    """The samples of the sources that a row is made from, for an error."""
    if sources := sources_among([node]):
        return sources[0].name_sample(position)
    routes = node.route(np.array([position]))
    names = [name_sample(route.parent, at) for route in routes for at in route.positions.tolist()]
    return listing(names) + (", or its redraw" if node.traits.substitutes else "")


def true_names(node: Node, positions: Indices) -> list[list[str]]:
    """For each row, the samples of the sources that it is made from, its main sample first."""
    names: list[list[str]] = [[] for _ in positions]
    for source, rows, found in traced(node, positions, lambda each, at: each.true_route(at)):
        for row, position in zip(rows, found.tolist(), strict=True):
            names[row].append(source.name_sample(position))
    return names


def routes_read(node: Node, positions: Indices) -> list[Route]:
    """Those that a read follows."""
    return node.route(positions) if len(positions) and not node.traits.holds else []


def indices_read(node: Node, positions: Indices) -> dict[SourceNode, Indices]:
    """For each source that a read of these positions goes to, its samples there."""
    parts: dict[SourceNode, list[Indices]] = {}
    for source, _, found in traced(node, positions, routes_read):
        parts.setdefault(source, []).append(found % source.size)
    return {source: np.concatenate(each) for source, each in parts.items()}


def blocks_read(node: Node, positions: Indices) -> dict[SourceNode, list[int]]:
    """Likewise, the block of each sample."""
    return {
        source: locate_in_runs(run_starts(source.blocks), indices)[0].tolist()
        for source, indices in indices_read(node, positions).items()
    }
