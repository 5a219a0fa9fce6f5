"""Folders behind fsspec, and from a URL to its folder, with the connections that they share."""

import contextlib
import functools
import io
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, TypeVar

from feedline.core import limits
from feedline.core.errors import FeedlineError, RefusedError, StoreError, UsageError, warn
from feedline.core.runtime.locks import Lock
from feedline.core.runtime.traffic import count_traffic
from feedline.storage import urls
from feedline.storage.folder import Folder, Listing, LocalFolder, Stat, content_fault
from feedline.storage.remote.connections import Connection, Connections
from feedline.storage.remote.quick_ranges import RANGES_AT_ONCE, QuickRanges
from feedline.storage.remote.retrying import Deadline, WrongContentError

Result = TypeVar("Result")

_DEFAULT_TIMEOUT = 60
_PIECE_BYTES = 32 * 2**20
# S3 takes an object in at most 10,000 parts.
_MOST_PARTS = 9000
# What HTTP, S3, Google, Azure, Hugging Face, FTP and others call a file's version, in lower case.
# The first that is there counts, since a listing may give fewer than a look at one file.
_STAMPS = (
    *("etag", "digest", "content-md5", "md5hash", "crc32c", "generation", "versionid"),
    *("blob_id", "xet_hash", "sha"),
    *("lastmodified", "last-modified", "last_modified", "updated", "mtime", "modify", "created"),
)
_CONCURRENT = ("http", "https", "s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")


class RangeIgnoredError(StoreError):
    """A web server has begun to send a whole file for a part of it."""


class _Sink:
    """Passes a download on to a file, until it is too long or has been given up."""

    def __init__(self, file: BinaryIO | None, most_bytes: int, deadline: Deadline) -> None:
        self.size = self.checksum = 0
        self._file, self._most, self._deadline = file, most_bytes, deadline
        self._lock = Lock()
        #: Of our own disk: no fault of the store's, and not worth a retry.
        self.failure: OSError | None = None

    def write(self, data: bytes) -> None:
        from feedline.kernels.crc32c import crc32c

        self.size += len(data)
        self.checksum = crc32c(data, self.checksum)
        self._deadline.reached(self.size)
        if self.size > self._most:
            raise WrongContentError(f"it has more than the expected {self._most:,} bytes")
        try:
            with self._lock:
                if self._file:
                    self._file.write(data)
        except OSError as error:
            self.failure = error
            raise FeedlineError from error

    def detach(self) -> None:
        with self._lock:
            self._file = None

    # fsspec takes whatever has these three for a file.
    read = close = tell = None


class RemoteFolder(Folder):
    is_remote = True

    def __init__(
        self, url: str, quick: QuickRanges, spelling: tuple[str, str] | None = None
    ) -> None:
        """``spelling`` pairs a file's name with that name as the user's URL escapes it."""
        self.url, self._spelling = url, spelling
        self._quick, self._connections = quick, quick.connections
        self.storage_options = self._connections.options
        self.is_concurrent = url.partition("://")[0].lower() in _CONCURRENT

    @property
    def waiting_threads(self) -> int:
        return 32 if self.is_concurrent else 8

    def __str__(self) -> str:
        return urls.shown(self.url)

    def names(self) -> list[str]:
        return list(self.listing())

    def listing(self) -> Listing:
        if urls.is_http(self.url):
            raise FileNotFoundError(str(self))  # A web server has no listing to rely on.
        listed = self._call("", "ls", detail=True, nbytes=_PIECE_BYTES)
        # Consoles mark an empty folder with an object of its own name.
        own = self._path().strip("/")
        found = {
            e["name"].strip("/").rpartition("/")[2]: e for e in listed if not _is_marker(e, own)
        }
        return {name: self._stat_in(name, found[name]) for name in sorted(found)}

    def matches(self) -> list[str]:
        """The files that match, when the URL is a glob."""
        entries = self._call("", "glob", detail=True, nbytes=_PIECE_BYTES)
        found = [name for name, entry in entries.items() if entry["type"] != "directory"]
        path = self._path().lstrip("/")
        scheme = self.url.partition("://")[0]
        root = self.url.removesuffix(path) if self.url.endswith(path) else f"{scheme}://"
        return sorted(root + each.lstrip("/") for each in found)

    def stat(self, name: str) -> Stat:
        if stat := self._stat_in(name, info := self._call(name, "info")):
            return stat
        warn(
            f"The store at {self} gives its files no version or time, so they are downloaded "
            "again whenever they are opened. Copy them here, or write a Feedline set there."
        )
        return _size_in(info), secrets.token_hex()

    def _stat_in(self, name: str, info: Mapping[str, Any]) -> Stat | None:
        facts = {key.lower(): value for key, value in info.items()}
        version = next((str(facts[key]) for key in _STAMPS if facts.get(key)), None)
        return (
            (_size_in(info), repr([self._url(name), info.get("size"), version]))
            if version
            else None
        )

    def kind(self) -> str | None:
        try:
            return str(self._call("", "info")["type"])
        except (FileNotFoundError, RefusedError):  # Stores answer "forbidden" for what they lack.
            return None

    def exists(self, name: str) -> bool:
        try:
            return bool(self._call(name, "info"))
        except FileNotFoundError:
            return False

    def size(self, name: str) -> int | None:
        return _size_in(self._call(name, "info"))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        is_part = bool(start) or stop is not None
        if is_part and self._is_encoded(name):
            return self.read(name)[start:stop]
        span = {"start": start, "end": stop} if is_part else {}
        size = _PIECE_BYTES if stop is None else stop - start
        data: bytes = self._call(name, "cat_file", nbytes=size, **span)
        # A web server may answer a request for a range with the whole file.
        return data[start:stop] if stop is not None and len(data) > stop - start else data

    def ranges_at_once(self, name: str) -> int:
        """How many ranges ``read_ranges`` fetches side by side."""
        return RANGES_AT_ONCE if self._quick.serves(self._url(name)) else 1

    def read_ranges(self, name: str, starts: list[int], sizes: list[int]) -> list[Any]:
        """A buffer of the right size for each. Its bytes are for the caller to check."""
        quick, url = self._quick, self._url(name)
        if found := quick.get(url, starts, sizes):
            return found
        found = [self.read_range(name, *span) for span in zip(starts, sizes, strict=True)]
        if quick.serves(url):
            quick.note_failure(self.show(name))
        return found

    def read_range(self, name: str, start: int, size: int, checksum: int | None = None) -> bytes:
        def attempt(connection: Connection) -> bytes:
            sink = _Sink(file := io.BytesIO(), size, connection.deadline)
            if not urls.is_http(self.url):
                sink.write(connection.call("cat_file", nbytes=size, start=start, end=start + size))
            else:
                wanted = {
                    "Range": f"bytes={start}-{start + size - 1}",
                    "Accept-Encoding": "identity",
                }
                try:
                    _get(connection, sink, self._connections.options.get("headers", {}) | wanted)
                except WrongContentError:
                    self._connections.findings["ranges", self._host] = False
                    raise RangeIgnoredError(f"{self} does not serve byte ranges") from None
            if sink.size < size:
                raise WrongContentError("it is cut short")
            if fault := content_fault((size, sink.checksum), size, checksum):
                raise WrongContentError(fault)
            return file.getvalue()

        return self._retrying(name, attempt)

    def serves_ranges(self, name: str) -> bool:
        """Whether the store sends parts of a file. If not, each ``read`` downloads all of it."""
        if not urls.is_http(self.url):
            return not self._is_encoded(name)
        findings, key = self._connections.findings, ("ranges", self._host)
        if key not in findings:
            with contextlib.suppress(RangeIgnoredError):
                self.read_range(name, 0, 1)
        return findings.setdefault(key, True)

    def _is_encoded(self, name: str) -> bool:
        """Google's store unzips what was uploaded with ``gsutil -z``, which goes by extension."""
        if not self.url.lower().startswith(("gs://", "gcs://")):
            return False
        findings, key = self._connections.findings, ("encoded", self.url, name.rpartition(".")[2])
        if key not in findings:
            findings[key] = self.size(name) is None
        return findings[key]

    def measure(self, name: str) -> tuple[int, int]:
        size = None if urls.is_http(self.url) else self.size(name)
        return self.download(name, None, size)

    def download(
        self, name: str, file: BinaryIO | None, size: int | None, checksum: int | None = None
    ) -> tuple[int, int]:
        """Gives its size and checksum."""
        is_in_pieces = size is not None and not self._is_encoded(name)

        def attempt(connection: Connection) -> _Sink:
            if file:
                file.seek(0)
            sink = _Sink(file, limits.SHARD_BYTES if size is None else size, connection.deadline)
            try:
                _copy(connection, sink, size if is_in_pieces else None)
            except FeedlineError:
                if sink.failure:
                    return sink
                raise
            finally:
                sink.detach()
            if fault := content_fault((sink.size, sink.checksum), size, checksum):
                raise WrongContentError(fault)
            return sink

        if (sink := self._retrying(name, attempt)).failure:
            raise sink.failure
        return sink.size, sink.checksum

    @contextlib.contextmanager
    def publishing(self, name: str) -> Iterator[BinaryIO]:
        """Spooled to a nameless file: an upload can be tried again, and a kill leaves none."""
        with tempfile.TemporaryFile() as file:
            yield file
            self._retrying(name, functools.partial(_upload, file, file.seek(0, 2)))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(name, "rm_file")

    def create(self) -> None:
        if urls.is_http(self.url):
            raise UsageError(f"{self} can only be read. Write to a folder or an object store.")

    @property
    def _host(self) -> str:
        return self.url.split("/")[2]

    def _path(self) -> str:
        import fsspec

        return str(fsspec.core.strip_protocol(self.url))

    def _url(self, name: str) -> str:
        if not name:
            return self.url
        known, spelled = self._spelling or ("", "")
        if not name.startswith(known):
            known = spelled = ""
        return urls.join(self.url, name.removeprefix(known), spelled)

    def _call(self, name: str, method: str, **options: Any) -> Any:
        return self._retrying(name, lambda connection: connection.call(method, **options))

    def _retrying(self, name: str, work: Callable[[Connection], Result]) -> Result:
        return self._connections.request(urls.as_sent(self._url(name)), self.show(name), work)


def _is_marker(entry: dict[str, Any], folder: str) -> bool:
    name = entry["name"]
    return not entry["size"] and (name.endswith("/") or name.strip("/") == folder)


def _size_in(info: Mapping[str, Any]) -> int | None:
    """None for an object that is unzipped on its way, whose stated size is the zipped one."""
    return None if info.get("contentEncoding") == "gzip" else info.get("size")


def _get(connection: Connection, sink: _Sink, headers: Mapping[str, str] | None = None) -> None:
    """From a web server, as it arrives."""
    try:
        options: dict[str, Any] = {"headers": headers} if headers else {}
        connection.call("get_file", sink, chunk_size=2**20, **options)
    finally:
        count_traffic(fetched_bytes=sink.size)


def _copy(connection: Connection, sink: _Sink, size: int | None) -> None:
    if urls.is_http(connection.url):
        return _get(connection, sink)
    if size is None:
        return sink.write(connection.call("cat_file", nbytes=limits.MEMBER_BYTES))
    while sink.size < size:
        # One byte more at the end shows a file that is too long.
        length = min(_PIECE_BYTES, size + 1 - sink.size)
        span = {"start": sink.size, "end": sink.size + length}
        sink.write(piece := connection.call("cat_file", nbytes=length, **span))
        if len(piece) < length:
            return


def part_bytes(size: int) -> int:
    return max(_PIECE_BYTES, -(-size // _MOST_PARTS))


def _upload(file: BinaryIO, size: int, connection: Connection) -> None:
    length = part_bytes(size)
    target = connection.run(lambda: connection.system.open(connection.url, "wb", block_size=length))
    try:
        file.seek(0)
        while piece := file.read(length):
            connection.run(functools.partial(target.write, piece), len(piece))
            connection.deadline.reached(file.tell())
        connection.run(target.close, min(size, length))
    except BaseException as error:
        with contextlib.suppress(Exception):
            # Or the collector would close it, which publishes the part that was sent.
            target.closed = True
            if isinstance(error, Exception):
                connection.run(target.discard)
        raise


class Stores:
    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        timeout: Any = None,
        only_reads: bool = False,
    ) -> None:
        self.options, self.timeout = dict(options or {}), _checked_timeout(timeout)
        self._quick = QuickRanges(Connections(self.options, self.timeout, only_reads))

    def folder(self, url: str) -> Folder:
        return self.remote_folder(url) if urls.is_remote(url) else LocalFolder(url)

    def kind_at(self, url: str) -> str | None:
        """``"file"`` or ``"directory"``. None if nothing has that very name, as with a glob."""
        if not urls.is_remote(url):
            return "file" if os.path.isfile(url) else "directory" if os.path.exists(url) else None
        if urls.is_http(url) or "*" in url:  # A web server lists no folders.
            return "file" if urls.is_http(url) else None
        return self.remote_folder(url).kind()

    def remote_folder(self, url: str) -> RemoteFolder:
        return RemoteFolder(url, self._quick)

    def around(self, url: str) -> tuple[Folder, str]:
        """The folder and name of a file, which is asked for just as ``url`` spells it."""
        parent, name = urls.parent_and_name(url)
        if not urls.is_http(url):
            return self.folder(parent), name
        return RemoteFolder(parent, self._quick, (name, urls.spelled_name(url))), name


def _checked_timeout(timeout: Any) -> float:
    given = (os.environ.get("FEEDLINE_TIMEOUT") or _DEFAULT_TIMEOUT) if timeout is None else timeout
    try:
        if float(given) > 0:
            return min(float(given), 1e9)
    except (TypeError, ValueError):
        pass
    name = "FEEDLINE_TIMEOUT" if timeout is None else "timeout"
    raise UsageError(f"{name} must be a number of seconds above 0, not {given!r}")
