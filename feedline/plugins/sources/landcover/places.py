"""A file, here or in a store."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

import numpy as np

from feedline.core.digest import digest
from feedline.plugins.sources.landcover.remote_files import RemoteFiles
from feedline.storage import urls
from feedline.storage.folder import LocalFolder
from feedline.storage.paths import file_stamp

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
