"""Other tools' tars: fetching, unzipping and indexing each."""

import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np

from feedline.core import limits
from feedline.core.batch import Array
from feedline.core.errors import RefusedError, ShardError
from feedline.core.runtime.parallel import for_each
from feedline.shards.foreign.headers import CutShortError, walk
from feedline.shards.foreign.indexing import Rules, damaged_or_no_tar, index_tar
from feedline.shards.foreign.manifest import Summary
from feedline.shards.format.sidecar import BLOCK, Sidecar, parse_sidecar
from feedline.shards.reading.files import fault_of
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.cache.page_cache import map_file, map_open_file
from feedline.storage.compressed import DAMAGE, SIGNATURE_BYTES, decompressed, opener_for
from feedline.storage.folder import Folder, Listing, LocalFolder
from feedline.storage.remote.stores import RemoteFolder, Stores

PUBLISHED = ".feedline-idx"
REINDEX = "If it was changed on purpose, run `feedline index` on it; otherwise restore it."
DOWNLOADS_AT_ONCE = 8
_PIECE_BYTES = 2**22
#: Raise it whenever some tar would get another index, so that cached ones are made again.
_INDEX_VERSION = 4
TAR_ENDING = re.compile(r"\.(tar(\.\w+)?|t[gbx]z2?|tzst)$", re.IGNORECASE)


@dataclass(frozen=True)
class Listed:
    """A tar that was named or found, and how many samples a wids index says that it has."""

    folder: Folder
    name: str
    nsamples: int | None = None
    #: That of its folder, if it was listed.
    listing: Listing | None = field(default=None, repr=False)
    #: Where its index lies, if not beside it.
    indexes: Folder | None = None
    #: What a manifest says of it.
    summary: Summary | None = None

    @property
    def stated(self) -> Summary | None:
        """That summary, unless the listing shows that it is out of date."""
        if self.listing is None or self.summary is None:
            return self.summary
        size, _ = self.listing.get(self.name) or (None, "")
        return (
            self.summary if self.name in self.listing and _agree(size, self.summary.size) else None
        )

    def has_published_index(self) -> bool:
        if self.indexes is None and self.listing is not None:
            return self.name + PUBLISHED in self.listing
        try:
            return (self.indexes or self.folder).exists(self.name + PUBLISHED)
        except RefusedError:  # Stores answer "forbidden" for what they lack.
            return False

    @classmethod
    def at(cls, url: str, stores: Stores, nsamples: int | None = None) -> "Listed":
        return cls(*stores.around(url), nsamples)


def _agree(size: int | None, other: int | None) -> bool:
    return None in (size, other) or size == other


@dataclass(frozen=True)
class ForeignTar:
    listed: Listed
    #: None if its server does not tell.
    size: int | None
    #: Its store's. Empty if it is known by its manifest alone.
    version: str
    summary: Summary | None
    #: Whether what is read is a copy in the cache.
    is_cached: bool
    rules: Rules

    @classmethod
    def find(cls, listed: Listed, rules: Rules, asks_the_store: bool = False) -> "ForeignTar":
        """Unless it ``asks_the_store``, a remote tar is taken to be as its manifest says."""
        folder, name, summary = listed.folder, listed.name, listed.stated
        stat = (listed.listing or {}).get(name)
        if summary and folder.is_remote and not (stat or asks_the_store):
            stat = summary.size, ""
        try:
            size, version = stat or folder.stat(name)
            is_cached = folder.is_remote or bool(opener_for(folder.read(name, 0, SIGNATURE_BYTES)))
            summary = summary if summary and _agree(size, summary.size) else None
            return cls(listed, size, version, summary, is_cached, rules)
        except FileNotFoundError:
            raise ShardError(
                f"{folder.show(name)} is missing. Check its name, or restore it."
            ) from None
        except OSError as error:
            raise ShardError(f"{folder.show(name)} cannot be read: {error.strerror}.") from error

    def __str__(self) -> str:
        return self.folder.show(self.name)

    @property
    def folder(self) -> Folder:
        return self.listed.folder

    @property
    def name(self) -> str:
        return self.listed.name

    @property
    def stamp(self) -> str:
        """Changes when its content does."""
        content = self.summary and (self.summary.tar_size, self.summary.tar_crc32c)
        return f"{self.version or (self.folder.url, self.name)} {content}"

    def is_indexed(self, indexes: DiskCache) -> bool:
        return bool(self.summary) or indexes.touch(self.index_key)

    @property
    def cache_key(self) -> str:
        return f"tar {self.stamp}"

    @property
    def index_key(self) -> str:
        rules = type(self.rules).__name__, self.rules.unclosed
        return f"index {_INDEX_VERSION} {rules} {self.stamp}"

    @property
    def _plan(self) -> str:
        """What its sidecar holds in place of the plan of a write."""
        return f"foreign {self.size}"

    def load(self, cache: DiskCache) -> Array:
        if isinstance(self.folder, LocalFolder) and not self.is_cached:
            return map_file(self.folder.path / self.name)
        return cache.get(self.cache_key, lambda file: self._copy(file, cache), self.size or 0)

    def sidecar(self, cache: DiskCache, indexes: DiskCache) -> Sidecar:
        """Its published index if it has one, whose checksums show any damage since then."""

        def make(file: BinaryIO) -> None:
            file.write(self._published() or self._index(cache).to_bytes())

        for _ in range(2):
            try:
                return parse_sidecar(indexes.get(self.index_key, make))
            except ValueError:
                indexes.discard(self.index_key)
        raise ShardError(f"the index of {self} cannot be kept in {indexes.folder}")

    def publish(self, cache: DiskCache) -> Summary:
        sidecar = self._index_afresh(cache)
        with (self.listed.indexes or self.folder).publishing(self.name + PUBLISHED) as file:
            file.write(sidecar.to_bytes())
        return Summary.of(sidecar, self.size)

    def check(self, cache: DiskCache, others: Iterable[Rules]) -> None:
        """Its published index may also have been made by ``others`` than its own rules."""
        sidecar, published = self._index_afresh(cache), self._published()
        # The plan holds a size that a server may not tell.
        found = published and replace(
            parse_sidecar(np.frombuffer(published, np.uint8)), plan=sidecar.plan
        )
        if not found or found.to_bytes() == sidecar.to_bytes():
            return
        indexes = (replace(self, rules=rules)._index(cache).to_bytes() for rules in others)
        if found.to_bytes() not in indexes:
            raise ShardError(f"{self} differs from its published index. {REINDEX}")

    def _index_afresh(self, cache: DiskCache) -> Sidecar:
        cache.discard(self.cache_key)
        return self._index(cache)

    def _index(self, cache: DiskCache) -> Sidecar:
        tar = self.load(cache)
        try:
            return index_tar(tar, str(self), self._plan, self.rules)
        except ShardError:
            cache.discard(self.cache_key)  # The fault may lie in our copy alone.
            raise

    def _published(self) -> bytes | None:
        listed, folder, name = (
            self.listed,
            self.listed.indexes or self.folder,
            self.name + PUBLISHED,
        )
        if listed.indexes is None and listed.listing is not None and name not in listed.listing:
            return None
        try:
            data, shown = folder.read(name), folder.show(name)
        except (FileNotFoundError, RefusedError):  # Stores answer "forbidden" for what they lack.
            return None
        try:
            plan = parse_sidecar(np.frombuffer(data, np.uint8)).plan
        except ValueError as error:
            raise ShardError(f"{shown} is damaged: {error}. Run `feedline index` again.") from None
        if self.size is not None and plan != self._plan:
            raise ShardError(f"{self} is not of the size that {shown} was made for. {REINDEX}")
        return data

    def _copy(self, file: BinaryIO, cache: DiskCache) -> None:
        if isinstance(self.folder, LocalFolder):
            with (self.folder.path / self.name).open("rb") as zipped:
                return self._unzip(zipped, file)
        assert isinstance(self.folder, RemoteFolder)
        self.folder.download(self.name, file, self.size)
        file.truncate()  # The cache makes it longer, and zeros would pass for a damaged frame.
        file.flush()
        if opener_for(bytes(map_open_file(file)[:SIGNATURE_BYTES])):
            with tempfile.TemporaryFile(dir=cache.folder) as spool:
                spool.write(map_open_file(file).data)
                spool.seek(0)
                file.seek(0)
                self._unzip(spool, file)

    def _unzip(self, zipped: Any, file: BinaryIO) -> None:
        try:
            with decompressed(zipped) as stream:
                while piece := stream.read(_PIECE_BYTES):
                    if not file.tell():
                        self._refuse_unless_tar(piece)
                    if file.tell() + len(piece) > limits.DECOMPRESSED_SHARD_BYTES:
                        raise ShardError(f"{self} unzips to more than 32 GiB, the limit. Split it.")
                    file.write(piece)
        except (*DAMAGE, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise ShardError(f"{self} is damaged: {error}. Restore it from a copy.") from None

    def _refuse_unless_tar(self, start: bytes) -> None:
        """By the first piece alone, so that a bomb of some other content costs nothing."""
        if len(start) < _PIECE_BYTES:
            return
        try:
            walk(np.frombuffer(start, np.uint8))
            fault = "" if any(start[:BLOCK]) else "it holds only zeros"
        except CutShortError:
            return
        except ValueError as error:
            fault = str(error)
        if fault:
            raise damaged_or_no_tar(str(self), start, fault)


def each_tar(
    what: str, listed: list[Listed], work: Callable[[ForeignTar], object], rules: Rules
) -> list[str]:
    """Do something to every tar, and return the faults."""

    threads = DOWNLOADS_AT_ONCE if any(each.folder.is_remote for each in listed) else None

    def attempt(each: Listed) -> str:
        return fault_of(lambda: work(ForeignTar.find(each, rules)))

    return [fault for fault in for_each(what, attempt, listed, threads) if fault]
