"""The folder that a set is written to: what in it is ours, and which writer gets it."""

import re
import secrets
from collections.abc import Container, Iterable
from contextlib import suppress

import numpy as np

from feedline.core.errors import ShardError, listing
from feedline.core.runtime.parallel import pause
from feedline.shards.format.index import (
    INDEX_NAME,
    SHARD_FILE,
    Index,
    ShardEntry,
    parse_index,
    read_document,
    sidecar_name,
)
from feedline.shards.format.sidecar import Sidecar, is_sidecar, parse_sidecar
from feedline.shards.reading.files import IgnoringDamage
from feedline.shards.writing.notes import NOTE
from feedline.storage.folder import Folder
from feedline.storage.paths import STRAY_NAMES

_TRIES, _LONGEST_PAUSE = 8, 0.3
_MARK = re.compile(r"\.writing-(\w+)-[0-9a-f]{16}")
_TEMPORARY = re.compile(rf"\.({SHARD_FILE.pattern}|{re.escape(INDEX_NAME)})\.[0-9a-f]{{16}}\.part")
# File managers and file systems leave these in any folder.
_STRAY = re.compile(r"\.DS_Store|\._.*|lost\+found|\.nfs[0-9a-f]+")
# A repository's folder is somebody's own, and no place for a set.
_STRAY_NAMES = STRAY_NAMES - {".git"}


class Mark:
    """Settles which of several writers gets a folder, with only listing, writing and removing.

    Each writer puts an empty mark there, named for what it writes, and then looks for marks of
    other work. Of two that meet, at least one sees the other, and steps back for a random while.
    """

    def __init__(self, folder: Folder, plan: str, work: str, finished: Container[str]) -> None:
        """Writers of the same ``work`` make the same bytes, and so may share a folder.

        A mark of a plan that is ``finished`` is no rival's: its writer was killed as it ended.
        """
        self._folder, self._work, self._finished = folder, f"{plan}_{work}", finished
        self.name = f".writing-{self._work}-{secrets.token_hex(8)}"

    def take_folder(self, by_force: bool) -> bool:
        """Force removes the marks of others, who notice that before their next shard."""
        for attempt in range(_TRIES):
            self._folder.touch(self.name)
            if not (rivals := self._rivals()):
                return True
            if by_force and attempt == _TRIES - 1:
                for name in rivals:
                    self._folder.remove(name)
                return True
            self.remove()
            pause(_LONGEST_PAUSE * secrets.randbelow(1000) / 1000)
        return False

    def is_there(self) -> bool:
        return self._folder.exists(self.name)

    def remove(self) -> None:
        self._folder.remove(self.name)

    def _rivals(self) -> list[str]:
        marks = filter(None, map(_MARK.fullmatch, self._folder.names()))
        others = (mark for mark in marks if mark[1] != self._work)
        return [mark[0] for mark in others if mark[1].partition("_")[0] not in self._finished]


class OtherSetError(ShardError):
    """The folder holds a set that this write would not give."""


class BusyError(OtherSetError):
    """Another write has the folder, or had it when it was killed."""


class Destination:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        try:
            names = [name for name in self.folder.names() if name not in _STRAY_NAMES]
        except FileNotFoundError:
            return []
        return [n for n in names if not any(each.fullmatch(n) for each in (_STRAY, _MARK, NOTE))]

    def inspect(self, overwrite: bool) -> Index | Sidecar | None:
        """Refuses a folder that cannot take a set, and touches nothing in it.

        Returns the index of the set that it holds, or a sidecar of one that is unfinished.
        """
        self.folder.create()
        names = self.names()
        index = self._index_among(names)
        own = self._own_files(names, index)
        strangers = [name for name in names if name not in own]
        in_the_way = [n for n in strangers if n == INDEX_NAME or SHARD_FILE.fullmatch(n)]
        if in_the_way or (strangers and not overwrite):
            raise ShardError(
                f"{self.folder} holds files that are no part of a Feedline shard set "
                f"({listing((in_the_way or strangers)[:5])}). Write to a new or empty folder."
            )
        return index or self._first_sidecar(own)

    def clear(self) -> None:
        names = self.names()
        own = self._own_files(names, self._index_among(names))
        for name in filter(NOTE.fullmatch, self.folder.names()):
            self.folder.remove(name)
        # In this order, what a kill leaves behind is still recognised as an unfinished set.
        for name in sorted(own, key=lambda name: (name != INDEX_NAME, name.endswith(".idx"))):
            self.folder.remove(name)

    def index(self) -> Index | None:
        """None unless the folder holds a finished set."""
        with IgnoringDamage(), suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return parse_index(read_document(self.folder, INDEX_NAME), INDEX_NAME)
        return None

    def lists(self, entry: ShardEntry) -> bool:
        """Whether a finished set here has this very shard."""
        index = self.index()
        return index is not None and entry in index.shards

    def unlisted(self, index: Index) -> Sidecar | None:
        """The first shard of an append that has not been finished."""
        return self._first_sidecar({*self.names()} - {sidecar_name(e.url) for e in index.shards})

    def occupied(
        self, which: str, kind: type[OtherSetError] = OtherSetError, may_append: bool = False
    ) -> ShardError:
        more = " To add further samples to it, give append=True (--append)." if may_append else ""
        return kind(
            f"{self.folder} holds a different shard set, {which}. Write to another folder, "
            f"or replace it with overwrite=True (--overwrite).{more}"
        )

    def taken_over(self) -> ShardError:
        return ShardError(
            f"another write has taken {self.folder} over, or has changed shards of this one. "
            "Write to a folder of its own."
        )

    def sidecar(self, name: str) -> Sidecar | None:
        """None unless it is there and sound."""
        try:
            return parse_sidecar(np.frombuffer(self.folder.read(name), np.uint8))
        except (FileNotFoundError, ValueError):
            return None

    def publish_index(self, index: Index) -> None:
        self.folder.sync()
        with self.folder.publishing(INDEX_NAME) as file:
            file.write(index.to_bytes())
        self.tidy()

    def tidy(self) -> None:
        """Remove what killed writers have left."""
        for name in self.folder.names():
            if _TEMPORARY.fullmatch(name) or _MARK.fullmatch(name):
                self.folder.remove(name)
        self.folder.sync()

    def _index_among(self, names: list[str]) -> Index | None:
        """The index, which is only asked for if the folder's listing has it."""
        return self.index() if INDEX_NAME in names else None

    def _first_sidecar(self, names: Iterable[str]) -> Sidecar | None:
        sidecars = (self.sidecar(name) for name in sorted(names) if name.endswith(".idx"))
        return next(filter(None, sidecars), None)

    def _own_files(self, names: list[str], index: Index | None) -> set[str]:
        """Other tools name their tars as we do, so a tar is ours only if a file of ours says so."""
        tars = {entry.url for entry in index.shards} if index else set()
        candidates = {
            name.rpartition(".")[0] + ".tar" for name in names if SHARD_FILE.fullmatch(name)
        }
        tars |= {tar for tar in candidates - tars if is_sidecar(self.folder, sidecar_name(tar))}
        own = {*tars, *map(sidecar_name, tars), *filter(_TEMPORARY.fullmatch, names)}
        return (own | {INDEX_NAME} if index else own) & set(names)
