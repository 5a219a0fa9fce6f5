"""Codecs from bytes to bytes, which follow another in an extension such as ``npy.gz``."""

import io
import zlib
from collections.abc import Sequence
from typing import Annotated, Any

from annotated_types import Ge, Le

from feedline.core import limits
from feedline.plugins.codecs.plain import BytesCodec, need_bytes, with_the_rest
from feedline.storage.compressed import open_zstd
from feedline.storage.members import Buffer, Members, as_members

_GZIP_WINDOW = 31
_PIECE_BYTES = 2**16


class Gzip(BytesCodec):
    """gzip over another codec, as in npy.gz. Stock webdataset reads it.

    A value may be at most 1 GiB before compression.

    Args:
        level: From 0, for no compression, to 9, for the smallest and slowest. It is given as in
            ``"npy.gz(level=9)"``.
    """

    def __init__(self, level: Annotated[int, Ge(0), Le(9)] = 6) -> None:
        self._level = level

    def encode(self, value: Any) -> bytes:
        return bytes(self.encode_batch([value])[0])

    def encode_batch(self, column: Any) -> Sequence[Buffer]:
        from feedline.plugins.codecs.compressors import deflated

        return deflated(_to_compress(column), self._level, "gzip")

    def decode(self, data: bytes) -> bytes:
        parts: list[bytes] = []
        size = 0
        while data or not parts:  # A file may be several gzip streams, end to end.
            inflater = zlib.decompressobj(_GZIP_WINDOW)
            parts.append(inflater.decompress(data, limits.DECOMPRESSED_MEMBER_BYTES - size + 1))
            size += len(parts[-1])
            _check_size(size)
            if not inflater.eof:
                raise ValueError("its gzip stream is cut short")
            data = inflater.unused_data.lstrip(b"\0")
        return b"".join(parts)

    def decode_batch(self, members: Members) -> Any:
        from feedline.plugins.codecs.compressors import gzip_sizes, inflated

        contents, done = inflated(members, gzip_sizes(members), "gzip")
        return contents if done.all() else with_the_rest(map(bytes, contents), done, members, self)


class Zstd(BytesCodec):
    """Zstandard over another codec, as in npy.zst. Faster than gzip; webdataset gives bytes.

    A value may be at most 1 GiB before compression.

    Args:
        level: From -7, for the fastest, to 22, for the smallest. It is given as in
            ``"npy.zst(level=9)"``.
    """

    def __init__(self, level: Annotated[int, Ge(-7), Le(22)] = 3) -> None:
        self._level = level

    def encode(self, value: Any) -> bytes:
        import zstandard

        data = need_bytes(value)
        _check_size(len(data))
        return zstandard.compress(data, level=self._level)

    def encode_batch(self, column: Any) -> Sequence[Buffer]:
        from feedline.plugins.codecs.compressors import zstd_compressed

        return zstd_compressed(_to_compress(column), self._level)

    def decode(self, data: bytes) -> bytes:
        import zstandard

        _check_size(zstandard.frame_content_size(data))
        # A member may be several frames, which need not state their sizes.
        stream, content = open_zstd(io.BytesIO(data)), io.BytesIO()
        while piece := stream.read(_PIECE_BYTES):
            _check_size(content.tell() + len(piece))
            content.write(piece)
        return content.getvalue()

    def decode_batch(self, members: Members) -> Any:
        from feedline.plugins.codecs.compressors import zstd_decompressed

        contents, done = zstd_decompressed(members)
        return contents if done.all() else with_the_rest(map(bytes, contents), done, members, self)


def _to_compress(column: Any) -> Members:
    members = as_members(column if isinstance(column, Members) else list(map(need_bytes, column)))
    _check_size(members.sizes.max(initial=0))
    return members


def _check_size(size: int) -> None:
    if size > limits.DECOMPRESSED_MEMBER_BYTES:
        raise ValueError("it is more than 1 GiB uncompressed, the limit for a compressed member")
