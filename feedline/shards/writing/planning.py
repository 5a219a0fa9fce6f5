"""Planning a set from its first samples, so that every process arrives at the same plan."""

import contextlib
import itertools
import json
import math
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline.core.batch import ORIGIN, Array, Batch, Column, Indices, stack
from feedline.core.checking import whole_number
from feedline.core.digest import digest
from feedline.core.errors import RowError, SampleError, UsageError, explain, listing
from feedline.core.nested import leaves
from feedline.core.runtime.chunks import ChunkSizer
from feedline.core.runtime.parallel import in_order
from feedline.kernels.origins import Families
from feedline.shards.format.index import Index, key_width
from feedline.shards.format.schema import Modes
from feedline.shards.writing.growing import check_append, check_field
from feedline.shards.writing.notes import Grounds
from feedline.shards.writing.shard_writer import FieldMembers, check_field_names, pack

FIRST_LOOK = 32
_SHARD_BYTES = 128 * 2**20
_CHUNK_BYTES = 2 * 2**20
# Large samples are not copied, so more of them at once save Python's steps and cost no cache.
_LONG_CHUNK, _LONG_CHUNK_BYTES = 512, 8 * 2**20
#: Of samples as they are read, which may be far larger than their members.
_HELD_BYTES = 32 * 2**20
_CHUNK_SECONDS = 0.25
_SHORT_CHUNK = 128


@dataclass(frozen=True)
class Samples:
    """What there is to write."""

    #: 0 for a stream, whose length is not known.
    count: int
    #: The batch at some positions, with an ORIGIN column.
    read: Callable[[Indices], Batch]
    name_sample: Callable[[int], str]
    #: The pipeline as ``index.json`` shows it.
    description: str
    #: What tells these samples from all others.
    name: tuple[str, ...]
    #: The ``meta`` of the set that ends with them, given that of any set before them.
    meta: Callable[[dict[str, Any] | None], dict[str, Any]]
    modes: Modes
    #: False if a value may depend on its batch, as a model's output does in its last bits.
    row_wise: bool
    #: The package of each codec that is known. Empty for a built-in one.
    plugins: Mapping[str, str]
    #: For each column that describes a field, that field.
    derived: Mapping[str, str]
    #: The sidecar's columns of origins, for a batch at some positions.
    origin_columns: Callable[[Batch, Indices], dict[str, Array]]
    #: Of the set that ends with them.
    families: Families
    grounds: Grounds
    #: As ``Index.source``.
    source: str | None = None
    #: For a stream, how many of its first samples can be read.
    first_count: int = FIRST_LOOK


class Chunk(NamedTuple):
    origins: dict[str, Array]
    fields: dict[str, FieldMembers]
    #: In the whole set.
    keys: Indices


class FieldEncoder(Protocol):
    """Turns the values of one field into members. This layer knows no codecs."""

    @property
    def spelling(self) -> str:
        """Its codec, with that codec's arguments."""

    @property
    def follows_chunks(self) -> bool:
        """Whether a value's bytes may depend on its chunk, as JSON's do for 1 beside 0.5."""

    def encode(self, column: Column) -> FieldMembers:
        """Raises RowError for a value that cannot be stored."""


def rows_at_once(sample: Mapping[str, Any], most: int) -> int:
    """How many samples like this one may be held together."""
    return max(1, min(most, _HELD_BYTES // _weight(sample)))


def _weight(value: Any) -> int:
    """Roughly the bytes that it holds in memory, and at least 1."""
    return sum(map(_leaf_bytes, leaves(value))) + 1


def _leaf_bytes(leaf: Any) -> int:
    if hasattr(leaf, "getbands"):  # A Pillow image.
        return math.prod(leaf.size) * len(leaf.getbands())
    return getattr(leaf, "nbytes", 0) or sys.getsizeof(leaf)


class Plan:
    """The codecs, shard length and chunk length of a write, and the name that stands for them."""

    def __init__(
        self,
        samples: Samples,
        choose_encoders: Callable[[Batch], Mapping[str, FieldEncoder]],
        samples_per_shard: int | None,
        base: Index | None = None,
    ) -> None:
        """``base`` is the set that these samples are appended to, as it stood before them."""
        self.samples, self.base = samples, base
        #: To be replaced if the samples' own way is not safe on several threads.
        self.read = samples.read
        self.origin_columns = samples.origin_columns
        self.first_shard, self.first_key = (
            (len(base.shards), int(base.starts[-1])) if base else (0, 0)
        )
        self.version = base.version + 1 if base else 1
        if samples_per_shard is not None:
            samples_per_shard = whole_number("samples_per_shard", samples_per_shard)
        self.key_digits = key_width(self.first_key + samples.count)
        look = np.arange(min(samples.count or samples.first_count, FIRST_LOOK))
        weight = _weight(samples.read(look[:1]))
        at_once = max(1, _HELD_BYTES // weight)
        pieces = np.split(look, look[at_once::at_once])
        first = samples.read(pieces[0])
        fields = _first_values(first, map(samples.read, pieces[1:]))
        check_field_names(list(fields))
        if base:
            check_append(base, samples.count, fields)
            fields = {name: fields[name] for name in base.schema}
        with self._naming_the_sample(look):
            self._encoders = choose_encoders(fields)
        self.needs_fixed_chunks = not samples.row_wise or any(
            encoder.follows_chunks for encoder in self._encoders.values()
        )
        batches = itertools.chain([first], map(samples.read, pieces[1:]))
        packed = list(map(self._measure, batches, pieces))
        sample_bytes = sum(size for size, _ in packed) // len(look)
        # Not compared for a model's output, whose last bits may differ between machines.
        first_checksums = [sums for _, sums in packed] if samples.row_wise else []
        #: Bounded by memory, since each thread holds a few copies of its samples.
        self.most_threads = most_rows = max(1, 2 * _HELD_BYTES // weight)
        #: How many samples are best packed at once.
        self.chunk = max(1, min(_CHUNK_BYTES // sample_bytes, most_rows))
        self._longest_chunk = max(
            self.chunk, min(_LONG_CHUNK, _LONG_CHUNK_BYTES // max(sample_bytes, weight))
        )
        self.per_shard = _shard_length(samples.count, sample_bytes, samples_per_shard)
        chosen = {name: encoder.spelling for name, encoder in self._encoders.items()}
        self.settings: list[Any] = [samples.count, self.per_shard, chosen]
        #: A write that continues a set takes the name under which that was begun.
        self.name = plan_name(samples.name, self.settings, base)
        #: A digest of the plan and the first samples. Writers share a folder only if it agrees.
        self.work = digest(self.name, str(first_checksums))

    @property
    def shard_count(self) -> int:
        return -(-self.samples.count // self.per_shard)

    @property
    def first_chunk(self) -> int:
        """Small samples may be made from large ones, so chunks grow only while they are quick."""
        return min(self.chunk, _SHORT_CHUNK, self.per_shard)

    def span(self, number: int) -> range:
        start = number * self.per_shard
        return range(start, min(start + self.per_shard, self.samples.count))

    def chunks(self, number: int, threads: int) -> Generator[Chunk, None, None]:
        """All of one shard, in order."""
        sizer = ChunkSizer(self.first_chunk, self._longest_chunk, most_seconds=_CHUNK_SECONDS)

        def make(rows: slice) -> Chunk:
            positions, began = np.arange(rows.start, rows.stop), time.perf_counter()
            chunk = self.chunk_of(positions, self.read(positions))
            if not self.needs_fixed_chunks:
                sizer.learn(len(positions), seconds=time.perf_counter() - began)
            return chunk

        span = self.span(number)
        return in_order(make, sizer.spans(span.start, span.stop), threads)

    def chunks_at(self, positions: Indices) -> Iterator[Chunk]:
        pieces = np.split(positions, range(self.chunk, len(positions), self.chunk))
        return (self.chunk_of(each, self.read(each)) for each in pieces)

    def chunk_of(self, positions: Indices, batch: Batch) -> Chunk:
        fields = self.encode(batch, positions)
        return Chunk(self.origin_columns(batch, positions), fields, self.first_key + positions)

    def _measure(self, batch: Batch, positions: Indices) -> tuple[int, list[int]]:
        """The size of these samples in a tar, and their members' checksums."""
        packed = pack(self.encode(batch, positions), positions, self.key_digits)
        return packed.size, packed.records["crc32c"].tolist()

    def encode(self, batch: Batch, positions: Indices) -> dict[str, FieldMembers]:
        with self._naming_the_sample(positions):
            if (names := batch.keys() - {ORIGIN}) != self._encoders.keys():
                raise RowError(0) from UsageError(
                    f"this sample has the fields {listing(sorted(names))}, but the first has "
                    f"{listing(self._encoders)}. Give every sample the same fields."
                )
            fields = {name: each.encode(batch[name]) for name, each in self._encoders.items()}
        if self.base:
            for name, members in fields.items():
                check_field(name, self.base, members.field, self.samples.modes)
        return fields

    @contextlib.contextmanager
    def _naming_the_sample(self, positions: Indices) -> Iterator[None]:
        try:
            yield
        except RowError as failure:
            cause = failure.__cause__ or failure
            position = int(positions[failure.row])
            sample = self.samples.name_sample(position)
            error = SampleError("write", explain(cause), failure.row, sample)
            error.position = position
            raise error from cause


def plan_name(pipeline: Sequence[str], settings: list[Any], base: Index | None) -> str:
    """Sets store this digest, so no character of its text may change."""
    text = json.dumps(settings)
    return digest(*pipeline, f"{text} after {base.fingerprint}" if base else text)


def _shard_length(count: int, sample_bytes: int, asked: int | None) -> int:
    """Samples in a shard: as asked, or else about ``_SHARD_BYTES``. A stream's count is 0."""
    if not count:
        return asked or max(1, _SHARD_BYTES // sample_bytes)
    if asked:
        return min(asked, count)
    shard_count = -(-count * sample_bytes // _SHARD_BYTES)
    return -(-count // shard_count)


def _first_values(first: Batch, later: Iterable[Batch]) -> Batch:
    """What codecs are chosen by. Of a large field, only the values of the first batch."""
    fields = {name: column for name, column in first.items() if name != ORIGIN}
    small = [n for n, column in fields.items() if FIRST_LOOK * _weight(column[0]) < _CHUNK_BYTES]
    for batch in later:
        for name in filter(batch.__contains__, small):
            fields[name] = stack([*fields[name], *batch[name]])
    return fields
