"""What the built-in stages share."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np

from feedline.contract.argument_types import Incidental
from feedline.contract.bases import Stage
from feedline.contract.values.copies import as_array
from feedline.core.batch import Array, Batch, Keys, column_of, join, row_by_row
from feedline.core.errors import UsageError

_LEAST_SIDE = 16
_BOX_TRIES = 10
_PIXEL_DTYPES = ("uint8", "uint16", "float32")
#: Where the work is done is no part of what a state or a set records.
OnDevice: TypeAlias = Annotated[bool, Incidental]


class BuiltinStage(Stage):
    """The traits that nearly all of them have. Each also says what it reads and writes."""

    thread_safe = True
    returns_copies = True
    random = False
    feedline_row_wise = True
    feedline_pure = True
    writes: tuple[str, ...] = ()


def on_arrays(
    function: Callable[[Batch, slice], Batch], batch: Batch, names: Sequence[str]
) -> Batch:
    """Update a batch with ``function(arrays, rows)``: at once, or row by row if shapes differ."""
    columns = {name: column_of(batch, name) for name in names}
    if all(isinstance(column, np.ndarray) for column in columns.values()):
        return {**batch, **function(columns, slice(None))}

    def on_row(row: int) -> Batch:
        arrays = {name: one_row(name, column[row]) for name, column in columns.items()}
        return function(arrays, slice(row, row + 1))

    results = row_by_row(on_row, range(len(batch[names[0]])))
    return {**batch, **{name: join([r[name] for r in results], name) for name in results[0]}}


def one_row(name: str, value: Any) -> Array:
    value = as_array(value)
    if not isinstance(value, np.ndarray | np.number | np.bool_ | int | float):
        raise UsageError(
            f"field {name!r} must hold arrays of numbers, not {type(value).__name__}. "
            "Convert it with map() first."
        )
    return np.asarray(value)[None]


def refuse_channels_last(images: Array, name: str, remedy: str = "") -> None:
    """Nobody has many bands of a picture that is tall and only a few pixels wide."""
    if images.ndim > 3 and images.shape[-1] <= 4 and min(images.shape[-3:-1]) >= _LEAST_SIDE:
        raise UsageError(
            f"field {name!r} has the shape {images.shape[1:]}, which looks like H×W×C, and stages "
            f"take C×H×W. Turn it in map(), with np.moveaxis(value, -1, -3).{remedy}"
        )


def planes_of(images: Array, name: str) -> Array:
    """N×planes×H×W, whatever axes lie between the samples and the pixels."""
    if images.ndim < 3 or 0 in images.shape:
        raise UsageError(
            f"field {name!r} must hold pictures, as C×H×W or H×W, but has the shape "
            f"{images.shape[1:]}. Name another field, or reshape this one with map()."
        )
    refuse_channels_last(images, name)
    planes = images.reshape(len(images), -1, *images.shape[-2:])
    return planes if planes.flags.carray else planes.copy()


def pixel_planes(images: Array, name: str) -> Array:
    """The planes of pictures whose values a stage is going to compute with."""
    if images.dtype.name not in _PIXEL_DTYPES:
        raise UsageError(
            f"field {name!r} is {images.dtype}, not one of {', '.join(_PIXEL_DTYPES)}. "
            f"Convert it first: apply('cast', field={name!r}, dtype='float32')."
        )
    return planes_of(images, name)


def highest_value(images: Array) -> np.float32:
    """What integer pixels are rounded and clipped to; 0 for floats, which are left as they are."""
    return np.float32(np.iinfo(images.dtype).max if images.dtype.kind == "u" else 0)


def chances(keys: Keys, count: int) -> Array:
    """``count`` independent numbers in [0, 1) for each row."""
    from feedline.kernels.random import uniforms

    return uniforms(keys, count)


def random_boxes(
    keys: Keys, height: Any, width: Any, scale: tuple[float, float], ratio: tuple[float, float]
) -> tuple[Array, Any]:
    """Top, left, height and width of the first of ten tries that fits, and whether one does.

    The pictures have one size, or one each.
    """
    from feedline.plugins.stages.box_kernels import draw_boxes

    boxes, found = np.zeros((len(keys), 4), np.int64), np.empty(len(keys), bool)
    boxes[:, 2], boxes[:, 3] = height, width
    least, most, narrowest, widest = map(float, (*scale, *ratio))
    draw_boxes(chances(keys, 2 * _BOX_TRIES + 2), least, most, narrowest, widest, boxes, found)
    return boxes, found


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
