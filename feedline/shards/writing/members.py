"""The bytes of the tar members that hold one field of some samples."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.batch import Array, Column
from feedline.core.errors import UsageError
from feedline.shards.format import npy
from feedline.shards.format.schema import Field, dtype_name
from feedline.storage.members import Members, as_members


@dataclass(frozen=True)
class FieldMembers:
    """Member i is ``prefix + parts[i]``."""

    field: Field
    #: The values, as far as they are small enough to be repeated in the sidecar.
    values: Column
    #: For each sample, its place in ``field.codecs``.
    codecs: Array
    prefix: bytes
    parts: Members
    #: Whether some member only comes back exactly with the dtype and shape that ``field`` states.
    needs_layout: bool = False

    @classmethod
    def as_npy(cls, column: Array) -> "FieldMembers":
        field = Field(("npy",), dtype_name(column.dtype), column.shape[1:])
        data = np.ascontiguousarray(column).reshape(-1).view(np.uint8)
        prefix = npy.header(column.dtype, column.shape[1:])
        parts = Members(data, np.full(len(column), column[0].nbytes))
        return cls(field, column, np.zeros(len(column), int), prefix, parts)

    @classmethod
    def as_decimals(cls, column: Array) -> "FieldMembers":
        rows, text = np.arange(len(column)), column.astype("S20")
        field = Field(("cls",), dtype_name(column.dtype), ())
        parts = Members(text.view(np.uint8), np.strings.str_len(text), rows * text.itemsize)
        return cls(field, column, rows * 0, b"", parts)

    @classmethod
    def in_one_codec(
        cls, values: Column, fields: Iterable[Field], parts: Sequence[Any]
    ) -> "FieldMembers":
        field = functools.reduce(Field.merge, fields)
        return cls(field, values, np.zeros(len(parts), int), b"", as_members(parts))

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
        return cls(field, values, codecs, b"", as_members(parts), needs_layout)


def merge_in_shard(name: str, left: Field, right: Field) -> Field:
    """A shard has one mode for all the picture files of a field."""
    merged = left.merge(right)
    if merged.mode is None and (left.mode or right.mode):
        raise UsageError(
            f"field {name!r} holds picture files that are read as RGB, and others that are not. "
            "Leave it out of codecs=, or write its sources to sets of their own."
        )
    return merged
