"""Writing a file in whole pieces of 2 MiB.

A recent Linux caches such a piece as one huge page, and a shuffled read of small samples from a set
that was just written is then a quarter faster.
"""

import os
from typing import BinaryIO

from feedline.core.batch import Array

_PIECE_BYTES = 2**21
# Well within the number of buffers that one system call takes.
_MOST_HELD = 256


class HugePageWriter:
    """Holds on to the arrays that it is given, until it has written them to the descriptor."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self._held: list[Array] = []
        self._written = self._given = 0

    def write(self, data: Array) -> None:
        self._held.append(data)
        self._given += len(data)
        spare = self._given % _PIECE_BYTES if len(self._held) < _MOST_HELD else 0
        self._write_up_to(self._given - spare)

    def finish(self) -> None:
        self._write_up_to(self._given)

    def _write_up_to(self, stop: int) -> None:
        while self._written < stop:  # The system may take less than it is offered.
            offered, _ = _cut(self._held, stop - self._written)
            count = os.writev(self._descriptor, [part.data for part in offered])
            _, self._held = _cut(self._held, count)
            self._written += count


def _cut(parts: list[Array], at: int) -> tuple[list[Array], list[Array]]:
    """The bytes before and after an offset."""
    for number, part in enumerate(parts):
        if at < len(part):
            return [*parts[:number], part[:at]], [part[at:], *parts[number + 1 :]]
        at -= len(part)
    return parts, []
