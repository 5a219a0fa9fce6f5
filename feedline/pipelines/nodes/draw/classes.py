"""Which samples belong to which class, and the share that each class is to get."""

import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from feedline.contract.fields import Field
from feedline.core.batch import Array, Column, Indices, promoted
from feedline.core.checking import checked_weights
from feedline.core.columns import categories
from feedline.core.digest import digest
from feedline.core.errors import UsageError, listing, unknown
from feedline.core.runs import run_starts
from feedline.pipelines.ordering.members import group_by_class
from feedline.pipelines.ordering.schedule import forks


@dataclass(frozen=True)
class Memberships:
    """Class c is ``values[c]``, and has the samples ``members[starts[c]:starts[c + 1]]``."""

    values: list[Any]
    starts: Indices
    members: Array
    #: Whether a sample may be in several classes, or in none.
    overlapping: bool
    #: For each member, how much of it is of that class. None if it simply is.
    amounts: Array | None = None

    @property
    def totals(self) -> Array:
        if self.amounts is None:
            return np.diff(self.starts)
        return np.bincount(self.codes, self.amounts)

    @property
    def codes(self) -> Indices:
        """For each member, its class."""
        return np.repeat(np.arange(len(self.values)), np.diff(self.starts))

    def in_no_class(self, sample_count: int) -> Array:
        if not self.overlapping:
            return np.empty(0, np.int32)
        is_left = np.ones(sample_count, bool)
        is_left[self.members] = False
        return np.flatnonzero(is_left).astype(np.int32)


def memberships(columns: Mapping[str, Column]) -> Memberships:
    """With several fields, a class is a tuple of their values that some sample has."""
    each = {field: _of_column(column, field) for field, column in columns.items()}
    if len(each) == 1:
        return next(iter(each.values()))
    if len(several := [field for field, found in each.items() if found.overlapping]) > 1:
        raise UsageError(
            f"balance() can join only one field with several classes a sample to others, but got "
            f"{listing(several)}. Put their columns side by side in one field with map()."
        )
    first = each[several[0]] if several else next(iter(each.values()))
    codes = [first.codes if one is first else _labels(one)[first.members] for one in each.values()]
    joint = functools.reduce(_paired, codes)
    order = np.argsort(joint, kind="stable")
    starts = run_starts(np.bincount(joint))
    names = [
        [one.values[code] for code in own[order[starts[:-1]]].tolist()]
        for one, own in zip(each.values(), codes, strict=True)
    ]
    amounts = None if first.amounts is None else first.amounts[order]
    values = list(zip(*names, strict=True))
    return Memberships(values, starts, first.members[order], first.overlapping, amounts)


def _labels(found: Memberships) -> Indices:
    labels = np.empty(len(found.members), np.int64)
    labels[found.members] = found.codes
    return labels


def _paired(left: Indices, right: Indices) -> Indices:
    return np.unique(left * (right.max() + 1) + right, return_inverse=True)[1]


def _of_column(column: Column, field: str) -> Memberships:
    if isinstance(column, np.ndarray) and column.size != len(column):
        return _of_rows(column, field)
    if isinstance(column, list) and any(isinstance(v, list | set | np.ndarray) for v in column):
        return _of_lists(column, field)
    values, codes = _categories(column, field)
    return Memberships(values, *group_by_class(codes, len(values)), overlapping=False)


def _categories(column: Column, field: str) -> tuple[list[Any], Array]:
    values, codes = categories(column, field)
    if len(values) == len(codes) > 1 and any(isinstance(v, float) and v % 1 for v in values):
        raise UsageError(
            f"field {field!r} holds a different fraction in every sample, so it has no classes. "
            "Bin it into a new field with map(), and balance by that."
        )
    return values, codes


def _of_lists(column: list[Any], field: str) -> Memberships:
    lists = [each.tolist() if isinstance(each, np.ndarray) else each for each in column]
    lists = [e if isinstance(e, list | set) else [] if e is None else [e] for e in lists]
    if not (labels := list(itertools.chain.from_iterable(lists))):
        raise _no_classes(field)
    values, codes = _categories(promoted(labels), field)
    rows = np.repeat(np.arange(len(lists)), [*map(len, lists)])
    codes, members = np.divmod(np.unique(codes.astype(np.int64) * len(lists) + rows), len(lists))
    return Memberships(values, run_starts(np.bincount(codes)), members.astype(np.int32), True)


def _of_rows(column: Array, field: str) -> Memberships:
    is_boolean = column.dtype == bool or ((column == 0) | (column == 1)).all()
    if column.ndim != 2 or not (is_boolean or column.dtype.kind == "f"):
        remedy = (
            " If those are counts of classes, make floats of them with map(); if labels, a row."
        )
        raise UsageError(
            f"balance() needs one class a sample, a row of booleans that says which classes it "
            f"contains, or a row of floats with their shares, but field {field!r} is "
            f"{column.dtype} of shape {column.shape[1:]}.{remedy if column.ndim == 2 else ''}"
        )
    if not is_boolean and not (np.isfinite(column).all() and column.min() >= 0):
        raise UsageError(
            f"the shares in field {field!r} must be finite and not negative. Give a sample with no "
            "class a row of zeros."
        )
    if not (values := np.flatnonzero(column.any(axis=0)).tolist()):
        raise _no_classes(field)
    pools = [np.flatnonzero(column[:, value]).astype(np.int32) for value in values]
    starts, amounts = run_starts([*map(len, pools)]), None
    if not is_boolean:
        parts = [column[pool, value] for pool, value in zip(pools, values, strict=True)]
        amounts = np.concatenate(parts, dtype=np.float64)
    return Memberships(values, starts, np.concatenate(pools), True, amounts)


def _no_classes(field: str) -> UsageError:
    return UsageError(f"no sample belongs to any class in field {field!r}.")


class Background(NamedTuple):
    """The samples that have no class, and their share of the draws."""

    members: Array
    share: float


@dataclass(frozen=True)
class Classes:
    """Only the classes that are drawn from. Class c is ``members[starts[c]:starts[c + 1]]``."""

    starts: Indices
    members: Array
    weights: Array
    overlapping: bool

    @property
    def stamp(self) -> str:
        return digest(self.starts, self.members, forks(self.weights))


def drawn_classes(found: Memberships, shares: Array, background: Background) -> Classes:
    starts, members, counts = found.starts, found.members, np.diff(found.starts)
    if not shares.all():
        members = members[np.repeat(shares > 0, counts)]
        starts, shares = run_starts(counts[shares > 0]), shares[shares > 0]
    if background.share:
        members = np.append(members, background.members)
        starts = np.append(starts, len(members))
        shares = np.append(shares, math.fsum(shares) * background.share / (1 - background.share))
    return Classes(starts, members, shares, found.overlapping)


def background_of(found: Memberships, sample_count: int, given: Any, field: str) -> Background:
    members = found.in_no_class(sample_count)
    is_number = isinstance(given, numbers.Real) and not isinstance(given, bool)
    if given is not None and not (is_number and 0 <= given < 1):
        raise UsageError(f"background must be a share from 0 up to, but not, 1. It is {given!r}.")
    if given is None and len(members):
        raise UsageError(
            f"{len(members):,} of {sample_count:,} samples have no class in field {field!r}. Give "
            "them a share of the draws, as in background=0.1, or leave them out with background=0."
        )
    return Background(members, float(given) if given and len(members) else 0.0)


def without_no_data(column: Column, record: Field, weights: Any) -> Column:
    """In a column with an entry for each class, no data is none unless ``weights`` names it."""
    if isinstance(column, list) and record.legend and all(np.ndim(row) == 1 for row in column):
        # Each part of a concat counts up to its own highest value.
        width = max(map(len, column))
        column = np.array([np.pad(row, (0, width - len(row))) for row in column])
    is_counting = isinstance(column, np.ndarray) and column.ndim == 2 and column.dtype.kind in "fb"
    if not is_counting or (value := record.unlabelled) not in range(np.shape(column)[1]):
        return column
    if hasattr(weights, "__len__") and not isinstance(weights, str):
        given = _by_class(weights, [])
        if any(given.get(key) for key in (value, str(value), record.value_names.get(value))):
            return column
    return np.asarray(column * (np.arange(np.shape(column)[1]) != value))


def _by_class(weights: Any, values: list[Any]) -> dict[Any, Any]:
    if hasattr(weights, "items"):  # A pandas Series is no Mapping, and has an order of its own.
        return dict(weights.items())
    if not hasattr(weights, "__len__"):
        raise UsageError(f"weights must be {{class: weight}} or 'sqrt', not {weights!r}")
    if unlisted := [value for value in values if value not in range(len(weights))]:
        raise UsageError(
            f"a list of weights is for the classes 0 to {len(weights) - 1}, but there is a class "
            f"{unlisted[0]!r}. List them all, or give {{class: weight}}."
        )
    return dict(enumerate(weights))


def target_shares(found: Memberships, weights: Any, field: str, names: Mapping[str, int]) -> Array:
    """A weight for each class."""
    values = found.values
    if weights is None:
        return np.ones(len(values))
    if isinstance(weights, str):
        if weights not in ("equal", "sqrt"):
            raise unknown("weights", weights, ("equal", "sqrt"), "balance()")
        return np.sqrt(found.totals) if weights == "sqrt" else np.ones(len(values))
    weights = _by_class(weights, values)

    # A class may be given by value, by name, or as the text that a JSON or TOML key must be.
    places: dict[Any, int] = {str(value): place for place, value in enumerate(values)}
    places |= {name: places[str(value)] for name, value in names.items() if str(value) in places}
    places |= {value: place for place, value in enumerate(values)}
    shares = np.zeros(len(values))
    for given, weight in zip(weights, checked_weights(weights.values(), "weights"), strict=True):
        given = given if given in places or not isinstance(given, str) else _spelled(given, places)
        if given in places:
            shares[places[given]] = weight
        elif weight > 0 and isinstance(given, str) and names and given not in names:
            raise unknown("class", given, names, f"field {field!r}")
        elif weight > 0:
            raise UsageError(
                f"class {given!r} has weight {weight:g} but no samples in field {field!r}. "
                f"Remove it or give it weight 0. Classes with samples: {listing(values)}."
            )
    return shares


def _spelled(name: str, known: Iterable[Any]) -> str:
    """As it is among ``known``, which may be in another Unicode form."""
    composed = normalize("NFC", name)
    return next((k for k in known if isinstance(k, str) and normalize("NFC", k) == composed), name)
