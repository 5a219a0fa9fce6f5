"""A shard set as the loader's lookahead sees it."""

import threading
import time
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.runs import locate_in_runs
from feedline.core.runtime.machine import job_memory
from feedline.shards.format.sidecar import BLOCK
from feedline.shards.reading.files import IgnoringDamage
from feedline.shards.reading.parcels import Parcel
from feedline.shards.reading.reader import ShardReader
from feedline.storage.blocks import SampleStore
from feedline.storage.cache import page_cache

# For this long, a local tar that was in memory, or was sent for, is not looked at again.
_TRUSTED_SECONDS = 30


class ShardStore(SampleStore):
    """Gets tars into the disk cache, or if they are local, into memory."""

    def __init__(self, reader: ShardReader, fields: Sequence[str]) -> None:
        files = self._files = reader.files
        sizes = [entry.filesize for entry in files.index.shards]
        capacity = files.cache.capacity if files.are_cached else job_memory()
        super().__init__(sizes, capacity, files.are_cached, files.is_remote)
        self.fetch_by = reader.fetch if files.is_remote else "shards"
        self._reader, self._fields = reader, fields
        self._trusted_until = [0.0] * len(sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another machine has its own memory and clock.
        return ShardStore, (self._reader, self._fields)

    def has_everything(self) -> bool:
        return min(self._trusted_until) > time.monotonic()

    def missing(self, blocks: list[int], all_fit: bool) -> list[int]:
        self._reader.is_scattered = not (all_fit or self.is_disk_cache)
        if self._reader.is_scattered:
            return []
        if not self.is_disk_cache:
            now = time.monotonic()
            blocks = [block for block in blocks if self._trusted_until[block] < now]
            for block in blocks:
                self._trusted_until[block] = now + _TRUSTED_SECONDS
        return [block for block in blocks if not self._is_in_store(block)]

    def fetch(self, block: int, stopping: threading.Event) -> None:
        tar = self._files.tar(block)
        if self._files.cache_key(block):
            self._files.sidecar(block)
        else:
            page_cache.read_ahead(tar, stopping)

    def _is_in_store(self, block: int) -> bool:
        key = self._files.cache_key_if_known(block)
        if key is None:
            return self._reader.is_resident(block)
        return bool(key) and self._files.cache.touch(key)

    def takes_ranges(self, may_index: bool = False) -> bool:
        ranges, files = self._reader.ranges, self._files
        if ranges is None or not (may_index or files.is_wholly_indexed):
            return False
        with IgnoringDamage():
            if serves := ranges.serves(0):
                files.index_all()
            return serves
        return True  # A fault of that one tar, which is for a read of it to report.

    def wanted_share(self, fields: Container[str]) -> float:
        places = self._places(fields)
        if len(places) in (0, count := len(self._files.index.schema)):
            return len(places) / count
        with IgnoringDamage():
            sizes = self._files.sidecar(0).members["size"]
            in_tar = (-(-sizes.astype(np.int64) // BLOCK) + 1).sum(axis=0)
            return float(in_tar[places].sum() / in_tar.sum())
        return 1

    def fetch_samples(self, indices: Indices, fields: Container[str]) -> Parcel | None:
        assert self._reader.ranges
        return self._reader.ranges.ahead(indices, self._places(fields))

    def hold(self, samples: Parcel) -> None:
        assert self._reader.ranges
        self._reader.ranges.hold(samples)

    def has_column(self, name: str) -> bool:
        return self._files.has_column(name)

    def column_at(self, name: str, indices: Indices) -> Array | None:
        files = self._files
        numbers, rows = locate_in_runs(files.index.starts, indices)
        shards = np.unique(numbers).tolist()
        found = files.for_each_shard("Reading labels", lambda n: files.column(n, name), shards)
        if any(column is None for column in found):
            return None
        columns = dict(zip(shards, found, strict=True))
        return np.array([columns[n][row] for n, row in zip(numbers.tolist(), rows, strict=True)])

    def _places(self, fields: Container[str]) -> list[int]:
        schema = [*self._files.index.schema]
        return [schema.index(name) for name in self._fields if name in fields]
