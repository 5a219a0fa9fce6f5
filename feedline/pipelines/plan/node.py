"""The contract between the nodes of a pipeline."""

import dataclasses
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeGuard

import numpy as np

from feedline.contract.notes import FieldNotes
from feedline.contract.request import PLAIN, Request
from feedline.contract.traits import NO_CODE, RunTraits
from feedline.core.batch import Array, Batch, Column, Indices
from feedline.core.errors import UsageError
from feedline.core.runtime.locks import cached_property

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


class NotFixedError(Exception):
    """The samples of an epoch differ from those of the next, because of the named stage."""


@dataclass(frozen=True, eq=False)
class Node(ABC):
    """A function from unbounded positions to samples.

    A subclass must write the seven abstract members, of which ``Wrapper`` has all for one parent.
    Whatever follows from them is a function in ``tree.py``.

    A node is *fixed* if index i holds the same original in every epoch. Choosing samples by a
    column is only right on a fixed node, so ``where`` and ``balance`` look beneath shuffles
    with ``unshuffled``, ``fixed_index`` and ``restrict``.
    """

    #: False if it holds its samples, so that a read never reaches its parents.
    reads_parents: ClassVar[bool] = True
    #: What errors add to a sample's name, if a row may be another sample than ``route`` says.
    name_suffix: ClassVar[str] = ""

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
        """As ``route``, for a node that has to read its rows to know them."""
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
    def code(self) -> RunTraits:
        """How the plugin code of this node itself, ignoring its parents, may be run."""
        return NO_CODE

    @cached_property
    def depth(self) -> int:
        return 1 + max((parent.depth for parent in self.parents), default=0)

    @property
    def meta(self) -> dict[str, Any]:
        return self.parents[0].meta

    @property
    def notes(self) -> FieldNotes:
        return self.parents[0].notes

    @property
    def blocks(self) -> Indices:
        """Sizes of the runs of indices that are cheap to read together."""
        return np.array([self.size])

    def group_runs(self) -> Indices | None:
        """Lengths of runs of samples with one origin, if known: ``split`` then needs no table."""
        return None

    def varies(self, name: str | None) -> bool:
        """Whether a field of one original (or any field) may differ from epoch to epoch."""
        return any(parent.varies(name) for parent in self.parents)

    def parent_stops(self, stop: int) -> list[int]:
        """For each parent, a bound: the positions below ``stop`` read only positions below it."""
        return [-(-stop // self.size) * parent.size for parent in self.parents]

    def unshuffled(self) -> "Node":
        """The same samples in a fixed order; the node itself if it is fixed."""
        parents = tuple(parent.unshuffled() for parent in self.parents)
        return self if parents == self.parents else self.with_parents(parents)

    def fixed_index(self, positions: Indices) -> Indices:
        """Where the samples at some positions stand in ``unshuffled()``."""
        return positions % self.size

    def restrict(self, keep: Array) -> "Node":
        """For a node that is not fixed: the samples that ``keep`` marks in ``unshuffled()``."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone: cached tables and locks are made again."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclass(frozen=True, eq=False)
class Wrapper(Node):
    """A node whose samples are those of one parent, at the positions that ``locate`` gives."""

    parent: Node

    def locate(self, positions: Indices) -> Indices:
        return positions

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


def only_reorders(node: Node) -> TypeGuard[Wrapper]:
    """Whether a read of it is just a read of its parent, at the positions that it locates."""
    return isinstance(node, Wrapper) and type(node).read is Wrapper.read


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
