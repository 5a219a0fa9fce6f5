"""The bytes of the tar members that hold one field of some samples."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.batch import Array, Column
from feedline.core.errors import UsageError
from feedline.shards.format import npy
from feedline.shards.format.schema import Field, dtype_name


@dataclass(frozen=True)
class FieldMembers:
    """Member i is ``prefix + data[starts[i]:][:sizes[i]]``."""

    field: Field
    #: The values, as far as they are small enough to be repeated in the sidecar.
    values: Column
    #: For each sample, its place in ``field.codecs``.
    codecs: Array
    prefix: bytes
    data: Array
    starts: Array
    sizes: Array
    #: Whether some member only comes back exactly with the dtype and shape that ``field`` states.
    needs_layout: bool = False

    @classmethod
    def as_npy(cls, column: Array) -> "FieldMembers":
        rows, size = np.arange(len(column)), column[0].nbytes
        field = Field(("npy",), dtype_name(column.dtype), column.shape[1:])
        data = np.ascontiguousarray(column).reshape(-1).view(np.uint8)
        prefix = npy.header(column.dtype, column.shape[1:])
        return cls(field, column, rows * 0, prefix, data, rows * size, np.full_like(rows, size))

    @classmethod
    def as_decimals(cls, column: Array) -> "FieldMembers":
        rows, text = np.arange(len(column)), column.astype("S20")
        field = Field(("cls",), dtype_name(column.dtype), ())
        starts, sizes = rows * text.itemsize, np.strings.str_len(text)
        return cls(field, column, rows * 0, b"", text.view(np.uint8), starts, sizes)

    @classmethod
    def of_parts(
        cls,
        name: str,
        values: Column,
        fields: Sequence[Field],
        parts: Sequence[Any],
        needs_layout: bool,
    ) -> "FieldMembers":
        """From each sample's own description and bytes."""
        distinct = {id(each): each for each in fields}.values()
        field = functools.reduce(functools.partial(merge_in_shard, name), distinct)
        codecs = np.array([field.codecs.index(each.codecs[0]) for each in fields])
        sizes = np.array([len(part) for part in parts])
        data = np.frombuffer(b"".join(parts), np.uint8)
        return cls(field, values, codecs, b"", data, np.cumsum(sizes) - sizes, sizes, needs_layout)


def merge_in_shard(name: str, left: Field, right: Field) -> Field:
    """A shard has one mode for all the picture files of a field."""
    merged = left.merge(right)
    if merged.mode is None and (left.mode or right.mode):
        raise UsageError(
            f"field {name!r} holds picture files that are read as RGB, and others that are not. "
            "Leave it out of codecs=, or write its sources to sets of their own."
        )
    return merged
