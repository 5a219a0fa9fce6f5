"""Whole columns: reading them the slow way, and finding the classes in them."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.core.batch import Array, Column, Indices, join
from feedline.core.compact import Ragged
from feedline.core.errors import UsageError
from feedline.core.runtime.chunks import ChunkSizer
from feedline.core.terminal import progress

_FIRST_CHUNK = 16
_CHUNK_BYTES = 8 * 2**20
_LONGEST_CHUNK = 65_536
_DENSE_RANGE = 2**16
_STEP = 2**16


def scan(read: Callable[[Indices], tuple[Column, int]], name: str, positions: Indices) -> Column:
    """One field at some positions. ``read`` gives a part of it, and how many bytes that took."""
    parts: list[Column] = []
    sizer = ChunkSizer(_FIRST_CHUNK, _LONGEST_CHUNK, _CHUNK_BYTES)
    with progress(f"Reading the column {name!r}", len(positions)) as advance:
        for span in sizer.spans(0, len(positions)):
            part, nbytes = read(positions[span])
            parts.append(part)
            advance(len(part))
            sizer.learn(len(part), nbytes)
    return join(parts, name)


def lengths_of(column: Column | Ragged, name: str) -> Indices:
    """The length of each row: of an array, along its first axis."""
    if isinstance(column, Ragged):
        return column.shapes[:, 0].copy()
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return np.full(len(column), column.shape[1])
    try:
        return np.fromiter(map(len, column), np.int64, len(column))
    except TypeError:
        raise UsageError(
            f"field {name!r} must hold a sequence in every sample, such as an array of tokens. "
            "Name another field, or convert this one with map()."
        ) from None


def categories(column: Column, name: str) -> tuple[list[Any], Array]:
    """The sorted distinct values of a column of scalars or text, and each row's place in them."""
    if isinstance(column, list):
        try:
            values = sorted(set(column))
        except TypeError:
            raise UsageError(
                f"field {name!r} must hold one number or text a sample, all of one kind"
            ) from None
        places = {value: place for place, value in enumerate(values)}
        return values, np.fromiter((places[value] for value in column), np.int32, len(column))
    if column.size != len(column):
        raise UsageError(f"field {name!r} must hold one value a sample, not {column.shape[1:]}")
    column = column.reshape(-1)
    if column.dtype.kind in "iu" and int(column.max()) - int(column.min()) < _DENSE_RANGE:
        return _dense_categories(column)
    if column.dtype.kind == "f" and np.isnan(column).any():
        raise UsageError(f"field {name!r} holds NaN. Leave those samples out with where().")
    distinct, codes = np.unique(column, return_inverse=True)
    return distinct.tolist(), codes.astype(np.int32)


def id_text(value: Any) -> str:
    """The same for one id, whether a file gave it as 7, 7.0 or "7". Splits depend on this."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str | int | float):
        raise UsageError(f"an id must be a number or text, not {value!r}. Fix or drop that sample.")
    return unicodedata.normalize("NFC", str(value))


def _dense_categories(column: Array) -> tuple[list[Any], Array]:
    """Usual labels need no sort, and no temporary the size of the column."""
    wide = np.uint64 if column.dtype == np.uint64 else np.int64
    lowest = wide(column.min())
    codes = np.empty(len(column), np.uint16)
    present = np.zeros(_DENSE_RANGE, bool)
    steps = [slice(start, start + _STEP) for start in range(0, len(column), _STEP)]
    for step in steps:
        codes[step] = column[step].astype(wide) - lowest
        present[codes[step]] = True
    places = (np.cumsum(present) - 1).astype(np.uint16)
    for step in steps:
        codes[step] = places[codes[step]]
    return [int(lowest) + offset for offset in np.flatnonzero(present).tolist()], codes
