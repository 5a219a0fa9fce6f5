"""Reading batches from a shard set by index."""

import ctypes
import functools
import math
import time
from collections.abc import Container, Sequence
from typing import Any, Protocol

import numpy as np

from feedline.core.batch import Array, Batch, Column, Indices, join, stack
from feedline.core.errors import RowError, ShardError, StoreError, in_rows
from feedline.core.runs import locate_in_runs
from feedline.core.runtime import buffers
from feedline.shards.format import npy
from feedline.shards.format.schema import StoredField
from feedline.shards.reading import gather
from feedline.shards.reading.field_copies import FieldCopies
from feedline.shards.reading.files import ShardFiles, overwritten
from feedline.shards.reading.mapped import (
    MOST_OPEN_SHARDS,
    MappedShards,
    OpenShards,
    UnopenableError,
)
from feedline.shards.reading.parcels import Parcel
from feedline.shards.reading.ranges import RangeReader
from feedline.storage.cache import page_cache
from feedline.storage.members import Members, members_at

_ABSENT = -1
_LEFT_TO_CODEC = gather.CHECK_ONLY, (0,), np.uint8
# A probe of one shard takes under a hundredth of this.
_SECONDS_A_PROBE, _ALWAYS_PROBED_ROWS = 5e-4, 64
_SHARE_FOR_WATCHING = 0.01


class MemberDecoder(Protocol):
    """Turns the bytes of members into values. This layer knows no codecs."""

    def is_plain(self, field: StoredField) -> bool:
        """Whether its ``npy`` or ``cls`` members mean what the format says, and need no codec."""

    def column(
        self, name: str, field: StoredField, extension: str, members: Members, encoded: bool
    ) -> Column:
        """Raises RowError for a member that cannot be decoded."""


class ShardReader:
    """Safe to call from several threads. Shards open when first read."""

    def __init__(self, files: ShardFiles, decoder: MemberDecoder, verify: bool, fetch: str) -> None:
        self.files, self.fetch = files, fetch
        self.ranges = RangeReader(files, fetch) if files.is_remote else None
        self._copies = self.ranges and FieldCopies(files, self.ranges)
        #: Set while reads are spread over more tars than memory holds.
        self.is_scattered = False
        self._schema = files.index.schema
        self._decoder = decoder
        self._verify = verify
        self._places = {name: place for place, name in enumerate(self._schema)}
        self._layouts = {
            name: _layout(field) if decoder.is_plain(field) else _LEFT_TO_CODEC
            for name, field in self._schema.items()
        }
        self._starts = files.index.starts
        self._open = OpenShards(files)
        self._next_probe = self._next_watch = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardReader, (self.files, self._decoder, self._verify, self.fetch)

    def read(self, indices: Indices, names: Sequence[str], encoded: Container[str] = ()) -> Batch:
        """Some fields of some samples. Those in ``encoded`` need not be decoded."""
        rows = len(indices)
        if min(rows, len(self._starts) - 1) > MOST_OPEN_SHARDS:
            return self._read_in_halves(indices, names, encoded)

        batch: Batch = {}
        jobs = np.zeros((len(names), 4), np.int64)
        for job, name in enumerate(names):
            action, shape, dtype = self._layouts[name]
            batch[name] = out = buffers.empty((rows, *shape), dtype)
            jobs[job] = self._places[name], action, out.ctypes.data, out.nbytes // max(rows, 1)
        members, mapped = self._gather(indices, names, jobs)

        for job, name in enumerate(names):
            action = self._layouts[name][0]
            if action == gather.PARSE_DECIMAL:
                batch[name] = batch[name].astype(self._schema[name].dtype, copy=False)
            elif action == gather.CHECK_ONLY:
                batch[name] = self._decode(name, indices, members[:, job], mapped, name in encoded)
        return batch

    def files_of(self, indices: Indices, name: str) -> list[bytes]:
        """The members of one field as they are stored, and empty where a sample has none."""
        members, _kept_mapped = self._gather(indices, [name], self._checking([name]))
        places = members[:, 0, [gather.ADDRESS, gather.SIZE]].tolist()
        return [ctypes.string_at(address, size) for address, size in places]

    def _checking(self, names: Sequence[str]) -> Array:
        return np.array([[self._places[name], gather.CHECK_ONLY, 0, 0] for name in names])

    def _bytes_of(self, indices: Indices, name: str) -> Array:
        """The members of one field end to end, fetched without the rest of their tars."""
        assert self.ranges
        parcel = self.ranges.now(indices, [self._places[name]], may_download_tar=False)
        members, _kept = self._gather_with(parcel, indices, [name], self._checking([name]))
        return members_at(members[:, 0, gather.ADDRESS], members[:, 0, gather.SIZE], list).joined()

    def _gather(
        self, indices: Indices, names: Sequence[str], jobs: Array
    ) -> tuple[Array, MappedShards]:
        if not (self.ranges and self._copies and len(indices)):
            return self._gather_mapped(indices, names, jobs)
        self._check_bounds(indices)
        places, parcel = jobs[:, gather.PLACE].tolist(), None
        if len(names) == 1 and not (parcel := self.ranges.held(indices, places)):
            parcel = self._copies.parcel(indices, names[0], self._bytes_of)
        parcel = parcel or self.ranges.now(indices, places, may_download_tar=True)
        return self._gather_with(parcel, indices, names, jobs)

    def _gather_with(
        self, parcel: Parcel | None, indices: Indices, names: Sequence[str], jobs: Array
    ) -> tuple[Array, MappedShards]:
        """From a parcel, and the other samples from their tars. What was fetched is checked."""
        if not (parcel and self.ranges):
            return self._gather_mapped(indices, names, jobs)
        members = np.empty((len(indices), len(names), 4), np.int64)
        is_here, rows = parcel.find(indices)
        members[is_here], mapped = parcel.members[rows], MappedShards(len(self._starts) - 1)
        if len(others := np.flatnonzero(~is_here)):
            with in_rows(others):
                members[others], mapped = self._gather_mapped(
                    indices[others], names, self._checking(names)
                )
        mapped.pieces += parcel.owners.ravel().tolist()
        numbers, firsts = np.unique(self._shards_of(parcel.indices), return_index=True)
        schemas = parcel.schemas[firsts]
        mapped.first_alike[numbers] = [*map(self._open.first_alike, numbers.tolist(), schemas)]

        refetched = set()
        while (outcome := gather.gather_located(members, jobs, verify=True)) != gather.DONE:
            row, job = divmod(outcome, len(names))
            index, member = int(indices[row]), members[row, job]
            try:
                if outcome in refetched:
                    raise ShardError
                data = self.ranges.again(index, int(jobs[job, gather.PLACE]), member)
            except StoreError as error:
                raise RowError(row) from error
            except ShardError:
                raise RowError(row) from self._damaged(names[job], index)
            refetched.add(outcome)
            mapped.pieces.append(data)
            member[gather.ADDRESS] = data.ctypes.data
        return members, mapped

    def _damaged(self, name: str, index: int) -> ShardError:
        return ShardError(
            f"field {name!r} of {self.name_sample(index)} is damaged: its checksum does not match. "
            + self.files.repair
        )

    def _gather_mapped(
        self, indices: Indices, names: Sequence[str], jobs: Array
    ) -> tuple[Array, MappedShards]:
        members = buffers.empty((len(indices), len(names), 4), np.int64)
        if (began := time.perf_counter()) >= self._next_watch:
            self.files.check_unchanged()
            self._next_watch = began + (time.perf_counter() - began) / _SHARE_FOR_WATCHING
        mapped, refetched = self._open.current, set()
        while (outcome := self._run_kernels(indices, mapped, jobs, members)) != gather.DONE:
            if outcome == gather.NOT_OPEN:
                mapped = self._opened_for(indices)
                continue
            has_changed = outcome <= gather.CHANGED
            row, job = (gather.CHANGED - outcome, 0) if has_changed else divmod(outcome, len(names))
            number = int(self._shards_of(indices[row]))
            # The fault may lie in our copy alone.
            if number in refetched or not self.files.cache_key(number):
                if has_changed:
                    raise RowError(row) from overwritten(self.files.show(number))
                if self.files.is_remote:
                    self.files.check_not_replaced(number)
                raise RowError(row) from self._damaged(names[job], int(indices[row]))
            refetched.add(number)
            self.files.discard_copies(number)
            self._open.forget(number)
            mapped = self._open.current
        return members, mapped

    def _run_kernels(
        self, indices: Indices, mapped: MappedShards, jobs: Array, members: Array
    ) -> int:
        where = indices, self._starts, mapped.addresses, self._probe(len(indices))
        read = *where, len(self._places), jobs, members, self._verify
        if not self.is_scattered:
            return gather.locate_and_gather(*read, gather.LOCATE | gather.GATHER)
        if (outcome := gather.locate_and_gather(*read, gather.LOCATE)) != gather.DONE:
            return outcome
        page_cache.ask_for(*members.reshape(-1, 4).T[[gather.ADDRESS, gather.SIZE]])
        return gather.locate_and_gather(*read, gather.GATHER)

    def _probe(self, rows: int) -> Array:
        """What the kernel calls to see that no mapped file was truncated, which would be a SIGBUS.

        Long reads in quick succession go without. A truncation would most likely come during one
        of them, where no probe could catch it.
        """
        now = time.perf_counter()
        if rows > _ALWAYS_PROBED_ROWS and now < self._next_probe:
            return gather.NO_PROBE
        self._next_probe = now + _SECONDS_A_PROBE * min(len(self._starts), rows, gather.MOST_PROBED)
        return gather.new_probe()

    def _check_bounds(self, indices: Indices) -> None:
        if indices.min() < 0 or indices.max() >= self._starts[-1]:
            raise IndexError(f"this shard set has samples 0 to {self._starts[-1] - 1}")

    def _opened_for(self, indices: Indices) -> MappedShards:
        self._check_bounds(indices)
        numbers = self._shards_of(indices)
        try:
            return self._open.including(np.unique(numbers).tolist())
        except UnopenableError as error:
            raise RowError(int((numbers == error.number).argmax())) from error

    def stored_column(self, name: str) -> Array | None:
        """A column of the whole set from the sidecars, if they all hold it."""
        if (first := self.files.column(0, name)) is None:
            return None
        column = np.empty((self._starts[-1], *first.shape[1:]), first.dtype)

        def fill(number: int) -> bool:
            part = self.files.column(number, name) if number else first
            if fits := part is not None and part.shape[1:] == first.shape[1:]:
                column[self._starts[number] : self._starts[number + 1]] = part
            return fits

        filled = self.files.for_each_shard(f"Reading the column {name!r}", fill)
        return column if all(filled) else None

    def is_resident(self, number: int) -> bool:
        """Whether a local tar is in memory. One that cannot open has nothing to wait for."""
        try:
            shard = self._open.current.shards.get(number)
            return page_cache.is_resident(shard.tar if shard else self.files.tar(number))
        except ShardError:
            return True

    def name_sample(self, index: int) -> str:
        return self.files.name_sample(*map(int, locate_in_runs(self._starts, index)))

    def keys(self, indices: Indices) -> list[str]:
        numbers, rows = locate_in_runs(self._starts, indices)
        return list(map(self.files.key, numbers.tolist(), rows.tolist()))

    def _shards_of(self, indices: Any) -> Any:
        return locate_in_runs(self._starts, indices)[0]

    def _read_in_halves(
        self, indices: Indices, names: Sequence[str], encoded: Container[str]
    ) -> Batch:
        middle = len(indices) // 2
        first = self.read(indices[:middle], names, encoded)
        with in_rows(range(middle, len(indices))):
            second = self.read(indices[middle:], names, encoded)
        return {name: join([first[name], second[name]], name) for name in names}

    def _decode(
        self, name: str, indices: Indices, members: Array, mapped: MappedShards, encoded: bool
    ) -> Column:
        """Members go to the decoder together, as far as they have one codec and one schema."""
        addresses, sizes, codecs = members.T[[gather.ADDRESS, gather.SIZE, gather.CODEC]]
        numbers = self._shards_of(indices)
        kinds = mapped.first_alike[numbers] << 32 | codecs
        # An optional field of a foreign shard.
        is_nowhere = (addresses == mapped.addresses[numbers, gather.TAR]) | (addresses == 0)
        kinds[is_nowhere & (sizes == 0)] = _ABSENT
        every = members_at(addresses, sizes, functools.partial(mapped.owners, numbers))

        values: list[Any] = [None] * len(indices)
        groups: dict[tuple[StoredField, str], list[int]] = {}
        for kind in (kinds[:1] if (kinds == kinds[:1]).all() else np.unique(kinds)).tolist():
            if kind != _ABSENT:
                field = self._open.schemas[kind >> 32][name]
                groups.setdefault((field, field.codecs[kind & 0xFFFFFFFF]), []).append(kind)
        for (field, extension), alike in groups.items():
            rows = np.flatnonzero(kinds == alike[0] if len(alike) == 1 else np.isin(kinds, alike))
            with in_rows(rows):
                column = self._decoder.column(name, field, extension, every[rows], encoded)
            if len(rows) == len(indices):
                return column
            for row, value in zip(rows.tolist(), column, strict=True):
                values[row] = value
        return stack(values)


def _layout(field: StoredField) -> tuple[int, tuple[int, ...], Any]:
    """What the kernel does with a field, and the shape and dtype of one row of its output."""
    shape = field.fixed_shape
    if shape is not None and field.codecs == ("npy",):
        return gather.COPY_TAIL, shape, np.dtype(field.dtype)
    if shape == () and field.codecs == ("cls",):
        return gather.PARSE_DECIMAL, (), np.int64
    return _LEFT_TO_CODEC


def stored_lengths(files: ShardFiles, name: str) -> Indices | None:
    """Along the first axis. None unless the field is plain ``npy`` with no other axis varying."""
    field, starts = files.index.schema[name], files.index.starts
    if files.is_foreign or not field.shape:
        return None
    if field.shape[0] is not None:
        return np.full(starts[-1], field.shape[0])
    inner = tuple(side for side in field.shape[1:] if side)
    if field.codecs != ("npy",) or field.dtype is None or (None, *inner) != field.shape:
        return None
    dtype = np.dtype(field.dtype)
    # NumPy leaves room in a header for the first side to grow, so all are equally long.
    header_bytes = len(npy.header(dtype, (0, *inner)))
    item_bytes = dtype.itemsize * math.prod(inner)
    place, lengths = list(files.index.schema).index(name), np.empty(starts[-1], np.int64)

    def fill(number: int) -> None:
        sizes = files.sidecar(number).members["size"][:, place]
        lengths[starts[number] : starts[number + 1]] = (sizes - header_bytes) // item_bytes

    files.for_each_shard(f"Reading the lengths of {name!r}", fill)
    return lengths
