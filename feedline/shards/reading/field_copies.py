"""One small field of each remote tar, kept in the disk cache once a scan has needed it."""

import functools
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.errors import RowError, ShardError, store_error_behind
from feedline.core.runs import locate_in_runs
from feedline.core.runtime.parallel import in_order
from feedline.shards.reading.files import ShardFiles
from feedline.shards.reading.parcels import Parcel
from feedline.shards.reading.ranges import RangeReader

_LEAST_ROWS, _LEAST_DENSITY = 16, 1 / 8
#: Of its tar.
_LARGEST_SHARE = 1 / 4
_CHUNK_BYTES = 16 * 2**20
_THREADS = 8
#: Gives the checked members of one field, end to end.
_Fetch = Callable[[Indices, str], Array]


class FieldCopies:
    def __init__(self, files: ShardFiles, ranges: RangeReader) -> None:
        self._files, self._ranges = files, ranges
        self._cache = files.cache.sibling("tables")

    def parcel(self, indices: Indices, name: str, fetch: _Fetch) -> Parcel | None:
        """None unless these are rows of a scan, and the field is small."""
        indices = np.unique(indices)
        span = int(indices[-1] - indices[0]) + 1
        if len(indices) < max(_LEAST_ROWS, _LEAST_DENSITY * span):
            return None
        numbers = locate_in_runs(self._files.index.starts, indices)[0]
        by_shard = np.split(indices, np.flatnonzero(np.diff(numbers)) + 1)
        threads = _THREADS if len(by_shard) > 1 else 0
        try:
            found = list(
                in_order(functools.partial(self._of_shard, name, fetch), by_shard, threads)
            )
        except (RowError, ShardError) as error:
            if failure := store_error_behind(error):
                raise failure from None
            return None  # An ordinary read fails on just the rows that are at fault.
        parts = [each for each in found if each]
        return Parcel.joined(parts) if len(parts) == len(found) else None

    def _of_shard(self, name: str, fetch: _Fetch, indices: Indices) -> Parcel | None:
        files = self._files
        numbers, rows = locate_in_runs(files.index.starts, indices)
        number, place = int(numbers[0]), [*files.index.schema].index(name)
        sidecar = self._ranges.sidecar(number)
        sizes = sidecar.members["size"][:, place].astype(np.int64)
        ends = sizes.cumsum()
        if ends[-1] > _LARGEST_SHARE * sidecar.tar_size or not (key := files.cache_key(number)):
            return None

        def make(file: BinaryIO) -> None:
            every = files.index.starts[number] + np.arange(len(sizes))
            for chunk in np.split(every, np.flatnonzero(np.diff(ends // _CHUNK_BYTES)) + 1):
                file.write(fetch(chunk, name).data)
            file.write(b"\0")  # So that even empty members have an address.

        key = f"field {name!r} {key} {sidecar.stamp}"
        data = self._cache.get(key, make, int(ends[-1]) + 1)
        self._cache.release()  # Or each shard of a long scan would stay mapped.
        records = sidecar.members[rows, place, None]
        parcel = Parcel.of_records(indices, [place], records)
        parcel.put(data, (ends - sizes)[rows, None], records["block"] > 0)
        parcel.schemas.fill(sidecar.schema)
        return parcel
