"""Files that are made once, shared by processes, memory-mapped, and evicted oldest first.

Each ends in a seal, which is checked before it is used. A maker holds an exclusive lock on its
``.part``; a map holds a shared one for as long as it exists, so that eviction passes over it. The
system releases both when a process dies.
"""

import contextlib
import fcntl
import json
import os
import re
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from feedline.core.batch import Array
from feedline.core.checking import byte_size
from feedline.core.errors import StoreError
from feedline.core.runtime.parallel import pause
from feedline.core.seals import SEAL_BYTES, seal_for, unsealed
from feedline.storage.cache.page_cache import map_open_file

KINDS = ("indexes", "shards", "tables", "text", "tiles")
_DEFAULT_SIZE = "50GB"
_ENTRY = re.compile(r"[0-9a-f]{32}\.feedline(\.part)?")
_MOST_HELD = 12_000
# The total size of the entries, as all processes have counted it.
_TALLY, _TALLY_BYTES = ".size", 8 + SEAL_BYTES
# Touched by a process that needs room, which asks the others to release their maps.
_PRESSURE = ".pressure"
_FEW_ENTRIES, _SPARE_SHARE = 100, 10
# Part of each entry's name, since a Feedline with other entries may share the folder.
_FORMAT = 2
_FIRST_WAIT, _LONGEST_WAIT = 0.001, 0.1
_ALIGNMENT = 64

_all_caches: weakref.WeakSet["DiskCache"] = weakref.WeakSet()


def cache_root(folder: Path | None = None) -> Path:
    import platformdirs

    given = folder or os.environ.get("FEEDLINE_CACHE_DIR")
    return Path(given or platformdirs.user_cache_dir("feedline")).expanduser().absolute()


@dataclass(slots=True)
class Held:
    data: Array
    address: int
    last_used: float


class DiskCache:
    """The entries of one kind. Any thread may use it."""

    def __init__(self, kind: str, root: Path | None = None, size: int | str | None = None) -> None:
        self._arguments = kind, root, size
        self.folder = cache_root(root) / kind
        given = (os.environ.get("FEEDLINE_CACHE_SIZE") or _DEFAULT_SIZE) if size is None else size
        self.capacity = byte_size("cache_size", given)
        #: The maps that this process keeps.
        self._held: dict[str, Held] = {}
        #: The files whose seals have been checked.
        self._sound: dict[str, tuple[Any, ...]] = {}
        self._pressure_seen = 0
        self._has_scanned = False
        _all_caches.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskCache, self._arguments  # Another machine has a folder of its own.

    def get(self, key: str, make: Callable[[BinaryIO], object], expected_bytes: int = 0) -> Array:
        """The bytes of an entry, which ``make`` writes unless some process has done so soundly."""
        if (data := self.held(key)) is not None:
            return data
        path = self._path(key)
        if len(self._held) >= _MOST_HELD or self._is_under_pressure():
            self.release()
        data = self._map(path)
        while data is None:
            data = self._make(path, make, expected_bytes)
        self._held[key] = Held(data, data.ctypes.data, time.time())
        return data

    def held(self, key: str) -> Array | None:
        """The bytes of an entry, if this process has them mapped."""
        if held := self._held.get(key):
            held.last_used = time.time()
            return held.data
        return None

    def all_held(self, keys: list[Any]) -> list[Held] | None:
        """None unless this process has them all mapped."""
        found, now = [*filter(None, map(self._held.get, keys))], time.time()
        for each in found:
            each.last_used = now
        return found if len(found) == len(keys) else None

    def sibling(self, kind: str) -> "DiskCache":
        """Another kind's cache in the same place, of the default size."""
        return DiskCache(kind, self._arguments[1])

    def touch(self, key: str) -> bool:
        """Mark an entry as just used. False if there is none."""
        if held := self._held.get(key):
            held.last_used = time.time()
        try:
            os.utime(self._path(key))
        except OSError:
            return bool(held) or self._path(key).exists()
        return True

    def discard(self, key: str) -> None:
        """Forget an entry that has proved damaged."""
        self._held.pop(key, None)
        self._sound.pop(self._path(key).name, None)
        self._path(key).unlink(missing_ok=True)

    def release(self) -> None:
        """Let go of our maps, leaving the time of their last use for eviction to go by."""
        held, self._held = self._held, {}
        for key, entry in list(held.items()):
            with contextlib.suppress(OSError):
                os.utime(self._path(key), (entry.last_used, entry.last_used))

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """Oldest first. Only regular files with names of ours count, so no others are evicted."""
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as listing:
            for entry in listing:
                with contextlib.suppress(FileNotFoundError):
                    if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        found.append((Path(entry.path), entry.stat()))
        return sorted(found, key=lambda pair: pair[1].st_mtime_ns)

    def shrink(self, size: int) -> int:
        """Evict down to ``size``, as far as entries are not in use, and sweep abandoned parts.

        Returns what is left, not counting entries that stay only because they are in use.
        """
        entries = [
            (path, status)
            for path, status in self.entries()
            if not (path.suffix == ".part" and _remove_unless_locked(path))
        ]
        total = sum(status.st_size for _, status in entries)
        if total <= size and size:
            return total
        # Leave some room, or a full cache of small entries would be scanned for each new one.
        goal = size - size // _SPARE_SHARE if len(entries) > _FEW_ENTRIES else size
        with contextlib.suppress(OSError):
            (self.folder / _PRESSURE).touch()
        for cache in list(_all_caches):
            if cache.folder == self.folder:
                cache.release()
        for path, status in self.entries():
            if (total > goal or not size) and _remove_unless_locked(path):
                total -= status.st_size
        return min(total, goal)

    def _count(self, added: int) -> None:
        """All processes keep one tally, and the folder is scanned only when that is too high.

        It may be wrong, so each user of the cache begins with a scan.
        """
        try:
            tally = _open_or_create(self.folder / _TALLY)
        except OSError:  # It is another user's.
            self.shrink(self.capacity)
            return
        with tally:
            _lock(tally, fcntl.LOCK_EX)
            try:
                known = unsealed(np.frombuffer(tally.read(_TALLY_BYTES), np.uint8), _TALLY)
                total = None
                if self._has_scanned and known is not None:
                    total = int.from_bytes(known) + added
                if total is None or total > self.capacity:
                    total, self._has_scanned = self.shrink(self.capacity), True
                content = total.to_bytes(8)
                os.pwrite(tally.fileno(), content + seal_for(content, _TALLY), 0)
            finally:
                fcntl.flock(tally, fcntl.LOCK_UN)  # A forked child may share the descriptor.

    def _path(self, key: str) -> Path:
        return self.folder / f"{xxhash.xxh3_128_hexdigest(os.fsencode(key), _FORMAT)}.feedline"

    def _is_under_pressure(self) -> bool:
        """Whether some process has needed room since we last looked."""
        try:
            changed = (self.folder / _PRESSURE).stat().st_mtime_ns
        except OSError:
            return False
        changed, self._pressure_seen = changed != self._pressure_seen, changed
        return bool(changed)

    def _map(self, path: Path) -> Array | None:
        """None if there is no sound entry. A bad one is removed."""
        try:
            file = path.open("rb", buffering=0)
        except (FileNotFoundError, NotADirectoryError):
            return None
        with file:
            _lock(file, fcntl.LOCK_SH)
            with contextlib.suppress(OSError):
                os.utime(path)
            data = map_open_file(file)
            # Under pressure, entries in use are mapped again and again.
            identity = _identity(file, data)
            if self._sound.get(path.name) == identity:
                return data[:-SEAL_BYTES]
            if (content := unsealed(data, path.name)) is not None:
                self._note_sound(path, identity)
            elif _is_at(file, path):
                with self._blaming_the_cache():
                    path.unlink(missing_ok=True)
            return content

    def _note_sound(self, path: Path, identity: tuple[Any, ...]) -> None:
        if len(self._sound) >= _MOST_HELD:
            self._sound = {}
        self._sound[path.name] = identity

    def _make(self, path: Path, make: Callable[[BinaryIO], object], expected: int) -> Array | None:
        with self._blaming_the_cache(), self._locked_part(path) as file:
            if file is None or path.exists():
                return self._map(path)
            # Its full size from the start, so that other makers count it.
            file.truncate(0)
            file.truncate(expected + SEAL_BYTES)
            self._count(expected + SEAL_BYTES)
            make(file)
            size = file.truncate(file.tell())
            file.flush()
            # No fsync: what a power cut spoils is found by its seal.
            file.write(seal_for(map_open_file(file), path.name))
            file.flush()
            self._note_sound(path, _identity(file, map_open_file(file)))
            os.replace(file.name, path)
            fcntl.flock(file, fcntl.LOCK_SH)
            data = self._map(path)
            if size > expected:
                self._count(size - expected)
            return data

    @contextlib.contextmanager
    def _locked_part(self, path: Path) -> Iterator[BinaryIO | None]:
        """None if another maker had the part, and has now finished or failed."""
        part = path.with_name(f"{path.name}.part")
        self.folder.mkdir(parents=True, exist_ok=True)
        with _open_or_create(part) as file:
            if not (ours := _try_lock(file, fcntl.LOCK_EX)):
                # Not exclusively: the part becomes the entry, which maps then hold for good.
                _lock(file, fcntl.LOCK_SH)
            try:
                yield file if ours and _is_at(file, part) else None
            finally:
                if ours and _is_at(file, part):
                    part.unlink()
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may share the descriptor.

    @contextlib.contextmanager
    def _blaming_the_cache(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.filename and not str(error.filename).startswith(str(self.folder.parent)):
                raise  # Not the cache's fault, but that of a file that was to be read.
            raise StoreError(
                f"the cache in {self.folder} cannot be written ({error}). Free some space, or "
                "choose another folder with cache_dir= or FEEDLINE_CACHE_DIR."
            ) from error


def _identity(file: BinaryIO, data: Array) -> tuple[Any, ...]:
    return os.fstat(file.fileno()).st_ino, len(data), data[-SEAL_BYTES:].tobytes()


def _open_or_create(path: Path) -> BinaryIO:
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    return open(path, "r+b", opener=lambda name, _: os.open(name, flags, 0o666))


def _try_lock(file: BinaryIO, how: int) -> bool:
    try:
        fcntl.flock(file, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise StoreError(
            f"the file system of the cache in {Path(file.name).parent} has no working locks "
            f"({error.strerror}). Mount it with the option flock, or choose a folder on a local "
            "disk with cache_dir= or FEEDLINE_CACHE_DIR."
        ) from error
    return True


def _lock(file: BinaryIO, how: int) -> None:
    """Its holder may be stuck in a download, so this wait can be stopped."""
    wait = _FIRST_WAIT
    while not _try_lock(file, how):
        pause(wait)
        wait = min(2 * wait, _LONGEST_WAIT)


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _remove_unless_locked(path: Path) -> bool:
    try:
        # On NFS an exclusive lock needs a file that is open for writing.
        with path.open("r+b" if os.access(path, os.W_OK) else "rb", buffering=0) as file:
            if not _try_lock(file, fcntl.LOCK_EX):
                return False
            if _is_at(file, path):
                path.unlink()
    except FileNotFoundError:
        pass
    except OSError:
        return False
    return True


class BundleWriter:
    """Several arrays in one entry: their bytes, then a JSON table of them, then its length."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._table: dict[str, Any] = {}

    def add(self, name: str, parts: Iterable[Array]) -> None:
        """One array from its parts along the first axis, of which there is at least one."""
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        start, rows = self._file.tell(), 0
        for part in parts:
            self._file.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
            rows += len(part)
            self._table[name] = [start, part.dtype.str, [rows, *part.shape[1:]]]

    def finish(self, **facts: Any) -> None:
        text = json.dumps({"arrays": self._table, "facts": facts}).encode()
        self._file.write(text + len(text).to_bytes(8, "little"))


def write_bundle(file: BinaryIO, **arrays: Array) -> None:
    writer = BundleWriter(file)
    for name, array in arrays.items():
        writer.add(name, [array])
    writer.finish()


def read_bundle(data: Array) -> dict[str, Any]:
    """The facts, and the arrays as views of ``data``."""
    length = int.from_bytes(bytes(data[-8:]), "little")
    contents = json.loads(bytes(data[-8 - length : -8]))
    arrays = contents["arrays"].items()
    views = {name: np.ndarray(shape, dtype, data, start) for name, (start, dtype, shape) in arrays}
    return contents["facts"] | views
