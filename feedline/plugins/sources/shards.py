"""A shard set as a source."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from feedline.contract.argument_types import as_names
from feedline.contract.codec_adapter import Codecs
from feedline.contract.protocols import Incidental
from feedline.core.batch import KEY, ORIGIN, Batch, Column, Indices, Keys
from feedline.core.columns import scan
from feedline.core.errors import ShardError, unknown
from feedline.plugins.codecs.foreign import ForeignCodecs
from feedline.plugins.sources.base import BuiltinSource
from feedline.shards.format.schema import Field
from feedline.storage.disk_cache import DiskCache


class Shards(BuiltinSource):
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
        from feedline.shards.opening import open_files
        from feedline.shards.reading.fetching import ShardStore
        from feedline.shards.reading.reader import ShardReader
        from feedline.storage.stores import Stores

        cache = DiskCache("shards", cache_dir, cache_size)
        files = open_files(path, Stores(storage_options), cache)
        self.index = index = files.index
        codecs = ForeignCodecs(decode or {}) if files.is_foreign else Codecs()
        self._reader = ShardReader(files, codecs, verify)
        wanted = dict.fromkeys(as_names(fields or index.schema))
        for name in wanted:
            if name not in index.schema and name != KEY:
                raise unknown("field", name, index.schema, "fields=")
        self._fields = [name for name in wanted if name != KEY]
        self._with_keys = KEY in wanted
        self._origins: Keys | None = None
        self.blocks = np.diff(index.starts)
        self.block_store = ShardStore(self._reader)
        self.folder_urls = [folder.url for folder in files.folders()]
        self.meta = index.meta
        self.fingerprint = index.fingerprint
        self.preferred_codecs = {
            name: field.codecs[0]
            for name, field in index.schema.items()
            if not files.is_foreign and _suits_new_values(field)
        }

    def __len__(self) -> int:
        return int(self.index.starts[-1])

    def read(self, indices: Indices) -> Batch:
        return self._read(indices, keep_files=False)

    def read_encoded(self, indices: Indices) -> Batch:
        return self._read(indices, keep_files=True)

    def _read(self, indices: Indices, keep_files: bool) -> Batch:
        batch = self._reader.read(indices, self._fields, keep_files) if self._fields else {}
        if self._with_keys:
            batch[KEY] = self._reader.keys(indices)
        return batch

    def column(self, name: str) -> Column:
        if name not in self.index.schema:
            raise KeyError(name)
        stored = self._reader.stored_column(name)
        if stored is not None:
            return stored
        return scan(lambda rows: self._reader.read(rows, [name]), name, np.arange(len(self)))

    def sample_origins(self, indices: Indices) -> Keys:
        if self._origins is None:
            self._origins = self._reader.stored_column(ORIGIN)
        if self._origins is None:
            raise ShardError(f"the sidecar of {self._reader.files.show(0)} has no origins")
        return self._origins[indices]

    def name_sample(self, index: int) -> str:
        return f"sample {self._reader.name_sample(index)}"


def _suits_new_values(field: Field) -> bool:
    """Not JPEG, which would lose quality unasked, nor the type of files that went in untouched."""
    return len(field.codecs) == 1 and "jpg" not in field.codecs[0].split(".") and not field.mode
