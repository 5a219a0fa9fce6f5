"""Raster and polygon files, here or in a store: finding them, and showing them to GDAL.

GDAL has network code of its own. Through our range requests, rasters get the credentials, retries,
deadline and errors of every other remote file, and a stalled request can be stopped.
"""

import contextlib
import contextvars
import glob
import io
import os
import posixpath
import re
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote

import numpy as np
import rasterio
from rasterio.abc import FileContainer

from feedline.core.digest import digest
from feedline.core.errors import RefusedError, UsageError
from feedline.core.runtime.locks import Lock
from feedline.plugins.sources.base import remote_files_below, remote_matches
from feedline.plugins.sources.landcover.arguments import Given
from feedline.storage import urls
from feedline.storage.folder import LocalFolder
from feedline.storage.paths import file_stamp, find_files, warn_of_left_out
from feedline.storage.remote.stores import RemoteFolder, Stores

Result = TypeVar("Result")

_SAMPLED_BYTES = 2**14
# Headers are read a few bytes at a time, so small reads are served from pages.
_PAGE_BYTES, _MOST_PAGES = 2**14, 1024
# Neighbouring chunks of a mosaic, which several threads decode at once, share blocks.
_LARGEST_BLOCK, _MOST_BLOCKS, _TURNS = 2**21, 64, 127
# GDAL looks for some thirty files beside each raster. These say nothing about its pixels.
_NEVER_ASKED_FOR = re.compile(
    r"(?i:\.(ovr|aux|rrd|imd|pvl|pass|rpb|txt|tab|tifw|tiffw)|(?<!\.aux)\.xml)$|\.(MSK|TFW|WLD|HDR)$"
)
_ANCHOR = "anchor.vrt"
_ANCHOR_TEXT = b"""<VRTDataset rasterXSize="1" rasterYSize="1">
<GeoTransform>0, 2, 0, 0, 0, -2</GeoTransform><VRTRasterBand dataType="Byte"/></VRTDataset>"""

_mounted: weakref.WeakValueDictionary[str, "RemoteFiles"] = weakref.WeakValueDictionary()
_this_thread = threading.local()
_anchors: list[Any] = []
_anchoring = Lock()
#: Rasterio keeps its openers and their files in context variables, which other threads lack.
_opener_state: dict[contextvars.ContextVar[Any], Any] = {}


class RemoteFiles:
    """What one source has learned of its stores. Each source asks afresh, so none is stale."""

    def __init__(self, stores: Stores) -> None:
        self.stores = stores
        self._mounts: dict[tuple[str, str], str] = {}
        self._facts: dict[str, tuple[int, str] | None] = {}
        self._hosts_with_ranges: set[str] = set()
        self._pages = lru_cache(_MOST_PAGES)(self.read)
        self._blocks = lru_cache(_MOST_BLOCKS)(self.read)
        self._turns = [Lock() for _ in range(_TURNS)]

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFiles, (self.stores,)

    def gdal_name(self, url: str) -> str:
        """Its query is kept aside, and goes to the files that it names too."""
        path, query = urls.split_query(url)
        root, rest = re.match(r"([^/]*//[^/]*)/?(.*)", path, re.DOTALL).groups()  # type: ignore[union-attr]
        token = self._mounts.setdefault((root, query), secrets.token_hex(8))
        _mounted[token] = self
        return f"{_gdal_prefix()}{token}/{rest}"

    def url_of(self, gdal_name: str) -> str | None:
        token, _, rest = gdal_name.removeprefix(_gdal_prefix()).partition("/")
        for (root, query), each in list(self._mounts.items()):
            if each == token:
                return f"{root}/{posixpath.normpath(rest) if '../' in rest else rest}{query}"
        return None

    def stat(self, url: str) -> tuple[int, str]:
        """The size and stamp that the store gives now."""
        folder, name = self.stores.around(url)
        size, stamp = folder.stat(name)
        if size is None:
            raise UsageError(f"the server does not tell the size of {folder.show(name)}. Copy it.")
        self._facts[url] = size, stamp
        return size, stamp

    def known(self, url: str) -> tuple[int, str] | None:
        """As ``stat`` when it was last asked. Some stores refuse a file that they lack."""
        if url not in self._facts:
            try:
                self.stat(url)
            except (FileNotFoundError, RefusedError):
                self._facts[url] = None
        return self._facts[url]

    def check_ranges(self, url: str) -> None:
        folder, name = self.stores.around(url)
        host = url.split("/")[2]
        if host not in self._hosts_with_ranges and isinstance(folder, RemoteFolder):
            if not folder.serves_ranges(name):
                raise UsageError(
                    f"the server of {folder.show(name)} sends whole files when it is asked for a "
                    "part. Download the file, or use a server that answers range requests."
                )
            self._hosts_with_ranges.add(host)

    def read(self, url: str, start: int, stop: int) -> bytes:
        folder, name = self.stores.around(url)
        return folder.read(name, start, stop) if start < stop else b""

    def read_buffered(self, url: str, start: int, stop: int, size: int) -> bytes:
        if not 0 < stop - start <= _LARGEST_BLOCK:
            return self.read(url, start, stop)
        if stop - start > _PAGE_BYTES:
            return self._once(self._blocks, url, start, stop)
        firsts = range(start - start % _PAGE_BYTES, stop, _PAGE_BYTES)
        pages = (self._once(self._pages, url, f, min(f + _PAGE_BYTES, size)) for f in firsts)
        return b"".join(pages)[start - firsts[0] : stop - firsts[0]]

    def _once(self, cached: Callable[..., bytes], url: str, start: int, stop: int) -> bytes:
        with self._turns[hash((url, start)) % _TURNS]:
            return cached(url, start, stop)


@dataclass(frozen=True)
class Remote:
    url: str
    files: RemoteFiles = field(compare=False)

    def __repr__(self) -> str:
        return urls.shown(self.url)


Place: TypeAlias = Path | Remote


def as_path(place: Place) -> Path:
    """For its name and its folders."""
    if isinstance(place, Path):
        return place
    rest = str(place).partition("://")[2]
    return Path("/", unquote(rest) if urls.is_http(place.url) else rest)


def stamp_of(place: Place) -> str:
    """Changes whenever the file does. A local one holds on this machine only."""
    try:
        return file_stamp(place) if isinstance(place, Path) else place.files.stat(place.url)[1]
    except FileNotFoundError:
        return "gone"


def sampled_digest(place: Place) -> str:
    """Of its size and eight pieces. Hashing whole tiles would read all data, on every rank."""
    if isinstance(place, Path):
        size, read = place.stat().st_size, partial(LocalFolder(str(place.parent)).read, place.name)
    else:
        # Taking the file's stamp has just told its size, which saves a request here.
        size, _ = place.files.known(place.url) or place.files.stat(place.url)
        read = partial(place.files.read, place.url)
    starts = np.linspace(0, max(size - _SAMPLED_BYTES, 0), 8).astype(int).tolist()
    parts = {start: read(start, min(start + _SAMPLED_BYTES, size)) for start in {*starts}}
    return digest(str(size), *(parts[start] for start in starts))


@dataclass(frozen=True)
class Finder:
    files: RemoteFiles

    def find(self, given: Given, suffixes: tuple[str, ...]) -> list[Place]:
        """A glob, or a folder's files with these suffixes, come sorted."""
        if not urls.is_remote(url := urls.checked(given)):
            return [*find_files(Path(str(given).removeprefix("file://")), suffixes)]
        _gdal_prefix()  # On the user's own thread, where GDAL may close a file of ours as well.
        if self.is_one_file(url):
            return [Remote(url, self.files)]
        is_glob = glob.has_magic(url) and not self.files.stores.kind_at(url)
        found = (remote_matches if is_glob else remote_files_below)(url, self.files.stores)
        kept = [each for each in found if is_glob or each.lower().endswith(suffixes)]
        shown, kinds = urls.shown(url), " or ".join(suffixes)
        if not kept:
            raise UsageError(f"there are no files that end in {kinds} at {shown}. Check the URL.")
        others = [urls.shown(each) for each in sorted({*found} - {*kept})]
        warn_of_left_out(shown, others, f"ending in {kinds}")
        return [Remote(each, self.files) for each in kept]

    def is_one_file(self, given: Given) -> bool:
        """A web server lists no folders. In another store, a file's name has a suffix."""
        if not urls.is_remote(url := urls.checked(given)):
            return Path(url).is_file()
        has_suffix = "." in url.partition("://")[2].partition("/")[2].rpartition("/")[2]
        return (
            self.files.stores.kind_at(url) == "file"
            if glob.has_magic(url) or urls.is_http(url)
            else has_suffix
        )


@contextlib.contextmanager
def serving_gdal() -> Iterator[None]:
    """For any call that may read or close a remote file.

    No exception passes through GDAL, which would call the file damaged, or do without it. So a
    failure is raised here, afterwards.
    """
    tokens = [variable.set(value) for variable, value in [*_opener_state.items()]]
    try:
        yield
    finally:
        for token in tokens:
            token.var.reset(token)
        if failure := vars(_this_thread).pop("failure", None):
            raise failure from None


def _for_gdal(work: Callable[[], Result], otherwise: Result) -> Result:
    if hasattr(_this_thread, "failure"):
        return otherwise
    try:
        return work()
    except BaseException as error:
        _this_thread.failure = error
        return otherwise


class _File(io.RawIOBase):
    def __init__(self, files: RemoteFiles, url: str, size: int) -> None:
        self._files, self._url, self._size, self._place = files, url, size, 0

    def tell(self) -> int:
        return self._place

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._place + size, self._size)
        arguments = self._url, self._place, stop, self._size
        data = _for_gdal(partial(self._files.read_buffered, *arguments), b"")
        self._place += len(data)
        return data


class _Container(FileContainer):  # type: ignore[misc]
    def open(self, path: str, mode: str = "r", **options: Any) -> Any:
        if path == _ANCHOR:
            return io.BytesIO(_ANCHOR_TEXT)
        if (files := _mounted.get(path.partition("/")[0])) and not _NEVER_ASKED_FOR.search(path):
            url = files.url_of(path) or ""
            if facts := _for_gdal(partial(files.known, url), None):
                return _File(files, url, facts[0])
        raise FileNotFoundError(path)

    def size(self, path: str) -> int:
        return self.open(path).seek(0, os.SEEK_END)

    def isfile(self, path: str) -> bool:
        try:
            return bool(self.open(path))
        except FileNotFoundError:
            return False

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        raise FileNotFoundError(path)  # GDAL then asks for each file that it wants.

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)


def _gdal_prefix() -> str:
    """What GDAL's names for our files begin with. A dummy dataset stays open to keep it valid.

    Opening each raster with an opener of its own would change GDAL's table of file systems while
    other threads look things up in it.
    """
    with _anchoring:
        if not _anchors:
            _anchors.append(rasterio.open(_ANCHOR, opener=_Container()))
            variables = contextvars.copy_context().items()
            _opener_state.update((v, value) for v, value in variables if v.name.startswith("open"))
    return _anchors[0].name.removesuffix(_ANCHOR)
