"""What a shard, or a whole set, says about each of its fields."""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Modes(NamedTuple):
    """A field's ``mode`` tells some codecs how to read. The caller says which, and how."""

    #: Those that heed it.
    codecs: Collection[str] = ()
    #: By extension, the mode of other tools' members.
    foreign: Mapping[str, str] = {}


NO_MODES = Modes()


@dataclass(frozen=True)
class StoredField:
    """A property is None where the samples disagree on it, or where it does not apply."""

    codecs: tuple[str, ...]
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None
    #: Of those of its members whose codecs heed one.
    mode: str | None = None

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        """The shape, if every sample has the same shape and dtype."""
        if self.dtype is None or self.shape is None or None in self.shape:
            return None
        return tuple(side for side in self.shape if side is not None)

    @property
    def fixed_bytes(self) -> int | None:
        shape = self.fixed_shape
        return None if shape is None else math.prod(shape) * np.dtype(self.dtype).itemsize

    def covers(self, part: "StoredField") -> bool:
        """Whether its codecs, dtype and shape hold for that part of its samples."""
        return replace(self.merge(part), mode=self.mode) == self

    def merge(self, other: "StoredField", modes: Modes = NO_MODES) -> "StoredField":
        """What holds for the samples of both."""
        if self == other:
            return self
        shape = None
        ours, theirs = self.shape, other.shape
        if ours is not None and theirs is not None and len(ours) == len(theirs):
            shape = tuple(a if a == b else None for a, b in zip(ours, theirs, strict=True))
        heeded = {each.mode for each in (self, other) if set(each.codecs) & set(modes.codecs)}
        return StoredField(
            codecs=tuple(dict.fromkeys(self.codecs + other.codecs)),
            dtype=self.dtype if self.dtype == other.dtype else None,
            shape=shape,
            mode=heeded.pop() if len(heeded) == 1 else None,
        )


Schema: TypeAlias = dict[str, StoredField]


@functools.lru_cache(maxsize=64)  # NumPy works each name out anew, in Python.
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """A name that gives the dtype back; records and text have none."""
    return dtype.name if dtype.kind in "biufcmM" and dtype.isnative else None


def merge_schemas(left: Schema, right: Schema, modes: Modes) -> Schema:
    return {name: field.merge(right[name], modes) for name, field in left.items()}


def schema_to_json(schema: Schema) -> list[dict[str, Any]]:
    # A list, since the order of fields is the order of members, and JSON objects have none.
    return [{"name": name, **vars(field)} for name, field in schema.items()]


def schema_from_json(entries: list[dict[str, Any]]) -> Schema:
    schema = {}
    for entry in entries:
        dtype, shape = entry["dtype"], entry["shape"]
        if dtype is not None and dtype_name(np.dtype(dtype)) is None:
            raise ValueError(f"{dtype!r} is not a numeric dtype")
        if shape is not None and not all(side is None or side >= 0 for side in shape):
            raise ValueError(f"{shape!r} is not a shape")
        shape = None if shape is None else tuple(shape)
        schema[entry["name"]] = StoredField(tuple(entry["codecs"]), dtype, shape, entry["mode"])
    return schema
