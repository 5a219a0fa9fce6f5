"""Telling from a picture's values whether it has been scaled already, or not yet."""

from typing import Any

import numpy as np

from feedline.contract.fields import Field
from feedline.core.batch import Array
from feedline.core.errors import ChainError

_LEAST_VALUES = 32
_MOST_LOOKS = 8
LOOKED_ROWS = 8
#: Jitter and noise take values a little beyond 0 to 1, and normalised ones reach about 3.
HIGHEST_FRACTION = 4
_FEW_LEVELS = 16
_LARGE, _FAR_DEVIATIONS = 8, 30


class FirstLooks:
    """A stage looks at its first few batches, and at all if those were refused."""

    def __init__(self) -> None:
        self._count = 0

    def finite_floats(self, column: Any) -> Array | None:
        """Those of a few rows. None after the first looks, or if they are too few to tell."""
        if self._count >= _MOST_LOOKS or column.dtype.kind != "f":
            return None
        values = column[:LOOKED_ROWS].reshape(-1)
        values = values[:: len(values) // 2**16 | 1].astype(np.float64)
        values = values[np.isfinite(values)]
        return values if column[:1].size >= _LEAST_VALUES and len(values) else None

    def passed(self) -> None:
        self._count += 1

    @property
    def are_over(self) -> bool:
        return self._count >= _MOST_LOOKS


def is_normalised(record: Field) -> bool:
    """Figures with no mean only scale, which others may follow."""
    return any((record.figures or {}).get("mean", ()))


def are_fractions(values: Array) -> bool:
    """A dark picture from 0 to 255 is small too, but has whole numbers or, if varied, few."""
    highest = np.abs(values).max()
    has_many = highest <= 1 or len(np.unique(values)) > _FEW_LEVELS
    return bool(highest < HIGHEST_FRACTION and (values % 1).any() and has_many)


def refuse_other_range(values: Array, mean: Array, std: Array, scale: float | None) -> None:
    """For figures that were given."""
    centre, spread = (each.mean() / abs(scale or 1) for each in (mean, std))
    if centre > _LARGE and spread > _LARGE and are_fractions(values):
        remedy = "Leave out scale=" if scale not in (None, 1) else "Give figures from 0 to 1"
        raise ChainError(
            f"these figures suit values of about {centre:.0f}, but the field's are below "
            f"{HIGHEST_FRACTION}, so it has been scaled already. {remedy}, or do not scale it "
            "before."
        )
    is_far = values.mean() > max(_LARGE, centre + _FAR_DEVIATIONS * spread)
    if scale is None and suit_fractions(mean, std) and is_far:
        raise ChainError(
            f"mean and std suit values from 0 to 1, but the field's reach {values.max():.0f}. Add "
            "scale=1/255, or scale=1 if that is meant."
        )


def suit_fractions(mean: Array, std: Array) -> bool:
    return bool(((mean > 0) & (mean < 1) & (std < 1)).all())


def are_standardised(values: Array, mean: Array, std: Array, scale: float | None) -> bool:
    """Whether they look more like the result of some figures than like their input."""
    size = np.sqrt(np.mean(values**2))
    raw_size = np.sqrt(np.mean(mean**2 + std**2)) / abs(scale or 1)
    if not size or values.min() >= 0 or (mean < std).any():
        return False
    return bool(abs(np.log(size)) < abs(np.log(size / raw_size)) and -values.min() > size / 2)
