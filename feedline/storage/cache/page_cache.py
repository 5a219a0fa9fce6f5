"""Memory maps and Linux's page cache: mapping files, reading ahead, and writing in huge pages."""

import ctypes
import errno
import functools
import mmap
import os
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import StoreError
from feedline.storage.members import Members

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.writev.restype = ctypes.c_ssize_t
_libc.writev.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value
# A file's time moves in ticks of up to this length.
_TICK_SECONDS = 0.02
_POPULATE_READ = 22  # Linux 5.14 and later.
_PIECE_BYTES = 2**23
_PROBES = 8
_HUGE_PAGE_BYTES = 2**21
_MOST_HELD = 256
# As many as one system call takes.
_MOST_RUNS = 1024


class _Mapping:
    """A read-only map that holds no file descriptor.

    Python's ``mmap`` keeps one open for each map before 3.13, and a shuffled read of thousands of
    shards would run out of them.
    """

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


def is_resident(tar: Array) -> bool:
    """Judged by a few pages of a whole file that ``map_file`` gave. False if Linux will not say."""
    if not len(tar):
        return True
    flag, address = (ctypes.c_ubyte * 1)(), tar.ctypes.data

    def is_said_to_be(page: int) -> bool:
        return _libc.mincore(address + page * mmap.PAGESIZE, 1, flag) != 0 or bool(flag[0] & 1)

    last = (len(tar) - 1) // mmap.PAGESIZE
    # For another user's file, Linux calls every page resident, even the one beyond the end.
    if is_said_to_be(last + 1):
        return False
    return all(is_said_to_be(last * probe // _PROBES) for probe in range(1, _PROBES + 1))


@functools.cache
def page_probe() -> tuple[int, int]:
    """The address of ``madvise``, and advice that fails where reading a page would be a SIGBUS.

    The address is 0 if the system has no such advice.
    """
    page = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)
    works = sys.platform == "linux" and not _libc.madvise(page.ctypes.data, 1, _POPULATE_READ)
    address = ctypes.cast(_libc.madvise, ctypes.c_void_p).value if works else None
    return address or 0, _POPULATE_READ


def last_page(data: Array) -> int:
    return (data.ctypes.data + len(data) - 1) // mmap.PAGESIZE * mmap.PAGESIZE


def read_ahead(tar: Array, stopping: threading.Event) -> None:
    """From start to end, which disks do many times faster than the pages in a shuffled order."""
    if hasattr(mmap, "MADV_HUGEPAGE"):  # Shuffled reads then miss the TLB far less often.
        _libc.madvise(tar.ctypes.data, len(tar), mmap.MADV_HUGEPAGE)
    for start in range(0, len(tar), _PIECE_BYTES):
        if stopping.is_set():
            return
        address = tar.ctypes.data + start
        length = min(_PIECE_BYTES, len(tar) - start)
        if _libc.madvise(address, length, _POPULATE_READ):
            _libc.madvise(address, length, mmap.MADV_WILLNEED)


def ask_for(addresses: Array, sizes: Array) -> None:
    """Start reading all the members of a batch at once, and nothing around them."""
    starts = addresses // mmap.PAGESIZE * mmap.PAGESIZE
    for start, length in zip(starts.tolist(), (addresses + sizes - starts).tolist(), strict=True):
        _libc.madvise(start, length, mmap.MADV_WILLNEED)


class HugePageWriter:
    """Writes whole pieces of 2 MiB, and holds on to the members that it is given until then.

    A recent Linux caches such a piece as one huge page, and a shuffled read of small samples from a
    set that was just written is then a quarter faster.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self._held: list[Members] = []
        #: The address and size of each run that is still to be written, as ``writev`` takes them.
        self._runs = np.empty((0, 2), np.int64)
        self._written = self._given = 0

    def write(self, runs: Members) -> None:
        self._held.append(runs)
        self._runs = np.concatenate([self._runs, np.column_stack([runs.addresses, runs.sizes])])
        self._given += int(runs.sizes.sum())
        spare = self._given % _HUGE_PAGE_BYTES if len(self._held) < _MOST_HELD else 0
        if self._given - spare > self._written:
            self._write_up_to(self._given - spare)
            self._held = [runs]

    def finish(self) -> None:
        self._write_up_to(self._given)

    def _write_up_to(self, stop: int) -> None:
        while self._written < stop:  # The system may take less than it is offered.
            offered = self._runs[:_MOST_RUNS].copy()
            ends, wanted = np.cumsum(offered[:, 1]), stop - self._written
            if (most := int(ends[-1])) < wanted and most > _HUGE_PAGE_BYTES:
                wanted = most - (self._written + most) % _HUGE_PAGE_BYTES
            starts = ends - offered[:, 1]
            offered[:, 1] = np.minimum(offered[:, 1], np.maximum(wanted - starts, 0))
            count = _write_runs(self._descriptor, offered)
            last = np.searchsorted(starts, count, "right") - 1
            self._runs = self._runs[last:]
            self._runs[0] += count - starts[last], starts[last] - count
            self._written += count


def _write_runs(descriptor: int, runs: Array) -> int:
    """``os.writev`` would need an object for each."""
    count: int = _libc.writev(descriptor, runs.ctypes.data, len(runs))
    if count < 0 and (code := ctypes.get_errno()) != errno.EINTR:
        raise OSError(code, os.strerror(code))
    return max(count, 0)
