"""What the stages that can finish on a loader's device share."""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import numpy as np

from feedline.contract.protocols import Incidental
from feedline.core.batch import Array, Batch, column_of
from feedline.core.errors import UsageError

#: Where the work is done is no part of what a state or a set records.
OnDevice: TypeAlias = Annotated[bool, Incidental]


def on_tensors(change: Callable[[Any], Any], batch: Batch, name: str) -> Batch:
    """``change`` takes a tensor with a row for each sample. Uneven ones come one at a time."""
    import torch

    column: Any = column_of(batch, name)
    if isinstance(column, torch.Tensor):
        return batch | {name: change(column)}
    if not all(isinstance(value, torch.Tensor) for value in column):
        raise UsageError(
            f"field {name!r} must hold arrays of numbers. Convert it with map() first."
        )
    return batch | {name: [change(value[None])[0] for value in column]}


def like(tensor: Any) -> Array:
    """One row of its shape and dtype, which takes no memory."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return np.broadcast_to(np.zeros((), dtype), (1, *tensor.shape[1:]))


def torch_dtype(dtype: np.dtype[Any]) -> Any:
    import torch

    return getattr(torch, dtype.name)
