"""Codecs from bytes to bytes, which follow another in an extension such as ``npy.gz``."""

import functools
import io
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from annotated_types import Ge, Le

from feedline.core import limits
from feedline.plugins.codecs.plain import BytesCodec, need_bytes, with_the_rest
from feedline.storage.compressed import open_zstd
from feedline.storage.members import Buffer, Members, as_members

_GZIP_WINDOW = 31
_PIECE_BYTES, _KEPT_BYTES = 2**16, 2**26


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
        return _within_limit(functools.partial(_inflated, data))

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

        def pieces() -> Iterator[bytes]:
            return iter(functools.partial(open_zstd(io.BytesIO(data)).read, _PIECE_BYTES), b"")

        return _within_limit(pieces)

    def decode_batch(self, members: Members) -> Any:
        from feedline.plugins.codecs.compressors import zstd_decompressed

        contents, done = zstd_decompressed(members)
        return contents if done.all() else with_the_rest(map(bytes, contents), done, members, self)


def _inflated(data: bytes) -> Iterator[bytes]:
    """A file may be several gzip streams, end to end."""
    inflater, fed = zlib.decompressobj(_GZIP_WINDOW), memoryview(data)
    for start in range(0, len(data), _PIECE_BYTES):
        piece = bytes(fed[start : start + _PIECE_BYTES])
        while piece := piece.lstrip(b"\0") if inflater.eof else piece:
            inflater = zlib.decompressobj(_GZIP_WINDOW) if inflater.eof else inflater
            yield inflater.decompress(piece)
            piece = inflater.unused_data
    if not inflater.eof:
        raise ValueError("its gzip stream is cut short")


def _within_limit(pieces: Callable[[], Iterator[bytes]]) -> bytes:
    """A large one is first only counted, so that refusing it takes little memory."""
    kept, size = [], 0
    for piece in pieces():
        _check_size(size := size + len(piece))
        kept += [piece] if size <= _KEPT_BYTES else []
    return b"".join(kept if size <= _KEPT_BYTES else pieces())


def _to_compress(column: Any) -> Members:
    members = as_members(column if isinstance(column, Members) else list(map(need_bytes, column)))
    _check_size(members.sizes.max(initial=0))
    return members


def _check_size(size: int) -> None:
    if size > limits.DECOMPRESSED_MEMBER_BYTES:
        raise ValueError("it is more than 1 GiB uncompressed, the limit for a compressed member")
