"""Weights that users give to classes and pipelines."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import UsageError


def checked_weights(weights: Iterable[Any], name: str) -> Array:
    """Weights as float64: finite, none negative, not all zero."""
    try:
        values = np.array([float(weight) for weight in weights])
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be numbers, not {weights!r}") from None
    if not np.isfinite(values).all():
        raise UsageError(f"{name} must be finite, but one is {values[~np.isfinite(values)][0]}")
    if (values < 0).any():
        raise UsageError(
            f"{name} cannot be negative, but one is {values.min():g}. Use 0 to leave something out."
        )
    if not values.any():
        raise UsageError(f"{name} are all zero, which leaves nothing to draw. Raise at least one.")
    return values
