"""Files that are made once, shared by processes, memory-mapped, and evicted oldest first.

All locking is ``flock`` on the entries themselves, which the system releases when a process
dies. A maker holds an exclusive lock on its ``.part``; a map holds a shared one for as long as
it exists, so that eviction passes over it.
"""

import contextlib
import fcntl
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from feedline.core.batch import Array
from feedline.core.checking import byte_size
from feedline.core.errors import FeedlineError
from feedline.storage.mapping import map_open_file

KINDS = ("indexes", "shards", "text", "tiles")
DEFAULT_SIZE = "50GB"
_ENTRY = re.compile(r"[0-9a-f]{32}\.feedline(\.part)?")
_MOST_HELD = 12_000


def cache_root(folder: Path | None = None) -> Path:
    import platformdirs

    given = folder or os.environ.get("FEEDLINE_CACHE_DIR")
    return Path(given or platformdirs.user_cache_dir("feedline")).expanduser().absolute()


class DiskCache:
    """The entries of one kind. Any thread may use it."""

    def __init__(self, kind: str, root: Path | None = None, size: int | str | None = None) -> None:
        self._arguments = kind, root, size
        self.folder = cache_root(root) / kind
        given = os.environ.get("FEEDLINE_CACHE_SIZE") or DEFAULT_SIZE if size is None else size
        self.capacity = byte_size("cache_size", given)
        #: The maps that this process keeps, and when it last used each.
        self._held: dict[str, list[Any]] = {}
        self._pressure_seen = 0
        _all_caches.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskCache, self._arguments  # Another machine has a folder of its own.

    def get(self, key: str, make: Callable[[BinaryIO], object], expected_bytes: int = 0) -> Array:
        """The bytes of an entry, which ``make`` writes unless some process has done so."""
        if held := self._held.get(key):
            held[1] = time.time()
            return held[0]
        path = self._path(key)
        if len(self._held) >= _MOST_HELD or self._is_under_pressure():
            self.release()
        data = self._map(path)
        while data is None:
            data = self._make(path, make, expected_bytes)
        self._held[key] = [data, time.time()]
        return data

    def sibling(self, kind: str) -> "DiskCache":
        """Another kind's cache in the same place, of the default size."""
        return DiskCache(kind, self._arguments[1])

    def touch(self, key: str) -> bool:
        """Mark an entry as just used. False if there is none."""
        if held := self._held.get(key):
            held[1] = time.time()
        try:
            os.utime(self._path(key))
        except OSError:
            return bool(held) or self._path(key).exists()
        return True

    def discard(self, key: str) -> None:
        """Forget an entry that has proved damaged."""
        self._held.pop(key, None)
        self._path(key).unlink(missing_ok=True)

    def release(self) -> None:
        """Let go of our maps, leaving the time of their last use for eviction to go by."""
        held, self._held = self._held, {}
        for key, (_, used) in list(held.items()):
            with contextlib.suppress(OSError):
                os.utime(self._path(key), (used, used))

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """Oldest first. Only regular files with names of ours count, so no others are evicted."""
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as listing:
            for entry in listing:
                with contextlib.suppress(FileNotFoundError):
                    if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        found.append((Path(entry.path), entry.stat()))
        return sorted(found, key=lambda pair: pair[1].st_mtime_ns)

    def shrink(self, size: int) -> None:
        """Evict down to ``size``, as far as entries are not in use, and sweep abandoned parts."""
        excess = -size
        for path, status in self.entries():
            if not (path.suffix == ".part" and _remove_unless_locked(path)):
                excess += status.st_size
        if excess <= 0 and size:
            return
        (self.folder / ".pressure").touch()
        for cache in list(_all_caches):
            if cache.folder == self.folder:
                cache.release()
        for path, status in self.entries():
            if (excess > 0 or not size) and _remove_unless_locked(path):
                excess -= status.st_size

    def _path(self, key: str) -> Path:
        return self.folder / f"{xxhash.xxh3_128_hexdigest(os.fsencode(key))}.feedline"

    def _is_under_pressure(self) -> bool:
        """Whether some process has needed room since we last looked."""
        try:
            changed = (self.folder / ".pressure").stat().st_mtime_ns
        except OSError:
            return False
        changed, self._pressure_seen = changed != self._pressure_seen, changed
        return bool(changed)

    def _map(self, path: Path) -> Array | None:
        try:
            file = path.open("rb", buffering=0)
        except (FileNotFoundError, NotADirectoryError):
            return None
        with file:
            fcntl.flock(file, fcntl.LOCK_SH)
            with contextlib.suppress(OSError):
                os.utime(path)
            return map_open_file(file)

    def _make(self, path: Path, make: Callable[[BinaryIO], object], expected: int) -> Array | None:
        with self._locked_part(path) as file:
            if file is None or path.exists():
                return self._map(path)
            # Its full size from the start, so that other makers count it.
            file.truncate(0)
            file.truncate(expected)
            self.shrink(self.capacity)
            make(file)
            size = file.truncate(file.tell())
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
            fcntl.flock(file, fcntl.LOCK_SH)
            data = self._map(path)
            if size > expected:
                self.shrink(self.capacity)
            return data

    @contextlib.contextmanager
    def _locked_part(self, path: Path) -> Iterator[BinaryIO | None]:
        """None if another maker had the part, and has now finished or failed."""
        part = path.with_name(f"{path.name}.part")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            with open(part, "r+b", opener=lambda name, _: os.open(name, flags, 0o666)) as file:
                ours = _lock_or_wait(file)
                try:
                    yield file if ours and _is_at(file, part) else None
                finally:
                    if ours and _is_at(file, part):
                        part.unlink()
                    fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may share the descriptor.
        except OSError as error:
            if error.filename and not str(error.filename).startswith(str(self.folder.parent)):
                raise  # Not the cache's fault, but that of a file that was to be read.
            raise FeedlineError(
                f"the cache in {self.folder} cannot be written ({error}). Free some space, or "
                "choose another folder with cache_dir= or FEEDLINE_CACHE_DIR."
            ) from error


_all_caches: weakref.WeakSet[DiskCache] = weakref.WeakSet()


def _lock_or_wait(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        # Not exclusively: the part becomes the entry, which maps then hold for good.
        fcntl.flock(file, fcntl.LOCK_SH)
        return False
    return True


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _remove_unless_locked(path: Path) -> bool:
    try:
        with path.open("rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(file, path):
                path.unlink()
    except FileNotFoundError:
        pass
    except OSError:
        return False
    return True
