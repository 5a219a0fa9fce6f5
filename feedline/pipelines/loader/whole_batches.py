"""The steps of a pass over a pipeline that has batches of its own. Ranks take them in turn."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from feedline.core.batch import Indices
from feedline.core.errors import UsageError
from feedline.core.runs import even_size
from feedline.core.runtime.locks import Lock
from feedline.pipelines.loader.steps import Rows, Step, Steps
from feedline.pipelines.plan.node import Batching, Node
from feedline.pipelines.plan.tree import running

_PROBED_POSITIONS = 1024


def batching_of(node: Node) -> Batching | None:
    """The batches that reach the end of a pipeline. It is refused if a later step breaks them."""
    found = next(((e, e.traits.batching) for e in running(node) if e.traits.batching), None)
    if found is None:
        return None
    batched, batching = found
    probed = np.append(np.arange(min(node.size, _PROBED_POSITIONS)), node.size - 1)
    if not np.array_equal(_positions_in(batched, node, probed), probed):
        remedy = "give its indices as one flat list" if batching.is_given else "leave it out"
        raise UsageError(
            f"a later step moves the rows of {batching.name} out of their batches. Put "
            f"{batching.name} after all that orders, mixes or chooses samples, or {remedy}."
        )
    second_epoch = np.array([node.size])
    if node.size == batched.size and _positions_in(batched, node, second_epoch)[0] == node.size:
        return batching
    cuts = functools.partial(_cuts_above, batched, batching, node)
    is_cut_alike = batching.is_given or node.size % batched.size == 0
    return batching._replace(cuts=cuts, is_steady=batching.is_steady and is_cut_alike)


def _positions_in(batched: Node, node: Node, positions: Indices) -> Indices:
    """Empty unless all come from there."""
    while node is not batched:
        routes = [] if node.traits.substitutes else node.route(positions)
        if not routes or len(routes[0].rows) < len(positions):
            return positions[:0]
        node, positions = routes[0].parent, routes[0].positions
    return positions


def _cuts_above(batched: Node, batching: Batching, node: Node, epoch: int) -> Indices:
    """For epochs that ``take`` has made shorter, or ``repeat`` longer."""
    first, size = int(_positions_in(batched, node, np.array([epoch * node.size]))[0]), batched.size
    epochs = range(first // size, -(-(first + node.size) // size))
    cuts = np.concatenate([each * size - first + batching.cuts(each) for each in epochs])
    return np.unique(cuts.clip(0, node.size))


def refuse_batch_size(batching: Batching | None, batch_size: int | None) -> None:
    """As far as can be told without the world size."""
    if batching is None and batch_size is None:
        raise UsageError(
            "loader() needs a batch_size, unless the pipeline has batches of its own, from batch() "
            "or reorder()."
        )
    if batching is None or batch_size in (None, batching.size):
        return
    if not (batching.is_given and batching.size):
        raise cut_batches(batching, f"batch_size={batch_size:,}")


def refuse_data_loader(node: Node) -> None:
    if (batching := batching_of(node)) and not (batching.is_given and batching.size):
        raise cut_batches(batching, "a DataLoader")


def goes_whole(batching: Batching, batch_size: int | None, world_size: int) -> bool:
    """Otherwise a step is one of a sampler's batches over all ranks, or several on one rank."""
    if batch_size is None or not (batching.is_given and batching.size):
        return True
    if batch_size * world_size == batching.size:
        return False
    if world_size == 1 and batch_size % batching.size == 0:
        return False
    if batch_size == batching.size:
        return True
    raise cut_batches(batching, f"batch_size={batch_size:,} with a world size of {world_size:,}")


def check_even(batching: Batching, epoch: int, size: int, crosses_epochs: bool) -> None:
    """For steps of one size."""
    if even_size(batching.cuts(epoch)) != batching.size:
        raise cut_batches(batching, f"in epoch {epoch:,}, one batch size")
    if crosses_epochs and size % (batching.size or 1):
        raise cut_batches(batching, "after an epoch's short last batch, steps= with a batch size")


def cut_batches(batching: Batching, cause: str) -> UsageError:
    flat = " If they may be cut, give the indices as one flat list." if batching.is_given else ""
    return UsageError(
        f"{cause} would cut the batches of {batching.name}. Call loader() with no batch size, and "
        f"each rank gets one whole batch a step.{flat}"
    )


class Bounds:
    """The position of each batch from some position on. Epochs are planned as they are needed."""

    def __init__(self, cuts: Callable[[int], Indices], size: int, start: int) -> None:
        self._cuts, self._size, self._lock = cuts, size, Lock()
        self._known = np.array([start])

    def to_end_of(self, epoch: int) -> Indices:
        while self._known[-1] < (epoch + 1) * self._size:
            self._extend()
        return self._known

    def __call__(self, first: int, stop: int) -> Indices:
        """Where those batches start, and then where the last ends."""
        while len(self._known) <= stop:
            self._extend()
        return self._known[first : stop + 1]

    def _extend(self) -> None:
        with self._lock:
            epoch, index = divmod(int(self._known[-1]), self._size)
            cuts = self._cuts(epoch)
            self._known = np.concatenate([self._known, epoch * self._size + cuts[cuts > index]])

    def divide_last(self, world_size: int) -> None:
        """Halve the batches of an incomplete last step until each rank has one.

        If it has too few rows for that, those of the step before are halved too.
        """
        known, count = self._known, len(self._known) - 1
        first = count - count % world_size
        if first and 0 < known[-1] - known[first] < world_size:
            first -= world_size
        last = known[first:]
        while (len(last) - 1) % world_size and (sizes := np.diff(last)).max() > 1:
            at = int(sizes.argmax())
            last = np.insert(last, at + 1, last[at] + sizes[at] // 2)
        self._known = np.concatenate([known[:first], last])


@dataclass(frozen=True)
class WholeSteps:
    """As ``Steps``. A rank that the last step has no batch for repeats one as filler."""

    bounds: Bounds
    #: The number of batches, over all ranks.
    count: int
    rank: int
    world_size: int
    #: The mean rows of a batch, for estimates.
    batch_size: int
    #: The end of its epoch, unless the pass runs on across epochs.
    end: int | None

    def __len__(self) -> int:
        return -(-self.count // self.world_size)

    @property
    def width(self) -> int:
        return self.world_size * self.batch_size

    @property
    def stop(self) -> int:
        return int(self.bounds(self.count, self.count)[0]) if self.end is None else self.end

    @property
    def filler(self) -> int:
        if not self.count % self.world_size:
            return 0
        return sum(rows - own for rows, own in self.step(len(self) - 1).whole or ())

    def position_at(self, step: int) -> int:
        batch = step * self.world_size
        return self.stop if batch >= self.count else int(self.bounds(batch, batch)[0])

    def position_after(self, step: int) -> int:
        return self.position_at(step + 1)

    def step(self, step: int) -> Step:
        first = step * self.world_size
        batches = np.arange(first, first + self.world_size)
        sizes = self._runs(batches)[1]
        own = sizes * (batches < self.count)
        whole = [*zip(sizes.tolist(), own.tolist(), strict=True)]
        return Step(int(own.sum()), step == len(self) - 1, whole)

    def most_together(self, step: int) -> int:
        return len(self) - step

    def positions(self, step: int, count: int, every: int = 1) -> Indices:
        rows = self.rows(step, max(min(count, len(self) - step), 1))
        return rows.positions[rows.valid][::every]

    def rows(self, step: int, count: int) -> Rows:
        batches = np.arange(step, step + count) * self.world_size + self.rank
        starts, sizes = self._runs(batches)
        ends = sizes.cumsum()
        positions = np.arange(ends[-1]) + np.repeat(starts + sizes - ends, sizes)
        return Rows(positions, np.repeat(batches < self.count, sizes), sizes.tolist(), None)

    def _runs(self, batches: Indices) -> tuple[Indices, Indices]:
        """Where each starts, and its size. Filler is the rank's batch before."""
        if batches[-1] >= self.count:
            earlier = (batches - self.world_size) % self.count
            batches = np.where(batches < self.count, batches, earlier)
        bounds = self.bounds(0, int(batches.max()) + 1)
        return bounds[batches], bounds[batches + 1] - bounds[batches]


AnySteps: TypeAlias = Steps | WholeSteps
