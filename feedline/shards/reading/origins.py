"""The origins of a set's samples, read from each shard when they are first asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.core.batch import Array, Indices, Keys
from feedline.core.relatives import components, has_repeats, neighbours_alike
from feedline.core.runs import locate_in_runs
from feedline.core.runtime.locks import Lock
from feedline.shards.format.sidecar import member_keys
from feedline.shards.reading.files import ShardFiles


class StoredOrigins:
    def __init__(
        self, files: ShardFiles, main_field: str | None, usual_lot: Callable[[], int]
    ) -> None:
        """Samples with equal bytes in ``main_field`` are copies. Lots default to ``usual_lot``."""
        self._files, self._main_field, self._usual_lot = files, main_field, usual_lot
        self._is_read = np.zeros(len(files.index.shards), bool)
        self._names, self._lots = np.empty(0, np.uint64), np.empty(0, np.uint32)
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredOrigins, (self._files, self._main_field, self._usual_lot)

    def at(self, indices: Indices) -> tuple[Keys, Array]:
        """Settled names, and lots."""
        with self._lock:
            if not self._is_read.all():
                is_wanted = np.full_like(self._is_read, self._main_field is not None)
                is_wanted[locate_in_runs(self._files.index.starts, indices)[0]] = True
                self._read(is_wanted & ~self._is_read)
        return self._names[indices], self._lots[indices]

    def _read(self, is_wanted: Array) -> None:
        files, starts = self._files, self._files.index.starts
        if not len(self._names):
            self._names, self._lots = (np.empty(starts[-1], each) for each in ("u8", "u4"))

        def fill(number: int) -> None:
            (names, lots), own = files.origins(number), slice(*starts[number : number + 2])
            self._names[own] = names
            self._lots[own] = self._usual_lot() if lots is None else lots

        if is_wanted.any():
            files.for_each_shard("Reading origins", fill, np.flatnonzero(is_wanted).tolist())
        if self._main_field is not None:
            self._join_copies(list(files.index.schema).index(self._main_field))
        self._is_read |= is_wanted

    def _join_copies(self, column: int) -> None:
        def contents(number: int) -> Keys:
            return member_keys(self._files.sidecar(number).members[:, column])

        found = np.concatenate(self._files.for_each_shard("Looking for copies", contents))
        found = np.where(found, found, self._names)  # A sample may lack the member.
        if has_repeats(found):
            self._names = self._names[components(len(found), *neighbours_alike(found))]
