"""Columns as tensors."""

from typing import Any

import numpy as np
import torch

from feedline.core.batch import Array, Batch, stack

_TENSOR_TYPES = set("?bBhHiIlLqQefdFD")


def to_tensors(batch: Batch, device: torch.device | None) -> dict[str, Any]:
    """Arrays become tensors without a copy. Text, bytes and other objects stay in lists."""
    return {name: _column(column, device) for name, column in batch.items()}


def _column(column: Any, device: torch.device | None) -> Any:
    if isinstance(column, list):
        # Part of a ragged read may be even, and must come out as if it had been read alone.
        column = stack(column)
    if isinstance(column, np.ndarray):
        return _tensor(column, device)
    return [_tensor(each, device) if isinstance(each, np.ndarray) else each for each in column]


def _tensor(array: Array, device: torch.device | None) -> Any:
    if array.dtype.char not in _TENSOR_TYPES:
        return array
    if not array.flags.carray:
        array = array.copy()
    tensor = torch.from_numpy(array)
    return tensor if device is None else tensor.to(device)
