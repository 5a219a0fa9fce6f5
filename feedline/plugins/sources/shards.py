"""A shard set as a source."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from feedline.core.batch import ORIGIN, Batch, Column, Indices, Keys
from feedline.core.columns import scan
from feedline.core.errors import ShardError, unknown
from feedline.core.machine import local_ranks, memory_share
from feedline.core.protocols import Incidental
from feedline.plugins.codecs.chain import Codecs
from feedline.plugins.codecs.foreign import ForeignCodecs
from feedline.plugins.sources.indexed import BatchSource
from feedline.shards import residency
from feedline.shards.disk_cache import DiskCache

_KEY = "__key__"
# For this long, a local tar that was in memory, or was sent for, is not looked at again.
_TRUSTED_SECONDS = 30


class Shards(BatchSource):
    """WebDataset shards, Feedline's or anyone's: a folder, URL, tar, pattern or wids index."""

    def __init__(
        self,
        path: Annotated[str | Path | Sequence[str | Path], Incidental],
        fields: Annotated[Sequence[str] | str | None, Incidental] = None,
        verify: Annotated[bool, Incidental] = True,
        decode: Annotated[Mapping[str, Callable[[bytes], Any]] | None, Incidental] = None,
        storage_options: Annotated[Any, Incidental] = None,
        cache_dir: Annotated[Path | None, Incidental] = None,
        cache_size: Annotated[int | str | None, Incidental] = None,
    ) -> None:
        from feedline.shards.finding import open_files
        from feedline.shards.reader import ShardReader
        from feedline.shards.storage.remote import Access

        cache = DiskCache("shards", cache_dir, cache_size)
        self.files = files = open_files(path, Access(storage_options), cache)
        index, is_foreign = files.index, hasattr(files, "key")
        self._reader = ShardReader(
            files, ForeignCodecs(decode or {}) if is_foreign else Codecs(), verify
        )
        wanted = [fields] if isinstance(fields, str) else [*dict.fromkeys(fields or index.schema)]
        for name in wanted:
            if name not in index.schema and not (name == _KEY and is_foreign):
                raise unknown("field", name, index.schema, "fields=")
        self._fields = [name for name in wanted if name != _KEY]
        self._with_keys = _KEY in wanted
        self._origins: Keys | None = None
        self.blocks = np.array([entry.nsamples for entry in index.shards])
        self._trusted_until = [0.0] * len(index.shards)
        self.block_bytes = [entry.filesize for entry in index.shards]
        self.is_remote, self.needs_cache = files.is_remote, files.are_cached
        self.cache_bytes = cache.capacity if files.are_cached else memory_share() * local_ranks()
        self.shard_folders = files.folders()
        self.meta = index.meta
        self.fingerprint = index.fingerprint
        # Encoding decoded pixels as JPEG again would lose quality without being asked to.
        self.preferred_codecs = {
            name: field.codecs[0]
            for name, field in index.schema.items()
            if len(field.codecs) == 1 and "jpg" not in field.codecs[0].split(".") and not is_foreign
        }

    def __len__(self) -> int:
        return int(self.blocks.sum())

    def read(self, indices: Indices) -> Batch:
        return self._read(indices, keep_files=False)

    def read_encoded(self, indices: Indices) -> Batch:
        return self._read(indices, keep_files=True)

    def _read(self, indices: Indices, keep_files: bool) -> Batch:
        batch = self._reader.read(indices, self._fields, keep_files) if self._fields else {}
        if self._with_keys:
            numbers, files = self._reader.shards_of(indices), self.files
            rows = indices - (np.cumsum(self.blocks) - self.blocks)[numbers]
            batch[_KEY] = [*map(files.key, numbers.tolist(), rows.tolist())]  # type: ignore[attr-defined]
        return batch

    def column(self, name: str) -> Column:
        if name not in self.files.index.schema:
            raise KeyError(name)
        stored = self._reader.stored_column(name)
        if stored is not None:
            return stored
        return scan(lambda rows: self._reader.read(rows, [name]), name, np.arange(len(self)))

    def sample_origins(self, indices: Indices) -> Keys:
        if self._origins is None:
            self._origins = self._reader.stored_column(ORIGIN)
        if self._origins is None:
            raise ShardError(f"the sidecar of {self.files.show(0)} has no origins")
        return self._origins[indices]

    def name_sample(self, index: int) -> str:
        return f"sample {self._reader.name_sample(index)}"

    def foresee(self, blocks: list[int], wanted: int) -> list[int]:
        """Of the blocks that are needed soon and fit, those that are not at hand yet."""
        files, missing = self.files, []
        if not files.are_cached and wanted > len(blocks):
            self._reader.is_scattered = True
            return []
        self._reader.is_scattered = False
        if not files.are_cached:
            blocks = [block for block in blocks if self._trusted_until[block] < time.monotonic()]
        for block in blocks:
            key = files.cache_key(block)
            self._trusted_until[block] = time.monotonic() + _TRUSTED_SECONDS
            if not (files.cache.touch(key) if key else self._reader.is_resident(block)):
                missing.append(block)
        return missing

    def fetch_block(self, block: int, stopping: threading.Event) -> None:
        tar = self.files.tar(block, stopping)
        if self.files.cache_key(block):
            self.files.sidecar(block)
        else:
            residency.read_ahead(tar, stopping)
