"""A folder of files, and its local kind. A missing file is always a FileNotFoundError."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from feedline.core.errors import ShardError
from feedline.core.runtime.machine import default_threads
from feedline.storage.paths import file_stamp

#: The size of a file, if the store tells it, and a text that changes when the file does.
Stat: TypeAlias = tuple[int | None, str]
#: The names in a folder, sorted, each with its ``stat`` if that came at no cost.
Listing: TypeAlias = dict[str, Stat | None]


def content_fault(found: tuple[int, int], size: int | None, checksum: int | None) -> str | None:
    """How the size and checksum that were ``found`` differ from those expected. None takes any."""
    found_size, found_checksum = found
    if size not in (None, found_size):
        return f"it has {found_size:,} bytes, not {size:,}"
    if checksum not in (None, found_checksum):
        return "its checksum does not match"
    return None


class Folder:
    #: May hold credentials; ``str(folder)`` and ``show`` do not.
    url: str
    is_remote = False
    #: Whether it bears hundreds of requests at once, as object stores and web servers do.
    is_concurrent = False
    storage_options: Mapping[str, Any] | None = None

    def __str__(self) -> str:
        return self.url

    @property
    def waiting_threads(self) -> int:
        """How many threads should share some small requests. Waiting for a store needs no core."""
        return default_threads()

    def show(self, name: str) -> str:
        return f"{str(self).rstrip('/')}/{name}"

    def names(self) -> list[str]:
        raise NotImplementedError

    def listing(self) -> Listing:
        return dict.fromkeys(self.names())

    def stat(self, name: str) -> Stat:
        raise NotImplementedError

    def size(self, name: str) -> int | None:
        return self.stat(name)[0]

    def exists(self, name: str) -> bool:
        raise NotImplementedError

    def measure(self, name: str) -> tuple[int, int]:
        """The size and checksum of a file, after reading all of it."""
        raise NotImplementedError

    def fault_in(self, name: str, size: int, checksum: int) -> str | None:
        """What is wrong with a file that should have this size and checksum. Reads all of it."""
        return content_fault(self.measure(name), size, checksum)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        raise NotImplementedError

    def publishing(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A file that appears under ``name``, whole and synced, if the block ends normally."""
        raise NotImplementedError

    def touch(self, name: str) -> None:
        with self.publishing(name):
            pass

    def remove(self, name: str) -> None:
        raise NotImplementedError

    def create(self) -> None:
        """Make sure that files can be published here."""

    def sync(self) -> None:
        """Make the names that have appeared outlast a power cut."""


class LocalFolder(Folder):
    def __init__(self, url: str) -> None:
        self.url, self.path = url, Path(url)

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def stat(self, name: str) -> tuple[int, str]:
        return (self.path / name).stat().st_size, file_stamp(self.path / name)

    def exists(self, name: str) -> bool:
        return os.path.exists(self.path / name)

    def measure(self, name: str) -> tuple[int, int]:
        from feedline.kernels.crc32c import crc32c

        checksum = 0
        with (self.path / name).open("rb") as file:
            while piece := file.read(2**20):
                checksum = crc32c(piece, checksum)
            return file.tell(), checksum

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with (self.path / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(min(start, size))
            return file.read(max(0, min(size if stop is None else stop, size) - start))

    @contextmanager
    def publishing(self, name: str) -> Iterator[BinaryIO]:
        temporary = self.path / f".{name}.{secrets.token_hex(8)}.part"
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            try:
                temporary.replace(self.path / name)
            except FileNotFoundError:
                # Another writer of the same set finished it and swept our file away.
                if not (self.path / name).exists():
                    raise
        finally:
            temporary.unlink(missing_ok=True)

    def touch(self, name: str) -> None:
        (self.path / name).touch()

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def create(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ShardError(f"{self} is a file. Write shards to a new or empty folder.")
        self.path.mkdir(parents=True, exist_ok=True)

    def sync(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        with suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
        os.close(descriptor)
