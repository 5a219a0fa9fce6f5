"""Columns as batches of tensors."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch

from feedline.contract.pictures import from_pil, is_pil
from feedline.contract.values import is_plain_array
from feedline.core.batch import Array, Batch, promoted, stack
from feedline.core.nested import leaf_types, map_leaves

_TENSOR_TYPES = set("?bBhHiIlLqQefdFD")
_READY_TYPES = _TENSOR_TYPES - set("qQ")
# Columns that hold nothing else are spared a visit to each value.
_NUMBERS = {bool, int, float}
_PLAIN_TYPES = {*_NUMBERS, str, bytes, type(None)}
_NO_PICTURES = {*_PLAIN_TYPES, np.ndarray, torch.Tensor}


def tensor_batches(columns: Batch, batch_size: int, final: Container[str]) -> list[Batch]:
    """The batches in the columns of one step or several. ``final`` fields keep Pillow images."""
    parts = [_split(column, batch_size, name in final) for name, column in columns.items()]
    return [dict(zip(columns, each, strict=True)) for each in zip(*parts, strict=True)]


def each_tensor(batch: Batch, change: Callable[..., Any]) -> Batch:
    def visit(value: Any) -> Any:
        return change(value) if isinstance(value, torch.Tensor) else value

    return map_leaves(visit, batch)


def _split(column: Any, size: int, is_final: bool) -> list[Any]:
    """Arrays, nested ones too, become tensors without a copy. All else stays in lists."""
    full, parts = len(column) // size, []
    if isinstance(column, np.ndarray) and _is_ready(column):
        if len(column) == size:
            return [torch.from_numpy(column)]
        # Not Tensor.split: each batch has a storage of its own, so saving one saves no others.
        steps = column[: full * size].reshape(full, size, *column.shape[1:])
        parts = list(map(torch.from_numpy, steps))
    elif isinstance(column, list):
        kinds = leaf_types(column)
        if kinds <= _PLAIN_TYPES and _NUMBERS.isdisjoint(map(type, column)):
            return [column[start : start + size] for start in range(0, len(column), size)]
        if not (is_final or kinds <= _NO_PICTURES):
            column = map_leaves(_pixels, column)
    starts = range(len(parts) * size, len(column), size)
    return parts + [_column(column[start : start + size]) for start in starts]


def _is_ready(array: Array) -> bool:
    dtype = array.dtype
    return dtype.char in _READY_TYPES and dtype.isnative and array.flags.carray


def _pixels(value: Any) -> Any:
    return from_pil(value) if is_pil(value) else value


def _column(column: Any) -> Any:
    if isinstance(column, list):
        # Part of an uneven read may be even, and must come out as if it had been read alone.
        column = promoted(stack(column))
    if not isinstance(column, list):
        return _tensor(column)
    if set(map(type, column)) == {np.ndarray}:
        return list(map(_tensor, column))
    return column if leaf_types(column) <= _PLAIN_TYPES else map_leaves(_tensor, column)


def _tensor(value: Any) -> Any:
    if type(value) is np.ndarray and _is_ready(value):
        return torch.from_numpy(value)
    if not is_plain_array(value) or value.dtype.char not in _TENSOR_TYPES:
        return value
    # By its spelling: NumPy has two types for uint64, and torch takes only one of them.
    native = np.dtype(f"{value.dtype.kind}{value.itemsize}")
    return torch.from_numpy(np.require(value, native, ["C", "A", "W"]).view(native))
