"""Many byte strings at once, as codecs take and give them, with no object for each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import UsageError
from feedline.core.runtime import buffers
from feedline.core.runtime.locks import cached_property

Buffer: TypeAlias = bytes | bytearray | memoryview


class Members(Sequence[memoryview]):
    """The bytes of many values: a sequence of read-only buffers, which ``decode_batch`` is given.

    Compiled code can read them where they lie. A codec may also return one, from ``encode_batch``,
    or from ``decode_batch`` if its values are bytes.

    Args:
        data: A flat uint8 array that holds them all.
        sizes: The size of each.
        starts: Where each starts in ``data``. By default they lie end to end.

    Attributes:
        addresses: The address of each in memory, as int64.
        sizes: The size of each, as int64.

    Raises:
        UsageError: If they do not lie within ``data``.

    Example:
        >>> members = fl.Members(np.frombuffer(b"onethree", np.uint8), [3, 5])
        >>> bytes(members[1]), members.joined(b",").tobytes()
        (b'three', b'one,three')
    """

    def __init__(self, data: Array, sizes: Any, starts: Any = None) -> None:
        self.sizes = np.array(sizes, np.int64)
        places = (
            np.cumsum(self.sizes) - self.sizes if starts is None else np.array(starts, np.int64)
        )
        is_flat = data.dtype == np.uint8 and data.ndim == 1 and data.flags.c_contiguous
        fits = is_flat and self.sizes.ndim == 1 and places.shape == self.sizes.shape
        if (
            not fits
            or (np.minimum(places, self.sizes) < 0).any()
            or (self.sizes > len(data) - places).any()
        ):
            raise UsageError("Members() takes a flat uint8 array, and sizes that lie within it")
        self.addresses = places + data.ctypes.data
        self._owners: Callable[[], Sequence[Array]] = lambda: [data]

    def __len__(self) -> int:
        """The number of members."""
        return len(self.sizes)

    def __getitem__(self, rows: Any) -> Any:
        """Give one member as a buffer, or some as ``Members``.

        Args:
            rows: An index, a slice or an array of indices.
        """
        if isinstance(rows, slice | np.ndarray):
            return members_at(self.addresses[rows], self.sizes[rows], self._owners)
        return self._views[rows]

    def __iter__(self) -> Iterator[memoryview]:
        """Yield each member as a buffer."""
        return iter(self._views)

    def joined(self, separator: bytes = b"") -> Array:
        """Copy them end to end into a new uint8 array, without the GIL.

        Args:
            separator: One byte to put between them, or none.
        """
        from feedline.kernels.copying import copy_runs

        if len(separator) > 1:
            raise UsageError(f"a separator is one byte, not {separator!r}")
        ends = np.cumsum(self.sizes + len(separator)) - len(separator)
        out = buffers.empty((int(ends[-1]) if len(self) else 0,), np.uint8)
        copy_runs(ends - self.sizes + out.ctypes.data, self.addresses, self.sizes)
        if separator:
            out[ends[:-1]] = ord(separator)
        return out

    @cached_property
    def _views(self) -> list[memoryview]:
        owners = sorted(self._owners(), key=lambda owner: owner.ctypes.data)
        bases = np.array([owner.ctypes.data for owner in owners], np.int64)
        numbers = np.searchsorted(bases, self.addresses, "right") - 1
        starts = self.addresses - bases[numbers]
        views = [owner.data.toreadonly() for owner in owners]
        places = zip(numbers.tolist(), starts.tolist(), (starts + self.sizes).tolist(), strict=True)
        return [views[number][start:stop] for number, start, stop in places]


def members_at(addresses: Array, sizes: Array, owners: Callable[[], Sequence[Array]]) -> Members:
    """Within the arrays that ``owners`` gives, and that it must keep alive."""
    members = object.__new__(Members)
    members.addresses, members.sizes = map(np.ascontiguousarray, (addresses, sizes))
    members._owners = owners
    return members


def owners_of(several: Sequence[Members]) -> list[Array]:
    return [owner for members in several for owner in members._owners()]


def as_members(values: Sequence[Buffer]) -> Members:
    if isinstance(values, Members):
        return values
    sizes = [len(each) if type(each) is bytes else memoryview(each).nbytes for each in values]
    return Members(np.frombuffer(b"".join(values), np.uint8), sizes)


def room_for(sizes: Array) -> Members:
    """New members of these sizes, for a kernel to fill."""
    return Members(buffers.empty((int(sizes.sum()),), np.uint8), sizes)


def shortened(members: Members, sizes: Array) -> Members:
    return members_at(members.addresses, sizes, members._owners)
