"""Foreign tars as one set, with one schema."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.core.batch import KEY, Array
from feedline.core.digest import digest
from feedline.core.errors import ShardError, StoreError, replaced, size_text, warn
from feedline.core.runtime.parallel import for_each
from feedline.kernels.origins import LOST, file_names
from feedline.shards.foreign.indexing import Rules
from feedline.shards.foreign.manifest import Summary
from feedline.shards.foreign.suffixes import field_names, parts_of_keys, stem_of
from feedline.shards.foreign.surroundings import StatedCounts
from feedline.shards.foreign.tars import DOWNLOADS_AT_ONCE, REINDEX, TAR_ENDING, ForeignTar, Listed
from feedline.shards.format.index import Index, ShardEntry, is_own_tar
from feedline.shards.format.schema import Schema, StoredField
from feedline.shards.format.sidecar import MEMBER, Sidecar
from feedline.shards.reading.files import IgnoringDamage, Opening, ShardFiles, bad_tars
from feedline.storage.folder import Folder
from feedline.storage.remote.stores import RemoteFolder

#: So few tars are indexed at once, whatever is known of them.
_FEW_TARS = 4
_COSTLY_TARS, _COSTLY_BYTES = 32, 10**9
_INDEX_THEM = "Run `feedline index` on these tars, with --to if their folder takes no files."


class ForeignFiles(ShardFiles):
    """If their counts are known and they must be downloaded, only the first is indexed at once.

    The others are indexed as they arrive, and are then held to their counts and to its fields.
    """

    is_foreign = True
    repair = REINDEX

    def __init__(self, listed: list[Listed], opening: Opening, rules: Rules) -> None:
        self._listed, self._rules, self._takes_some_fields = (
            listed,
            rules,
            opening.takes_some_fields,
        )
        self.cache, self._indexes = opening.cache, opening.cache.sibling("indexes")
        self._asks_the_store = opening.skips_bad_tars
        self._keys: dict[int, Array] = {}
        self._tars: dict[int, ForeignTar] = {}
        #: Of the tars whose content is known.
        self._summaries: dict[int, Summary] = {}
        self.is_remote = any(tar.folder.is_remote for tar in listed)
        stated, to_download = StatedCounts(listed), self._to_download()
        is_counted = rules.goes_by_counts and stated.exist
        may_wait = is_counted and len(to_download) > _FEW_TARS and not opening.skips_bad_tars
        if not (counts := may_wait and stated.of_all(self._indexes)) or not any(counts):
            counts = self._index_now(to_download, opening.skips_bad_tars)
        self._keep_only_those_with(counts)
        counts = [count for count in counts if count]
        if not self._summaries:
            self._summaries[0] = self._summarised(0)
            self._check_count(0, self._summaries[0].nsamples, counts[0])

        found = [self._summaries[number] for number in sorted(self._summaries)]
        self.is_wholly_indexed = len(found) == len(counts)
        self.doubt = _doubt_of_keys(found, listed[0].folder)
        shared = {stem for each in found for stem in each.shared}
        self._names = field_names({s for each in found for s in each.schema}, shared)
        entries = [self._entry(number, count, found[0]) for number, count in enumerate(counts)]
        schema = self._merged([each.schema for each in found])
        self.index = Index(entries, schema, {}, "", "foreign tars", "another tool")
        self.are_cached = self.is_remote or any(tar.is_cached for tar in self._tars.values())
        # What is known of such tars wherever they lie, and whether or not they are indexed.
        by_counts = digest(f"{counts} {found[0].tar_size} {found[0].tar_crc32c}")
        self.fingerprint = by_counts if is_counted else self.index.fingerprint

    def _to_download(self) -> list[int]:
        """The remote tars that no manifest lists. They are taken to be indexed if the first is."""
        remote = [n for n, tar in enumerate(self._listed) if tar.folder.is_remote]
        numbers = [number for number in remote if not self._listed[number].stated]
        if len(numbers) > 1 and self._listed[numbers[0]].has_published_index():
            return []
        return numbers

    def _index_now(self, to_download: list[int], skips: bool) -> list[int]:
        """Gives their counts."""

        def summarise(number: int) -> None:
            summary = self._summarised(number)
            self._check_count(number, summary.nsamples, self._listed[number].nsamples, ShardError)
            self._summaries[number] = summary

        folder, numbers = self._listed[0].folder, range(len(self._listed))
        threads = DOWNLOADS_AT_ONCE if to_download else folder.waiting_threads
        self._announce(to_download, "Opening")
        if skips:
            self.left_out = bad_tars("Indexing", summarise, len(numbers), threads)
        else:
            for_each("Indexing", summarise, numbers, threads)
        return [each.nsamples if (each := self._summaries.get(n)) else 0 for n in numbers]

    def _announce(self, numbers: Sequence[int], doing: str) -> None:
        """Judged by the last, which an earlier attempt would have come to last."""
        with IgnoringDamage():
            if len(numbers) < 2 or (tar := self._tar(numbers[-1])).is_indexed(self._indexes):
                return
            total = (tar.size or 0) * len(numbers)
            if len(numbers) >= _COSTLY_TARS or total >= _COSTLY_BYTES:
                size = f" (about {size_text(total)})" if total else ""
                warn(
                    f"{doing} downloads all {len(numbers):,} tars at {tar.folder}{size} on each "
                    f"machine, since they have no index. {_INDEX_THEM}"
                )

    def _keep_only_those_with(self, counts: list[int]) -> None:
        if not any(counts):
            first = self._listed[0]
            raise ShardError(f"{first.folder.show(first.name)} holds no WebDataset samples")
        kept = [number for number, count in enumerate(counts) if count]
        self._listed = [self._listed[number] for number in kept]
        tars, summaries = self._tars, self._summaries
        self._tars = {new: tars[old] for new, old in enumerate(kept) if old in tars}
        self._summaries = {new: summaries[old] for new, old in enumerate(kept) if old in summaries}

    def _tar(self, number: int) -> ForeignTar:
        if number not in self._tars:
            self._tars[number] = ForeignTar.find(
                self._listed[number], self._rules, self._asks_the_store
            )
        return self._tars[number]

    def _summarised(self, number: int) -> Summary:
        tar = self._tar(number)
        if tar.summary:
            return tar.summary
        with self.reading(str(tar)):
            return Summary.of(tar.sidecar(self.cache, self._indexes), tar.size)

    def _check_count(
        self, number: int, found: int, stated: int | None, kind: type[ShardError] = StoreError
    ) -> None:
        if stated not in (None, found):
            is_by_wids = self._listed[number].nsamples is not None
            says = "its index lists" if is_by_wids else "the counts beside it give"
            remedy = (
                "make that index again" if is_by_wids else "correct those, or run `feedline index`"
            )
            raise kind(
                f"{self.show(number)} has {found:,} samples, but {says} {stated:,}. Restore it, "
                f"or {remedy}."
            )

    def _entry(self, number: int, count: int, first: Summary) -> ShardEntry:
        listed = self._listed[number]
        if known := self._summaries.get(number):
            return ShardEntry(listed.name, count, known.tar_size, known.tar_crc32c, 0, {})
        return ShardEntry(listed.name, count, first.tar_size * count // first.nsamples, 0, 0, {})

    def _merged(self, schemas: list[Schema]) -> Schema:
        merged: Schema = {}
        covered: collections.Counter[str] = collections.Counter()
        for schema in schemas:
            covered.update({self._names[suffix] for suffix in schema})
            for suffix, field in schema.items():
                name = self._names[suffix]
                merged[name] = merged.get(name, field).merge(field, self._rules.modes)
        for name, field in merged.items():
            is_even = covered[name] == len(self._listed) and len(field.codecs) == 1
            if not is_even or field.fixed_shape is None:
                merged[name] = StoredField(field.codecs, mode=field.mode)
            if set(field.codecs) == {"cls", "txt"}:  # Class names, of which some are numerals.
                merged[name] = StoredField(("txt",))
        return merged

    def evidence(self) -> Any:
        if self.is_wholly_indexed:
            return self.index.checksum
        return super().for_each_shard("Looking at tars", lambda n: self._tar(n).stamp)

    def folders(self) -> list[Folder]:
        return list({tar.folder.url: tar.folder for tar in self._listed}.values())

    def show(self, number: int) -> str:
        return self._listed[number].folder.show(self._listed[number].name)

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
        return tar.cache_key if (tar := self._tar(number)).is_cached else None

    def cache_key_if_known(self, number: int) -> str | None:
        return self.cache_key(number) if number in self._tars else ""

    def discard_copies(self, number: int) -> None:
        self.cache.discard(self._tar(number).cache_key)
        self._indexes.discard(self._tar(number).index_key)

    def tar(self, number: int) -> Array:
        with self.reading(self.show(number)):
            return self._tar(number).load(self.cache)

    def remote_file(self, number: int) -> tuple[RemoteFolder, str]:
        listed = self._listed[number]
        assert isinstance(listed.folder, RemoteFolder)
        return listed.folder, listed.name

    def is_indexed(self, number: int) -> bool:
        return number in self._summaries or self._tar(number).is_indexed(self._indexes)

    def takes_ranges(self, number: int) -> bool:
        if number not in self._summaries:
            self._own_sidecar(number)
        tar = self._tar(number)
        is_plain = tar.size == self._summaries[number].tar_size  # Or else it is zipped.
        return tar.folder.is_remote and is_plain and super().takes_ranges(number)

    def check_not_replaced(self, number: int) -> None:
        """Such a tar has no checksum of its own, and a store changes far likelier than it rots."""
        raise StoreError(
            f"{self.show(number)} differs from its index, or has changed since it was opened. "
            + REINDEX
        )

    def index_all(self, numbers: Sequence[int] = ()) -> None:
        numbers = [n for n in numbers or range(len(self._listed)) if n not in self._summaries]
        self._announce(numbers, "A step or an order that needs all their samples")
        for_each("Indexing", self._own_sidecar, numbers, DOWNLOADS_AT_ONCE)

    def for_each_shard(
        self, title: str, work: Callable[[int], Any], numbers: Sequence[int] = ()
    ) -> list[Any]:
        if not self.is_wholly_indexed:
            self.index_all(numbers)
        return super().for_each_shard(title, work, numbers)

    def _own_sidecar(self, number: int) -> Sidecar:
        tar = self._tar(number)
        with self.reading(self.show(number)):
            sidecar = tar.sidecar(self.cache, self._indexes)
        if (known := self._summaries.get(number)) is None:
            self._check_count(number, len(sidecar.members), self.index.shards[number].nsamples)
            self._check_fields(number, known := Summary.of(sidecar, tar.size))
            self._summaries[number] = known
        if (len(sidecar.members), sidecar.tar_crc32c) != (known.nsamples, known.tar_crc32c):
            self._indexes.discard(tar.index_key)
            raise replaced(self.show(number), REINDEX if tar.summary else "")
        return sidecar

    def _check_fields(self, number: int, late: Summary) -> None:
        """Its samples must come out as they would if all tars had been indexed at once."""
        schema, stems = self.index.schema, {*map(stem_of, self._names)}
        for suffix, field in late.schema.items():
            stem, name = stem_of(suffix), self._names.get(suffix)
            if name is None:
                fits = self._takes_some_fields and stem not in stems
            else:
                codecs = {*schema[name].codecs, *["cls"] * (schema[name].codecs == ("txt",))}
                fits = field.codecs[0] in codecs and not (name == stem and stem in late.shared)
            if not fits:
                raise StoreError(
                    f"the members of {self.show(number)} that end in {suffix!r} have none like "
                    f"them in {self.show(0)}, which the set has taken its fields from. "
                    + _INDEX_THEM
                )

    def sidecar(self, number: int) -> Sidecar:
        """With the set's fields, in the set's order. A member at block 0 is absent."""
        own, schema = self._own_sidecar(number), self.index.schema
        names = [*map(self._names.get, own.schema)]
        if names == [*schema] and all(len(field.codecs) == 1 for field in schema.values()):
            return replace(own, schema=schema)
        members = np.zeros((len(own.members), len(schema)), MEMBER)
        for place, (name, field) in enumerate(zip(names, own.schema.values(), strict=True)):
            if name is None:
                continue
            rows = own.members["block"][:, place] > 0
            column, codecs = list(schema).index(name), schema[name].codecs
            members[rows, column] = own.members[rows, place]
            members["codec"][rows, column] = codecs.index(field.codecs[0]) if len(codecs) > 1 else 0
        return replace(own, schema=schema, members=members)

    def origins(self, number: int) -> tuple[Array, Array | None]:
        tar, keys = self._listed[number], self._own_sidecar(number).columns[KEY]
        stem = TAR_ENDING.sub("", tar.name)
        texts = (
            key.decode(errors="surrogateescape") for key in keys.view(f"S{keys.shape[1]}").flat
        )
        is_ours = self.key(number, 0).isdecimal() and is_own_tar(tar.folder, tar.name)
        lots = np.full(len(keys), LOST if is_ours else 0, np.uint32)
        return file_names(f"{stem}/{text}" for text in texts), lots

    def has_column(self, name: str) -> bool:
        return self.index.schema.get(name) == StoredField(("cls",), "int64", ())

    def column(self, number: int, name: str) -> Array | None:
        may_be_numbers = not self.is_wholly_indexed and self.index.schema[name].codecs == ("cls",)
        if not (self.has_column(name) or may_be_numbers):
            return None
        columns = self._own_sidecar(number).columns.items()
        return next((column for suffix, column in columns if self._names.get(suffix) == name), None)


def _doubt_of_keys(found: list[Summary], folder: Folder) -> str | None:
    counts: collections.Counter[str] = collections.Counter()
    for each in found:
        counts.update(each.counts)
    sample_count = sum(each.nsamples for each in found)
    if suffixes := parts_of_keys(counts, sample_count):
        return (
            f"a sample's key ends at the first dot of a name, so the tars at {folder} "
            f"make {sample_count:,} samples with {len(suffixes):,} fields such as {suffixes[0]!r} "
            f"and {suffixes[1]!r}. If each file is a sample, replace the dots within its name. "
            "If those are fields, name the ones that you want with fields=."
        )
    return None
