"""Writing one shard. Its bytes depend on nothing but its samples."""

from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from feedline.core import limits
from feedline.core.batch import ORIGIN, Array
from feedline.core.errors import UsageError
from feedline.kernels.crc32c import crc32c
from feedline.shards.format.schema import Modes, Schema
from feedline.shards.format.sidecar import BLOCK, Sidecar
from feedline.shards.writing.tar import END_OF_ARCHIVE, FieldMembers, merge_in_shard, pack
from feedline.storage.cache.page_cache import HugePageWriter

#: Fields of up to this many bytes a sample are repeated in the sidecar, for ``column``.
SMALL_COLUMN_BYTES = 128
_EXACT_CODECS = ("cls", "npy")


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

    def add(self, origins: Array, fields: Mapping[str, FieldMembers], keys: Array) -> None:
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
        self._columns.setdefault(ORIGIN, []).append(origins)
        self._records.append(records)
        self._write(data)

    def finish(self, plan: str) -> Sidecar:
        self._write(np.frombuffer(END_OF_ARCHIVE, np.uint8))
        self._file.finish()
        columns = {
            name: np.concatenate(parts)
            for name, parts in self._columns.items()
            if name == ORIGIN or self._is_small(name)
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
