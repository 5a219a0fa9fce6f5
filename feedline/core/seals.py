"""A checksum at the end of a cached file, which also says what the file is for."""

import struct

import xxhash

from feedline.core.batch import Array

_SEAL = struct.Struct("<QQ")  # The size of the content, and its checksum.
SEAL_BYTES = _SEAL.size


def seal_for(content: Array | bytes, name: str) -> bytes:
    seed = xxhash.xxh3_64_intdigest(name.encode())
    return _SEAL.pack(len(content), xxhash.xxh3_64_intdigest(content, seed))  # type: ignore[arg-type]


def unsealed(data: Array, name: str) -> Array | None:
    """The content, or None if it is not whole and sound."""
    content = data[:-SEAL_BYTES]
    return content if data[-SEAL_BYTES:].tobytes() == seal_for(content, name) else None
