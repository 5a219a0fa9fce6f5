"""Which samples belong to which class, from labels, lists of labels, rows of booleans or shares."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.batch import Array, Column, Indices, promoted
from feedline.core.columns import categories
from feedline.core.errors import UsageError, listing
from feedline.core.runs import run_starts
from feedline.pipelines.ordering.members import group_by_class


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
