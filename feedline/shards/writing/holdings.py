"""What a set holds, by the sizes and checksums of its members, and which new samples it has."""

import functools
from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple

import numpy as np

from feedline.core.batch import ORIGIN, Array, Indices, Keys
from feedline.core.relatives import is_among
from feedline.core.runs import locate_in_runs
from feedline.core.runtime.locks import cached_property
from feedline.core.terminal import progress
from feedline.kernels.origins import LOT_COLUMN
from feedline.kernels.random import row_keys
from feedline.shards.format.index import Index
from feedline.shards.format.sidecar import member_keys
from feedline.shards.reading.files import IgnoringDamage, OwnFiles
from feedline.shards.writing.comparing import are_close
from feedline.shards.writing.growing import refused_append
from feedline.shards.writing.planning import Chunk, Plan
from feedline.shards.writing.shard_writer import pack
from feedline.storage.cache.disk_cache import DiskCache, read_bundle, write_bundle
from feedline.storage.folder import Folder

#: Samples with fewer bytes of values, such as two days' readings, may well be equal by chance.
_TELLING_BYTES = 64
#: And so may fewer samples than this.
_TELLING_ROWS = 8
_PROBED_ROWS = 16
_NPY_HEADER_BYTES = 128
_REMEDY = (
    "Append only the new ones, with subset() or where(), or replace the set with overwrite=True. "
    "To keep both, write a set of its own and use fl.concat()."
)


class Held(NamedTuple):
    rows: Array
    #: The version that has them all.
    version: int
    #: Whether they are just what that version added.
    are_its_own: bool = False
    #: If they begin with the samples of an earlier write, the first of those in the set.
    start: int | None = None


class Stored(NamedTuple):
    """An entry for each sample of a set."""

    contents: Keys
    #: The key of its largest member, which is its file if it has one.
    largest: Keys
    names: Keys
    lots: Array


class _New(NamedTuple):
    contents: Keys
    names: Keys
    are_telling: Array


class Holdings:
    def __init__(self, folder: Folder, index: Index) -> None:
        self._folder, self._index = folder, index
        self._files = OwnFiles(folder, index, None, DiskCache("shards"))
        #: The shards whose samples are not known.
        self.damaged: set[int] = set()
        self.stored = self._stored_at(index)
        #: The samples that each version has added.
        self.spans = [slice(*index.starts[[each.start, each.stop]]) for each in index.writes]

    def _stored_at(self, index: Index) -> Stored:
        """The disk cache keeps it for the next append, which then reads only what is new."""
        earlier, cache = index.at(max(index.version - 1, 1)), DiskCache("indexes")
        key, before = (f"holdings {each.checksum}" for each in (index, earlier))

        def make(entry: BinaryIO) -> None:
            parts = [self._stored_at(earlier)] if before != key and cache.touch(before) else []
            numbers = range(len(earlier.shards) if parts else 0, len(index.shards))
            parts += self._files.for_each_shard("Reading checksums", self._stored_in, numbers)
            write_bundle(entry, **Stored(*map(np.concatenate, zip(*parts, strict=True)))._asdict())

        stored = Stored(**read_bundle(cache.get(key, make)))
        for spent in [key] if self.damaged else {before} - {key}:
            cache.discard(spent)
        return stored

    def _stored_in(self, number: int) -> Stored:
        unknown, sidecar = np.zeros(self._index.shards[number].nsamples, np.uint64), None
        with IgnoringDamage():
            sidecar = self._files.sidecar(number)
        if sidecar is None:
            self.damaged.add(number)
            return Stored(unknown, unknown, unknown, unknown.astype(np.uint32))
        names, lots = (sidecar.columns.get(name, unknown) for name in (ORIGIN, LOT_COLUMN))
        members = member_keys(sidecar.members)
        return Stored(_contents(members), members.max(axis=1), names.copy(), lots.astype(np.uint32))

    def among(self, plan: Plan, names: Keys, threads: int) -> Held:
        """``names`` are the origins of the plan's samples, as far as they are known unread."""
        count, latest = plan.samples.count, len(self.spans)
        if not self._may_hold_some(plan, np.flatnonzero(is_among(names, self.stored.names))):
            return Held(np.zeros(count, bool), latest)
        with progress("Looking for new samples", count) as advance:
            parts = []
            for number in range(plan.shard_count):
                parts.append(self._summary(plan, plan.chunks(number, threads)))
                advance(len(plan.span(number)))
        new = _New(*map(np.concatenate, zip(*parts, strict=True)))
        for version, span in enumerate(self.spans, 1):
            if np.array_equal(new.contents, self.stored.contents[span]):
                return Held(np.ones(count, bool), version, are_its_own=True)
        done, first = self._earlier_writes_in(new.contents)
        rows = self._of_same_origin(new)
        rows[:done] = True
        self._refuse_unnamed_repeats(new, ~rows)
        return Held(rows, latest, start=first)

    def _may_hold_some(self, plan: Plan, related: Indices) -> bool:
        """By a few samples, so that an ordinary append makes the others only once."""
        count = plan.samples.count
        first = np.arange(
            min(plan.first_chunk if plan.needs_fixed_chunks else _TELLING_ROWS, count)
        )
        looks = (first, _spread(np.arange(count)), _spread(related))
        found = (self._summary(plan, plan.chunks_at(each)) for each in looks if len(each))
        return any(is_among(each.contents, self.stored.contents).any() for each in found)

    def _summary(self, plan: Plan, chunks: Iterable[Chunk]) -> _New:
        parts = []
        for origins, fields, keys in chunks:
            packed = pack(fields, keys, plan.key_digits)
            records, names = packed.records, origins[ORIGIN]
            contents = _contents(member_keys(records))
            if not plan.samples.row_wise:
                for row, match in enumerate(self._likeliest(names, keys - plan.first_key).tolist()):
                    is_open = match >= 0 and contents[row] != self.stored.contents[match]
                    if is_open and self._is_close(packed.data, records[row], match):
                        contents[row] = self.stored.contents[match]
            headers = _NPY_HEADER_BYTES * sum("npy" in f.field.codecs for f in fields.values())
            parts.append((contents, names, records["size"].sum(axis=1) >= headers + _TELLING_BYTES))
        return _New(*map(np.concatenate, zip(*parts, strict=True)))

    @cached_property
    def _by_name(self) -> Indices:
        return np.argsort(self.stored.names)

    def _likeliest(self, names: Keys, positions: Indices) -> Indices:
        """For each new sample a stored one of its origin, or else of its position, or else -1."""
        order = self._by_name
        found = order[np.searchsorted(self.stored.names, names, sorter=order) % len(order)]
        by_position = np.where(positions < len(order), positions, -1)
        return np.where(self.stored.names[found] == names, found, by_position)

    def _is_close(self, data: Array, records: Array, match: int) -> bool:
        number, row = locate_in_runs(self._index.starts, match)
        if number in self.damaged:
            return False
        read = functools.partial(self._folder.read, self._index.shards[number].url)
        theirs = self._sidecar_members(int(number))[row]
        differing = np.flatnonzero(member_keys(records) != member_keys(theirs))
        return all(are_close(data, records[n], read, theirs[n], None) for n in differing)

    @cached_property
    def _sidecar_members(self) -> Callable[[int], Array]:
        return functools.lru_cache(64)(lambda number: self._files.sidecar(number).members)

    def _earlier_writes_in(self, contents: Keys) -> tuple[int, int | None]:
        """How many of the first samples are whole writes, as in a list that has grown since."""
        done = 0
        first: int | None = None
        for span in self.spans:
            own = contents[done : done + span.stop - span.start]
            is_same = np.array_equal(own, self.stored.contents[span])
            if is_same and (done or len(np.unique(own)) >= _TELLING_ROWS):
                done, first = done + len(own), first if done else int(span.start)
        return done, first

    def _of_same_origin(self, new: _New) -> Array:
        """Those that the set has with the same bytes, if these are its data again."""
        ours, theirs = new.contents ^ new.names, self.stored.contents ^ self.stored.names
        is_same, nothing = is_among(ours, theirs), np.zeros(len(ours), bool)
        # Each day's files may have the same names, and a few of them the same content.
        if 4 * is_same.sum() < is_among(new.names, self.stored.names).sum():
            return nothing
        is_changed = ~is_same & is_among(new.names, self.stored.names[~is_among(theirs, ours)])
        if not is_changed.any():
            return is_same
        if not new.are_telling[is_same].any():
            return nothing
        raise refused_append(
            f"it has {is_same.sum():,} of these samples already, and {is_changed.sum():,} more "
            f"with other values, such as sample {is_changed.argmax():,}. An append replaces "
            "nothing",
            _REMEDY,
        )

    def _refuse_unnamed_repeats(self, new: _New, is_left: Array) -> None:
        _, firsts, counts = np.unique(new.contents, return_index=True, return_counts=True)
        counts_here = np.zeros_like(is_left)
        counts_here[firsts[counts == 1]] = True
        counts_here &= is_left
        # Small samples may be the same readings, taken again.
        if any(span.stop - span.start == len(is_left) for span in self.spans):
            counts_here &= new.are_telling
        is_repeat = counts_here & is_among(new.contents, self.stored.contents)
        runs = _run_keys(np.where(is_repeat, new.contents, np.uint64(1)))
        is_run = is_among(runs, _run_keys(self.stored.contents))
        telling = np.count_nonzero(is_repeat & new.are_telling)
        are_most = 2 * telling > min(is_left.sum(), len(self.stored.contents))
        if is_run.any() or (telling >= _TELLING_ROWS and are_most):
            rows = np.flatnonzero(is_repeat)
            raise refused_append(
                f"it already has samples equal to {len(rows):,} of these, from sample {rows[0]:,} "
                f"to {rows[-1]:,}, and their origins do not say whether they are the same ones",
                _REMEDY,
            )


def _spread(positions: Indices) -> Indices:
    count = min(len(positions), _PROBED_ROWS)
    return positions[np.linspace(0, len(positions) - 1, count).astype(np.int64)]


def _contents(members: Array) -> Keys:
    contents = np.zeros(len(members), np.uint64)
    for column in members.T:
        contents = row_keys(0, contents ^ column)
    return contents


def _run_keys(keys: Keys) -> Keys:
    """One for each run of a telling length."""
    if len(keys) < _TELLING_ROWS:
        return keys[:0]
    return _contents(np.lib.stride_tricks.sliding_window_view(keys, _TELLING_ROWS))
