"""The lengths of stored arrays, worked out from the sizes that the sidecars list."""

import math

import numpy as np

from feedline.core.batch import Indices
from feedline.shards.format import npy
from feedline.shards.format.schema import Field
from feedline.shards.reading.files import ShardFiles


def stored_lengths(files: ShardFiles, name: str) -> Indices | None:
    """Along the first axis. None unless the field is plain ``npy`` with no other axis varying."""
    field, starts = files.index.schema[name], files.index.starts
    if files.is_foreign or not field.shape:
        return None
    if field.shape[0] is not None:
        return np.full(starts[-1], field.shape[0])
    if (layout := _layout(field)) is None:
        return None
    header_bytes, item_bytes = layout
    place, lengths = list(files.index.schema).index(name), np.empty(starts[-1], np.int64)

    def fill(number: int) -> None:
        sizes = files.sidecar(number).members["size"][:, place]
        lengths[starts[number] : starts[number + 1]] = (sizes - header_bytes) // item_bytes

    files.for_each_shard(f"Reading the lengths of {name!r}", fill)
    return lengths


def _layout(field: Field) -> tuple[int, int] | None:
    """The bytes of a member's header, and of one step along its first axis."""
    inner = tuple(side for side in (field.shape or ())[1:] if side)
    if field.codecs != ("npy",) or field.dtype is None or (None, *inner) != field.shape:
        return None
    dtype = np.dtype(field.dtype)
    # NumPy leaves room in a header for the first side to grow, so all are equally long.
    return len(npy.header(dtype, (0, *inner))), dtype.itemsize * math.prod(inner)
