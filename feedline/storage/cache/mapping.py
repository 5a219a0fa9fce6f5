"""Read-only memory maps that hold no file descriptor, and noticing that one is written over.

Python's ``mmap`` keeps one open for each map before 3.13, and a shuffled read of thousands of
shards would run out of them.
"""

import ctypes
import mmap
import os
import time
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import StoreError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value
# A file's time moves in ticks of up to this length.
_TICK_SECONDS = 0.02


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, True),
        }
        # Not at exit: a thread may still be reading.
        weakref.finalize(self, _libc.munmap, address, size + mmap.PAGESIZE).atexit = False


def map_file(path: Path) -> Array:
    """The bytes of a file, unmapped once the array and its views are gone."""
    with path.open("rb", buffering=0) as file:
        return map_open_file(file)


def map_open_file(file: BinaryIO) -> Array:
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        return np.empty(0, np.uint8)
    # With a page beyond its end, which is never read. It shows whether ``mincore`` is truthful.
    address = _libc.mmap(
        None, size + mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0
    )
    if address == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(file.name))
    return np.asarray(_Mapping(address, size))


class WatchedFile:
    """Notices a write in place. A file that is replaced by renaming stays as it was."""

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
