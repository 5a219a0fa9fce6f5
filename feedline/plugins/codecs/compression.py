"""Codecs from bytes to bytes, which follow another in an extension such as ``npy.gz``."""

import gzip
import io
from typing import Any

from feedline.plugins.codecs.plain import need_bytes


class Gzip:
    """gzip over another codec, as in npy.gz. Stock webdataset reads it."""

    thread_safe = True

    def encode(self, value: Any) -> bytes:
        # GzipFile, because gzip.compress writes a header that differs by platform and version.
        buffer = io.BytesIO()
        with gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=6, mtime=0) as file:
            file.write(need_bytes(value))
        return buffer.getvalue()

    def decode(self, data: bytes) -> bytes:
        return gzip.decompress(data)


class Zstd:
    """Zstandard over another codec, as in npy.zst. Faster than gzip; webdataset gives bytes."""

    thread_safe = True

    def encode(self, value: Any) -> bytes:
        import zstandard

        return zstandard.compress(need_bytes(value), level=3)

    def decode(self, data: bytes) -> bytes:
        import zstandard

        return zstandard.decompress(data)
