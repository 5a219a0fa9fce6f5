"""Planning a set from its first samples, so that every process arrives at the same plan."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from feedline.core.batch import ORIGIN, Batch, Column, Indices, row_count
from feedline.core.checking import whole_number
from feedline.core.digest import digest
from feedline.core.errors import RowError, SampleError, UsageError, explain, listing
from feedline.shards.writing.members import FieldMembers
from feedline.shards.writing.tar import check_field_names, key_width, pack

FIRST_LOOK = 32
_SHARD_BYTES = 128 * 2**20
_CHUNK_BYTES = 2 * 2**20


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
    #: What tells these samples from all others: today, and then in earlier releases.
    names: Sequence[tuple[str, ...]]
    meta: dict[str, Any]
    #: False if a value may depend on its batch, as a model's output does in its last bits.
    row_wise: bool
    #: The package of each codec that comes from a plugin.
    plugins: Mapping[str, str]
    #: For each column that describes a field, that field.
    derived: Mapping[str, str]


class FieldEncoder(Protocol):
    """Turns the values of one field into members. This layer knows no codecs."""

    @property
    def spelling(self) -> str:
        """Its codec, with that codec's arguments."""

    @property
    def is_revised(self) -> bool:
        """Whether an earlier version of its codec gave other bytes."""

    @property
    def follows_chunks(self) -> bool:
        """Whether bytes may follow the chunks, as JSON's do when 1 is read beside 0.5."""

    def encode(self, column: Column) -> FieldMembers:
        """Raises RowError for a value that cannot be stored."""


class Plan:
    def __init__(
        self,
        samples: Samples,
        choose_encoders: Callable[[Batch], Mapping[str, FieldEncoder]],
        samples_per_shard: int | None,
    ) -> None:
        if samples_per_shard is not None:
            samples_per_shard = whole_number("samples_per_shard", samples_per_shard)
        self.key_digits = key_width(samples.count)
        batch = samples.read(np.arange(min(samples.count or FIRST_LOOK, FIRST_LOOK)))
        positions = np.arange(row_count(batch))
        fields = {name: column for name, column in batch.items() if name != ORIGIN}
        check_field_names(list(fields))
        with _naming_the_sample(positions, samples):
            self._encoders = choose_encoders(fields)
        self.needs_fixed_chunks = not samples.row_wise or any(
            encoder.follows_chunks for encoder in self._encoders.values()
        )
        data, _ = pack(self.encode(batch, positions, samples), positions, self.key_digits)
        sample_bytes = len(data) // len(positions)
        #: How many samples are best packed at once.
        self.chunk = max(1, _CHUNK_BYTES // sample_bytes)
        if samples_per_shard is None and samples.count:
            shard_count = -(-samples.count * sample_bytes // _SHARD_BYTES)
            samples_per_shard = -(-samples.count // shard_count)
        per_shard = samples_per_shard or max(1, _SHARD_BYTES // sample_bytes)
        self.per_shard = min(per_shard, samples.count or per_shard)
        chosen = {name: encoder.spelling for name, encoder in self._encoders.items()}
        # So no part of a write mixes today's bytes into a set that has the earlier ones.
        revised = [name for name, encoder in self._encoders.items() if encoder.is_revised]
        settings = json.dumps([samples.count, self.per_shard, chosen, *revised])
        self._names = [digest(*name, settings) for name in samples.names]
        self.name = self._names[0]

    def continues(self, name: str) -> bool:
        """Whether a set that was begun under this name is ours. If so, we take the name."""
        if name in self._names:
            self.name = name
        return self.name == name

    def encode(self, batch: Batch, positions: Indices, samples: Samples) -> dict[str, FieldMembers]:
        with _naming_the_sample(positions, samples):
            if (names := batch.keys() - {ORIGIN}) != self._encoders.keys():
                raise RowError(0) from UsageError(
                    f"this sample has the fields {listing(sorted(names))}, but the first has "
                    f"{listing(self._encoders)}. Give every sample the same fields."
                )
            return {name: encoder.encode(batch[name]) for name, encoder in self._encoders.items()}


@contextlib.contextmanager
def _naming_the_sample(positions: Indices, samples: Samples) -> Iterator[None]:
    try:
        yield
    except RowError as failure:
        cause = failure.__cause__ or failure
        position = int(positions[failure.row])
        error = SampleError("write", explain(cause), failure.row, samples.name_sample(position))
        error.position = position
        raise error from cause
