"""Several arrays in one cache entry: their bytes, then a JSON table of them, then its length."""

import json
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from feedline.core.batch import Array

_ALIGNMENT = 64


class BundleWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._table: dict[str, Any] = {}

    def add(self, name: str, parts: Iterable[Array]) -> None:
        """One array from its parts along the first axis, of which there is at least one."""
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        start, rows = self._file.tell(), 0
        for part in parts:
            self._file.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
            rows += len(part)
            self._table[name] = [start, part.dtype.str, [rows, *part.shape[1:]]]

    def finish(self, **facts: Any) -> None:
        text = json.dumps({"arrays": self._table, "facts": facts}).encode()
        self._file.write(text + len(text).to_bytes(8, "little"))


def write_bundle(file: BinaryIO, **arrays: Array) -> None:
    writer = BundleWriter(file)
    for name, array in arrays.items():
        writer.add(name, [array])
    writer.finish()


def read_bundle(data: Array) -> dict[str, Any]:
    """The facts, and the arrays as views of ``data``."""
    length = int.from_bytes(bytes(data[-8:]), "little")
    contents = json.loads(bytes(data[-8 - length : -8]))
    arrays = contents["arrays"].items()
    views = {name: np.ndarray(shape, dtype, data, start) for name, (start, dtype, shape) in arrays}
    return contents["facts"] | views
