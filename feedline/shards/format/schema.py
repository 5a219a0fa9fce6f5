"""What a shard, or a whole set, says about each of its fields."""

import math
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import numpy as np

PICTURE_CODECS = frozenset({"jpg", "jpeg", "png"})


@dataclass(frozen=True)
class Field:
    """A property is None where the samples disagree on it, or where it does not apply."""

    codecs: tuple[str, ...]
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None
    #: Of its members that are picture files.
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

    @property
    def codec_for_new_values(self) -> str | None:
        """None if it has several, or holds picture files that went in as they were."""
        is_jpeg_files = "jpg" in self.codecs[0].split(".") and self.shape is None
        return None if len(self.codecs) > 1 or self.mode or is_jpeg_files else self.codecs[0]

    def merge(self, other: "Field") -> "Field":
        """What holds for the samples of both."""
        if self == other:
            return self
        shape = None
        ours, theirs = self.shape, other.shape
        if ours is not None and theirs is not None and len(ours) == len(theirs):
            shape = tuple(a if a == b else None for a, b in zip(ours, theirs, strict=True))
        modes = {each.mode for each in (self, other) if PICTURE_CODECS.intersection(each.codecs)}
        return Field(
            codecs=tuple(dict.fromkeys(self.codecs + other.codecs)),
            dtype=self.dtype if self.dtype == other.dtype else None,
            shape=shape,
            mode=modes.pop() if len(modes) == 1 else None,
        )


Schema: TypeAlias = dict[str, Field]


def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """A name that gives the dtype back; records and text have none."""
    return dtype.name if dtype.kind in "biufcmM" and dtype.isnative else None


def merge_schemas(left: Schema, right: Schema) -> Schema:
    return {name: field.merge(right[name]) for name, field in left.items()}


def schema_to_json(schema: Schema) -> list[dict[str, Any]]:
    # A list, since the order of fields is the order of members, and JSON objects have none.
    return [{"name": name, **asdict(field)} for name, field in schema.items()]


def schema_from_json(entries: list[dict[str, Any]]) -> Schema:
    schema = {}
    for entry in entries:
        dtype, shape = entry["dtype"], entry["shape"]
        if dtype is not None and dtype_name(np.dtype(dtype)) is None:
            raise ValueError(f"{dtype!r} is not a numeric dtype")
        if shape is not None and not all(side is None or side >= 0 for side in shape):
            raise ValueError(f"{shape!r} is not a shape")
        shape = None if shape is None else tuple(shape)
        schema[entry["name"]] = Field(tuple(entry["codecs"]), dtype, shape, entry["mode"])
    return schema
