"""A sidecar from its tar and the index, as after another tool has written over it."""

import numpy as np

from feedline.core.batch import ORIGIN, Array
from feedline.kernels.crc32c import crc32c
from feedline.kernels.origins import LOT_COLUMN, numbered, settled
from feedline.shards.foreign.headers import walk
from feedline.shards.format.index import Index
from feedline.shards.format.schema import StoredField
from feedline.shards.format.sidecar import MEMBER, Sidecar

_SELF_DESCRIBING = {"bin", "json", "npy", "tree", "txt"}


def can_rebuild(index: Index) -> bool:
    """Not if a shard's own schema may have said more than the set's about how to decode it."""

    def is_settled(field: StoredField) -> bool:
        codecs = {each.partition(".")[0] for each in field.codecs}
        return (
            bool(field.mode) or None not in (field.dtype, field.shape) or codecs <= _SELF_DESCRIBING
        )

    return len(index.shards) == 1 or all(map(is_settled, index.schema.values()))


def rebuilt(index: Index, place: int, tar: Array) -> Sidecar | None:
    """None unless the tar is sound. It has no small columns, which the tar can give too."""
    entry, schema = index.shards[place], index.schema
    if (len(tar), crc32c(tar)) != (entry.filesize, entry.crc32c):
        return None
    listing = walk(tar)
    members = np.empty((entry.nsamples, len(schema)), MEMBER)
    for name, values in zip(("block", "size", "crc32c"), listing.records.T, strict=True):
        members[name] = values.reshape(members.shape)
    for column, (name, field) in enumerate(schema.items()):
        codecs = {f"{name}.{codec}".encode(): number for number, codec in enumerate(field.codecs)}
        members["codec"][:, column] = [codecs[s] for s in listing.suffixes[column :: len(schema)]]
    return Sidecar("", entry.filesize, entry.crc32c, schema, members, _origins(index, place))


def _origins(index: Index, place: int) -> dict[str, Array]:
    """The tar lacks them. If they are row numbers in order, the index's checksums show that."""
    entry = index.shards[place]
    first = next(shards.start for shards in index.writes if place in shards)
    rows = np.arange(*index.starts[place : place + 2]) - index.starts[first]
    stated = [entry.columns.get(name, (0, None))[1] for name in (ORIGIN, LOT_COLUMN)]
    for family in index.families:
        columns = settled(numbered(rows, family), index.families)
        if [crc32c(each.tobytes()) for each in columns] == stated:
            return dict(zip((ORIGIN, LOT_COLUMN), columns, strict=True))
    return {}
