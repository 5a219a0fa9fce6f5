"""The file beside each tar that says where its members lie. See ``docs/shard-format.md``."""

import dataclasses
import json
import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.crc32c import crc32c
from feedline.shards.format.schema import Schema, dtype_name, schema_from_json, schema_to_json
from feedline.storage.folder import Folder

_MAGIC = b"FEEDIDX1"
BLOCK = 512
#: One record for each field of each sample. ``block`` is the offset of the data over 512.
MEMBER = np.dtype([("block", "<u4"), ("size", "<u4"), ("crc32c", "<u4"), ("codec", "<u4")])

_PREAMBLE = struct.Struct("<8sII")  # magic, checksum of all that follows, length of the JSON
PREAMBLE_BYTES = _PREAMBLE.size
STAMP_AT, _CHECKED_FROM = 8, 12
_ALIGNMENT = 64


@dataclass(frozen=True)
class Sidecar:
    #: Stands for the pipeline and settings that wrote the shard.
    plan: str
    tar_size: int
    tar_crc32c: int
    schema: Schema
    members: Array
    columns: dict[str, Array]
    #: The file that it was read from, which its arrays are views of. Empty for a new one.
    file_bytes: Array = dataclasses.field(default_factory=lambda: np.empty(0, np.uint8))
    #: The eight bytes at STAMP_AT, as they were when it was checked.
    stamp: int = 0

    def to_bytes(self) -> bytes:
        columns = self.columns.items()
        header = {
            "plan": self.plan,
            "samples": len(self.members),
            "tar_size": self.tar_size,
            "tar_crc32c": self.tar_crc32c,
            "fields": schema_to_json(self.schema),
            "columns": [
                [name, dtype_name(array.dtype), array.shape[1:]] for name, array in columns
            ],
        }
        text = json.dumps(header, separators=(",", ":")).encode()
        body = bytearray(_PREAMBLE.size) + text
        for array in (self.members, *self.columns.values()):
            body += bytes(-len(body) % _ALIGNMENT) + array.tobytes()
        _PREAMBLE.pack_into(body, 0, _MAGIC, 0, len(text))
        _PREAMBLE.pack_into(body, 0, _MAGIC, crc32c(bytes(body[_CHECKED_FROM:])), len(text))
        return bytes(body)


def member_keys(records: Array) -> Array:
    """A number for each member, equal for equal bytes: its size, and below that its checksum."""
    return np.asarray(records["size"].astype(np.uint64) << np.uint64(32) | records["crc32c"])


def is_sidecar(folder: Folder, name: str) -> bool:
    """By its first bytes. Other tools name their files as we do."""
    try:
        return folder.read(name, 0, len(_MAGIC)) == _MAGIC
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False


def column_places(sidecar: Sidecar, size: int) -> dict[str, tuple[int, int]]:
    """Where each column starts in a sidecar of ``size`` bytes, and its checksum."""
    places, stop = {}, size
    for name, column in reversed(sidecar.columns.items()):
        stop = (stop - column.nbytes) // _ALIGNMENT * _ALIGNMENT
        places[name] = stop, crc32c(column.tobytes())
    return dict(reversed(places.items()))


def stated_checksum(data: bytes | Array) -> int:
    """The checksum that a sidecar gives for itself; ``index.json`` repeats it."""
    return int(_PREAMBLE.unpack(bytes(data[: _PREAMBLE.size]))[1])


def parse_sidecar(data: Array) -> Sidecar:
    """A sidecar whose arrays are views of ``data``. Raises ValueError for any fault.

    Kernels trust the result, so every member is known to lie within the stated tar size.
    """
    if len(data) < _PREAMBLE.size or bytes(data[: len(_MAGIC)]) != _MAGIC:
        raise ValueError("it is not a Feedline sidecar")
    _, checksum, text_size = _PREAMBLE.unpack(bytes(data[: _PREAMBLE.size]))
    if crc32c(data[_CHECKED_FROM:]) != checksum:
        raise ValueError("its checksum does not match")
    offset = _PREAMBLE.size + text_size
    (stamp,) = struct.unpack("<q", struct.pack("<II", checksum, text_size))

    def next_array(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        nonlocal offset
        start = offset + -offset % _ALIGNMENT
        offset = start + math.prod(shape) * dtype.itemsize
        if min(shape) < 0 or offset > len(data):
            raise ValueError("it is shorter than its header says")
        return np.ndarray(shape, dtype, data, start)

    try:
        header = json.loads(bytes(data[_PREAMBLE.size : offset]))
        schema, count = schema_from_json(header["fields"]), header["samples"]
        members = next_array(MEMBER, (count, len(schema)))
        columns = {}
        for name, dtype, shape in header["columns"]:
            if dtype_name(np.dtype(dtype)) is None:
                raise ValueError(f"column {name!r} is not numeric")
            columns[name] = next_array(np.dtype(dtype), (count, *shape))
        ends = members["block"].astype(np.int64) * BLOCK + members["size"]
        codec_counts = [len(field.codecs) for field in schema.values()]
        if (ends > header["tar_size"]).any() or (members["codec"] >= codec_counts).any():
            raise ValueError("it lists a member that the tar cannot hold")
        facts = header["plan"], header["tar_size"], header["tar_crc32c"]
        return Sidecar(*facts, schema, members, columns, data, stamp)
    except (KeyError, TypeError, RecursionError, SyntaxError, OverflowError) as error:
        raise ValueError(f"its header is malformed ({error!r})") from error
