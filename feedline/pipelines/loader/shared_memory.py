"""Replies from a worker process, with their large arrays in memory that both have mapped.

The memory is anonymous. It has no name that could outlive a kill, and takes no room in /dev/shm.
Where there is none to be had, the arrays go through the socket.
"""

import collections
import io
import mmap
import os
import pickle
import socket
import struct
import weakref
from typing import Any

import cloudpickle
import numpy as np

from feedline.contract.values.copies import is_tensor
from feedline.core.batch import Array

#: A user who keeps more batches than this gets copies, since each mapping holds a descriptor.
_MOST_SEGMENTS = 16
_LEAST_SHARED_BYTES = 2**15
_LINE = 64
#: The length of what follows, and the number of its segment or -1.
_HEADER = struct.Struct("qq")
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """torch would write a plain tensor as it does for a file, with copies."""
        if is_tensor(value) and type(value).__module__ == "torch":
            import torch

            try:
                return torch.from_numpy, (np.require(value.numpy(), requirements="C"),)
            except (TypeError, RuntimeError):
                pass
        return super().reducer_override(value)


class Outbox:
    """The worker's end. A segment is written again only once the parent has given it back."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._segments: dict[int, Array] = {}
        self._lent: set[int] = set()

    def take_back(self, returned: list[tuple[int, bool]]) -> None:
        for number, is_reusable in returned:
            self._lent.discard(number)
            if not is_reusable:
                del self._segments[number]

    def send(self, reply: Any) -> None:
        large: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _LEAST_SHARED_BYTES:
                large.append(raw)
            return raw.nbytes < _LEAST_SHARED_BYTES

        _Pickler(body := io.BytesIO(), 5, buffer_callback=stays_inside).dump(reply)
        starts = np.cumsum([0, *(-(-each.nbytes // _LINE) * _LINE for each in large)]).tolist()
        number, descriptors = self._segment(starts[-1]) if large else (-1, [])
        places = [slice(at, at + each.nbytes) for at, each in zip(starts, large, strict=False)]
        for place, each in zip(places, large, strict=True) if number >= 0 else ():
            self._segments[number][place] = np.frombuffer(each, np.uint8)
        arrays = places if number >= 0 else [*map(bytearray, large)]
        message = pickle.dumps((arrays, body.getvalue()), 5)
        socket.send_fds(self._connection, [_HEADER.pack(len(message), number)], descriptors)
        self._connection.sendall(message)
        for descriptor in descriptors:
            os.close(descriptor)

    def _segment(self, size: int) -> tuple[int, list[int]]:
        """Its number, and its descriptor if the parent has yet to map it."""
        free = [number for number in range(_MOST_SEGMENTS) if number not in self._lent]
        if fitting := [n for n in free if len(self._segments.get(n, ())) >= size]:
            self._lent.add(number := min(fitting, key=lambda n: len(self._segments[n])))
            return number, []
        if not (free and hasattr(os, "memfd_create")):
            return -1, []
        descriptor = None
        try:
            descriptor = os.memfd_create("feedline-batches")
            # Pages that are never written cost nothing.
            os.ftruncate(descriptor, size + size // 4)
            self._segments[free[0]] = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        except OSError:
            if descriptor is not None:
                os.close(descriptor)
            return -1, []
        self._lent.add(free[0])
        return free[0], [descriptor]


class Inbox:
    """The parent's end."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._segments: dict[int, mmap.mmap] = {}
        # Only atomic operations touch this, since segments come back from any thread's collector.
        self._unused: collections.deque[tuple[int, bool]] = collections.deque()

    def returned(self) -> list[tuple[int, bool]]:
        """For ``Outbox.take_back``."""
        return [self._unused.popleft() for _ in range(len(self._unused))]

    def receive(self) -> Any:
        header, descriptors, *_ = socket.recv_fds(self._connection, _HEADER.size, 1)
        length, number = _HEADER.unpack(header + self._read(_HEADER.size - len(header)))
        for descriptor in descriptors:
            self._segments[number] = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        arrays, body = pickle.loads(self._read(length))
        if number >= 0:
            # Every array and tensor of the reply keeps this one alive.
            lease = np.frombuffer(self._segments[number], np.uint8)
            weakref.finalize(lease, _give_back, self._unused, number, _forks).atexit = False
            arrays = [lease[place] for place in arrays]
        return pickle.loads(body, buffers=arrays)

    def _read(self, length: int) -> bytearray:
        left = memoryview(data := bytearray(length))
        while left:
            if not (count := self._connection.recv_into(left)):
                raise EOFError
            left = left[count:]
        return data


def _give_back(unused: collections.deque[tuple[int, bool]], number: int, forks: int) -> None:
    """A child that was forked meanwhile may still look at it."""
    unused.append((number, forks == _forks))
