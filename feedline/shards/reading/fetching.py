"""Getting a set's tars ahead of need: into the disk cache, or if they are local, into memory."""

import threading
import time

from feedline.core.machine import job_memory
from feedline.shards.reading.reader import ShardReader
from feedline.storage import residency
from feedline.storage.blocks import BlockStore

# For this long, a local tar that was in memory, or was sent for, is not looked at again.
_TRUSTED_SECONDS = 30


class ShardStore(BlockStore):
    def __init__(self, reader: ShardReader) -> None:
        files = reader.files
        sizes = [entry.filesize for entry in files.index.shards]
        capacity = files.cache.capacity if files.are_cached else job_memory()
        super().__init__(sizes, capacity, files.are_cached, files.is_remote)
        self._reader = reader
        self._trusted_until = [0.0] * len(sizes)

    def __reduce__(self) -> tuple[type["ShardStore"], tuple[ShardReader]]:
        return ShardStore, (self._reader,)  # Another machine has its own memory and clock.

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
        return [block for block in blocks if not self._is_at_hand(block)]

    def fetch(self, block: int, stopping: threading.Event) -> None:
        files = self._reader.files
        tar = files.tar(block)
        if files.cache_key(block):
            files.sidecar(block)
        else:
            residency.read_ahead(tar, stopping)

    def _is_at_hand(self, block: int) -> bool:
        key = self._reader.files.cache_key(block)
        return self._reader.files.cache.touch(key) if key else self._reader.is_resident(block)
