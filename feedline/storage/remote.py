"""Folders behind fsspec, with retries, and with errors that hold no credentials."""

import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, TypeVar

from feedline.core.errors import FeedlineError, ShardError, UsageError, explain
from feedline.kernels.crc32c import crc32c
from feedline.storage import urls
from feedline.storage.folder import Folder

Result = TypeVar("Result")

_ATTEMPTS = 7
_FIRST_PAUSE = 0.25
_PIECE_BYTES = 32 * 2**20
_STAMPS = (
    "ETag",
    "etag",
    "md5Hash",
    "generation",
    "LastModified",
    "Last-Modified",
    "mtime",
    "created",
)


class _WrongContentError(Exception):
    pass


class _Checking:
    """Passes a download on to a file, and stops it when it is too long or no longer wanted."""

    def __init__(self, file: BinaryIO, size: int, stopping: threading.Event | None) -> None:
        self.size = self.checksum = 0
        self._file, self._most, self._stopping = file, size, stopping
        self.failure: OSError | None = None

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self.checksum = crc32c(data, self.checksum)
        if self._stopping and self._stopping.is_set():
            raise FeedlineError("the download is no longer needed")
        if self.size > self._most:
            raise _WrongContentError(f"it has more than the expected {self._most:,} bytes")
        try:
            self._file.write(data)
        except OSError as error:  # Our own disk: no fault of the store's, and not worth a retry.
            self.failure = error
            raise FeedlineError from error

    # fsspec takes whatever has these three for a file.
    read = close = tell = None


class RemoteFolder(Folder):
    is_remote = True

    def __init__(self, url: str, connect: Callable[[str], Any], options: Mapping[str, Any]) -> None:
        """``connect(url)`` gives the file system; ``options`` are kept out of errors."""
        self.url, self._connect, self._options = url, connect, options

    def __str__(self) -> str:
        return urls.redacted(self.url)

    def names(self) -> list[str]:
        if urls.is_http(self.url):
            raise FileNotFoundError(str(self))  # A web server has no listing to rely on.
        listed = self._retrying("", lambda system, url: system.ls(url, detail=True))
        # Consoles mark an empty folder with an object of its own name.
        paths = [each["name"] for each in listed if each["size"] or not each["name"].endswith("/")]
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def matches(self) -> list[str]:
        """The files that match, when the URL is a glob."""
        found = self._retrying("", lambda system, url: system.glob(url))
        return sorted(f"{self.url.partition('://')[0]}://{path.lstrip('/')}" for path in found)

    def stat(self, name: str) -> tuple[int, str]:
        info = self._retrying(name, lambda system, url: system.info(url))
        if info.get("size") is None:
            raise ShardError(
                f"the server does not tell the size of {self.show(name)}. Copy it here."
            )
        return info["size"], repr([urls.join(self.url, name), *map(info.get, ("size", *_STAMPS))])

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        span = {"start": start, "end": stop} if start or stop is not None else {}
        data: bytes = self._retrying(name, lambda system, url: system.cat_file(url, **span))
        # A web server may answer a request for a range with the whole file.
        return data[start:stop] if stop is not None and len(data) > stop - start else data

    def download(
        self,
        name: str,
        file: BinaryIO,
        size: int,
        checksum: int | None = None,
        stopping: threading.Event | None = None,
    ) -> None:
        def attempt(system: Any, url: str) -> None:
            file.seek(0)
            sink = _Checking(file, size, stopping)
            try:
                _copy(system, url, sink)
            except FeedlineError:
                if sink.failure:
                    failures.append(sink.failure)
                    return
                raise
            if sink.size != size:
                raise _WrongContentError(f"it has {sink.size:,} bytes, not {size:,}")
            if checksum not in (None, sink.checksum):
                raise _WrongContentError("its checksum does not match")

        failures: list[OSError] = []
        self._retrying(name, attempt, stopping)
        if failures:
            raise failures[0]

    @contextmanager
    def publishing(self, name: str) -> Iterator[BinaryIO]:
        """Spooled to a nameless file: an upload can be tried again, and a kill leaves none."""

        def upload(system: Any, url: str) -> None:
            file.seek(0)
            target = system.open(url, "wb", block_size=_PIECE_BYTES)
            try:
                while piece := file.read(_PIECE_BYTES):
                    target.write(piece)
            except BaseException:
                with suppress(Exception):  # Closing would publish the part that was sent.
                    target.discard()
                    target.closed = True
                raise
            target.close()

        with tempfile.TemporaryFile() as file:
            yield file
            self._retrying(name, upload)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._retrying(name, lambda system, url: system.rm_file(url))

    def create(self) -> None:
        if urls.is_http(self.url):
            raise UsageError(f"{self} can only be read. Write to a folder or an object store.")

    def _retrying(
        self, name: str, call: Callable[[Any, str], Result], stopping: threading.Event | None = None
    ) -> Result:
        """Errors are raised outside the handler, so that no chained one shows a credential."""
        url = urls.join(self.url, name) if name else self.url
        system, mismatches = self._connect(url), 0
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return call(system, url)
            except FeedlineError:
                raise
            except Exception as error:
                cause, status = _root_of(error)
            mismatches += isinstance(cause, _WrongContentError)
            if status == 404 or (isinstance(cause, FileNotFoundError) and not status):
                raise FileNotFoundError(2, "No such file", self.show(name))
            if _is_final(cause, status) or mismatches == 3 or attempt == _ATTEMPTS:
                break
            pause = _FIRST_PAUSE * 2 ** (attempt - 1) * (0.5 + secrets.randbelow(100) / 100)
            if (stopping or threading.Event()).wait(pause):
                break
        if isinstance(cause, _WrongContentError):
            raise ShardError(f"{self.show(name)} is damaged: {cause}. Restore it from a copy.")
        reason = urls.redacted(explain(cause), url, self._options)
        raise ShardError(
            f"{self.show(name)} cannot be reached ({reason}), after {attempt} "
            f"attempt{'s' * (attempt > 1)}. Check the URL, the credentials and the connection."
        )


def _copy(system: Any, url: str, sink: _Checking) -> None:
    if urls.is_http(url):
        system.get_file(url, sink, chunk_size=2**20)
        return
    with system.open(url, "rb", cache_type="none") as stream:
        while piece := stream.read(_PIECE_BYTES):
            sink.write(piece)


def _root_of(error: BaseException) -> tuple[BaseException, int | None]:
    """fsspec calls any failure to look at a web address a missing file; the cause tells more."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and cause and "botocore" not in type(cause).__module__:
        error = cause
    return error, getattr(error, "status", None)


def _is_final(error: BaseException, status: int | None) -> bool:
    if status:
        return 400 <= status < 500 and status not in (408, 429)
    refused = isinstance(error, PermissionError | TypeError | NotImplementedError)
    return refused or "Credentials" in type(error).__name__
