"""Classes in target shares: a mix of shuffled, cycling classes, or else by fitted weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.fields import Records
from feedline.core.batch import Array, Column, Indices, promoted
from feedline.core.checking import field_name, whole_number
from feedline.core.digest import call_text, derive_key
from feedline.core.errors import UsageError
from feedline.core.runs import run_starts
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.draw.classes import (
    Background,
    Classes,
    Memberships,
    background_of,
    drawn_classes,
    memberships,
    target_shares,
    without_no_data,
)
from feedline.pipelines.nodes.draw.shuffle import (
    Windowed,
    beneath_shuffles,
    blocks_stamp,
    checked_windowing,
)
from feedline.pipelines.nodes.draw.weighted import Weighted, weighted
from feedline.pipelines.nodes.select.where import guarded
from feedline.pipelines.ordering.fitting import fitted_weights
from feedline.pipelines.ordering.members import class_members, members_in_tiers
from feedline.pipelines.ordering.permutation import WindowedOrder
from feedline.pipelines.ordering.schedule import Schedule, ShortRuns, Tiers, has_rare_part
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, NodeTraits, Order, Wrapper, check_table_fits

_PLANNED_AT_ONCE = 2**16
_MAX_REPEATS = 20
#: Under fitted weights, every sample gets at least this share of an even weight.
_FLOOR = 0.1

_DRAWN = NodeTraits(Order.DRAWN, "balance()", forwards=True)


@dataclass(frozen=True, eq=False)
class Balance(Wrapper):
    classes: Classes
    length: int
    key: int
    #: Whether rare classes get the schedule that mixes them well.
    in_tiers: bool

    @property
    def size(self) -> int:
        return self.length

    @property
    def stamp(self) -> str:
        return self.classes.stamp

    @cached_property
    def _schedule(self) -> Schedule:
        kind = Tiers if self.in_tiers else ShortRuns
        return kind(self.classes.weights, self.length, derive_key(self.key, "schedule"))

    @cached_property
    def _members_key(self) -> np.uint64:
        return np.uint64(derive_key(self.key, "members"))

    def locate(self, positions: Indices) -> Indices:
        return self._draw(positions)

    def _draw(self, positions: Indices) -> Indices:
        classes = self.classes
        parts, counters = self._schedule.choose(positions)
        pools = classes.starts, classes.members, self.parent.size, classes.overlapping
        find = members_in_tiers if self.in_tiers else class_members
        return find(parts, counters, *pools, self._members_key)

    @property
    def traits(self) -> NodeTraits:
        return _DRAWN


@dataclass(frozen=True)
class _GroupedDraws:
    draws: Indices
    order: WindowedOrder

    @property
    def nbytes(self) -> int:
        return self.draws.nbytes

    def __call__(self, indices: Indices) -> Indices:
        return self.draws[self.order(indices)]


@dataclass(frozen=True, eq=False)
class WindowedBalance(Windowed, Balance):
    """The same draws in each epoch as ``Balance``, grouped by block and window-shuffled."""

    window: int
    lanes: int

    def locate(self, positions: Indices) -> Indices:
        return self._orders.locate(positions, self._plan)

    def _plan(self, epoch: int) -> _GroupedDraws:
        draws = np.empty(self.length, np.int64)
        parent_size, first = self.parent.size, epoch * self.length
        steps = [
            slice(start, min(start + _PLANNED_AT_ONCE, self.length))
            for start in range(0, self.length, _PLANNED_AT_ONCE)
        ]
        # With the index as the high digit and the epoch as the low, one sort in place groups them.
        radix = 2**62 // parent_size
        for step in steps:
            epochs, indices = np.divmod(self._draw(first + np.r_[step]), parent_size)
            draws[step] = indices * radix + epochs
        draws.sort()
        blocks = np.diff(np.searchsorted(draws, np.cumsum(self.parent.blocks) * radix), prepend=0)
        for step in steps:
            indices, epochs = np.divmod(draws[step], radix)
            draws[step] = epochs * parent_size + indices
        key = derive_key(self.key, epoch)
        return _GroupedDraws(draws, WindowedOrder.plan(blocks, self.window, self.lanes, key))


def balance(
    base: Built[Node],
    by: Any,
    weights: Any,
    size: int | None,
    seed: int | None,
    window: int | None,
    lanes: int,
    max_repeats: int | None,
    background: float | None,
    floor: float = _FLOOR,
) -> Built[Node]:
    lineage, key = base.lineage.keyed("balance", seed)
    windowing, facts = checked_windowing(window, lanes), base.facts
    length = base.node.size if size is None else whole_number("size", size)
    cap = None if max_repeats is None else whole_number("max_repeats", max_repeats)
    names = _field_names(by)
    fixed, key = beneath_shuffles(base.node, "balance()", key, bool(windowing))
    columns = {field: promoted(fixed.column(field)) for field in names}
    found, shares, unclassed = _targets(columns, facts.records, weights, background)
    for field, column in columns.items():
        fixed = guarded(fixed, field, column, "balance()")

    node: Balance | Weighted
    schedule = {}
    if found.amounts is not None or cap:
        draws, expected = _fitted(found, shares, unclassed, fixed.size, cap or _MAX_REPEATS, floor)
        by_class = dict(zip(found.values, expected.tolist(), strict=True))
        facts = facts.given({"expected_shares": _as_given(by_class, [*columns.values()])})
        node = weighted(fixed, draws, length, key, windowing, "balance()")
    else:
        if windowing:
            check_table_fits(length, "Lower size=, or leave out window=.")
        classes = drawn_classes(found, shares, unclassed)
        # A window shuffles the draws of a whole epoch, so rare classes mix well without tiers.
        in_tiers = has_rare_part(classes.weights) and not windowing
        schedule = {"schedule": "in tiers"} if in_tiers else {}
        kind = WindowedBalance if windowing else Balance
        node = kind(fixed, classes, length, key, in_tiers, **windowing)

    settings = {"size": length, "seed": lineage.seed, **windowing}
    extras = {"max_repeats": max_repeats, "background": background}
    call = call_text("balance", by, weights=weights, **settings, **extras)
    stamps = {"selection": node.stamp, **blocks_stamp(node), **schedule}
    lineage = lineage.then_ordering(call, call_text("balance", by, **settings), **stamps)
    return Built(node, lineage, facts)


def _field_names(by: Any) -> list[str]:
    remedy = " Give one name or a list of them. For a weight for each sample, use sample()."
    given = by if isinstance(by, list | tuple) and by else [by]
    return list(dict.fromkeys(field_name("by", each, remedy) for each in given))


def _targets(
    columns: dict[str, Column], records: Records, weights: Any, background: float | None
) -> tuple[Memberships, Array, Background]:
    """The classes, the share that each is to get, and the samples that have none."""
    labelled = {f: without_no_data(c, records.describing(f), weights) for f, c in columns.items()}
    found, shown = memberships(labelled), ", ".join(columns)
    # A field's own names come first, since another field may have the same ones.
    names = records.describing(shown).classes or records.main("class_to_idx") or {}
    shares = target_shares(found, weights, shown, names)
    # A sample of nothing but no data has nothing to learn from.
    if background is None and any(records.describing(f).unlabelled is not None for f in columns):
        background = 0
    size = len(next(iter(columns.values())))
    return found, shares, background_of(found, size, background, shown)


def _fitted(
    found: Memberships, shares: Array, background: Background, size: int, cap: int, floor: float
) -> tuple[Array, Array]:
    """Each sample's draws in an epoch of ``size``, and the share that each class then has."""
    codes, is_drawn = found.codes, np.zeros(size, bool)
    is_drawn[found.members[shares[codes] > 0]] = True
    draws, count = size * (1 - background.share), int(is_drawn.sum())
    _check_cap(draws, count, cap, "of the wanted classes", "give background= a larger share")
    _check_cap(size - draws, len(background.members), cap, "with no class", "lower background=")
    kept = is_drawn[found.members]
    starts = run_starts(np.bincount(codes[kept], minlength=len(shares)))
    members = (np.cumsum(is_drawn, dtype=np.int32) - 1)[found.members[kept]]
    amounts = np.ones(len(members)) if found.amounts is None else found.amounts[kept]
    weights, target = np.zeros(size), shares / math.fsum(shares)
    weights[is_drawn], expected = fitted_weights(
        starts, members, amounts, target, draws, cap, floor * draws / count
    )
    weights[background.members] = (size - draws) / max(1, len(background.members))
    return weights, expected


def _check_cap(draws: float, count: int, cap: int, which: str, remedy: str) -> None:
    if draws > count * cap * (1 + 1e-12):
        raise UsageError(
            f"the {count:,} samples {which} cannot fill {draws:,.0f} draws with max_repeats={cap}. "
            f"Raise that to {math.ceil(draws / count):,}, leave samples out with where(), or "
            f"{remedy}."
        )


def _as_given(by_class: dict[Any, float], columns: list[Column]) -> Any:
    """A list for the columns of an N×K field, and otherwise by each class's text."""
    first = columns[0]
    if len(columns) == 1 and isinstance(first, np.ndarray) and first.size > len(first):
        return [by_class.get(number, 0.0) for number in range(first.shape[1])]
    return {str(value): share for value, share in by_class.items()}
