"""The shards that are mapped just now, checked as they open and bounded in number."""

import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import ShardError
from feedline.shards.index import Index, ShardEntry, sidecar_name
from feedline.shards.mapping import map_file
from feedline.shards.sidecar import Sidecar, parse_sidecar, stated_checksum

#: Over all sets of a process. Each shard takes two of the 65,530 maps that Linux allows.
MOST_OPEN_SHARDS = 12_000
REPAIR = "Restore it from a copy, or delete it and run the same write again."


@dataclass(frozen=True, slots=True)
class OpenShard:
    tar: Array
    sidecar: Sidecar


class Generation:
    """Shards that close together, once no read holds this any more. So reads need no locks."""

    def __init__(self, shard_count: int) -> None:
        self.shards: dict[int, OpenShard] = {}
        #: For each shard, the address of its tar and of its member records; 0 until it opens.
        self.addresses = np.zeros((shard_count, 2), np.int64)


class OpenShards:
    def __init__(self, folder: Path, index: Index) -> None:
        self._folder = folder
        self._index = index
        self.current = Generation(len(index.shards))
        _all_sets[id(self)] = self

    def including(self, numbers: list[int]) -> Generation:
        """A generation in which these shards are open."""
        generation = self.current
        wanted = sum(number not in generation.shards for number in numbers)
        sets = [each for reference in _all_sets.valuerefs() if (each := reference())]
        if wanted + sum(len(each.current.shards) for each in sets) > MOST_OPEN_SHARDS:
            for each in sets:
                each.current = Generation(len(each.current.addresses))
            generation = self.current
        for number in numbers:
            shard = generation.shards.get(number)
            if shard is None:
                shard = generation.shards.setdefault(number, self._open(number))
            # The kernel takes a tar's address as the sign that its records are there too.
            generation.addresses[number, 1] = shard.sidecar.members.ctypes.data
            generation.addresses[number, 0] = shard.tar.ctypes.data
        return generation

    def sidecar(self, number: int) -> Sidecar:
        entry = self._index.shards[number]
        path = self._folder / sidecar_name(entry.url)
        data = _map(path)
        try:
            sidecar = parse_sidecar(data)
        except ValueError as error:
            raise ShardError(f"{path} is damaged: {error}. {REPAIR}") from error
        if stated_checksum(data) != entry.sidecar_crc32c or not self._agrees(sidecar, entry):
            raise ShardError(
                f"{path} is not the sidecar that index.json lists for {entry.url}. If the set "
                f"was replaced, open it again. Otherwise: {REPAIR}"
            )
        return sidecar

    def _agrees(self, sidecar: Sidecar, entry: ShardEntry) -> bool:
        schema = self._index.schema
        return (
            len(sidecar.members) == entry.nsamples
            and (sidecar.tar_size, sidecar.tar_crc32c) == (entry.filesize, entry.crc32c)
            and list(sidecar.schema) == list(schema)
            and all(field.merge(sidecar.schema[name]) == field for name, field in schema.items())
        )

    def _open(self, number: int) -> OpenShard:
        entry = self._index.shards[number]
        path = self._folder / entry.url
        sidecar, tar = self.sidecar(number), _map(path)
        if len(tar) != entry.filesize:
            raise ShardError(f"{path} has {len(tar):,} bytes, not {entry.filesize:,}. {REPAIR}")
        return OpenShard(tar, sidecar)


_all_sets: weakref.WeakValueDictionary[int, OpenShards] = weakref.WeakValueDictionary()


def _map(path: Path) -> Array:
    try:
        return map_file(path)
    except FileNotFoundError:
        remedy = "Restore it from a copy, or run the same write again."
        raise ShardError(f"{path} is missing. {remedy}") from None
    except OSError as error:
        raise ShardError(f"{path} cannot be read: {error.strerror}.") from error
