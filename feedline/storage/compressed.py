"""Files that are compressed as a whole, known by their first bytes."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import zstandard

#: How many of a file's first bytes tell.
SIGNATURE_BYTES = 10
_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
#: What reading a damaged one raises. bz2 and gzip also raise an OSError that has no number.
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, gzip.BadGzipFile)
# What `zstd --long=31` writes.
_LARGEST_WINDOW = 2**31
# Zstandard expands by up to 2**15 times, and its decoder cannot be told to stop.
_FED_BYTES = 2**12


class _ZstdFrames(io.RawIOBase):
    """zstandard's own reader takes a file that is cut short for a whole one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._ready, self._unused = file, memoryview(b""), b""
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
        self._frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            data, self._unused = self._unused or self._file.read(_FED_BYTES), b""
            if not data:
                if self._frame:
                    raise EOFError("its Zstandard stream is cut short")
                return 0
            self._frame = self._frame or self._decompressor.decompressobj()
            self._ready = memoryview(self._frame.decompress(data))
            if self._frame.eof:
                self._frame, self._unused = None, self._frame.unused_data
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


def open_zstd(file: BinaryIO) -> BinaryIO:
    return io.BufferedReader(_ZstdFrames(file))


_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    # pzstd begins with a frame that is to be skipped.
    rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18": open_zstd,
}


def opener_for(start: bytes) -> Callable[[BinaryIO], BinaryIO] | None:
    """None for a file that is not compressed."""
    return next((opener for mark, opener in _OPENERS.items() if re.match(mark, start)), None)


def decompressed(file: BinaryIO) -> BinaryIO:
    """The content of an open file, from its start."""
    file.seek(0)
    opener = opener_for(file.read(SIGNATURE_BYTES))
    file.seek(0)
    return opener(file) if opener else file


def plain_suffix(name: str) -> str:
    """``.csv`` of ``a.CSV.gz``."""
    stem, dot, last = name.lower().rpartition(".")
    if not dot:
        return ""
    return plain_suffix(stem) if dot + last in _SUFFIXES else dot + last
