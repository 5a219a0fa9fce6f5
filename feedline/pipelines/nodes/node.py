"""The contract between the stages of a pipeline."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from feedline.core.batch import Array, Batch, Column, Indices, Keys
from feedline.core.digest import derive_key
from feedline.core.errors import UsageError

Result = TypeVar("Result")

#: Stages that keep a table with an entry a sample index it with 32 bits.
LARGEST_TABLE = 2**31 - 1
_LARGE_TABLE = 2**24
#: Positions are int64, and this leaves room for thousands of epochs.
LONGEST_EPOCH = 10**15


def _call(function: Callable[[], Result]) -> Result:
    return function()


@dataclass(frozen=True)
class Request:
    """How a read is to be done."""

    #: For shards: add the ORIGIN column, and leave files ``Encoded`` where nothing changes them.
    for_storage: bool = False
    #: Runs code that is not thread-safe; a reader with many threads sends it all to one.
    run_serial: Callable[[Callable[[], Any]], Any] = _call


PLAIN = Request()


class NotFixedError(Exception):
    """The samples of an epoch differ from those of the next, because of the named stage."""


@dataclass(frozen=True, eq=False)
class Node:
    """A function from unbounded positions to samples.

    A node is *fixed* if index i holds the same original in every epoch. Choosing samples by a
    column is only right on a fixed node, so ``where`` and ``balance`` look beneath shuffles
    with ``unshuffled``, ``fixed_index`` and ``restrict``.
    """

    @property
    def size(self) -> int:
        raise NotImplementedError

    @property
    def parents(self) -> tuple["Node", ...]:
        return ()

    def with_parents(self, parents: tuple["Node", ...]) -> Self:
        return self

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        """A batch that nothing else refers to."""
        raise NotImplementedError

    def values(self, name: str, positions: Indices | None = None) -> Column:
        """One field, of all epoch 0 by default, as cheaply as possible. Not to be written to."""
        raise NotImplementedError

    def origins(self, positions: Indices) -> Keys:
        """Equal for samples that ``split`` must keep together."""
        raise NotImplementedError

    def group_runs(self) -> Indices | None:
        """Lengths of runs of samples with one origin, if known: ``split`` then needs no table."""
        return None

    def name_sample(self, position: int) -> str:
        raise NotImplementedError

    @property
    def blocks(self) -> Indices:
        return np.array([self.size])

    @property
    def meta(self) -> dict[str, Any]:
        return self.parents[0].meta

    @property
    def preferred_codecs(self) -> dict[str, str]:
        return self.parents[0].preferred_codecs

    @property
    def thread_safe(self) -> bool:
        """Of this node's own code, as is ``row_wise``."""
        return True

    @property
    def row_wise(self) -> bool:
        """Whether it surely cannot tell how rows were divided into batches."""
        return True

    @property
    def seeds_globals(self) -> bool:
        """Whether it borrows the global generators, and so must not run beside the model."""
        return False

    @property
    def follows_batch(self) -> bool:
        """Whether its output is meant to depend on the batch."""
        return False

    def reordered_by(self) -> str | None:
        """The stage that gives each epoch another order or other samples; None if it is fixed."""
        try:
            return None if self.unshuffled() is self else "shuffle()"
        except NotFixedError as error:
            return str(error)

    def trace(self, positions: Indices) -> Iterator[tuple["Node", Indices]]:
        """The sources that a read of these positions would go to, and their indices there."""
        yield self, positions % self.size

    def varies(self, name: str | None) -> bool:
        """Whether a field of one original (or any field) may differ from epoch to epoch."""
        return any(parent.varies(name) for parent in self.parents)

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

    def rekeyed(self, salt: str, chosen: Callable[["Node"], bool]) -> "Node":
        """The same stages, with other random draws in those that are chosen."""
        parents = tuple(parent.rekeyed(salt, chosen) for parent in self.parents)
        node = self if parents == self.parents else self.with_parents(parents)
        if (key := key_of(self)) is None or not chosen(self):
            return node
        changes = {"key": derive_key(key, salt)}
        return dataclasses.replace(node, **changes)

    def walk(self) -> Iterator["Node"]:
        yield self
        for parent in self.parents:
            yield from parent.walk()

    def running(self) -> Iterator["Node"]:
        """The nodes whose code a read runs."""
        yield self
        for parent in self.parents:
            yield from parent.running()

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

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        return self.parent.read(self.locate(positions), request)

    def values(self, name: str, positions: Indices | None = None) -> Column:
        if positions is None and self.size > _LARGE_TABLE:
            # The source may refuse the column, and should do so before we fill the memory.
            self.parent.values(name, self.locate(np.arange(1)))
        return self.parent.values(name, self.locate(every_position(self, positions)))

    def origins(self, positions: Indices) -> Keys:
        return self.parent.origins(self.locate(positions))

    def trace(self, positions: Indices) -> Iterator[tuple[Node, Indices]]:
        return self.parent.trace(self.locate(positions))

    def name_sample(self, position: int) -> str:
        return self.parent.name_sample(int(self.locate(np.array([position]))[0]))


def key_of(node: Node) -> int | None:
    """None for a node that draws nothing."""
    return getattr(node, "key", None)


def every_position(node: Node, positions: Indices | None = None) -> Indices:
    """``positions``, or by default those of epoch 0."""
    if positions is not None:
        return positions
    check_table_fits(node.size)
    return np.arange(node.size)


def check_table_fits(size: int, remedy: str | None = None) -> None:
    if size > LARGEST_TABLE:
        raise UsageError(
            f"this needs a table with an entry for each of {size:,} samples, and the limit is "
            f"{LARGEST_TABLE:,}. {remedy or 'Use a smaller source, or take() a part of it first.'}"
        )
