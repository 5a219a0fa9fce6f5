"""The share that each class is to get, and the samples that have no class."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from feedline.core.batch import Array, Column, Indices
from feedline.core.checking import checked_weights
from feedline.core.digest import digest
from feedline.core.errors import UsageError, listing, unknown, warn
from feedline.core.legends import NO_LEGEND, Legend
from feedline.core.runs import run_starts
from feedline.pipelines.nodes.draw.memberships import Memberships
from feedline.pipelines.ordering.schedule import forks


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
        warn(
            f"{len(members):,} of {sample_count:,} samples have no class in field {field!r}, and "
            "balance() never draws them. Give them a share, as in background=0.1, or say "
            "background=0."
        )
    if given and not len(members):
        warn(f"Every sample has a class in field {field!r}, so background= has no effect.")
    return Background(members, float(given) if given and len(members) else 0.0)


def class_numbers(meta: Mapping[str, Any], field: str) -> Mapping[str, int]:
    """By name. A field's own legend comes first, since another field may have the same names."""
    legend = Legend.of(meta, field)
    if legend == NO_LEGEND:
        return meta.get("class_to_idx", {})
    return {name: value for value, name in legend.names.items()}


def labelled_shares(column: Column, field: str, meta: Mapping[str, Any], weights: Any) -> Column:
    """A column of shares without that of no data, unless ``weights`` asks for it."""
    legend = Legend.of(meta, field)
    is_shares = isinstance(column, np.ndarray) and column.ndim == 2 and column.dtype.kind == "f"
    if not is_shares or (value := legend.unlabelled) not in range(np.shape(column)[1]):
        return column
    if hasattr(weights, "__len__") and not isinstance(weights, str):
        given = _by_class(weights, [])
        if any(given.get(key) for key in (value, str(value), legend.names.get(value))):
            return column
    return np.where(np.arange(np.shape(column)[1]) == value, 0, column)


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
