"""Writing one shard, a batch of tar members at a time. Its bytes follow from its samples alone."""

import functools
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from feedline.core import limits
from feedline.core.batch import Array, Column
from feedline.core.errors import UsageError
from feedline.core.runtime import buffers
from feedline.kernels.crc32c import ALL_ONES, crc32c, feed
from feedline.kernels.intrinsics import copy_bytes, fill_bytes
from feedline.kernels.jit import helper, i64, kernel
from feedline.shards.format import npy
from feedline.shards.format.schema import Modes, Schema, StoredField, dtype_name
from feedline.shards.format.sidecar import BLOCK, MEMBER, Sidecar
from feedline.storage.cache.page_cache import HugePageWriter
from feedline.storage.members import Members

#: Fields of up to this many bytes a sample are repeated in the sidecar, for ``column``.
SMALL_COLUMN_BYTES = 128
_EXACT_CODECS = ("cls", "npy")
_END_OF_ARCHIVE = bytes(2 * BLOCK)
_LONGEST_NAME = 100
_SIZE_END = 135
_CHECKSUM_START, _CHECKSUM_END = 148, 154
# What the packing kernel is told about each member.
_TEMPLATE, _PREFIX_AT, _PREFIX_SIZE, _DATA_AT, _DATA_SIZE = range(5)


@dataclass(frozen=True)
class FieldMembers:
    """Member i is ``prefix + parts[i]``."""

    field: StoredField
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
        field = StoredField(("npy",), dtype_name(column.dtype), column.shape[1:])
        data = np.ascontiguousarray(column).reshape(-1).view(np.uint8)
        prefix = npy.header(column.dtype, column.shape[1:])
        parts = Members(data, np.full(len(column), column[0].nbytes))
        return cls(field, column, np.zeros(len(column), int), prefix, parts)

    @classmethod
    def as_decimals(cls, column: Array) -> "FieldMembers":
        rows, text = np.arange(len(column)), column.astype("S20")
        field = StoredField(("cls",), dtype_name(column.dtype), ())
        parts = Members(text.view(np.uint8), np.strings.str_len(text), rows * text.itemsize)
        return cls(field, column, rows * 0, b"", parts)


def merge_in_shard(name: str, modes: Modes, left: StoredField, right: StoredField) -> StoredField:
    """A shard has one mode for all the files of a field."""
    merged = left.merge(right, modes)
    if merged.mode is None and (mode := left.mode or right.mode):
        raise UsageError(
            f"field {name!r} holds files that are read as {mode}, and others that are not. "
            "Leave it out of codecs=, or write its sources to sets of their own."
        )
    return merged


def check_field_names(names: list[str]) -> None:
    """Refuse names that another WebDataset reader would lose or confuse."""
    for name in names:
        plain = isinstance(name, str) and name.isprintable() and not set(name) & set("/\\")
        if not plain or not name or name.startswith("__"):
            raise UsageError(
                f"field {name!r} cannot name a tar member: it must be text, without slashes or "
                "a leading '__'. Rename it."
            )
        twins = [other for other in names if other != name and str(other).lower() == name.lower()]
        if twins:
            raise UsageError(
                f"fields {name!r} and {twins[0]!r} differ only in case, which WebDataset ignores. "
                "Rename one."
            )


def pack(fields: Mapping[str, FieldMembers], keys: Array, key_digits: int) -> tuple[Array, Array]:
    """The tar bytes of some samples, and their records with blocks from 0."""
    jobs = np.empty((len(keys), len(fields), 5), np.int64)
    records = np.empty(jobs.shape[:2], MEMBER)
    templates: list[bytes] = []
    prefixes = [np.frombuffer(members.prefix, np.uint8) for members in fields.values()]
    for place, (name, members) in enumerate(fields.items()):
        job = jobs[:, place]
        job[:, _TEMPLATE] = members.codecs + len(templates)
        job[:, _PREFIX_AT] = prefixes[place].ctypes.data
        job[:, _PREFIX_SIZE] = len(members.prefix)
        job[:, _DATA_AT] = members.parts.addresses
        job[:, _DATA_SIZE] = members.parts.sizes
        records["codec"][:, place] = members.codecs
        templates += [_template(key_digits, name, each) for each in members.field.codecs]
    most = int(jobs[..., _PREFIX_SIZE].sum() + jobs[..., _DATA_SIZE].sum())
    most += 2 * BLOCK * records.size
    out = buffers.empty((most,), np.uint8)
    headers = np.frombuffer(b"".join(templates), np.uint8).reshape(-1, BLOCK)
    words = records.view(np.uint32).reshape(*records.shape, 4)
    used = _pack(jobs, keys, key_digits, headers, headers.sum(axis=1, dtype=np.int64), out, words)
    return out[:used], records


@functools.lru_cache(maxsize=1024)
def _template(key_digits: int, field: str, extension: str) -> bytes:
    """The header of an empty member with key 0, with its checksum field as blanks."""
    name = f"{'0' * key_digits}.{field}.{extension}"
    if len(name.encode()) > _LONGEST_NAME:
        raise UsageError(f"field {field!r} makes member names longer than 100 bytes. Shorten it.")
    header = tarfile.TarInfo(name).tobuf(tarfile.USTAR_FORMAT, "utf-8")
    return header[:_CHECKSUM_START] + b" " * 8 + header[_CHECKSUM_START + 8 :]


@helper
def _write_digits(out: Array, end: int, number: int, base: int) -> int:
    """Write a number over a run of '0's that ends at ``end``; return the sum of its digits."""
    total = 0
    while number:
        end -= 1
        total += number % base
        out[end] = 48 + number % base
        number //= base
    return total


@kernel
def _pack(
    jobs: Array, keys: Array, digits: int, headers: Array, sums: Array, out: Array, records: Array
) -> int:
    base = i64(out.ctypes.data)
    at = 0
    for row in range(jobs.shape[0]):
        for place in range(jobs.shape[1]):
            job = jobs[row, place]
            size = job[_PREFIX_SIZE] + job[_DATA_SIZE]
            copy_bytes(base + at, i64(headers.ctypes.data) + job[_TEMPLATE] * BLOCK, BLOCK)
            total = sums[job[_TEMPLATE]] + _write_digits(out, at + digits, keys[row], 10)
            total += _write_digits(out, at + _SIZE_END, size, 8)
            fill_bytes(base + at + _CHECKSUM_START, 48, _CHECKSUM_END - _CHECKSUM_START)
            out[at + _CHECKSUM_END] = 0
            _write_digits(out, at + _CHECKSUM_END, total, 8)
            at += BLOCK

            data, count = job[_DATA_AT], job[_DATA_SIZE]
            state = feed(ALL_ONES, job[_PREFIX_AT], job[_PREFIX_SIZE], base + at, data, i64(0))
            state = feed(state, data, count, base + at + job[_PREFIX_SIZE], data + count, i64(0))
            records[row, place, 0] = at // BLOCK
            records[row, place, 1] = size
            records[row, place, 2] = state ^ ALL_ONES
            end = at + (size + BLOCK - 1) // BLOCK * BLOCK
            fill_bytes(base + at + size, 0, end - at - size)
            at = end
    return at


class ShardWriter:
    def __init__(self, file: BinaryIO, key_digits: int, modes: Modes) -> None:
        self._file = HugePageWriter(file)
        self._key_digits, self._modes = key_digits, modes
        self._size = 0
        self._checksum = 0
        self._schema: Schema = {}
        self._need_layout: set[str] = set()
        self._records: list[Array] = []
        self._columns: dict[str, list[Array]] = {}

    def add(
        self, origins: Mapping[str, Array], fields: Mapping[str, FieldMembers], keys: Array
    ) -> None:
        data, records = pack(fields, keys, self._key_digits)
        if self._size + len(data) >= limits.SHARD_BYTES:
            raise UsageError("a shard holds at most 2 TiB. Lower samples_per_shard.")
        schema = {name: members.field for name, members in fields.items()}
        earlier = self._schema or schema
        self._schema = {n: merge_in_shard(n, self._modes, earlier[n], schema[n]) for n in schema}
        self._check_layouts(fields)
        records["block"] += self._size // BLOCK
        for place, (name, field) in enumerate(self._schema.items()):
            if field.codecs != schema[name].codecs:
                places = np.array([field.codecs.index(each) for each in schema[name].codecs])
                records["codec"][:, place] = places[records["codec"][:, place]]
            if self._is_small(name):
                self._columns.setdefault(name, []).append(
                    np.array(fields[name].values, field.dtype)
                )
        for name, column in origins.items():
            self._columns.setdefault(name, []).append(column)
        self._records.append(records)
        self._write(data)

    def finish(self, plan: str) -> Sidecar:
        self._write(np.frombuffer(_END_OF_ARCHIVE, np.uint8))
        self._file.finish()
        columns = {
            name: np.concatenate(parts)
            for name, parts in self._columns.items()
            if name not in self._schema or self._is_small(name)
        }
        records = np.concatenate(self._records)
        return Sidecar(plan, self._size, self._checksum, self._schema, records, columns)

    def _check_layouts(self, fields: Mapping[str, FieldMembers]) -> None:
        self._need_layout.update(name for name in fields if fields[name].needs_layout)
        for name in self._need_layout:
            field = self._schema[name]
            if field.dtype is None or field.shape is None:
                raise UsageError(
                    f"field {name!r} cannot be stored as {field.codecs[0]}, which forgets dtypes "
                    "or axes, since its values differ in those. Give them all the same, or store "
                    "it as npy."
                )

    def _is_small(self, name: str) -> bool:
        field = self._schema[name]
        size = field.fixed_bytes
        exact = all(codec.split(".")[0] in _EXACT_CODECS for codec in field.codecs)
        return exact and size is not None and size <= SMALL_COLUMN_BYTES

    def _write(self, data: Array) -> None:
        self._checksum = crc32c(data, self._checksum)
        self._size += len(data)
        self._file.write(data)
