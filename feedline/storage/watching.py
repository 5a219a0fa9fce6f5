"""Noticing that a mapped file is written over. One that is replaced by renaming stays as it was."""

import os
import time
import weakref
from pathlib import Path

from feedline.core.errors import StoreError

# A file's time moves in ticks of up to this length.
_TICK_SECONDS = 0.02


class WatchedFile:
    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._state = self._now()
        # Or a write within the same tick would leave no trace.
        if 0 <= (age := time.time() - self._state[1] / 1e9) < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS - age)

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def check(self) -> None:
        if self._now() != self._state:
            raise StoreError(
                f"{self._path} has been written to since it was opened. Open it again, and "
                "replace files only by renaming them."
            )
