"""The shards that are mapped just now, bounded in number."""

import weakref
from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import ShardError, StoreError
from feedline.shards.format.schema import Schema, StoredField
from feedline.shards.format.sidecar import STAMP_AT, Sidecar
from feedline.shards.reading.files import ShardFiles
from feedline.shards.reading.gather import RECORDS, TAR
from feedline.storage.cache.page_cache import last_page

#: Over all sets of a process. Each shard takes two of the 65,530 maps that Linux allows.
MOST_OPEN_SHARDS = 12_000
_MOST_KEPT_SIDECARS = 1024


@dataclass(frozen=True, slots=True)
class OpenShard:
    tar: Array
    sidecar: Sidecar

    @property
    def places(self) -> tuple[int, ...]:
        """Its row for the kernel, from RECORDS on."""
        sidecar, stored = self.sidecar, self.sidecar.file_bytes
        stamp = stored.ctypes.data + STAMP_AT, sidecar.stamp
        return sidecar.members.ctypes.data, *stamp, last_page(self.tar), last_page(stored)


class MappedShards:
    """Some open shards, which are unmapped together once nothing refers to this object.

    A read holds on to it, and so needs no lock to keep its shards mapped.
    """

    def __init__(self, shard_count: int) -> None:
        self.shards: dict[int, OpenShard] = {}
        #: What the kernel knows of each shard; zeros until it opens.
        self.addresses = np.zeros((shard_count, 6), np.int64)
        #: For each open shard, the number of the first that was found to have its schema.
        self.first_alike = np.zeros(shard_count, np.int64)
        #: What else the members of a read lie in: ranges that were fetched.
        self.pieces: list[Array] = []

    def owners(self, numbers: Array) -> list[Array]:
        shards = filter(None, map(self.shards.get, np.unique(numbers).tolist()))
        return [each.tar for each in shards] + [*{id(each): each for each in self.pieces}.values()]


class UnopenableError(ShardError):
    """Says which shard failed to open, so that the reader can name a row that needed it."""

    def __init__(self, message: str, number: int = 0) -> None:
        super().__init__(message)
        self.number = number


class OpenShards:
    """Opens the shards of one set on demand. At the process's limit, every set starts afresh."""

    def __init__(self, files: ShardFiles) -> None:
        self._files = files
        self._sidecars: dict[int, Sidecar] = {}
        #: Of the shards that ``first_alike`` names.
        self.schemas: dict[int, Schema] = {}
        self._first_with: dict[tuple[StoredField, ...], int] = {}
        self.current = MappedShards(len(files.index.shards))
        _all_sets[id(self)] = self

    def including(self, numbers: list[int]) -> MappedShards:
        """Open these shards, and give the maps that hold them.

        Tars in the disk cache get new maps for each read, so that the cache may evict them.
        """
        wanted = sum(number not in self.current.shards for number in numbers)
        sets = [each for reference in _all_sets.valuerefs() if (each := reference())]
        if wanted + sum(len(each.current.shards) for each in sets) > MOST_OPEN_SHARDS:
            for each in sets:
                each.current = MappedShards(len(each.current.addresses))
        mapped = self.current
        if self._files.are_cached:
            mapped = MappedShards(len(mapped.addresses))
        for number in np.compress(mapped.addresses[numbers, TAR] == 0, numbers).tolist():
            try:
                shard = mapped.shards.get(number) or self._open(number)
            except ShardError as error:
                cause = error if isinstance(error, StoreError) else error.__cause__
                raise UnopenableError(str(error), number) from cause
            # Another thread may have been quicker, and its addresses may be in use.
            shard = mapped.shards.setdefault(number, shard)
            mapped.first_alike[number] = self.first_alike(number, shard.sidecar.schema)
            # The kernel takes a tar's address as the sign that the rest is there too.
            mapped.addresses[number, RECORDS:] = shard.places
            mapped.addresses[number, TAR] = shard.tar.ctypes.data
        return mapped

    def forget(self, number: int) -> None:
        self._sidecars.pop(number, None)

    def first_alike(self, number: int, schema: Schema) -> int:
        fields = tuple(schema.values())
        if fields not in self._first_with:
            self.schemas[number] = schema
        return self._first_with.setdefault(fields, number)

    def _open(self, number: int) -> OpenShard:
        files = self._files
        sidecar = self._sidecars.get(number) or files.sidecar(number)
        tar = files.tar(number)
        if files.are_cached:
            kept = self._sidecars if len(self._sidecars) < _MOST_KEPT_SIDECARS else {}
            kept[number], self._sidecars = sidecar, kept
        if len(tar) != sidecar.tar_size and (key := files.cache_key(number)):
            files.cache.discard(key)
            tar = files.tar(number)
        if len(tar) != sidecar.tar_size:
            raise ShardError(
                f"{files.show(number)} has {len(tar):,} bytes, not {sidecar.tar_size:,}. "
                + files.repair
            )
        return OpenShard(tar, sidecar)


_all_sets: weakref.WeakValueDictionary[int, OpenShards] = weakref.WeakValueDictionary()
