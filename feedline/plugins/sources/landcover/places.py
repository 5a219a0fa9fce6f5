"""Files, here or in a store, and finding those that a folder, glob or URL stands for."""

import glob
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

import numpy as np

from feedline.core.digest import digest
from feedline.core.errors import UsageError
from feedline.plugins.sources.base import remote_matches
from feedline.plugins.sources.landcover.arguments import Given
from feedline.plugins.sources.landcover.remote_files import RemoteFiles, gdal_prefix
from feedline.storage import urls
from feedline.storage.folder import LocalFolder
from feedline.storage.paths import file_stamp, find_files, warn_of_left_out

_SAMPLED_BYTES = 2**14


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
        gdal_prefix()  # On the user's own thread, where GDAL may close a file of ours as well.
        if self.is_one_file(url):
            return [Remote(url, self.files)]
        pattern = url if glob.has_magic(url) else f"{url.rstrip('/')}/**"
        found = remote_matches(pattern, self.files.stores)
        kept = [each for each in found if pattern == url or each.lower().endswith(suffixes)]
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
        return urls.is_http(url) or (has_suffix and not glob.has_magic(url))
