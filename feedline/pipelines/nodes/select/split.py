"""Disjoint parts that are the same in every epoch, and stay so as the data changes."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.contract.facts import Facts
from feedline.contract.request import PLAIN, Request
from feedline.core.batch import ORIGIN, Array, Batch, Column, Indices, Keys, promoted
from feedline.core.checking import checked_weights, field_name, whole_number
from feedline.core.columns import categories
from feedline.core.digest import call_text, derive_key
from feedline.core.errors import UsageError, warn
from feedline.core.relatives import components, has_repeats, is_among, neighbours_alike
from feedline.core.runs import run_starts
from feedline.core.runtime.locks import cached_property
from feedline.kernels import origins as marks
from feedline.kernels.ids import id_names, id_places
from feedline.kernels.origins import LOT, NAME, Origins, named
from feedline.kernels.random import row_keys
from feedline.pipelines.nodes.select.subset import Runs, Span, Subset
from feedline.pipelines.ordering.epochs import earlier_repeats
from feedline.pipelines.ordering.partition import partition
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import (
    LARGEST_TABLE,
    Node,
    NodeTraits,
    Order,
    SamePositions,
    check_table_fits,
    walk,
)
from feedline.pipelines.plan.origins import Kinship, origins
from feedline.pipelines.plan.tree import has_whole_blocks, reordered_by, sources_among

# So that the steps between origins and names stay in the processor's cache.
_SETTLED_AT_ONCE = 2**15
#: Thirds may be written as 0.34, 0.33 and 0.33.
_EQUAL_FOLDS = 0.05
_ONE_FIELD = " Put such values into one field first, with map() or fl.join()."


@dataclass(frozen=True, eq=False)
class SplitPart(SamePositions):
    """Its samples remember the split, for a later one and for ``tracks``."""

    parent: Subset | Runs | Span
    #: For each sample its group, if a field has named those.
    groups: Keys | None = None
    is_scattered: bool = False
    #: None for the part that is trained on itself, and for folds.
    trained: "SplitPart | None" = None

    @cached_property
    def traits(self) -> NodeTraits:
        return NodeTraits(
            Order.KEPT, forwards=True, descent=self._descent, is_part=True, trained=self.trained
        )

    def _descent(self, earlier: Origins, positions: Indices) -> Origins:
        lots = earlier[:, LOT] | (marks.SCATTERED if self.is_scattered else np.uint64(0))
        lots += lots & marks.SPLITS < marks.SPLITS
        if self.groups is None:
            return named(earlier[:, NAME], lots)
        return named(self.groups[positions % self.size], lots & marks.MARKS & ~marks.LOST)

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        batch = self.parent.read(positions, request)
        if request.origins:
            batch[ORIGIN] = self._descent(np.asarray(batch[ORIGIN]), positions)
        return batch

    def column(self, name: str, positions: Indices | None = None) -> Column:
        return self.parent.column(name, positions)


def split(
    base: Built[Node],
    fractions: Mapping[str, float],
    seed: int | None,
    stratify: str | None,
    group: str | bool | None,
    key: str | None,
    contiguous: bool,
    gap: int,
) -> dict[str, Built[Node]]:
    node, (lineage, _) = base.node, base.lineage.keyed("split", seed)
    if cause := reordered_by(node):
        raise UsageError(
            f"split() follows {cause}, so samples would leak between the parts from one epoch "
            "to the next. Split first, then do that to each part."
        )
    _check_arguments(fractions, seed, stratify, group, key, contiguous, gap)
    _refuse_measured(base.facts)
    if (group, key, contiguous) == (None, None, False):
        _refuse_joined_relatives(node)
    settings: dict[str, Any] = {"stratify": stratify, "group": group, "key": key}
    if contiguous:
        parts = _in_order(node, fractions, gap, keeps_relatives=group is not False)
        settings |= {"contiguous": True, "gap": gap or None}
    else:
        settings = {"seed": 0 if seed is None else lineage.seed} | settings
        if key is None:
            parts = _by_rank(base, fractions, settings["seed"], stratify, group)
        else:
            parts = _by_key(base, fractions, settings["seed"], key, group is not False)
    call = call_text("split", fractions, **settings)
    trained = _trained_part(fractions, node.size - gap * (len(fractions) - 1))
    made = {}
    for name in fractions:
        part, held_out = parts[name], None if _is_named_as_trained(name) else base.facts.held_out
        if name != trained:
            part, held_out = (
                replace(part, trained=None if trained is None else parts[trained]),
                str(name),
            )
        own = lineage.part(f"{call}[{name!r}]", part.parent.stamp)
        made[name] = Built[Node](part, own, replace(base.facts, held_out=held_out))
    return made


def _trained_part(fractions: Mapping[str, float], size: int) -> str | None:
    """None for the folds of a cross-validation. A name counts first, as in few-shot learning."""
    names, shares = _largest_first(fractions, size)
    are_folds = len(names) > 2 and np.allclose(shares, shares[0], rtol=_EQUAL_FOLDS)
    return next(filter(_is_named_as_trained, names), None if are_folds else names[0])


def _is_named_as_trained(name: str) -> bool:
    return str(name).lower().startswith("train")


def _refuse_measured(facts: Facts) -> None:
    for name, record in facts.records.current.items():
        if record.is_measured:
            raise UsageError(
                f"normalize has measured field {name!r} on all these samples, so also on those "
                "that split() is to hold out. Split first: normalize then gives every part the "
                "figures of the training part. To keep these figures, give them as mean= and std=, "
                f"or say with_meta(feedline_fields={{{name!r}: {{'is_measured': None}}}})."
            )


def _refuse_joined_relatives(node: Node) -> None:
    """A join has the origins of its first part. Rows that it repeats for an id are no relatives."""
    for join in (e for e in walk(node) if e.traits.order is Order.KEPT and len(e.parents) > 1):
        rows = np.arange(min(join.size, _SETTLED_AT_ONCE))
        first, *others = (_settled(each, rows, False, False)[0] for each in join.parents)
        for number, names in enumerate(others, 1):
            left, right = neighbours_alike(names)
            if not join.parents[number].traits.repeats and (first[left] != first[right]).any():
                raise UsageError(
                    f"part {number} of join() has samples that were made from one original, and "
                    "split() goes by part 0, which does not know that. Put that part first, or "
                    "give group= a field of ids, or False."
                )


def _check_arguments(
    fractions: Any, seed: Any, stratify: Any, group: Any, key: Any, contiguous: Any, gap: Any
) -> None:
    if not isinstance(fractions, Mapping):
        raise UsageError("split() takes a dict such as {'train': 0.9, 'valid': 0.1}")
    if not isinstance(contiguous, bool):
        raise UsageError(f"the contiguous of split() must be True or False, not {contiguous!r}")
    by_field = None if isinstance(group, bool) else group
    for argument, field in {"stratify": stratify, "group": by_field, "key": key}.items():
        if field is not None:
            field_name(argument, field, _ONE_FIELD)
    if whole_number("the gap of split()", gap, least=0) and not contiguous:
        raise UsageError("gap= leaves samples out between unbroken runs. Add contiguous=True.")
    if contiguous and (seed, stratify, by_field, key) != (None,) * 4:
        raise UsageError(
            "split(contiguous=True) cuts the samples in their order, so it takes no seed=, "
            "stratify=, key= or field for group=. Leave that out."
        )
    if key is not None and (stratify, by_field) != (None, None):
        raise UsageError(
            "split() takes key= with neither stratify= nor group=, since a sample's part must "
            "not depend on other samples. To keep groups together, make their field the key."
        )


def _shares(fractions: Mapping[str, float], size: int) -> Array:
    """They add up to 1, or to ``size``."""
    shares = checked_weights(list(fractions.values()), "the fractions of split()")
    if not (math.isclose(shares.sum(), 1, abs_tol=1e-6) or shares.sum() == size):
        raise UsageError(
            f"the fractions of split() add up to {shares.sum():g}. They must add up to 1, or be "
            f"counts that add up to {size:,}."
        )
    if not shares.all():
        raise UsageError(
            f"the part {[*fractions][shares.argmin()]!r} would be empty. Leave it out."
        )
    return shares


def _largest_first(fractions: Mapping[str, float], size: int) -> tuple[list[str], Array]:
    """So that the largest part keeps its samples, however the others are named or divided."""
    shares = dict(zip(fractions, _shares(fractions, size), strict=True))
    # Of equal parts, the one that is trained on must not follow the order that they are written in.
    names = sorted(shares, key=lambda n: (-round(shares[n], 9), not _is_named_as_trained(n)))
    return names, np.array([shares[name] for name in names])


def _by_rank(
    base: Built[Node],
    fractions: Mapping[str, float],
    seed: int,
    stratify: str | None,
    group: str | bool | None,
) -> dict[str, SplitPart]:
    node, by_field = base.node, isinstance(group, str)
    names, shares = _largest_first(fractions, node.size)
    for source in sources_among(walk(node)):
        if caveat := source.adapter.traits.split_caveat:
            warn(caveat)
    is_by_blocks = group in (None, True) and stratify is None and has_whole_blocks(node)
    runs = node.blocks[node.blocks > 0] if is_by_blocks else None
    firsts = run_starts([] if runs is None else runs)[:-1]
    rows = _every_row(node) if runs is None else firsts
    groups, lots = _settled(node, rows, group is not False, needs_names=not by_field)
    if isinstance(group, str):
        groups = _with_relatives(_ids(base, group, id_names), groups, lots)
    elif group is False:
        groups = _told_apart(groups)
    ranks = row_keys(derive_key(seed, "split"), _after_splits(groups, lots).view(np.int64))
    strata = None if stratify is None else strata_of(node, stratify)
    if (parts := partition(ranks, strata, shares / shares.sum(), runs)) is None:
        raise _too_few(node, len(names), len(np.unique(groups)), by_field)
    if runs is None:
        return _subsets(node, names, parts, groups, by_field)
    kept = ((name, parts == number) for number, name in enumerate(names))
    return {name: SplitPart(Runs(node, firsts[own], runs[own])) for name, own in kept}


def _by_key(
    base: Built[Node], fractions: Mapping[str, float], seed: int, field: str, keeps_relatives: bool
) -> dict[str, SplitPart]:
    node = base.node
    names, shares = _largest_first(fractions, node.size)
    if not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise UsageError("split() with key= cannot meet counts. Give fractions that add up to 1.")
    relatives, lots = _settled(node, _every_row(node), keeps_relatives, needs_names=False)
    groups = _ids(base, field, functools.partial(id_places, seed=seed))
    groups = _with_relatives(groups, relatives, lots) if keeps_relatives else groups
    parts = np.searchsorted(np.cumsum(shares)[:-1], _after_splits(groups, lots) / 2.0**64, "right")
    if not (counts := np.bincount(parts, minlength=len(names))).all():
        raise UsageError(
            f"none of the {len(np.unique(groups)):,} values of field {field!r} falls in the part "
            f"{names[counts.argmin()]!r}. Use a key with more values, a larger fraction or another "
            "seed."
        )
    return _subsets(node, names, parts, groups, by_field=True)


def _subsets(
    node: Node, names: list[str], parts: Array, groups: Keys, by_field: bool
) -> dict[str, SplitPart]:
    # A run of one group, such as a document's sequences, stays unbroken.
    is_scattered = (
        len(names) > 1 and 2 * np.count_nonzero(groups[1:] == groups[:-1]) < len(groups) - 1
    )
    subsets = {name: Subset.of(node, parts == number) for number, name in enumerate(names)}
    return {
        name: SplitPart(each, groups[each.indices] if by_field else None, bool(is_scattered))
        for name, each in subsets.items()
    }


def _in_order(
    node: Node, fractions: Mapping[str, float], gap: int, keeps_relatives: bool
) -> dict[str, SplitPart]:
    if (size := node.size - gap * (len(fractions) - 1)) < len(fractions):
        raise UsageError(
            f"split() cannot make {len(fractions)} parts from {node.size:,} samples"
            + (f" with gap={gap:,} between them. Lower gap." if gap else ".")
        )
    shares = _shares(fractions, size)
    sizes = np.diff(np.rint(np.cumsum(shares) / shares.sum() * size).astype(np.int64), prepend=0)
    while not sizes.all():
        sizes[[sizes.argmax(), sizes.argmin()]] += -1, 1
    firsts = run_starts(sizes + gap)[:-1]
    if keeps_relatives and node.size <= LARGEST_TABLE:
        _refuse_parted_relatives(node, firsts)
    spans = zip(fractions, firsts.tolist(), sizes.tolist(), strict=True)
    return {name: SplitPart(Span(node, first, count)) for name, first, count in spans}


def _refuse_parted_relatives(node: Node, firsts: Indices) -> None:
    """A cut through one run of relatives is what was asked for. One that comes again is not."""
    names, _ = _settled(node, _every_row(node), keeps_relatives=True, needs_names=False)
    if not has_repeats(names):
        return
    starts = np.flatnonzero(np.concatenate([[True], names[1:] != names[:-1]]))
    left, right = (starts[each] for each in neighbours_alike(names[starts]))
    is_parted = np.searchsorted(firsts, left, "right") != np.searchsorted(firsts, right, "right")
    if is_parted.any():
        one, other = sorted(int(each[is_parted.argmax()]) for each in (left, right))
        raise UsageError(
            f"split(contiguous=True) would part the samples {one:,} and {other:,}, which are "
            "copies, or one group of the source or of an earlier split(). Split before repeating "
            "samples. If they may be parted, give group=False."
        )


def _every_row(node: Node) -> range:
    check_table_fits(node.size)
    return range(node.size)


def _as_array(rows: Indices | range) -> Indices:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def _settled(
    node: Node, positions: Indices | range, keeps_relatives: bool, needs_names: bool
) -> tuple[Keys, Array]:
    kinship = Kinship.of(node)
    names, lots = np.empty(len(positions), np.uint64), np.empty(len(positions), np.uint32)
    for start in range(0, len(positions), _SETTLED_AT_ONCE):
        rows = slice(start, start + _SETTLED_AT_ONCE)
        names[rows], lots[rows] = kinship.settled(origins(node, _as_array(positions[rows])))
    found = np.bitwise_or.reduce(lots) if keeps_relatives else np.uint32(0)
    if found & marks.MIXED:
        raise UsageError(
            "split() follows stored rows that each mix several samples, as those of pack() and "
            "mixup do, so one sample could be in two parts. Split first, and write each part. If "
            "no sample is in two rows, give group=False."
        )
    if found & marks.LOST and needs_names:
        raise UsageError(
            "split() cannot tell what these samples were made from: Feedline wrote their tars, but "
            "the .idx files and index.json that belong to them are not all there. Restore those, "
            "or run the same write again. For another split than the set had, give key=, a field "
            "for group=, or group=False."
        )
    return names, lots


def _ids(base: Built[Node], field: str, numbered: Callable[[Column, str], Keys]) -> Keys:
    """A place in a list changes as the list grows, so it gives way to what it names."""
    column, record = promoted(base.node.column(field)), base.facts.records[field]
    names: dict[Any, Any] = record.value_names
    if isinstance(entries := base.facts.entries.get(record.lookup or ""), list):
        names = dict(enumerate(map(_name_of, entries)))
    if not names:
        return numbered(column, field)
    values, codes = categories(column, field)
    return numbered([names.get(value, value) for value in values], field)[codes]


def _name_of(entry: Any) -> Any:
    name = entry.get("name", entry) if isinstance(entry, dict) else entry
    return name if isinstance(name, str | int | float) else json.dumps(name, sort_keys=True)


def _with_relatives(ids: Keys, relatives: Keys, lots: Array) -> Keys:
    """Groups that hold relatives become one, unless the field is meant to cut across those.

    It is if most samples would then be one group, as when all places are split by their year.
    """
    if not has_repeats(relatives):
        return ids
    left, right = neighbours_alike(relatives)
    if (ids[left] == ids[right]).all():
        return ids
    # They take the id that comes first: a copy's last, and not the lowest, which key= would favour.
    is_copy = ~is_among(ids, ids[lots & marks.COPY == 0])
    precedence = row_keys(0, ids) >> np.uint64(1) | is_copy.astype(np.uint64) << np.uint64(63)
    _, firsts, codes = np.unique(precedence, return_index=True, return_inverse=True)
    joined = components(len(firsts), codes[left], codes[right])[codes]
    is_across = 2 * np.bincount(joined).max() > len(ids) and (
        np.bincount(joined).max() > 1.5 * np.bincount(codes).max()
    )
    return ids if is_across else ids[firsts[joined]]


def _told_apart(names: Keys) -> Keys:
    """The first of some relatives keeps its name."""
    earlier = earlier_repeats(names)
    return np.where(earlier, row_keys(0, names + earlier.astype(np.uint64)), names)


def _after_splits(groups: Keys, lots: Array) -> Keys:
    """Other numbers after each split, since the same ones would have been sorted out by it."""
    if not np.bitwise_or.reduce(lots) & marks.SPLITS:
        return groups
    splits = lots & np.uint32(marks.SPLITS)
    if splits.min() < splits.max():
        distinct, codes = np.unique(groups, return_inverse=True)
        np.maximum.at(most := np.zeros(len(distinct), splits.dtype), codes, splits)
        splits = most[codes]
    return np.where(splits, row_keys(1, groups + splits), groups)


def _too_few(node: Node, part_count: int, group_count: int, by_field: bool) -> UsageError:
    message = f"split() cannot make {part_count} parts from {group_count}"
    if group_count == node.size:
        return UsageError(f"{message} samples.")
    remedy = "They are copies, or overlap. To part them all the same, give group=False."
    if by_field:
        remedy = "Name a field with more values."
    elif has_whole_blocks(node):
        remedy = (
            "Each block is one group with all that overlap it, so give its source block= or the "
            "like to make more. Or name a field for group=, or give group=False."
        )
    return UsageError(f"{message} groups of samples that stay together. {remedy}")


def strata_of(node: Node, field: str) -> Array:
    return value_codes(promoted(node.column(field)), field)


def value_codes(column: Column, field: str) -> Array:
    """A number for each distinct value or row."""
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return np.unique(column, axis=0, return_inverse=True)[1].reshape(-1)
    return categories(column, field)[1]
