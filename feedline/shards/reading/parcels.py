"""Members that are held in memory, away from their tars."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.shards.reading.gather import ADDRESS, CHECKSUM, CODEC, SIZE
from feedline.storage.members import members_at


@dataclass(frozen=True, eq=False)
class Parcel:
    """Some fields of some samples. Their bytes have yet to be checked."""

    #: Ascending.
    indices: Indices
    #: Of the fields, in the set's schema.
    places: list[int]
    #: As the kernel locates them, by sample and field. An absent member is at address 0.
    members: Array
    #: For each member, the array that it lies in.
    owners: Array
    #: For each sample, that of its shard.
    schemas: Array

    @classmethod
    def of_records(cls, indices: Indices, places: list[int], records: Array) -> "Parcel":
        """With no addresses, owners or schemas yet."""
        members = np.zeros((*records.shape, 4), np.int64)
        for column, name in ((SIZE, "size"), (CHECKSUM, "crc32c"), (CODEC, "codec")):
            members[..., column] = records[name]
        owners, schemas = np.empty(records.shape, object), np.empty(len(indices), object)
        return cls(indices, places, members, owners, schemas)

    @classmethod
    def joined(cls, parts: Sequence["Parcel"]) -> "Parcel":
        if len(parts) == 1:
            return parts[0]
        indices, *others = map(np.concatenate, zip(*(part._arrays for part in parts), strict=True))
        return cls(indices, parts[0].places, *others).only(np.argsort(indices))

    @property
    def _arrays(self) -> tuple[Array, ...]:
        return self.indices, self.members, self.owners, self.schemas

    def __len__(self) -> int:
        return len(self.indices)

    def find(self, indices: Indices) -> tuple[Array, Indices]:
        """Which of these samples it has, and in which of its rows."""
        rows = np.minimum(self.indices.searchsorted(indices), len(self) - 1)
        is_here = self.indices[rows] == indices
        return is_here, rows[is_here]

    def only(self, rows: Array, places: list[int] | None = None) -> "Parcel":
        indices, members, owners, schemas = (each[rows] for each in self._arrays)
        if places is None or places == self.places:
            return Parcel(indices, self.places, members, owners, schemas)
        columns = [*map(self.places.index, places)]
        return Parcel(indices, places, members[:, columns], owners[:, columns], schemas)

    def put(self, data: Array, offsets: Array, is_present: Array) -> None:
        """Say that all its members lie in one array."""
        self.members[..., ADDRESS] = np.where(is_present, offsets + data.ctypes.data, 0)
        self.owners.fill(data)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has just its own bytes, end to end."""
        addresses, sizes = (self.members[..., column].ravel() for column in (ADDRESS, SIZE))
        data = members_at(addresses, sizes, list).joined()
        return _unpickled, (self.indices, self.places, self.members, self.schemas, data)


def _unpickled(
    indices: Indices, places: list[int], members: Array, schemas: Array, data: Array
) -> Parcel:
    parcel = Parcel(indices, places, members, np.empty(members.shape[:2], object), schemas)
    sizes = members[..., SIZE]
    parcel.put(data, sizes.cumsum().reshape(sizes.shape) - sizes, members[..., ADDRESS] != 0)
    return parcel
