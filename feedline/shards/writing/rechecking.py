"""Making some samples of a stored shard again, to see that this pipeline is what wrote it."""

from typing import NamedTuple

import numpy as np

from feedline.core.batch import Array
from feedline.shards.format import npy
from feedline.shards.format.sidecar import BLOCK, Sidecar
from feedline.shards.writing.destination import Destination
from feedline.shards.writing.planning import Plan, Samples
from feedline.shards.writing.tar import pack

_RECHECKED = 16
# As a share of the largest value. Half precision may differ this much between two kinds of GPU.
_MODEL_TOLERANCE = 0.01


class Stored(NamedTuple):
    tar: str
    span: range
    sidecar: Sidecar


def recheck(
    samples: Samples, plan: Plan, place: Destination, shard: Stored, fixed_chunk: int | None
) -> None:
    """Encode some of a shard's samples again, and raise if they differ from those stored.

    They are rows from all over the shard. If bytes depend on how rows are chunked, they are its
    first chunk instead, whose length is ``fixed_chunk``.
    """
    spread = np.unique(np.linspace(0, len(shard.span) - 1, _RECHECKED).astype(np.int64))
    pieces = np.split(spread, range(plan.chunk, len(spread), plan.chunk))
    for rows in pieces if fixed_chunk is None else [np.arange(fixed_chunk)]:
        positions = rows + shard.span.start
        with place.refusals_as_differences(lambda: True):
            fields = plan.encode(samples.read(positions), positions, samples)
        data, records = pack(fields, positions, plan.key_digits)
        stored = shard.sidecar.members[rows]
        for row, column in np.argwhere(records["crc32c"] != stored["crc32c"]):
            name = list(fields)[column]
            if not samples.row_wise and fields[name].field.codecs == ("npy",):
                theirs = place.folder.read(shard.tar, *_bytes_of(stored[row, column]))
                if _are_close(data[slice(*_bytes_of(records[row, column]))].tobytes(), theirs):
                    continue
            raise place.occupied(
                f"in which field {name!r} of sample {positions[row]} differs from what this "
                "pipeline gives now (has a function or the data changed?)"
            )


def _bytes_of(record: Array) -> tuple[int, int]:
    start = int(record["block"]) * BLOCK
    return start, start + int(record["size"])


def _are_close(ours: bytes, theirs: bytes) -> bool:
    """A model's output differs in its last bits from one machine to another."""
    try:
        new, old = npy.loads(ours), npy.loads(theirs)
    except ValueError:
        return False
    if new.dtype.kind != "f" or (new.dtype, new.shape) != (old.dtype, old.shape):
        return False
    largest = np.abs(new[np.isfinite(new)]).max(initial=0)
    return np.allclose(new, old, 0, _MODEL_TOLERANCE * largest, equal_nan=True)
