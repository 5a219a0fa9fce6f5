"""The types of the built-ins' arguments, and their plain forms."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from annotated_types import Ge, Le

from feedline.core.digest import dtype_text
from feedline.core.errors import UsageError

Count: TypeAlias = Annotated[int, Ge(0)]
Side: TypeAlias = Annotated[int, Ge(1)]
#: One side of a square, or height and width.
Size: TypeAlias = Side | tuple[Side, Side]
Share: TypeAlias = Annotated[float, Ge(0), Le(1)]
Amount: TypeAlias = Annotated[float, Ge(0)]
Fields: TypeAlias = str | Sequence[str]


class Incidental:
    """In ``Annotated[T, Incidental]``, marks a source argument that is no part of its identity."""


class Unspoken(NamedTuple):
    """In ``Annotated[T, Unspoken(value)]``, a value that the identity leaves out, as a default."""

    value: Any


#: Of generated samples. Without one they follow their number, which the source says itself.
Seed: TypeAlias = Annotated[int | None, Unspoken(0)]


def as_pair(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def as_names(fields: str | Iterable[str]) -> tuple[str, ...]:
    return (fields,) if isinstance(fields, str) else tuple(fields)


def as_optional_names(fields: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if fields is None else as_names(fields)


def as_range(name: str, bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1]:
        raise UsageError(f"{name} must be (lowest, highest), both above 0, not {bounds}")
    return bounds


def as_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        found = np.dtype(dtype_text(dtype))
    except TypeError:
        found = None
    if found is None or found.kind not in "biuf":
        raise UsageError(f"dtype must name a NumPy number, such as 'float32', not {dtype!r}")
    return found
