"""What the built-in stages share."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
from annotated_types import Ge, Le

from feedline.core.batch import Array, Batch, Column, Keys, join
from feedline.core.errors import RowError, UsageError, unknown

Side: TypeAlias = Annotated[int, Ge(1)]
#: One side of a square, or height and width.
Size: TypeAlias = Side | tuple[Side, Side]
Share: TypeAlias = Annotated[float, Ge(0), Le(1)]
Amount: TypeAlias = Annotated[float, Ge(0)]
Fields: TypeAlias = str | Sequence[str]

_PIXEL_DTYPES = ("uint8", "uint16", "float32")


class BuiltinStage:
    thread_safe = True
    returns_copies = True
    random = False
    writes: tuple[str, ...] = ()


def as_pair(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def as_names(fields: Fields) -> tuple[str, ...]:
    return (fields,) if isinstance(fields, str) else tuple(fields)


def as_range(name: str, bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1]:
        raise UsageError(f"{name} must be (lowest, highest), both above 0, not {bounds}")
    return bounds


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """A numeric dtype from its name or from NumPy's or torch's object."""
    try:
        found = np.dtype(getattr(dtype, "__name__", str(dtype)).removeprefix("torch."))
    except TypeError:
        found = None
    if found is None or found.kind not in "biuf":
        raise UsageError(f"dtype must name a NumPy number, such as 'float32', not {dtype!r}")
    return found


def column_of(batch: Batch, name: str) -> Column:
    if name not in batch:
        raise UsageError(
            f"{unknown('field', name, batch)} Name the field in the stage's arguments, or "
            "rename it first."
        )
    column: Column = batch[name]
    return column


def on_arrays(
    function: Callable[[Batch, slice], Batch], batch: Batch, names: Sequence[str]
) -> Batch:
    """Update a batch with ``function(arrays, rows)``: at once, or row by row if shapes differ."""
    columns = {name: column_of(batch, name) for name in names}
    if all(isinstance(column, np.ndarray) for column in columns.values()):
        return {**batch, **function(columns, slice(None))}
    results: list[Batch] = []
    try:
        for row in range(len(batch[names[0]])):
            arrays = {name: _one_row(name, column[row]) for name, column in columns.items()}
            results.append(function(arrays, slice(row, row + 1)))
    except Exception as error:
        raise RowError(len(results)) from error
    return {**batch, **{name: join([r[name] for r in results], name) for name in results[0]}}


def _one_row(name: str, value: Any) -> Array:
    if not isinstance(value, np.ndarray | np.number | int | float):
        raise UsageError(
            f"field {name!r} must hold arrays of numbers, not {type(value).__name__}. "
            "Convert it with map() first."
        )
    return np.asarray(value)[None]


def planes_of(images: Array, name: str) -> Array:
    """N×planes×H×W, whatever axes lie between the samples and the pixels."""
    if images.ndim < 3 or 0 in images.shape:
        raise UsageError(
            f"field {name!r} must hold pictures, as C×H×W or H×W, but has the shape "
            f"{images.shape[1:]}. Name another field, or reshape this one with map()."
        )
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


def as_pixel(value: float, dtype: np.dtype[Any], name: str) -> Array:
    """A fill value as an array of one."""
    with np.errstate(invalid="ignore"):
        pixel = np.array([value]).astype(dtype)
    if dtype.kind != "f" and pixel[0] != value:
        raise UsageError(f"field {name!r} is {dtype}, which cannot hold the fill {value:g}")
    return pixel


def highest_value(images: Array) -> np.float32:
    """What integer pixels are rounded and clipped to; 0 for floats, which are left as they are."""
    return np.float32(np.iinfo(images.dtype).max if images.dtype.kind == "u" else 0)


def chances(keys: Keys, count: int) -> Array:
    """``count`` independent numbers in [0, 1) for each row."""
    from feedline.core.random import uniforms

    return uniforms(keys, count)


class SpatialStage(BuiltinStage):
    """Moves an image and its masks together."""

    def __init__(self, field: str, masks: Fields | None) -> None:
        self.field = field
        self._masks_are_named = masks is not None
        names = ("mask", "coarse", "weight") if masks is None else as_names(masks)
        self.masks = tuple(name for name in names if name != field)
        self.writes = (field, *self.masks)

    def moves_as(self, other: "SpatialStage") -> bool:
        return (self.writes, self._masks_are_named) == (other.writes, other._masks_are_named)

    def moved_fields(self, batch: Batch) -> list[str]:
        if self._masks_are_named:
            return [self.field, *self.masks]
        # A weight may be a map, as weight_map makes, or one number for the whole sample.
        present = (name for name in self.masks if name in batch)
        return [self.field, *(n for n in present if n != "weight" or np.ndim(batch[n][0]) > 1)]

    def planes(self, arrays: Batch) -> dict[str, Array]:
        planes = {name: planes_of(array, name) for name, array in arrays.items()}
        for name, each in planes.items():
            if each.shape[2:] != planes[self.field].shape[2:]:
                raise UsageError(
                    f"field {name!r} is {each.shape[2:]} and {self.field!r} is "
                    f"{planes[self.field].shape[2:]}, so they cannot move together. Give them "
                    "one size, or list the fields to move in masks=."
                )
        return planes
