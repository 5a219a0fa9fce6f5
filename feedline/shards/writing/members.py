"""Turning the columns of a batch into the bytes of tar members."""

import functools
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from feedline.contract.pictures import is_pil
from feedline.contract.protocols import CodecFinder, Encoded
from feedline.core import limits
from feedline.core.batch import Array, Column, promoted, row_by_row
from feedline.core.errors import UsageError
from feedline.shards.format import npy
from feedline.shards.format.schema import Field, dtype_name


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


@dataclass(frozen=True)
class Encoder:
    """How one field is stored, as judged from a set's first samples."""

    name: str
    extension: str
    #: Whether nobody asked for the extension, so that a value that it suits badly may have another.
    is_guess: bool
    #: For single numbers. Theirs follows their batch if they differ, and no byte may depend on it.
    scalar_dtype: str | None

    @classmethod
    def of(cls, name: str, first: Column, extension: str | None) -> "Encoder":
        first = promoted(first)
        dtype = dtype_name(first.dtype) if _is_scalars(first) else None
        return cls(name, extension or _natural_codec(first), not extension, dtype)

    def encode(self, column: Any, find: CodecFinder) -> Members:
        column = promoted(column)
        if self.scalar_dtype and _is_scalars(column) and column.dtype != self.scalar_dtype:
            column = _by_value(column, np.dtype(self.scalar_dtype))
        if isinstance(column, np.ndarray) and dtype_name(column.dtype):
            field = Field((self.extension,), dtype_name(column.dtype), column.shape[1:])
            rows = np.arange(len(column))
            if self.extension == "npy" and column[0].nbytes < limits.MEMBER_BYTES // 2:
                size = column[0].nbytes
                data = np.ascontiguousarray(column).reshape(-1).view(np.uint8)
                prefix = npy.header(column.dtype, column.shape[1:])
                return Members(field, rows * 0, prefix, data, rows * size, np.full_like(rows, size))
            if self.extension == "cls" and column.ndim == 1 and column.dtype.kind in "iu":
                text = column.astype("S20")
                starts, sizes = rows * text.itemsize, np.strings.str_len(text)
                return Members(field, rows * 0, b"", text.view(np.uint8), starts, sizes)
        return self._encode_one_by_one(column, find)

    def _encode_one_by_one(self, column: Column, find: CodecFinder) -> Members:
        fields, parts = zip(*row_by_row(lambda v: self._member(v, find), column), strict=True)
        field = functools.reduce(functools.partial(merge_in_shard, self.name), fields)
        codecs = np.array([field.codecs.index(each.codecs[0]) for each in fields])
        sizes = np.array([len(part) for part in parts])
        data = np.frombuffer(b"".join(parts), np.uint8)
        return Members(field, codecs, b"", data, np.cumsum(sizes) - sizes, sizes)

    def _member(self, value: Any, find: CodecFinder) -> tuple[Field, bytes]:
        # JSON would give an array back as lists.
        is_array_among_others = self.extension == "json" and isinstance(value, np.ndarray)
        extension = "npy" if self.is_guess and is_array_among_others else self.extension
        codec = find(extension)
        try:
            data = value.data if isinstance(value, Encoded) else bytes(codec.encode(value))
            if len(data) > limits.MEMBER_BYTES:
                raise ValueError("a member holds at most 4 GiB")
        except Exception as error:
            raise UsageError(
                f"field {self.name!r} cannot be stored as {extension} ({error}). "
                f"Convert it, or choose a codec with codecs={{{self.name!r}: ...}}."
            ) from error
        return _describe(value, extension), data


def merge_in_shard(name: str, left: Field, right: Field) -> Field:
    """A shard has one mode for all the picture files of a field."""
    merged = left.merge(right)
    if merged.mode is None and (left.mode or right.mode):
        raise UsageError(
            f"field {name!r} holds picture files that are read as RGB, and others that are not. "
            "Leave it out of codecs=, or write its sources to sets of their own."
        )
    return merged


def _by_value(numbers: Array, usual: np.dtype[Any]) -> Column:
    """Each in the usual dtype if that holds it exactly, and else in a wider one that does."""
    given = numbers.tolist()
    wider: list[Any] = [np.int64, np.float64] if usual.kind in "biu" else [np.float64]
    stored: list[Any] = list(numbers)
    for dtype in [*reversed(wider), usual]:
        # Not catch_warnings, whose filters all the writing threads share.
        with np.errstate(all="ignore"):
            converted = (numbers if np.dtype(dtype).kind == "c" else numbers.real).astype(dtype)
        for row, (value, new) in enumerate(zip(given, converted.tolist(), strict=True)):
            if value == new or (value != value and new != new):
                stored[row] = converted[row]
    return converted if all(value.dtype == usual for value in stored) else stored


def _is_scalars(column: Any) -> TypeGuard[Array]:
    return isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "biufc"


def _natural_codec(column: Column) -> str:
    """For the values that are no files already. Never a lossy one."""
    if isinstance(column, np.ndarray):
        fits_int64 = column.dtype.kind in "iu" and column.dtype != np.uint64
        return "cls" if column.ndim == 1 and fits_int64 else "npy"
    values = [value for value in column if not isinstance(value, Encoded)]
    for kind, extension in ((np.ndarray, "npy"), (str, "txt"), (bytes, "bin")):
        if all(isinstance(value, kind) for value in values):
            return extension
    return "png" if all(is_pil(value) for value in values) else "json"


def _describe(value: Any, extension: str) -> Field:
    if isinstance(value, Encoded):
        return Field((value.extension,), mode=value.mode)
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return Field((extension,), dtype_name(value.dtype), value.shape)
    return Field((extension,))
