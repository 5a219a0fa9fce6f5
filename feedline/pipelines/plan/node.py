"""The contract between the nodes of a pipeline."""

import dataclasses
import enum
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.contract.request import PLAIN, Request
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.traits import NO_CODE, RunTraits
from feedline.core.batch import Array, Batch, Column, Indices
from feedline.core.errors import UsageError

#: Stages that keep a table with an entry a sample index it with 32 bits.
LARGEST_TABLE = 2**31 - 1
_LARGE_TABLE = 2**24
#: Positions are int64, and this leaves room for thousands of epochs.
LONGEST_EPOCH = 10**15


class Route(NamedTuple):
    """Row ``rows[i]`` of a read is made from the sample at ``positions[i]`` of ``parent``."""

    parent: "Node"
    rows: Indices
    positions: Indices


class Order(enum.Enum):
    """What a node does to the order of its parents."""

    #: Its position p is its parent's position p.
    KEPT = enum.auto()
    #: It chooses or arranges samples, in the same way in every epoch.
    FIXED = enum.auto()
    #: It has its parent's samples, in another order in each epoch.
    SHUFFLED = enum.auto()
    #: It has other samples in each epoch, or an order that nothing can look beneath.
    DRAWN = enum.auto()


class StepShape(NamedTuple):
    """For an order that does its job only if a loader's steps fall on its runs of positions."""

    #: The positions of a run, over all ranks.
    width: int
    #: Whether a run may be several steps.
    is_divisible: bool
    #: Its call, and what that is meant to bring about.
    purpose: str


class Batching(NamedTuple):
    """For an order that is made of batches, each of which goes to one rank whole."""

    #: Its call.
    name: str
    #: For an epoch, the index at which each batch starts, and then the number of samples.
    cuts: Callable[[int], Indices]
    #: The batch size that a loader may name, if there is one.
    size: int | None
    #: Whether every epoch has as many batches.
    is_steady: bool
    #: Whether the user has put them together, and not Feedline.
    is_given: bool = False
    #: Whether the user has asked for no random order, as for an evaluation.
    is_unshuffled: bool = False


@dataclass(frozen=True)
class NodeTraits:
    """What the planner asks of a node by itself, ignoring its parents."""

    order: Order = Order.FIXED
    #: For errors, how a shuffled or drawn order was made, and what to do if it is in the way.
    name: str = ""
    remedy: str = "Put {chooser} first."
    #: Whether a read is just a read of its one parent, at the positions that it routes to.
    forwards: bool = False
    #: Whether it holds its samples, so that a read never reaches its parents.
    holds: bool = False
    #: How its plugin code may be run.
    code: RunTraits = NO_CODE
    stage: StageAdapter | None = None
    #: Those that it runs in branches of its own, where fields have other names.
    inner_stages: tuple[StageAdapter, ...] = ()
    #: How many nodes a read of it does in one pass, itself included.
    fused: int = 1
    #: Whether its key decides the values of samples, and not just their order.
    augments: bool = False
    #: Whether its order follows the random values that it finds in the samples.
    judges: bool = False
    #: Whether a row may be another sample than ``route`` says.
    substitutes: bool = False
    #: Whether it lists a sample twice in a fixed order, and reads that in spare epochs.
    repeats: bool = False
    #: The origins of its rows, from those of their main samples and from their positions.
    descent: Callable[[Array, Indices], Array] | None = None
    #: Whether it is a part of a split and, unless it is the one that is trained on, that one.
    is_part: bool = False
    trained: "Node | None" = None
    #: Whether each row continues the one before, although its order is drawn.
    continues: bool = False
    #: Whether each of its blocks has one origin, so that ``split`` needs no table.
    whole_blocks: bool = False
    #: The ``lanes=`` of a windowed order; 0 for any other.
    lanes: int = 0
    step: StepShape | None = None
    batching: Batching | None = None
    #: For one that makes fields and is no stage: the same on other samples, with fixed keys.
    remade: Callable[["Node"], "Node"] | None = None
    #: For a mix, the weights from each position on. A state binds them only up to its position.
    weights: Mapping[int, Array] | None = None


_PLAIN = NodeTraits()
_KEPT = NodeTraits(Order.KEPT)


@dataclass(frozen=True, eq=False)
class Node(ABC):
    """A function from unbounded positions to samples.

    A subclass must write the seven abstract members, of which ``Wrapper`` has all for one parent.
    Whatever follows from them is a function in ``tree.py``.

    A node is *fixed* if index i holds the same original in every epoch. Choosing samples by a
    column is only right on a fixed node, so ``where`` and ``balance`` look beneath shuffles
    with ``fixed_index`` and ``restrict``.
    """

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of samples in an epoch."""

    @property
    @abstractmethod
    def parents(self) -> tuple["Node", ...]: ...

    @abstractmethod
    def with_parents(self, parents: tuple["Node", ...]) -> Self: ...

    @abstractmethod
    def route(self, positions: Indices) -> list[Route]:
        """Where the rows at some positions come from.

        A row that is made from several samples is in several routes, its main sample's first.
        """

    def true_route(self, positions: Indices) -> list[Route]:
        """As ``route``, for a node that substitutes, and so has to read its rows to know them."""
        return self.route(positions)

    @abstractmethod
    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        """A batch of what the request asks for, which nothing else refers to."""

    @abstractmethod
    def column(self, name: str, positions: Indices | None = None) -> Column:
        """One field, of all epoch 0 by default, as cheaply as possible. Not to be written to."""

    @abstractmethod
    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        """The lengths of the values that ``column`` would give, as cheaply as possible."""

    @property
    def traits(self) -> NodeTraits:
        return _PLAIN

    @property
    def is_fixed(self) -> bool:
        return all(each.traits.order in (Order.KEPT, Order.FIXED) for each in walk(self))

    @property
    def blocks(self) -> Indices:
        """Sizes of the runs of indices that are cheap to read together."""
        return np.array([self.size])

    def varies(self, name: str | None) -> bool:
        """Whether a field of one original (or any field) may differ from epoch to epoch."""
        return any(parent.varies(name) for parent in self.parents)

    def parent_stops(self, stop: int) -> list[int]:
        """For each parent, a bound: the positions below ``stop`` read only positions below it."""
        return [-(-stop // self.size) * parent.size for parent in self.parents]

    def fixed_index(self, positions: Indices) -> Indices:
        """Where the samples at some positions stand once all shuffles are taken away."""
        return positions % self.size

    def restrict(self, keep: Array) -> "Node | None":
        """For a node that is not fixed: just the samples whose ``fixed_index`` is in ``keep``.

        None if it has its parent's fixed indices and no table, so that its parent can do that.
        """
        return None

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone: cached tables and locks are made again."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclass(frozen=True, eq=False)
class Wrapper(Node):
    """A node whose samples are those of one parent, at the positions that ``locate`` gives."""

    parent: Node

    def locate(self, positions: Indices) -> Indices:
        return positions

    def epoch_starts(self, epochs: Indices) -> Indices:
        """In a larger parent. Its epochs wrap, far beyond any real run, before they overflow."""
        most = max(1, 2**62 // self.parent.size)
        return (epochs % most if epochs.max(initial=0) >= most else epochs) * self.parent.size

    @property
    def size(self) -> int:
        return self.parent.size

    @property
    def parents(self) -> tuple[Node, ...]:
        return (self.parent,)

    def with_parents(self, parents: tuple[Node, ...]) -> Self:
        return dataclasses.replace(self, parent=parents[0])

    def route(self, positions: Indices) -> list[Route]:
        return [Route(self.parent, np.arange(len(positions)), self.locate(positions))]

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        return self.parent.read(self.locate(positions), request)

    def column(self, name: str, positions: Indices | None = None) -> Column:
        if positions is None and self.size > _LARGE_TABLE:
            # The source may refuse the column, and should do so before we fill the memory.
            self.parent.column(name, self.locate(np.arange(1)))
        return self.parent.column(name, self.locate(every_position(self, positions)))

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        return self.parent.lengths(name, self.locate(every_position(self, positions)))


@dataclass(frozen=True, eq=False)
class SamePositions(Wrapper):
    """A node whose position p is its parent's position p."""

    @property
    def traits(self) -> NodeTraits:
        return _KEPT

    @property
    def blocks(self) -> Indices:
        return self.parent.blocks

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        return self.parent.lengths(name, positions)

    def fixed_index(self, positions: Indices) -> Indices:
        return self.parent.fixed_index(positions)

    def parent_stops(self, stop: int) -> list[int]:
        return [stop]


def walk(node: Node) -> Iterator[Node]:
    """The node and all below it, each before its parents."""
    pending = [node]
    while pending:
        yield (each := pending.pop())
        pending += reversed(each.parents)


class Flat:
    """Pickles as its node, with those below it first, so that a long chain needs no deep stack."""

    def __init__(self, node: Any) -> None:
        self._nodes = [*walk(node)][::-1] if isinstance(node, Node) else [node]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._nodes, -1)


def depth_of(node: Node) -> int:
    depth, level = 0, {node}
    while level:
        depth, level = depth + 1, {parent for each in level for parent in each.parents}
    return depth


def every_position(node: Node, positions: Indices | None = None) -> Indices:
    """``positions``, or by default those of epoch 0."""
    if positions is not None:
        return positions
    check_table_fits(node.size)
    return np.arange(node.size)


def check_limits(size: int, depth: int) -> None:
    if size > LONGEST_EPOCH:
        raise UsageError(
            f"this gives an epoch of {size:,} samples, and the limit is {LONGEST_EPOCH:,}. For a "
            "longer run, use more epochs."
        )
    # A read takes two of Python's frames for each step of its chain.
    if depth > (most := sys.getrecursionlimit() * 2 // 5):
        raise UsageError(
            f"this chain is more than {most:,} steps deep, the limit. Join several functions in "
            "one map(), and give mix() or concat() all their pipelines at once."
        )


def check_table_fits(size: int, remedy: str | None = None) -> None:
    if size > LARGEST_TABLE:
        raise UsageError(
            f"this needs a table with an entry for each of {size:,} samples, and the limit is "
            f"{LARGEST_TABLE:,}. {remedy or 'Use a smaller source, or take() a part of it first.'}"
        )
