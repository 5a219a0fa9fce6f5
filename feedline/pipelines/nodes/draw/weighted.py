"""Draws in proportion to a weight for each sample."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.checking import checked_weights, whole_number
from feedline.core.digest import call_text, derive_key, digest
from feedline.core.errors import UsageError
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.draw.shuffle import (
    Drawing,
    Windowed,
    beneath_shuffles,
    blocks_stamp,
    checked_windowing,
    refuse_shuffled,
)
from feedline.pipelines.nodes.select.where import guarded
from feedline.pipelines.ordering.permutation import WindowedOrder, shuffled
from feedline.pipelines.ordering.weighted import Line, fraction_bits, widths_of
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, NodeTraits, Order, check_table_fits
from feedline.pipelines.plan.scanning import Measure


@dataclass(frozen=True, eq=False)
class Weighted(Drawing):
    #: Each sample's expected draws in an epoch, in fixed point.
    widths: Indices
    length: int
    key: int
    #: The method that made it, for errors.
    chooser: str

    @property
    def size(self) -> int:
        return self.length

    @property
    def stamp(self) -> str:
        return digest(self.widths)

    @property
    def _line_blocks(self) -> Indices:
        return np.array([self.parent.size])

    @cached_property
    def _line(self) -> Line:
        return Line.of(self.widths, self.length, self._line_blocks, derive_key(self.key, "line"))

    def _mixed(self, positions: Indices) -> Indices:
        return shuffled(positions, self.length, np.uint64(self.key))

    def locate(self, positions: Indices) -> Indices:
        return self.afresh(*self._line.draws(self._mixed(positions)))

    @property
    def traits(self) -> NodeTraits:
        return NodeTraits(Order.DRAWN, self.chooser, forwards=True)


@dataclass(frozen=True, eq=False)
class WindowedWeighted(Windowed, Weighted):
    """The line is in the order of the blocks already, so this needs no table of draws."""

    window: int
    lanes: int

    @property
    def _line_blocks(self) -> Indices:
        return self.parent.blocks

    def _mixed(self, positions: Indices) -> Indices:
        return positions // self.size * self.size + self._orders.locate(positions, self._plan)

    def _plan(self, epoch: int) -> WindowedOrder:
        blocks, key = self._line.block_draws(epoch), derive_key(self.key, epoch)
        return WindowedOrder.plan(blocks, self.window, self.lanes, key)


def weighted(
    parent: Node, weights: Array, length: int, key: int, windowing: dict[str, int], chooser: str
) -> Weighted:
    widths = widths_of(np.require(weights, np.float64, ["C", "W"]), length, fraction_bits(length))
    kind = WindowedWeighted if windowing else Weighted
    return kind(parent, widths, length, key, chooser, **windowing)


def sample(
    base: Built[Node],
    given: Any,
    size: int | None,
    seed: int | None,
    window: int | None,
    lanes: int,
) -> Built[Node]:
    lineage, key = base.lineage.keyed("sample", seed)
    node, windowing = base.node, checked_windowing(window, lanes)
    length = node.size if size is None else whole_number("size", size)
    check_table_fits(node.size)
    fixed, key = beneath_shuffles(node, "sample()", key, bool(windowing))
    if isinstance(given, str):
        column = (by := Measure.named(fixed, given)).of(fixed)
        weights = checked_weights(column, f"the weights in field {given!r}")
        fixed = guarded(fixed, by.field, column, "sample()", by.is_length)
    else:
        refuse_shuffled(node, "sample()", "weights")
        weights = checked_weights(given, "the weights of sample()")
    if len(weights) != node.size:
        raise UsageError(
            f"sample() got {len(weights):,} weights for {node.size:,} samples. Give one for each "
            "sample, or the name of a field. For a weight for each class, use balance()."
        )
    drawn = weighted(fixed, weights, length, key, windowing, "sample()")
    settings = {"size": length, "seed": lineage.seed, **windowing}
    deciding = call_text("sample", **settings)
    call = call_text("sample", given, **settings) if isinstance(given, str) else deciding
    stamps = {"weights": drawn.stamp, **blocks_stamp(drawn)}
    return base.then(drawn, lineage.then_ordering(call, deciding, **stamps))
