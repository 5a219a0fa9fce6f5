"""A shard set as a source."""

from pathlib import Path
from typing import Annotated

import numpy as np

from feedline.core.batch import ORIGIN, Batch, Column, Indices, Keys
from feedline.core.columns import scan
from feedline.core.errors import ShardError
from feedline.core.protocols import Incidental
from feedline.plugins.codecs.chain import Codecs
from feedline.plugins.sources.indexed import BatchSource
from feedline.shards.index import read_index


class Shards(BatchSource):
    """A folder of WebDataset shards written by Feedline."""

    def __init__(self, path: Path, verify: Annotated[bool, Incidental] = True) -> None:
        from feedline.shards.reader import ShardReader

        self.shard_folder = Path(path).expanduser().absolute()
        index = read_index(self.shard_folder)
        self._reader = ShardReader(self.shard_folder, index, Codecs(), verify)
        self._fields = list(index.schema)
        self._origins: Keys | None = None
        self.blocks = np.array([entry.nsamples for entry in index.shards])
        self.meta = index.meta
        self.fingerprint = index.fingerprint
        # Encoding decoded pixels as JPEG again would lose quality without being asked to.
        self.preferred_codecs = {
            name: field.codecs[0]
            for name, field in index.schema.items()
            if len(field.codecs) == 1 and "jpg" not in field.codecs[0].split(".")
        }

    def __len__(self) -> int:
        return int(self.blocks.sum())

    def read(self, indices: Indices) -> Batch:
        return self._reader.read(indices, self._fields)

    def read_encoded(self, indices: Indices) -> Batch:
        return self._reader.read(indices, self._fields, keep_files=True)

    def column(self, name: str) -> Column:
        if name not in self._fields:
            raise KeyError(name)
        stored = self._reader.stored_column(name)
        if stored is not None:
            return stored
        return scan(lambda rows: self._reader.read(rows, [name]), name, np.arange(len(self)))

    def sample_origins(self, indices: Indices) -> Keys:
        if self._origins is None:
            self._origins = self._reader.stored_column(ORIGIN)
        if self._origins is None:
            raise ShardError(f"the sidecars in {self.shard_folder} have no origins")
        return self._origins[indices]

    def name_sample(self, index: int) -> str:
        return f"sample {self._reader.name_sample(index)}"
