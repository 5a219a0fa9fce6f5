"""Other tools' tars: fetching, unzipping and indexing each, and reading all as one set."""

import collections
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline.core import limits
from feedline.core.batch import KEY, Array
from feedline.core.errors import RefusedError, ShardError
from feedline.core.runtime.parallel import for_each
from feedline.kernels.origins import LOST, file_names
from feedline.shards.foreign.headers import CutShortError, walk
from feedline.shards.foreign.indexing import Rules, damaged_or_no_tar, index_tar
from feedline.shards.foreign.suffixes import field_names, parts_of_keys, stem_of
from feedline.shards.format.index import Index, ShardEntry, is_own_tar
from feedline.shards.format.schema import Schema, StoredField
from feedline.shards.format.sidecar import BLOCK, MEMBER, Sidecar, parse_sidecar
from feedline.shards.reading.files import ShardFiles, fault_of
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.cache.page_cache import map_file, map_open_file
from feedline.storage.compressed import DAMAGE, SIGNATURE_BYTES, decompressed, opener_for
from feedline.storage.folder import Folder, LocalFolder
from feedline.storage.remote.stores import RemoteFolder, Stores

PUBLISHED = ".feedline-idx"
_REINDEX = "If it was changed on purpose, run `feedline index` on it; otherwise restore it."
_PIECE_BYTES = 2**22
_TAR_ENDING = re.compile(r"\.(tar(\.\w+)?|t[gbx]z2?|tzst)$", re.IGNORECASE)


@dataclass(frozen=True)
class Listed:
    """A tar that was named or found, and how many samples a wids index says that it has."""

    folder: Folder
    name: str
    nsamples: int | None = None

    @classmethod
    def at(cls, url: str, stores: Stores, nsamples: int | None = None) -> "Listed":
        return cls(*stores.around(url), nsamples)


@dataclass(frozen=True)
class ForeignTar:
    folder: Folder
    name: str
    #: None if its server does not tell.
    size: int | None
    stamp: str
    #: That of its published index, if it has one.
    published_stamp: str | None
    #: Whether what is read is a copy in the cache.
    is_cached: bool
    rules: Rules

    @classmethod
    def find(cls, folder: Folder, name: str, rules: Rules) -> "ForeignTar":
        try:
            size, stamp = folder.stat(name)
            is_cached = folder.is_remote or bool(opener_for(folder.read(name, 0, SIGNATURE_BYTES)))
            published = _stamp_if_there(folder, name + PUBLISHED)
            return cls(folder, name, size, stamp, published, is_cached, rules)
        except FileNotFoundError:
            raise ShardError(
                f"{folder.show(name)} is missing. Check its name, or restore it."
            ) from None
        except OSError as error:
            raise ShardError(f"{folder.show(name)} cannot be read: {error.strerror}.") from error

    def __str__(self) -> str:
        return self.folder.show(self.name)

    @property
    def cache_key(self) -> str:
        return f"tar {self.stamp}"

    @property
    def index_key(self) -> str:
        rules = type(self.rules).__name__, self.rules.unclosed
        return f"index 2 {rules} {self.stamp} {self.published_stamp}"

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

    def publish(self, cache: DiskCache) -> None:
        sidecar = self._index_afresh(cache)
        with self.folder.publishing(self.name + PUBLISHED) as file:
            file.write(sidecar.to_bytes())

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
            raise ShardError(f"{self} differs from its published index. {_REINDEX}")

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
        shown = f"{self}{PUBLISHED}"
        if self.published_stamp is None:
            return None
        try:
            data = self.folder.read(self.name + PUBLISHED)
        except FileNotFoundError:
            return None
        try:
            plan = parse_sidecar(np.frombuffer(data, np.uint8)).plan
        except ValueError as error:
            raise ShardError(f"{shown} is damaged: {error}. Run `feedline index` again.") from None
        if self.size is not None and plan != self._plan:
            raise ShardError(f"{self} is not of the size that {shown} was made for. {_REINDEX}")
        return data

    def _copy(self, file: BinaryIO, cache: DiskCache) -> None:
        if isinstance(self.folder, LocalFolder):
            with (self.folder.path / self.name).open("rb") as zipped:
                return self._unzip(zipped, file)
        assert isinstance(self.folder, RemoteFolder)
        self.folder.download(self.name, file, self.size)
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


def _stamp_if_there(folder: Folder, name: str) -> str | None:
    try:
        return folder.stat(name)[1]
    except (FileNotFoundError, RefusedError):  # Stores answer "forbidden" for what they lack.
        return None


class _Summary(NamedTuple):
    tar: ForeignTar
    entry: ShardEntry
    schema: Schema
    #: The stems that some sample has twice, and how many samples have each suffix.
    shared: set[str]
    counts: dict[str, int]


class ForeignFiles(ShardFiles):
    """Foreign tars as one set, with one schema."""

    is_foreign = True
    repair = _REINDEX

    def __init__(self, listed: list[Listed], cache: DiskCache, rules: Rules) -> None:
        self._rules = rules
        self.cache, self._indexes = cache, cache.sibling("indexes")
        self._keys: dict[int, Array] = {}
        found = for_each("Indexing", self._summarise, listed)
        found = [each for each in found if each.entry.nsamples]
        if not found:
            raise ShardError(f"{listed[0].folder.show(listed[0].name)} holds no WebDataset samples")
        self.doubt = _doubt_of_keys(found)
        self._tars, entries, schemas, shared, *_ = (list(each) for each in zip(*found, strict=True))
        self._names = field_names({s for schema in schemas for s in schema}, set().union(*shared))
        self.index = Index(entries, self._merged(schemas), {}, "", "foreign tars", "another tool")
        self.are_cached = any(tar.is_cached for tar in self._tars)
        self.is_remote = any(tar.folder.is_remote for tar in self._tars)

    def _summarise(self, listed: Listed) -> _Summary:
        tar = ForeignTar.find(listed.folder, listed.name, self._rules)
        with self.reading(str(tar)):
            sidecar = tar.sidecar(self.cache, self._indexes)
        count, present = len(sidecar.members), sidecar.members["block"] > 0
        if listed.nsamples not in (None, count):
            raise ShardError(
                f"{tar} has {count:,} samples, but its index lists {listed.nsamples:,}. "
                "Restore it, or make that index again."
            )
        stems = np.array([stem_of(suffix) for suffix in sidecar.schema])
        shared = {
            stem for stem in stems.tolist() if (present[:, stems == stem].sum(axis=1) > 1).any()
        }
        entry = ShardEntry(tar.name, count, sidecar.tar_size, sidecar.tar_crc32c, 0, {})
        counts = dict(zip(sidecar.schema, present.sum(axis=0).tolist(), strict=True))
        return _Summary(tar, entry, sidecar.schema, shared, counts)

    def _merged(self, schemas: list[Schema]) -> Schema:
        merged: Schema = {}
        covered: collections.Counter[str] = collections.Counter()
        for schema in schemas:
            covered.update({self._names[suffix] for suffix in schema})
            for suffix, field in schema.items():
                name = self._names[suffix]
                merged[name] = merged.get(name, field).merge(field, self._rules.modes)
        for name, field in merged.items():
            if covered[name] < len(schemas) or field.fixed_shape is None or len(field.codecs) > 1:
                merged[name] = StoredField(field.codecs, mode=field.mode)
            if set(field.codecs) == {"cls", "txt"}:  # Class names, of which some are numerals.
                merged[name] = StoredField(("txt",))
        return merged

    def folders(self) -> list[Folder]:
        return list({tar.folder.url: tar.folder for tar in self._tars}.values())

    def show(self, number: int) -> str:
        return str(self._tars[number])

    def name_sample(self, number: int, row: int) -> str:
        try:
            return f"{self.key(number, row)!r} in {self.show(number)}"
        except ShardError:
            return f"number {row} in {self.show(number)}"

    def key(self, number: int, row: int) -> str:
        if (table := self._keys.get(number)) is None:
            table = self._keys[number] = self._own_sidecar(number).columns[KEY].copy()
        return bytes(table[row]).rstrip(b"\0").decode(errors="surrogateescape")

    def cache_key(self, number: int) -> str | None:
        return self._tars[number].cache_key if self._tars[number].is_cached else None

    def discard_copies(self, number: int) -> None:
        self.cache.discard(self._tars[number].cache_key)
        self._indexes.discard(self._tars[number].index_key)

    def tar(self, number: int) -> Array:
        with self.reading(self.show(number)):
            return self._tars[number].load(self.cache)

    def _own_sidecar(self, number: int) -> Sidecar:
        with self.reading(self.show(number)):
            sidecar = self._tars[number].sidecar(self.cache, self._indexes)
        entry = self.index.shards[number]
        if (len(sidecar.members), sidecar.tar_crc32c) != (entry.nsamples, entry.crc32c):
            raise ShardError(f"{self.show(number)} has changed since it was opened. Open it again.")
        return sidecar

    def sidecar(self, number: int) -> Sidecar:
        """With the set's fields, in the set's order. A member at block 0 is absent."""
        own, schema = self._own_sidecar(number), self.index.schema
        members = np.zeros((len(own.members), len(schema)), MEMBER)
        for place, (suffix, field) in enumerate(own.schema.items()):
            name, rows = self._names[suffix], own.members["block"][:, place] > 0
            column, codecs = list(schema).index(name), schema[name].codecs
            members[rows, column] = own.members[rows, place]
            members["codec"][rows, column] = codecs.index(field.codecs[0]) if len(codecs) > 1 else 0
        return replace(own, schema=schema, members=members)

    def origins(self, number: int) -> tuple[Array, Array | None]:
        tar, keys = self._tars[number], self._own_sidecar(number).columns[KEY]
        stem = _TAR_ENDING.sub("", tar.name)
        texts = (
            key.decode(errors="surrogateescape") for key in keys.view(f"S{keys.shape[1]}").flat
        )
        is_ours = self.key(number, 0).isdecimal() and is_own_tar(tar.folder, tar.name)
        lots = np.full(len(keys), LOST if is_ours else 0, np.uint32)
        return file_names(f"{stem}/{text}" for text in texts), lots

    def column(self, number: int, name: str) -> Array | None:
        if self.index.schema[name].fixed_shape is None:
            return None
        columns = self._own_sidecar(number).columns.items()
        return next((column for suffix, column in columns if self._names.get(suffix) == name), None)


def _doubt_of_keys(found: list[_Summary]) -> str | None:
    counts: collections.Counter[str] = collections.Counter()
    for each in found:
        counts.update(each.counts)
    sample_count = sum(each.entry.nsamples for each in found)
    if suffixes := parts_of_keys(counts, sample_count):
        return (
            f"a sample's key ends at the first dot of a name, so the tars at {found[0].tar.folder} "
            f"make {sample_count:,} samples with {len(suffixes):,} fields such as {suffixes[0]!r} "
            f"and {suffixes[1]!r}. If each file is a sample, replace the dots within its name. "
            "If those are fields, name the ones that you want with fields=."
        )
    return None


def each_tar(
    what: str, listed: list[Listed], work: Callable[[ForeignTar], object], rules: Rules
) -> list[str]:
    """Do something to every tar, and return the faults."""

    def attempt(each: Listed) -> str:
        return fault_of(lambda: work(ForeignTar.find(each.folder, each.name, rules)))

    return [fault for fault in for_each(what, attempt, listed) if fault]
