"""Which of some new samples a set holds already, by the sizes and checksums of their members."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from feedline.core.batch import ORIGIN, Array, Indices, Keys
from feedline.core.errors import ShardError, StoreError
from feedline.core.terminal import progress
from feedline.kernels.origins import LOT_COLUMN
from feedline.kernels.random import row_keys
from feedline.shards.format.index import Index
from feedline.shards.reading.files import OwnFiles
from feedline.shards.writing.growing import refused_append
from feedline.shards.writing.planning import FIRST_LOOK, Chunk, Plan
from feedline.shards.writing.shard_writer import pack
from feedline.storage.cache.disk_cache import DiskCache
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
        files = OwnFiles(folder, index, None, DiskCache("shards"))
        #: The shards whose samples are not known.
        self.damaged: set[int] = set()

        def summary(number: int) -> tuple[Array, ...]:
            count = index.shards[number].nsamples
            unknown = np.zeros(count, np.uint64)
            try:
                sidecar = files.sidecar(number)
            except StoreError:
                raise
            except ShardError:
                self.damaged.add(number)
                return unknown, unknown, unknown.astype(np.uint32)
            names = sidecar.columns.get(ORIGIN, unknown).copy()
            lots = sidecar.columns.get(LOT_COLUMN, unknown).astype(np.uint32)
            return _contents(sidecar.members), names, lots

        found = files.for_each_shard("Reading checksums", summary)
        self._contents, self.names, self.lots = map(np.concatenate, zip(*found, strict=True))
        self._spans = [
            (int(index.starts[s.start]), int(index.starts[s.stop])) for s in index.writes
        ]

    def among(self, plan: Plan, names: Keys, threads: int) -> Held:
        """``names`` are the origins of the plan's samples, as far as they are known unread."""
        count, latest = plan.samples.count, len(self._spans)
        if not self._may_hold_some(plan, np.flatnonzero(np.isin(names, self.names))):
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
        rows = new.are_telling & np.isin(new.contents ^ new.names, self._contents ^ self.names)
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
        return any(np.isin(self._contents, each.contents).any() for each in found)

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
        is_repeat = new.are_telling & np.isin(new.contents, self._contents)
        # Small samples count only in runs, and not if they may be the same readings taken again.
        if all(stop - start != len(is_left) for start, stop in self._spans):
            is_repeat[:-2] |= np.isin(_runs_of_three(new.contents), _runs_of_three(self._contents))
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
