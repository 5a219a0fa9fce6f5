"""What follows from the nodes' parents and routes, whatever kinds of node they are."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from feedline.contract.traits import RunTraits
from feedline.core.batch import Indices, Keys
from feedline.core.digest import derive_key
from feedline.core.errors import UsageError, listing
from feedline.core.runs import locate_in_runs, run_starts
from feedline.pipelines.nodes.source import SourceNode
from feedline.pipelines.plan.node import Node, NotFixedError


def walk(node: Node) -> Iterator[Node]:
    yield node
    for parent in node.parents:
        yield from walk(parent)


def running(node: Node) -> Iterator[Node]:
    """The nodes whose code a read runs."""
    yield node
    if node.reads_parents:
        for parent in node.parents:
            yield from running(parent)


def sources_among(nodes: Iterable[Node]) -> list[SourceNode]:
    return [node for node in nodes if isinstance(node, SourceNode)]


def code_of(node: Node) -> RunTraits:
    """How all the code that a read runs may be run."""
    return RunTraits.together(each.code for each in running(node))


def reordered_by(node: Node) -> str | None:
    """The stage that gives each epoch another order or other samples; None if it is fixed."""
    try:
        return None if node.unshuffled() is node else "shuffle()"
    except NotFixedError as error:
        return str(error)


def fixed_order(node: Node, chooser: str) -> Node:
    try:
        return node.unshuffled()
    except NotFixedError as error:
        remedy = {
            "take() after shuffle()": "For a fixed subset, use split() in place of take().",
            "mix()": f"Put {chooser} on each part before mix(), or join the parts with concat().",
        }.get(str(error), f"Put {chooser} first.")
        raise UsageError(
            f"{chooser} follows {error}, which gives other samples in each epoch. {remedy}"
        ) from None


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


def origins(node: Node, positions: Indices) -> Keys:
    """Equal for samples that ``split`` must keep together. A row has its main sample's."""
    if isinstance(node, SourceNode):
        return node.origins(positions % node.size)
    found = np.empty(len(positions), np.uint64)
    for route in reversed(node.route(positions)):
        found[route.rows] = origins(route.parent, route.positions)
    return found


def name_sample(node: Node, position: int) -> str:
    """The samples of the sources that a row is made from, for an error."""
    if isinstance(node, SourceNode):
        return node.name_sample(position)
    routes = node.route(np.array([position]))
    names = [name_sample(route.parent, at) for route in routes for at in route.positions.tolist()]
    return listing(names) + node.name_suffix


def true_names(node: Node, positions: Indices) -> list[list[str]]:
    """For each row, the samples of the sources that it is made from, its main sample first."""
    if isinstance(node, SourceNode):
        return [[node.name_sample(position)] for position in positions.tolist()]
    names: list[list[str]] = [[] for _ in positions]
    for route in node.true_route(positions):
        for row, found in zip(route.rows, true_names(route.parent, route.positions), strict=True):
            names[row] += found
    return names


def blocks_read(node: Node, positions: Indices) -> dict[Node, list[int]]:
    """For each source that a read of these positions goes to, the block of each sample there."""
    if not (len(positions) and node.reads_parents):
        return {}
    if isinstance(node, SourceNode):
        return {node: locate_in_runs(run_starts(node.blocks), positions % node.size)[0].tolist()}
    blocks: dict[Node, list[int]] = {}
    for route in node.route(positions):
        for source, numbers in blocks_read(route.parent, route.positions).items():
            blocks.setdefault(source, []).extend(numbers)
    return blocks
