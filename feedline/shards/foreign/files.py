"""Foreign tars as one set, with one schema."""

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feedline.core.batch import KEY, ORIGIN, Array
from feedline.core.digest import derive_key, digest
from feedline.core.errors import ShardError, UnreachableError, warn
from feedline.core.runtime.parallel import for_each
from feedline.kernels.random import row_keys
from feedline.shards.foreign.indexing import Rules
from feedline.shards.foreign.suffixes import field_names, parts_of_keys, stem_of
from feedline.shards.foreign.tars import REINDEX, ForeignTar
from feedline.shards.format.index import Index, ShardEntry
from feedline.shards.format.schema import Schema, StoredField
from feedline.shards.format.sidecar import MEMBER, Sidecar
from feedline.shards.reading.files import ShardFiles
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.folder import Folder
from feedline.storage.remote.stores import Stores


@dataclasses.dataclass(frozen=True)
class Listed:
    """A tar that was named or found, and how many samples a wids index says that it has."""

    folder: Folder
    name: str
    nsamples: int | None = None

    @classmethod
    def at(cls, url: str, stores: Stores, nsamples: int | None = None) -> "Listed":
        return cls(*stores.around(url), nsamples)


class _Summary(NamedTuple):
    tar: ForeignTar
    entry: ShardEntry
    schema: Schema
    #: The stems that some sample has twice, and how many samples have each suffix.
    shared: set[str]
    counts: dict[str, int]


def _warn_of_dotted_keys(found: list[_Summary]) -> None:
    counts: collections.Counter[str] = collections.Counter()
    for each in found:
        counts.update(each.counts)
    sample_count = sum(each.entry.nsamples for each in found)
    if suffixes := parts_of_keys(counts, sample_count):
        warn(
            f"A sample's key ends at the first dot of a name, so the tars at {found[0].tar.folder} "
            f"make {sample_count:,} samples with {len(suffixes):,} fields such as {suffixes[0]!r} "
            f"and {suffixes[1]!r}. If each file is a sample, replace the dots within its name."
        )


class ForeignFiles(ShardFiles):
    is_foreign = True
    repair = REINDEX

    def __init__(self, listed: list[Listed], cache: DiskCache, rules: Rules) -> None:
        self._rules = rules
        self.cache, self._indexes = cache, cache.sibling("indexes")
        self._keys: dict[int, Array] = {}
        found = for_each("Indexing", self._summarise, listed)
        found = [each for each in found if each.entry.nsamples]
        if not found:
            raise ShardError(f"{listed[0].folder.show(listed[0].name)} holds no WebDataset samples")
        _warn_of_dotted_keys(found)
        self._tars, entries, schemas, shared, _ = (list(each) for each in zip(*found, strict=True))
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
        return dataclasses.replace(own, schema=schema, members=members)

    def column(self, number: int, name: str) -> Array | None:
        entry = self.index.shards[number]
        if name == ORIGIN:
            return row_keys(_origin_key(entry), np.arange(entry.nsamples))
        if self.index.schema[name].fixed_shape is None:
            return None
        columns = self._own_sidecar(number).columns.items()
        return next((column for suffix, column in columns if self._names.get(suffix) == name), None)


def _origin_key(entry: ShardEntry) -> int:
    """Users' splits follow from every character of this text, so it can never change."""
    text = (
        f"ShardEntry(url={entry.url!r}, nsamples={entry.nsamples}, filesize={entry.filesize}, "
        f"crc32c={entry.crc32c}, sidecar_crc32c=0, columns={{}})"
    )
    return derive_key(digest(text))


def each_tar(
    what: str, listed: list[Listed], work: Callable[[ForeignTar], object], rules: Rules
) -> list[str]:
    """Do something to every tar, and return the faults."""

    def attempt(each: Listed) -> str:
        try:
            work(ForeignTar.find(each.folder, each.name, rules))
        except UnreachableError:
            raise
        except (ShardError, OSError) as error:
            return str(error)
        return ""

    return [fault for fault in for_each(what, attempt, listed) if fault]
