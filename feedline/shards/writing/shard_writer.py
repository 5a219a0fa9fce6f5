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
from feedline.core.runtime.locks import cached_property
from feedline.kernels.crc32c import ALL_ONES, crc32c, feed, feed_known
from feedline.kernels.intrinsics import copy_bytes, fill_bytes
from feedline.kernels.jit import helper, i64, kernel, u64
from feedline.shards.format import npy
from feedline.shards.format.schema import Modes, Schema, StoredField, dtype_name
from feedline.shards.format.sidecar import BLOCK, MEMBER, Sidecar
from feedline.storage.cache.page_cache import HugePageWriter
from feedline.storage.members import Members, as_members, members_at, owners_of

#: Fields of up to this many bytes a sample are repeated in the sidecar, for ``column``.
SMALL_COLUMN_BYTES = 128
_EXACT_CODECS = ("cls", "npy")
_END_OF_ARCHIVE = bytes(2 * BLOCK)
_LONGEST_NAME = 100
# From this size on, a member goes to the file from where it lies, and is checksummed only once.
_LARGE_BYTES = 8192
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
        size = column[0].nbytes
        addresses = np.arange(len(column)) * size + data.ctypes.data
        parts = members_at(addresses, np.full(len(column), size), lambda: [data])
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
        clashing = [
            other for other in names if other != name and str(other).lower() == name.lower()
        ]
        if clashing:
            raise UsageError(
                f"fields {name!r} and {clashing[0]!r} differ only in case, which WebDataset "
                "ignores. Rename one."
            )


@dataclass(frozen=True)
class Packed:
    """Some samples as a stretch of a tar."""

    runs: Members
    size: int
    #: With blocks from 0.
    records: Array
    #: Of the tar up to their end.
    checksum: int

    @cached_property
    def data(self) -> Array:
        return self.runs.joined()


def pack(
    fields: Mapping[str, FieldMembers], keys: Array, key_digits: int, checksum: int = 0
) -> Packed:
    """``checksum`` is that of the tar before them."""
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
    sizes = jobs[..., _DATA_SIZE]
    most = int(sizes[sizes < _LARGE_BYTES].sum())
    most += len(keys) * sum(2 * BLOCK + len(each) for each in prefixes)
    out, runs = buffers.empty((most,), np.uint8), np.empty((2, 2 * records.size + 1), np.int64)
    headers = np.frombuffer(b"".join(templates), np.uint8).reshape(-1, BLOCK)
    words = records.view(np.uint32).reshape(*records.shape, 4)
    sums = headers.sum(axis=1, dtype=np.int64)
    count, size, checksum = _pack(jobs, keys, key_digits, headers, sums, checksum, out, runs, words)
    parts = [each.parts for each in fields.values()]
    in_order = members_at(runs[0, :count], runs[1, :count], lambda: [out, *owners_of(parts)])
    return Packed(in_order, size, records, checksum)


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
    jobs: Array,
    keys: Array,
    digits: int,
    headers: Array,
    sums: Array,
    checksum: int,
    out: Array,
    runs: Array,
    records: Array,
) -> tuple[int, int, int]:
    """Put all but the large members into ``out``, and the tar's addresses and sizes into ``runs``.

    Returns the number of runs, their bytes, and the checksum after them.
    """
    base, none, whole = i64(out.ctypes.data), i64(0), u64(checksum) ^ ALL_ONES
    at = run_start = in_tar = run = none
    for row in range(jobs.shape[0]):
        for place in range(jobs.shape[1]):
            job = jobs[row, place]
            prefix, data, count = job[_PREFIX_SIZE], job[_DATA_AT], job[_DATA_SIZE]
            size = prefix + count
            copy_bytes(base + at, i64(headers.ctypes.data) + job[_TEMPLATE] * BLOCK, BLOCK)
            total = sums[job[_TEMPLATE]] + _write_digits(out, at + digits, keys[row], i64(10))
            total += _write_digits(out, at + _SIZE_END, size, i64(8))
            fill_bytes(base + at + _CHECKSUM_START, 48, _CHECKSUM_END - _CHECKSUM_START)
            out[at + _CHECKSUM_END] = 0
            _write_digits(out, at + _CHECKSUM_END, total, i64(8))
            at += BLOCK

            is_large = count >= _LARGE_BYTES
            state = feed(ALL_ONES, job[_PREFIX_AT], prefix, base + at, data, none)
            target = none if is_large else base + at + prefix
            state = feed(state, data, count, target, data + count, none)
            if is_large:
                whole = feed(whole, base + run_start, at - run_start, none, base, none)
                whole = feed_known(whole, state, size)
                runs[0, run], runs[1, run] = base + run_start, at + prefix - run_start
                runs[0, run + 1], runs[1, run + 1] = data, count
                run += 2
                at = run_start = at + prefix
            else:
                at += size
            records[row, place, 0] = in_tar // BLOCK + 1
            records[row, place, 1] = size
            records[row, place, 2] = state ^ ALL_ONES
            padding = -size & (BLOCK - 1)
            fill_bytes(base + at, 0, padding)
            at += padding
            in_tar += BLOCK + size + padding
    runs[0, run], runs[1, run] = base + run_start, at - run_start
    whole = feed(whole, base + run_start, at - run_start, none, base, none)
    return run + 1, in_tar, i64(whole ^ ALL_ONES)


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
        packed = pack(fields, keys, self._key_digits, self._checksum)
        records = packed.records
        if self._size + packed.size >= limits.SHARD_BYTES:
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
        self._file.write(packed.runs)
        self._size, self._checksum = self._size + packed.size, packed.checksum

    def finish(self, plan: str) -> Sidecar:
        self._file.write(as_members([_END_OF_ARCHIVE]))
        self._file.finish()
        size, checksum = self._size + len(_END_OF_ARCHIVE), crc32c(_END_OF_ARCHIVE, self._checksum)
        columns = {
            name: np.concatenate(parts)
            for name, parts in self._columns.items()
            if name not in self._schema or self._is_small(name)
        }
        records = np.concatenate(self._records)
        return Sidecar(plan, size, checksum, self._schema, records, columns)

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
