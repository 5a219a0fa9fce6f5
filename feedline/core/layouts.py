"""The dtype and shape of a field, as some of its values show them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.core.batch import Sample


class Layout(NamedTuple):
    #: NumPy's dtype for arrays and numbers, the type for other values, and None if they differ.
    dtype: np.dtype[Any] | type | None
    #: None for what is no array, or differs in its number of axes. A side that differs is None.
    shape: tuple[int | None, ...] | None


def layouts_of(samples: Sequence[Sample]) -> dict[str, Layout]:
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: _layout([sample.get(name) for sample in samples]) for name in names}


def _layout(values: list[Any]) -> Layout:
    """An optional field is None in some samples, and a list of numbers may be empty."""
    values = [value for value in values if value is not None] or values
    arrays = [value for value in values if isinstance(value, np.ndarray | np.generic)]
    empty_lists = [value for value in values if isinstance(value, list) and not value]
    if not arrays or len(arrays) + len(empty_lists) < len(values):
        types = {type(value) for value in values}
        return Layout(types.pop() if len(types) == 1 else None, None)
    dtypes, shapes = {array.dtype for array in arrays}, [array.shape for array in arrays]
    if empty_lists:
        shapes.append((0, *shapes[0][1:]))
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if len(set(map(len, shapes))) > 1:
        return Layout(dtype, None)
    return Layout(
        dtype, tuple(s[0] if len(set(s)) == 1 else None for s in zip(*shapes, strict=True))
    )
