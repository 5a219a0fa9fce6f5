"""Fetching samples of remote tars by byte range, unless their whole tars cost less."""

import collections
import contextlib
import functools
import time
import weakref
from collections.abc import Iterator

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.errors import RowError, ShardError, StoreError
from feedline.core.runs import locate_in_runs
from feedline.core.runtime.locks import Lock
from feedline.shards.format.sidecar import BLOCK, MEMBER, Sidecar
from feedline.shards.reading.files import ShardFiles
from feedline.shards.reading.gather import ADDRESS, CHECKSUM, SIZE
from feedline.shards.reading.mapped import MOST_OPEN_SHARDS
from feedline.shards.reading.parcels import Parcel
from feedline.storage.blocks import WORTHWHILE_SHARE
from feedline.storage.remote.in_flight import Job, run_together
from feedline.storage.remote.stores import RangeIgnoredError

# Members of one sample, or of neighbours, are merged over this much: headers and a small member.
_LONGEST_GAP = 4096
# A long run is cut at the multiples of this, so that its pieces come side by side.
_PIECE_BYTES = 4 * 2**20
# A tar is downloaded once reads that nobody announced have fetched so much of it.
_RANGED_SHARE, _LEAST_RANGED_BYTES = 1 / 16, 2**20
_SHORTEST_RUN = 8
# A failed read is made again without its bad sample, and some fields are read twice.
_KEPT_PARCELS, _KEPT_BYTES = 32, 64 * 2**20
#: Each sample of a missing tar would ask for it, and its substitutes too.
_FAULT_SECONDS = 30
_NOTHING = np.zeros(1, np.uint8)


class RangeReader:
    """Safe to call from several threads."""

    def __init__(self, files: ShardFiles, fetch: str) -> None:
        self._files, self._fetch = files, fetch
        self._fits = files.index.tar_bytes <= files.cache.capacity
        self._sidecars: dict[int, Sidecar] = {}
        self._held: weakref.WeakSet[Parcel] = weakref.WeakSet()
        self._latest: collections.deque[tuple[Parcel, int]] = collections.deque()
        self._ranged_bytes: collections.Counter[int] = collections.Counter()
        #: What is wrong with some tars, and until when that is believed.
        self._faults: dict[int, tuple[str, float]] = {}
        self._lock = Lock()

    def serves(self, number: int) -> bool:
        return self._fetch != "shards" and self._files.takes_ranges(number)

    def hold(self, parcel: Parcel) -> None:
        """Reads take their samples from it, for as long as someone else keeps it."""
        with self._lock:
            self._held.add(parcel)

    def ahead(self, indices: Indices, places: list[int]) -> Parcel | None:
        """Without the samples whose tars are at hand, or faulty: the read will say how."""
        parts, missing = self._from_held(np.unique(indices), places)
        parts += self._fetched(missing, places, {}, is_urgent=False, may_download_tar=False)
        return Parcel.joined(parts) if parts else None

    def held(self, indices: Indices, places: list[int]) -> Parcel | None:
        """None unless all of these samples have been fetched."""
        parts, missing = self._from_held(np.unique(indices), places)
        return None if len(missing) else Parcel.joined(parts)

    def now(self, indices: Indices, places: list[int], may_download_tar: bool) -> Parcel | None:
        """Without the samples that are to be read from their whole tars."""
        parts, missing = self._from_held(np.unique(indices), places)
        faults: dict[int, ShardError] = {}
        fetched = self._fetched(
            missing, places, faults, is_urgent=True, may_download_tar=may_download_tar
        )
        for parcel in fetched:
            self._keep(parcel)
        if faults:
            numbers = locate_in_runs(self._files.index.starts, indices)[0]
            row = int(np.isin(numbers, [*faults]).argmax())
            raise RowError(row) from faults[int(numbers[row])]
        return Parcel.joined(parts + fetched) if parts or fetched else None

    def again(self, index: int, place: int, member: Array) -> Array:
        """The bytes of a member whose first copy was wrong. These are checked."""
        number, row = map(int, locate_in_runs(self._files.index.starts, index))
        start = int(self.sidecar(number).members["block"][row, place]) * BLOCK
        folder, name = self._files.remote_file(number)
        with self._blaming(number):
            data = folder.read_range(name, start, int(member[SIZE]), int(member[CHECKSUM]))
        return np.frombuffer(data, np.uint8)

    def sidecar(self, number: int) -> Sidecar:
        if (sidecar := self._sidecars.get(number)) is None:
            if len(self._sidecars) >= MOST_OPEN_SHARDS:
                self._sidecars = {}
            sidecar = self._sidecars[number] = self._files.sidecar(number)
        return sidecar

    def _keep(self, parcel: Parcel) -> None:
        with self._lock:
            self._held.add(parcel)
            (latest := self._latest).append((parcel, int(parcel.members[..., SIZE].sum())))
            while len(latest) > 1 and (
                len(latest) > _KEPT_PARCELS or sum(size for _, size in latest) > _KEPT_BYTES
            ):
                latest.popleft()

    def _from_held(self, indices: Indices, places: list[int]) -> tuple[list[Parcel], Indices]:
        with self._lock:
            held = [each for each in self._held if {*places} <= {*each.places}]
        parts = []
        for parcel in held:
            if not len(indices):
                break
            is_here, rows = parcel.find(indices)
            if len(rows):
                parts.append(parcel.only(rows, places))
                indices = indices[~is_here]
        return parts, indices

    def _fetched(
        self,
        indices: Indices,
        places: list[int],
        faults: dict[int, ShardError],
        is_urgent: bool,
        may_download_tar: bool,
    ) -> list[Parcel]:
        """One parcel or none. A failure of the store is raised, and that of a shard is noted."""
        files = self._files
        numbers, rows = locate_in_runs(files.index.starts, indices)
        shards, firsts = (each.tolist() for each in np.unique(numbers, return_index=True))
        spans = dict(zip(shards, map(slice, firsts, [*firsts[1:], None]), strict=False))
        wanted = [number for number in shards if not files.is_at_hand(number)]
        if not (wanted and places) or self._fetch == "shards":
            return []
        for number in filter(self._faults.__contains__, wanted):
            text, until = self._faults[number]
            faults |= {number: ShardError(text)} if time.monotonic() < until else {}
        wanted = [number for number in wanted if number not in faults]
        is_ranged, schemas = np.zeros(len(indices), bool), np.empty(len(indices), object)
        records = np.zeros((len(indices), len(files.index.schema)), MEMBER)
        for number, sidecar in self._sidecars_of(wanted, faults, is_urgent).items():
            own = spans[number]
            records[own], schemas[own] = sidecar.members[rows[own]], sidecar.schema
            is_ranged[own] = not (
                may_download_tar
                and self._is_worth_downloading(number, rows[own], records[own][:, places])
            )
        if not is_ranged.any():
            return []
        numbers, records = numbers[is_ranged], records[is_ranged][:, places]
        parcel = Parcel.of_records(indices[is_ranged], places, records)
        parcel.schemas[:] = schemas[is_ranged]
        has_come = self._fill(parcel, numbers, records, faults, is_urgent)
        return [parcel.only(has_come)] if has_come.any() else []

    def _sidecars_of(
        self, numbers: list[int], faults: dict[int, ShardError], is_urgent: bool
    ) -> dict[int, Sidecar]:
        """Of those that can be read by range."""
        found = {n: each for n in numbers if (each := self._sidecars.get(n))}

        def load(number: int) -> None:
            with self._noting(number, faults):
                if self._files.is_indexed(number):
                    found[number] = self.sidecar(number)

        weight = self._files.request_weight
        new = [Job(functools.partial(load, n), weight) for n in numbers if n not in found]
        run_together(new, is_urgent)
        served: dict[int, Sidecar] = {}
        for number, sidecar in list(found.items()):
            with self._noting(number, faults):
                served |= {number: sidecar} if self.serves(number) else {}
        return served

    def _is_worth_downloading(self, number: int, rows: Indices, records: Array) -> bool:
        """Whether a tar looks set to be used, and would stay in the cache until then."""
        is_run = _SHORTEST_RUN <= len(rows) > WORTHWHILE_SHARE * (rows[-1] - rows[0])
        if self._fetch != "auto" or not (self._fits or is_run):
            return False
        size = self._files.index.shards[number].filesize
        self._ranged_bytes[number] += int(records["size"].sum()) + BLOCK * records.size
        least = 0 if is_run else min(WORTHWHILE_SHARE * size, _LEAST_RANGED_BYTES)
        enough = max(_RANGED_SHARE * size, least)
        if is_enough := self._ranged_bytes[number] >= enough:
            self._ranged_bytes[number] = 0
        return is_enough

    def _fill(
        self,
        parcel: Parcel,
        numbers: Indices,
        records: Array,
        faults: dict[int, ShardError],
        is_urgent: bool,
    ) -> Array:
        """Fetch its members. Gives whether each sample has come."""
        parcel.put(_NOTHING, np.zeros(records.shape, np.int64), records["block"] > 0)
        rows, columns = np.nonzero(records["size"])
        if not len(rows):
            return np.ones(len(parcel), bool)
        starts = records["block"][rows, columns].astype(np.int64) * BLOCK
        order = np.lexsort((starts, numbers[rows]))
        rows, columns, starts = rows[order], columns[order], starts[order]
        stops = starts + records["size"][rows, columns]
        is_first = _range_starts(numbers[rows], parcel.indices[rows], starts, stops)
        firsts, ranges = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        begins = starts[firsts]
        sizes = np.maximum.reduceat(stops, firsts) - begins

        buffers = self._download(numbers[rows[firsts]], begins, sizes, faults, is_urgent)
        bases = np.array([0 if each is None else each.ctypes.data for each in buffers], np.int64)
        parcel.members[rows, columns, ADDRESS] = (bases - begins)[ranges] + starts
        parcel.owners[rows, columns] = buffers[ranges]
        has_come = np.ones(len(parcel), bool)
        has_come[rows[bases[ranges] == 0]] = False
        return has_come

    def _download(
        self,
        numbers: Indices,
        starts: Array,
        sizes: Array,
        faults: dict[int, ShardError],
        is_urgent: bool,
    ) -> Array:
        """An array of bytes for each range, or None."""
        buffers, jobs, weight = np.empty(len(numbers), object), [], self._files.request_weight

        def get(number: int, own: slice) -> None:
            folder, name = self._files.remote_file(number)
            with self._noting(number, faults), self._blaming(number):
                found = folder.read_ranges(name, starts[own].tolist(), sizes[own].tolist())
                for at, data in enumerate(found, own.start):
                    buffers[at] = np.frombuffer(data, np.uint8)

        shards, firsts = (each.tolist() for each in np.unique(numbers, return_index=True))
        for number, first, stop in zip(shards, firsts, [*firsts[1:], len(numbers)], strict=True):
            folder, name = self._files.remote_file(number)
            most = folder.ranges_at_once(name) if stop - first > 1 else 1
            for at in range(first, stop, most):
                own = slice(at, min(at + most, stop))
                jobs.append(Job(functools.partial(get, number, own), weight * (own.stop - at)))
        run_together(jobs, is_urgent)
        return buffers

    @contextlib.contextmanager
    def _blaming(self, number: int) -> Iterator[None]:
        """A tar that has been replaced is not damaged, and none of its samples is to be skipped."""
        try:
            yield
        except StoreError:
            raise
        except (ShardError, OSError) as error:
            if isinstance(error, ShardError):
                self._files.check_not_replaced(number)
            with self._files.reading(self._files.show(number)):
                raise error from None

    @contextlib.contextmanager
    def _noting(self, number: int, faults: dict[int, ShardError]) -> Iterator[None]:
        try:
            yield
        except RangeIgnoredError:
            pass  # Its samples are left to their whole tar.
        except StoreError:
            raise
        except ShardError as error:
            faults[number] = error
            if isinstance(error.__context__, FileNotFoundError):
                self._faults[number] = str(error), time.monotonic() + _FAULT_SECONDS


def _range_starts(numbers: Indices, indices: Indices, starts: Array, stops: Array) -> Array:
    """Of members in the order of their tars, which begin a request."""
    is_apart = (np.diff(numbers) != 0) | (np.abs(np.diff(indices)) > 1)
    is_apart |= starts[1:] - stops[:-1] > _LONGEST_GAP
    is_apart |= (np.diff(starts // _PIECE_BYTES) != 0) & (np.diff(indices) != 0)
    return np.concatenate([[True], is_apart])
