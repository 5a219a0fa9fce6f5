"""Which of some new samples a set holds already, by the sizes and checksums of their members."""

import functools
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np

from feedline.core.batch import ORIGIN, Array, Indices, Keys
from feedline.core.errors import ShardError, StoreError
from feedline.core.relatives import is_among
from feedline.core.terminal import progress
from feedline.kernels.origins import LOT_COLUMN
from feedline.kernels.random import row_keys
from feedline.shards.format.index import Index
from feedline.shards.reading.files import OwnFiles
from feedline.shards.writing.growing import refused_append
from feedline.shards.writing.planning import FIRST_LOOK, Chunk, Plan
from feedline.shards.writing.shard_writer import pack
from feedline.storage.cache.disk_cache import DiskCache, read_bundle, write_bundle
from feedline.storage.folder import Folder

#: Samples with fewer bytes of values, such as two days' readings, may well be equal by chance.
_TELLING_BYTES = 64
#: And so may fewer samples than this.
_TELLING_ROWS = 8
_NPY_HEADER_BYTES = 128


class Held(NamedTuple):
    rows: Array
    #: The version that has them all.
    version: int
    #: Whether they are just what that version added.
    are_its_own: bool = False
    #: If they begin with the samples of an earlier write, the first of those in the set.
    start: int | None = None


class _Summary(NamedTuple):
    contents: Keys
    names: Keys
    are_telling: Array


class Holdings:
    def __init__(self, folder: Folder, index: Index) -> None:
        #: The shards whose samples are not known.
        self.damaged: set[int] = set()
        self._contents, self.names, self.lots = self._columns(folder, index)
        self._spans = [
            (int(index.starts[s.start]), int(index.starts[s.stop])) for s in index.writes
        ]

    def _columns(self, folder: Folder, index: Index) -> list[Array]:
        """The disk cache keeps them for the next append, which reads only what is new."""
        cache, key = DiskCache("indexes"), f"holdings {index.checksum}"
        before = f"holdings {index.at(max(index.version - 1, 1)).checksum}"
        files = OwnFiles(folder, index, None, DiskCache("shards"))

        def make(entry: BinaryIO) -> None:
            parts, numbers = [], range(len(index.shards))
            if before != key and cache.touch(before):
                parts, numbers = (
                    [self._columns(folder, index.at(index.version - 1))],
                    index.writes[-1],
                )
            read = functools.partial(self._of_shard, files)
            parts += files.for_each_shard("Reading checksums", read, numbers)
            columns = map(np.concatenate, zip(*parts, strict=True))
            write_bundle(entry, **dict(zip(("contents", "names", "lots"), columns, strict=True)))

        columns = list(read_bundle(cache.get(key, make)).values())
        for spent in [key] if self.damaged else {before} - {key}:
            cache.discard(spent)
        return columns

    def _of_shard(self, files: OwnFiles, number: int) -> list[Array]:
        unknown = np.zeros(files.index.shards[number].nsamples, np.uint64)
        try:
            sidecar = files.sidecar(number)
        except StoreError:
            raise
        except ShardError:
            self.damaged.add(number)
            return [unknown, unknown, unknown.astype(np.uint32)]
        names, lots = (sidecar.columns.get(name, unknown) for name in (ORIGIN, LOT_COLUMN))
        return [_contents(sidecar.members), names.copy(), lots.astype(np.uint32)]

    def among(self, plan: Plan, names: Keys, threads: int) -> Held:
        """``names`` are the origins of the plan's samples, as far as they are known unread."""
        count, latest = plan.samples.count, len(self._spans)
        if not self._may_hold_some(plan, np.flatnonzero(is_among(names, self.names))):
            return Held(np.zeros(count, bool), latest)
        with progress("Looking for new samples", count) as advance:
            parts = []
            for number in range(plan.shard_count):
                parts.append(_summary(plan, plan.chunks(number, threads)))
                advance(len(plan.span(number)))
        new = _Summary(*map(np.concatenate, zip(*parts, strict=True)))
        for version, (start, stop) in enumerate(self._spans, 1):
            if np.array_equal(new.contents, self._contents[start:stop]):
                return Held(np.ones(count, bool), version, are_its_own=True)
        done, first = self._earlier_writes_in(new.contents)
        rows = new.are_telling & is_among(new.contents ^ new.names, self._contents ^ self.names)
        rows[:done] = True
        self._refuse_unnamed_repeats(new, ~rows)
        return Held(rows, latest, start=first)

    def _may_hold_some(self, plan: Plan, related: Indices) -> bool:
        """By a few samples, so that an ordinary append makes the others only once."""
        count = plan.samples.count
        looks = [
            np.arange(min(plan.first_chunk if plan.needs_fixed_chunks else _TELLING_ROWS, count))
        ]
        looks += [_spread(np.arange(count)), _spread(related)]
        found = (_summary(plan, plan.chunks_at(each)) for each in looks if len(each))
        return any(is_among(each.contents, self._contents).any() for each in found)

    def _earlier_writes_in(self, contents: Keys) -> tuple[int, int | None]:
        """How many of the first samples are whole writes, as in a list that has grown since."""
        done = 0
        first: int | None = None
        for start, stop in self._spans:
            own = contents[done : done + stop - start]
            is_same = np.array_equal(own, self._contents[start:stop])
            if is_same and (done or len(np.unique(own)) >= _TELLING_ROWS):
                done, first = done + len(own), first if done else start
        return done, first

    def _refuse_unnamed_repeats(self, new: _Summary, is_left: Array) -> None:
        _, firsts, counts = np.unique(new.contents, return_index=True, return_counts=True)
        is_repeat = new.are_telling & is_among(new.contents, self._contents)
        # Small samples count only in runs, and not if they may be the same readings taken again.
        if all(stop - start != len(is_left) for start, stop in self._spans):
            is_repeat[:-2] |= is_among(_runs_of_three(new.contents), _runs_of_three(self._contents))
        repeats = np.count_nonzero((is_repeat & is_left)[firsts[counts == 1]])
        if repeats >= _TELLING_ROWS and 2 * repeats > min(is_left.sum(), len(self._contents)):
            raise refused_append(
                f"it already has samples equal to about {repeats:,} of these {len(is_left):,}, "
                f"such as sample {(is_repeat & is_left).argmax():,}, and no name says whether they "
                "are the same ones",
                "Append only the new ones, with subset() or where(), or replace the set with "
                "overwrite=True. To keep both, write a set of its own and use fl.concat().",
            )


def _spread(positions: Indices) -> Indices:
    return positions[:: -(-len(positions) // (FIRST_LOOK // 2)) or 1]


def _summary(plan: Plan, chunks: Iterable[Chunk]) -> _Summary:
    parts = []
    for origins, fields, keys in chunks:
        records = pack(fields, keys, plan.key_digits)[1]
        headers = _NPY_HEADER_BYTES * sum("npy" in each.field.codecs for each in fields.values())
        is_telling = records["size"].sum(axis=1) >= headers + _TELLING_BYTES
        parts.append((_contents(records), origins[ORIGIN], is_telling))
    return _Summary(*map(np.concatenate, zip(*parts, strict=True)))


def _contents(records: Array) -> Keys:
    contents = np.zeros(len(records), np.uint64)
    for members in records.T:
        sizes = members["size"].astype(np.uint64) << np.uint64(32)
        contents = row_keys(0, contents ^ sizes ^ members["crc32c"])
    return contents


def _runs_of_three(contents: Keys) -> Keys:
    return row_keys(1, contents[:-2]) ^ row_keys(2, contents[1:-1]) ^ contents[2:]
