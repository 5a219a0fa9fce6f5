"""Turning the columns of a batch into the bytes of tar members."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.batch import Array, Batch, Column
from feedline.core.errors import RowError, UsageError, unknown
from feedline.core.pixels import is_pil
from feedline.core.protocols import CodecFinder, Encoded
from feedline.shards import npy
from feedline.shards.schema import Field, dtype_name

_LARGEST_MEMBER = 2**32 - 1


@dataclass(frozen=True)
class Members:
    """One field of some samples. Member i is ``prefix + data[starts[i]:][:sizes[i]]``."""

    field: Field
    #: For each sample, its place in ``field.codecs``.
    codecs: Array
    prefix: bytes
    data: Array
    starts: Array
    sizes: Array


def choose_codecs(
    batch: Batch, asked: Mapping[str, str], suggested: Mapping[str, str], find: CodecFinder
) -> dict[str, str]:
    """The codec of each field, judged from a set's first samples."""
    for name, extension in asked.items():
        if name not in batch:
            raise unknown("field", name, batch, "codecs=")
        find(extension)
    return {
        name: asked.get(name) or suggested.get(name) or _natural_codec(column)
        for name, column in batch.items()
    }


def _natural_codec(column: Column) -> str:
    if isinstance(column, np.ndarray):
        fits_int64 = column.dtype.kind in "iu" and column.dtype != np.uint64
        return "cls" if column.ndim == 1 and fits_int64 else "npy"
    values = [value for value in column if not isinstance(value, Encoded)]
    if not values:
        return str(column[0].extension)
    if all(is_pil(value) for value in values):
        return "png"
    for kind, extension in ((np.ndarray, "npy"), (str, "txt"), (bytes, "bin")):
        if all(isinstance(value, kind) for value in values):
            return extension
    return "json"


def encode_column(name: str, column: Column, extension: str, find: CodecFinder) -> Members:
    if isinstance(column, np.ndarray) and dtype_name(column.dtype):
        field = Field((extension,), dtype_name(column.dtype), column.shape[1:])
        rows = np.arange(len(column))
        if extension == "npy" and column[0].nbytes < _LARGEST_MEMBER // 2:
            size = column[0].nbytes
            data = np.ascontiguousarray(column).reshape(-1).view(np.uint8)
            prefix = npy.header(column.dtype, column.shape[1:])
            return Members(field, rows * 0, prefix, data, rows * size, np.full_like(rows, size))
        if extension == "cls" and column.ndim == 1 and column.dtype.kind in "iu":
            text = column.astype("S20")
            sizes = np.strings.str_len(text)
            return Members(field, rows * 0, b"", text.view(np.uint8), rows * text.itemsize, sizes)
    return _encode_one_by_one(name, column, extension, find)


def _encode_one_by_one(name: str, column: Column, extension: str, find: CodecFinder) -> Members:
    codec = find(extension)
    fields, parts = [], []
    for row, value in enumerate(column):
        try:
            part = value.data if isinstance(value, Encoded) else bytes(codec.encode(value))
            if len(part) > _LARGEST_MEMBER:
                raise ValueError("a member holds at most 4 GiB")
        except Exception as error:
            problem = UsageError(
                f"field {name!r} cannot be stored as {extension} ({error}). "
                f"Convert it, or choose a codec with codecs={{{name!r}: ...}}."
            )
            problem.__cause__ = error
            raise RowError(row) from problem
        parts.append(part)
        fields.append(_describe(value, extension))
    field = functools.reduce(Field.merge, fields)
    codecs = np.array([field.codecs.index(each.codecs[0]) for each in fields])
    sizes = np.array([len(part) for part in parts])
    data = np.frombuffer(b"".join(parts), np.uint8)
    return Members(field, codecs, b"", data, np.cumsum(sizes) - sizes, sizes)


def _describe(value: Any, extension: str) -> Field:
    if isinstance(value, Encoded):
        return Field((value.extension,), mode=value.mode)
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return Field((extension,), dtype_name(value.dtype), value.shape)
    return Field((extension,))
