"""The node that holds its parent's samples."""

from dataclasses import dataclass

import numpy as np

from feedline.contract.request import PLAIN, Request
from feedline.core.batch import ORIGIN, Batch, Column, Indices, row_count, same_values
from feedline.core.checking import byte_size
from feedline.core.errors import UsageError, listing, size_text
from feedline.core.runtime.machine import memory_share
from feedline.core.terminal import progress
from feedline.pipelines.nodes.held import HeldColumn
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, NodeTraits, Order, SamePositions
from feedline.pipelines.plan.origins import origins
from feedline.pipelines.plan.reading import read_at, read_in_chunks
from feedline.pipelines.plan.scanning import scanned, scanned_lengths
from feedline.pipelines.plan.tree import code_of, reordered_by, running, stages_among

# The first samples may be unlike the rest, so they must promise far too much to be refused.
_SURELY_TOO_MUCH = 4
_ENOUGH_TO_JUDGE = 1000


@dataclass(frozen=True, eq=False)
class Cache(SamePositions):
    columns: dict[str, HeldColumn]
    #: Those that follow from another field, which a stage on the way may have changed.
    derived: frozenset[str]

    traits = NodeTraits(Order.KEPT, holds=True)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        indices = positions % self.size
        wanted = (name for name in self.columns if name in request.fields)
        batch: Batch = {name: self.columns[name].read(indices) for name in wanted}
        return batch | {ORIGIN: origins(self, positions)} if request.origins else batch

    def column(self, name: str, positions: Indices | None = None) -> Column:
        if name not in self.columns or name in self.derived:
            return self.parent.column(name, positions)
        return scanned(self, name, positions)

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        return scanned_lengths(self, name, positions)

    def varies(self, name: str | None) -> bool:
        return False


def cache(base: Built[Node], budget: int | str | None) -> Built[Node]:
    node, limit = base.node, memory_share() // 2 if budget is None else byte_size("budget", budget)
    _refuse_randomness(node)
    held = Cache(node, {}, frozenset(base.facts.records.derivations()))
    done = 0
    with progress("Caching", node.size) as advance:
        for batch in read_in_chunks(node, range(node.size), fixed=not code_of(node).row_wise):
            # What does not say whether it is random shows it by differing in the next epoch.
            if not done or node.varies(None):
                again = read_at(node, node.size + done + np.arange(row_count(batch)))
                if changed := [n for n in batch if not same_values(batch[n], again.get(n))]:
                    raise _frozen(f"code that changes the field {changed[0]!r} in each epoch")
            if done and batch.keys() != held.columns.keys():
                raise UsageError(
                    f"sample {done} has the fields {listing(batch)}, but the first has "
                    f"{listing(held.columns)}. Give every sample the same fields."
                )
            for name, column in batch.items():
                held.columns.setdefault(name, HeldColumn(column)).add(column)
            done += row_count(batch)
            _check_budget(held.nbytes, done, node.size, limit)
            advance(row_count(batch))
    return base.then(held, base.lineage.then("cache()"))


def _refuse_randomness(node: Node) -> None:
    cause = reordered_by(node)
    random = [stage.name for stage in stages_among(running(node)) if stage.traits.random]
    if code_of(node).follows_batch:
        raise UsageError("cache() follows a pad whose length follows the batch. Put cache() first.")
    if cause or random:
        raise _frozen(cause or f"the random {random[0]}")


def _frozen(cause: str) -> UsageError:
    return UsageError(
        f"cache() follows {cause}, and would freeze it at its first epoch. Put cache() before "
        "that. To keep fixed copies on purpose, write() them."
    )


def _check_budget(used: int, done: int, total: int, budget: int) -> None:
    expected = used / done * total
    if used > budget or (done >= _ENOUGH_TO_JUDGE and expected > _SURELY_TOO_MUCH * budget):
        raise UsageError(
            f"cache() would need about {size_text(expected)} for {total:,} samples, and its budget "
            f"is {size_text(budget)}. Raise budget=, take() fewer, or write() shards instead."
        )
