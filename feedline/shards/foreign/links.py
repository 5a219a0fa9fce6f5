"""Members of a tar that are links to others, as tar makes of a file's second name."""

import io
import os
import posixpath
import tarfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import ShardError
from feedline.kernels.crc32c import crc32c
from feedline.shards.foreign.headers import TarListing
from feedline.shards.format.sidecar import BLOCK

_MOST_HOPS = 40


class _InMemory(io.RawIOBase):
    """``BytesIO`` would copy the whole tar."""

    def __init__(self, data: Array) -> None:
        self._data, self._at = data, 0

    def readinto(self, buffer: Any) -> int:
        piece = self._data[self._at : self._at + len(buffer)]
        buffer[: len(piece)], self._at = piece.data, self._at + len(piece)
        return len(piece)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, len(self._data))[whence]
        return self._at


def with_links(
    tar: Array, members: TarListing, shown: str, is_stray: Callable[[bytes], bool]
) -> TarListing:
    """Each link in its own place, with the bytes of the file that it leads to."""
    with tarfile.open(fileobj=_InMemory(tar), mode="r:") as archive:
        every = {posixpath.normpath(each.name): each for each in archive}
    found = [
        *zip(
            members.records[:, 0].tolist(),
            members.keys,
            members.suffixes,
            members.records.tolist(),
            strict=True,
        )
    ]
    for name, link in every.items():
        folder, slash, base = os.fsencode(link.name).removeprefix(b"./").rpartition(b"/")
        stem, _, suffix = base.partition(b".")
        if not ((link.islnk() or link.issym()) and stem and suffix) or is_stray(os.fsencode(name)):
            continue
        if (file := _target(link, every)) is None:
            raise ShardError(
                f"{shown} has the link {name!r}, which leads to no file within it. Make the tar "
                "again with tar --dereference, or take the link out with tar --delete."
            )
        if file.isreg():
            checksum = crc32c(tar[file.offset_data : file.offset_data + file.size])
            record = [file.offset_data // BLOCK, file.size, checksum]
            found.append((link.offset // BLOCK, folder + slash + stem, suffix, record))
    found.sort(key=lambda each: each[0])
    keys, suffixes, records = ([each[at] for each in found] for at in (1, 2, 3))
    return replace(
        members, keys=keys, suffixes=suffixes, records=np.array(records, np.uint32).reshape(-1, 3)
    )


def _target(link: tarfile.TarInfo, every: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo | None:
    for _ in range(_MOST_HOPS):
        start = posixpath.dirname(link.name) if link.issym() else ""
        found = every.get(posixpath.normpath(posixpath.join(start, link.linkname)))
        if found is None or not (found.islnk() or found.issym()):
            return found
        link = found
    return None
