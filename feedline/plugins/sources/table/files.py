"""One file of a table, and what the disk cache keeps of it."""

import contextlib
import functools
import io
import json
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from feedline.core.errors import StoreError, UsageError
from feedline.storage.compressed import DAMAGE, decompressed
from feedline.storage.disk_cache import DiskCache
from feedline.storage.file_kinds import TELLING_BYTES
from feedline.storage.folder import LocalFolder
from feedline.storage.remote import RemoteFolder
from feedline.storage.stores import Stores

_FORMAT = "table 1"


class TableFile:
    def __init__(self, url: str, stores: Stores, cache: DiskCache) -> None:
        self.folder, self.name = stores.around(url)
        self._cache = cache
        with self._reading():
            self._size, self._stamp = self.folder.stat(self.name)

    def __str__(self) -> str:
        return self.folder.show(self.name)

    def start(self) -> bytes:
        def read() -> str:
            with self.opened() as file:
                try:
                    return decompressed(file).read(TELLING_BYTES).hex()
                except DAMAGE as error:
                    raise UsageError(f"{self} is damaged ({error}). Restore it.") from None

        return bytes.fromhex(self.facts("start", read))

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        folder = self.folder
        with self._reading():
            if isinstance(folder, RemoteFolder):
                key, download = (
                    f"{_FORMAT} copy {self._stamp}",
                    functools.partial(self._download, folder),
                )
                copy = self._cache.get(key, download, self._size or 0)
                yield io.BufferedReader(pa.BufferReader(pa.py_buffer(copy)))
                return
            assert isinstance(folder, LocalFolder)
            with (folder.path / self.name).open("rb") as file:
                try:
                    yield file
                finally:
                    self._check_unchanged()

    def facts(self, what: str, find: Callable[[], Any]) -> Any:
        """What ``find`` gives, as JSON. It runs once for each state of the file."""
        key = f"{_FORMAT} {what} {self._stamp}"
        return json.loads(
            bytes(self._cache.get(key, lambda f: f.write(json.dumps(find()).encode())))
        )

    def batches(self, what: str, convert: Callable[[], Iterator[Any]]) -> list[Any]:
        """The Arrow batches that ``convert`` gives, mapped from the cache."""

        def make(file: BinaryIO) -> None:
            writer = None
            for batch in convert():
                writer = writer or pa.ipc.new_stream(file, batch.schema)
                writer.write_batch(batch)
            if writer:
                writer.close()

        data = self._cache.get(f"{_FORMAT} {what} {self._stamp}", make)
        return list(pa.ipc.open_stream(pa.py_buffer(data))) if len(data) else []

    def _download(self, folder: RemoteFolder, file: BinaryIO) -> None:
        folder.download(self.name, file, self._size)
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        """A store that has no versions gives another stamp each time, which tells nothing."""
        stamp = self.folder.stat(self.name)[1]
        if stamp != self._stamp and stamp == self.folder.stat(self.name)[1]:
            raise StoreError(f"{self} has changed since it was opened. Open it again.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise UsageError(f"{self} does not exist. Check the path.") from None
        except (PermissionError, IsADirectoryError) as error:
            raise UsageError(f"{self} cannot be read: {error.strerror}.") from error
