"""Reading batches from a shard set by index."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.contract.protocols import CodecFinder
from feedline.core import buffers
from feedline.core.batch import Array, Batch, Column, Indices, join, stack
from feedline.core.errors import RowError, ShardError, UsageError
from feedline.core.parallel import for_each
from feedline.core.runs import locate_in_runs
from feedline.shards.decoding import as_file, decode_member
from feedline.shards.format.schema import Field
from feedline.shards.reading import gather
from feedline.shards.reading.files import ShardFiles
from feedline.shards.reading.mapped import (
    MOST_OPEN_SHARDS,
    MappedShards,
    OpenShards,
    UnopenableError,
)
from feedline.storage import residency

_REMOTE_THREADS = 8


class ShardReader:
    """Safe to call from several threads. Shards open when first read."""

    def __init__(self, files: ShardFiles, find_codec: CodecFinder, verify: bool) -> None:
        self.files = files
        #: Set while reads are spread over more tars than memory holds.
        self.is_scattered = False
        self._schema = files.index.schema
        self._find_codec = find_codec
        self._verify = verify
        self._places = {name: place for place, name in enumerate(self._schema)}
        self._layouts = {name: _layout(field) for name, field in self._schema.items()}
        self._starts = files.index.starts
        self._open = OpenShards(files)

    def __reduce__(self) -> tuple[Any, ...]:
        # A finder carries the codecs that it has made, to where they may not be registered.
        for extension in {each for field in self._schema.values() for each in field.codecs}:
            with contextlib.suppress(UsageError):
                self._find_codec(extension)
        return ShardReader, (self.files, self._find_codec, self._verify)

    def read(self, indices: Indices, names: Sequence[str], keep_files: bool = False) -> Batch:
        """Some fields of some samples. With ``keep_files``, pictures stay ``Encoded``."""
        rows = len(indices)
        if min(rows, len(self._starts) - 1) > MOST_OPEN_SHARDS:
            return self._read_in_halves(indices, names, keep_files)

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
                batch[name] = self._decode(name, indices, members[:, job], mapped, keep_files)
        return batch

    def _gather(
        self, indices: Indices, names: Sequence[str], jobs: Array
    ) -> tuple[Array, MappedShards]:
        members = buffers.empty((len(indices), len(names), 4), np.int64)
        mapped, refetched = self._open.current, set()
        while (outcome := self._run_kernels(indices, mapped, jobs, members)) != gather.DONE:
            if outcome == gather.NOT_OPEN:
                mapped = self._opened_for(indices)
                continue
            row, job = divmod(outcome, len(names))
            number = int(self._shards_of(indices[row]))
            # The fault may lie in our copy alone.
            if number in refetched or not (key := self.files.cache_key(number)):
                raise RowError(row) from ShardError(
                    f"field {names[job]!r} of {self.name_sample(int(indices[row]))} is damaged: "
                    f"its checksum does not match. {self.files.repair}"
                )
            refetched.add(number)
            self.files.cache.discard(key)
            mapped = self._open.current
        return members, mapped

    def _run_kernels(
        self, indices: Indices, mapped: MappedShards, jobs: Array, members: Array
    ) -> int:
        where = indices, self._starts, mapped.addresses, len(self._places)
        if not self.is_scattered:
            return gather.locate_and_gather(*where, jobs, members, self._verify)
        if (outcome := gather.locate(*where, jobs, members)) != gather.DONE:
            return outcome
        residency.ask_for(*members.reshape(-1, 4).T[[gather.ADDRESS, gather.SIZE]])
        return gather.gather(members, jobs, self._verify)

    def _opened_for(self, indices: Indices) -> MappedShards:
        if indices.min() < 0 or indices.max() >= self._starts[-1]:
            raise IndexError(f"this shard set has samples 0 to {self._starts[-1] - 1}")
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
            if part is not None:
                column[self._starts[number] : self._starts[number + 1]] = part
            return part is not None

        threads = _REMOTE_THREADS if self.files.is_remote else 1
        numbers = range(len(self.files.index.shards))
        filled = for_each(f"Reading the column {name!r}", fill, numbers, threads)
        return column if all(filled) else None

    def is_resident(self, number: int) -> bool:
        """Whether a local tar is in memory. One that cannot open has nothing to wait for."""
        try:
            shard = self._open.current.shards.get(number)
            return residency.is_resident(shard.tar if shard else self.files.tar(number))
        except ShardError:
            return True

    def name_sample(self, index: int) -> str:
        return self.files.name_sample(*map(int, locate_in_runs(self._starts, index)))

    def keys(self, indices: Indices) -> list[str]:
        numbers, rows = locate_in_runs(self._starts, indices)
        return list(map(self.files.key, numbers.tolist(), rows.tolist()))

    def _shards_of(self, indices: Any) -> Any:
        return locate_in_runs(self._starts, indices)[0]

    def _read_in_halves(self, indices: Indices, names: Sequence[str], keep_files: bool) -> Batch:
        middle = len(indices) // 2
        first = self.read(indices[:middle], names, keep_files)
        try:
            second = self.read(indices[middle:], names, keep_files)
        except RowError as failure:
            failure.row += middle
            raise
        return {name: join([first[name], second[name]], name) for name in names}

    def _decode(
        self, name: str, indices: Indices, members: Array, mapped: MappedShards, keep_files: bool
    ) -> Column:
        values: list[Any] = []
        shards = self._shards_of(indices).tolist()
        for row, (address, size, _, codec) in enumerate(members.tolist()):
            if not size and address == mapped.addresses[shards[row], 0]:
                values.append(None)  # An optional field of a foreign shard.
                continue
            field = mapped.shards[shards[row]].sidecar.schema[name]
            extension = field.codecs[codec]
            data = ctypes.string_at(address, size)
            if keep_files and (file := as_file(data, extension, field)):
                values.append(file)
                continue
            decoder = self._find_codec(extension)
            try:
                values.append(decode_member(data, extension, decoder, field))
            except Exception as error:
                raise RowError(row) from error
        return stack(values)


def _layout(field: Field) -> tuple[int, tuple[int, ...], Any]:
    """What the kernel does with a field, and the shape and dtype of one row of its output."""
    shape = field.fixed_shape
    if shape is not None and field.codecs == ("npy",):
        return gather.COPY_TAIL, shape, np.dtype(field.dtype)
    if shape == () and field.codecs == ("cls",):
        return gather.PARSE_DECIMAL, (), np.int64
    return gather.CHECK_ONLY, (0,), np.uint8
