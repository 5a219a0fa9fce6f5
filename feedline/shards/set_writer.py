"""Writing a whole set: planning its shards, continuing a broken run, publishing the index."""

import functools
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core.batch import ORIGIN, Batch, Indices
from feedline.core.digest import digest
from feedline.core.errors import RowError, SampleError, ShardError, UsageError, explain, listing
from feedline.core.progress import progress
from feedline.core.protocols import CodecFinder
from feedline.core.version import __version__
from feedline.shards.destination import Destination
from feedline.shards.encoding import Members, choose_codecs, encode_column
from feedline.shards.index import Index, ShardEntry, sidecar_name, tar_name
from feedline.shards.schema import Schema, merge_schemas
from feedline.shards.shard_writer import ShardWriter
from feedline.shards.sidecar import Sidecar, stated_checksum
from feedline.shards.tar import Packer, check_field_names, key_width

_SHARD_BYTES = 128 * 2**20
_CHUNK_BYTES = 2 * 2**20
_CHUNK_SECONDS = 0.25
_SHORT_CHUNK = 128
_FIRST_LOOK = 32
_RECHECKED = 16


@dataclass(frozen=True)
class Samples:
    """What there is to write."""

    count: int
    #: The batch at some positions, with an ORIGIN column.
    read: Callable[[Indices], Batch]
    name_sample: Callable[[int], str]
    description: str
    #: What tells these samples from others with the same description.
    identity: tuple[str, ...]
    meta: dict[str, Any]
    suggested_codecs: Mapping[str, str]
    #: False if a value may depend on its batch, as a model's output does in its last bits.
    row_wise: bool


class _CancelledError(Exception):
    """Another shard has failed."""


class SetWriter:
    """Plans a set from its first samples, so that every process arrives at the same plan."""

    def __init__(
        self,
        samples: Samples,
        codecs: Mapping[str, str],
        samples_per_shard: int | None,
        find_codec: CodecFinder,
    ) -> None:
        self._samples = samples
        self._find_codec = find_codec
        self._key_digits = key_width(samples.count)
        self._cancelled = threading.Event()

        positions = np.arange(min(samples.count, _FIRST_LOOK))
        batch = samples.read(positions)
        fields = {name: column for name, column in batch.items() if name != ORIGIN}
        check_field_names(list(fields))
        self._codecs = choose_codecs(fields, codecs, samples.suggested_codecs, find_codec)
        data, _ = Packer(self._key_digits).pack(self._encode(batch, positions), positions)
        sample_bytes = len(data) // len(positions)
        self._chunk = max(1, _CHUNK_BYTES // sample_bytes)
        if not samples.row_wise:
            self._chunk = min(self._chunk, _SHORT_CHUNK)
        if samples_per_shard is None:
            shard_count = -(-samples.count * sample_bytes // _SHARD_BYTES)
            samples_per_shard = -(-samples.count // shard_count)
        self._per_shard = min(samples_per_shard, samples.count)
        settings = [samples.count, self._per_shard, self._codecs]
        self._plan = digest(samples.description, *samples.identity, json.dumps(settings))

    def write(self, folder: Path, workers: int, overwrite: bool) -> None:
        destination = Destination(folder)
        try:
            destination.claim(self._plan, overwrite)
            self._write_shards(destination, workers)
        except OSError as error:
            raise ShardError(
                f"writing to {folder} failed ({error}). Finished shards are kept: once the cause "
                "is mended, the same write continues from them."
            ) from error

    def _write_shards(self, destination: Destination, workers: int) -> None:
        numbers = range(-(-self._samples.count // self._per_shard))
        # All finished shards are checked first, so that a refusal leaves the folder as it was.
        shards = {n: shard for n in numbers if (shard := self._finished(destination, n))}
        missing = [number for number in numbers if number not in shards]
        with progress("Writing shards", self._samples.count) as advance:
            advance(sum(entry.nsamples for entry, _ in shards.values()))
            write = functools.partial(self._write_shard, destination, advance)
            shards.update(zip(missing, self._run(write, missing, workers), strict=True))
        entries, schemas = zip(*(shards[number] for number in numbers), strict=True)
        index = Index(
            shards=list(entries),
            schema=functools.reduce(merge_schemas, schemas),
            meta=self._samples.meta,
            plan=self._plan,
            pipeline=self._samples.description,
            written_by=f"feedline {__version__}",
        )
        destination.publish_index(index)

    def _run(self, write: Callable[[int], Any], numbers: list[int], workers: int) -> list[Any]:
        if workers == 0:
            return [write(number) for number in numbers]
        pool = ThreadPoolExecutor(workers, thread_name_prefix="feedline-write")
        try:
            futures = [pool.submit(write, number) for number in numbers]
            done, _ = wait(futures, return_when=FIRST_EXCEPTION)
            return [future.result() for future in futures if future in done]
        finally:
            self._cancelled.set()
            pool.shutdown(cancel_futures=True)

    def _span(self, number: int) -> range:
        start = number * self._per_shard
        return range(start, min(start + self._per_shard, self._samples.count))

    def _chunks(self, span: range) -> Iterator[Indices]:
        """Small samples may be made from large ones, so chunks grow only while they are quick."""
        start, length = span.start, min(self._chunk, _SHORT_CHUNK)
        while start < span.stop:
            began = time.perf_counter()
            yield np.arange(start, min(start + length, span.stop))
            start += length
            if time.perf_counter() - began < _CHUNK_SECONDS:
                length = min(2 * length, self._chunk)

    def _write_shard(
        self, destination: Destination, advance: Callable[[int], None], number: int
    ) -> tuple[ShardEntry, Schema]:
        span, name = self._span(number), tar_name(number)
        with destination.publishing(name) as tar:
            writer = ShardWriter(tar, self._key_digits)
            for positions in self._chunks(span):
                if self._cancelled.is_set():
                    raise _CancelledError
                batch = self._samples.read(positions)
                writer.add(batch, self._encode(batch, positions), positions)
                advance(len(positions))
            sidecar = writer.finish(self._plan)
            data = sidecar.to_bytes()
            # The sidecar appears first: it is what marks the tar as ours.
            with destination.publishing(sidecar_name(name)) as file:
                file.write(data)
        return _entry(name, sidecar, stated_checksum(data)), sidecar.schema

    def _finished(self, destination: Destination, number: int) -> tuple[ShardEntry, Schema] | None:
        """A shard from an earlier run, after recomputing a few of its samples."""
        span, name = self._span(number), tar_name(number)
        tar = destination.folder / name
        found = destination.sidecar(sidecar_name(name))
        if found is None or not tar.exists():
            return None
        sidecar, checksum = found
        if sidecar.plan != self._plan or tar.stat().st_size != sidecar.tar_size:
            return None
        rows = np.unique(np.linspace(0, len(span) - 1, _RECHECKED).astype(np.int64))
        if not self._samples.row_wise:
            rows = next(self._chunks(span)) - span.start
        positions = rows + span.start
        fields = self._encode(self._samples.read(positions), positions)
        _, records = Packer(self._key_digits).pack(fields, positions)
        changed = np.argwhere(records["crc32c"] != sidecar.members["crc32c"][rows])
        if len(changed):
            row, place = changed[0]
            raise destination.occupied(
                f"in which field {list(fields)[place]!r} of sample {positions[row]} differs from "
                "what this pipeline gives now (has a function or the data changed?)"
            )
        return _entry(name, sidecar, checksum), sidecar.schema

    def _encode(self, batch: Batch, positions: Indices) -> dict[str, Members]:
        try:
            if (names := batch.keys() - {ORIGIN}) != self._codecs.keys():
                raise RowError(0) from UsageError(
                    f"this sample has the fields {listing(sorted(names))}, but the first has "
                    f"{listing(self._codecs)}. Give every sample the same fields."
                )
            return {
                name: encode_column(name, batch[name], extension, self._find_codec)
                for name, extension in self._codecs.items()
            }
        except RowError as failure:
            cause, position = failure.__cause__ or failure, int(positions[failure.row])
            sample = self._samples.name_sample(position)
            error = SampleError("write", explain(cause), failure.row, sample)
            error.position = position
            raise error from cause


def _entry(name: str, sidecar: Sidecar, checksum: int) -> ShardEntry:
    return ShardEntry(name, len(sidecar.members), sidecar.tar_size, sidecar.tar_crc32c, checksum)
