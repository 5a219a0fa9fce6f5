"""Empty files whose names say from what some shards were made, so that a write may keep those.

They lie beside the set and not in it, since its bytes must not follow the times of files.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from feedline.core.errors import FeedlineError
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.folder import Folder

NOTE = re.compile(r"\.made-(\d+)-(\d+)of([1-9]\d*)-([0-9a-f]{16})-([0-9a-f]{16}|unknown)")


class Grounds(NamedTuple):
    """Digests of what some samples are made from."""

    #: Of the user's code alone.
    code: str
    #: Of that, and all data and settings. None if something cannot be seen.
    whole: str | None
    #: Whether every sample has just been compared, so that no evidence is needed.
    are_compared: bool = False


class Note(NamedTuple):
    """Every shard of this part, of the write that begins at this shard, had these grounds."""

    first_shard: int
    part: int
    parts: int
    code: str
    whole: str

    @property
    def name(self) -> str:
        return f".made-{self.first_shard}-{self.part}of{self.parts}-{self.code}-{self.whole}"


def notes_among(names: Iterable[str]) -> list[Note]:
    found = (match.groups() for match in map(NOTE.fullmatch, names) if match)
    return [Note(int(first), int(part), int(parts), *rest) for first, part, parts, *rest in found]


class Notes:
    """Those of one write, as they are now."""

    def __init__(self, folder: Folder, first_shard: int, grounds: Grounds) -> None:
        self._folder, self._grounds = folder, grounds
        self._own = Note(first_shard, 0, 1, grounds.code, grounds.whole or "unknown")
        self._found = [n for n in notes_among(folder.names()) if n.first_shard == first_shard]
        self._agreeing = {(n.part, n.parts) for n in self._found if n.whole == grounds.whole}
        self._counts = {parts for _, parts in self._agreeing}

    def vouch_for(self, number: int) -> bool:
        agree = any((number % parts, parts) in self._agreeing for parts in self._counts)
        return agree or self._grounds.are_compared

    def show_other_code(self) -> bool:
        return any(note.code != self._grounds.code for note in self._found)

    def claim(self, part: int, parts: int) -> None:
        """Once all that is there of this part has been checked, and before any more is written."""
        own = self._own._replace(part=part, parts=parts)
        for note in self._found:
            shares_shards = (note.part - part) % math.gcd(note.parts, parts) == 0
            if shares_shards and note != own and note.whole != self._grounds.whole:
                self._folder.remove(note.name)
        if own not in self._found and (self._grounds.whole or parts > 1):
            self._folder.touch(own.name)

    def join(self, shard_count: int) -> None:
        """For a finished write: one note if all its parts agree, and none that says nothing."""
        spare = [note for note in self._found if note.whole == "unknown"]
        if self._agreeing and all(map(self.vouch_for, range(shard_count))):
            spare = [note for note in self._found if note != self._own]
            if self._own not in self._found:
                self._folder.touch(self._own.name)
        for note in spare:
            self._folder.remove(note.name)


def unless_done(grounds: Grounds, shards: str, compare: Callable[[], object]) -> None:
    """Run a comparison, which raises if it fails, unless it has passed on these very grounds."""
    cache, key = DiskCache("indexes"), f"compared {grounds.whole} {shards}"
    if grounds.whole and cache.touch(key):
        return
    compare()
    if grounds.whole:
        with contextlib.suppress(FeedlineError):  # A write does not need the cache.
            cache.get(key, lambda entry: None)
