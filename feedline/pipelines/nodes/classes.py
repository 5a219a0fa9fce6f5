"""The classes in a column, their members, and the share that each is to get."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np

from feedline.core.batch import Array, Column, Indices
from feedline.core.checking import checked_weights
from feedline.core.columns import categories
from feedline.core.digest import digest
from feedline.core.errors import UsageError, listing, unknown
from feedline.core.runs import run_starts
from feedline.pipelines.ordering.members import group_by_class
from feedline.pipelines.ordering.schedule import forks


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


def find_classes(column: Column, field: str, weights: Any, meta: Mapping[str, Any]) -> Classes:
    overlapping = isinstance(column, np.ndarray) and column.size > len(column)
    if overlapping:
        values, starts, members = _memberships(np.asarray(column), field)
    else:
        values, codes = _labels(column, field)
        starts, members = group_by_class(codes, len(values))
    counts = np.diff(starts)
    shares = _shares(values, counts, weights, field, meta.get("class_to_idx", {}))
    if not shares.all():
        members = members[np.repeat(shares > 0, counts)]
        starts = run_starts(counts[shares > 0])
    return Classes(starts, members, shares[shares > 0], overlapping)


def _labels(column: Column, field: str) -> tuple[list[Any], Array]:
    values, codes = categories(column, field)
    if len(values) == len(codes) > 1 and any(isinstance(v, float) and v % 1 for v in values):
        raise UsageError(
            f"field {field!r} holds a different fraction in every sample, so it has no classes. "
            "Bin it into a new field with map(), and balance by that."
        )
    return values, codes


def _memberships(column: Array, field: str) -> tuple[list[Any], Indices, Array]:
    if column.ndim != 2 or not (column.dtype == bool or ((column == 0) | (column == 1)).all()):
        raise UsageError(
            f"balance() needs one class a sample, or a row of booleans that says which classes "
            f"it contains, but field {field!r} is {column.dtype} of shape {column.shape[1:]}."
        )
    pools = {
        value: np.flatnonzero(column[:, value]).astype(np.int32)
        for value in np.flatnonzero(column.any(axis=0)).tolist()
    }
    if not pools:
        raise UsageError(f"no sample belongs to any class in field {field!r}.")
    starts = run_starts([len(pool) for pool in pools.values()])
    return list(pools), starts, np.concatenate(list(pools.values()))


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


def _shares(
    values: list[Any], counts: Indices, weights: Any, field: str, names: Mapping[str, int]
) -> Array:
    if weights is None:
        return np.ones(len(values))
    if isinstance(weights, str):
        if weights not in ("equal", "sqrt"):
            raise unknown("weights", weights, ("equal", "sqrt"), "balance()")
        return np.sqrt(counts) if weights == "sqrt" else np.ones(len(values))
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
