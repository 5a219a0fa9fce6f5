"""Text files, however they were saved: any line ending, a byte-order mark, gzip."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from feedline.core.errors import UsageError

_CHUNK_BYTES = 4 * 2**20
# The marks of UTF-32 come first, since one of them starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_ENCODING_REMEDY = "Give its encoding, as in encoding='cp1252', or save it as UTF-8."


def read_text(path: Path, encoding: str | None = None, remedy: str = _ENCODING_REMEDY) -> str:
    return "".join(text_chunks(path, encoding, remedy=remedy))


def text_chunks(
    path: Path,
    encoding: str | None = None,
    advance: Callable[[int], None] = lambda count: None,
    remedy: str = _ENCODING_REMEDY,
) -> Iterator[str]:
    """A file's text in pieces, with ``\\n`` for each line ending and no byte-order marks.

    A mark decides the encoding; otherwise ``encoding`` does, and by default it is UTF-8.
    """
    try:
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            stream: Any = gzip.GzipFile(fileobj=file) if zipped else file
            data, done, lines = stream.read(_CHUNK_BYTES), 0, 1
            marked = (name for mark, name in _MARKS.items() if data.startswith(mark))
            encoding = next(marked, encoding or "utf-8")
            decoder = io.IncrementalNewlineDecoder(_decoder(encoding), translate=True)
            while True:
                text = decoder.decode(data, final=not data)
                # A NUL marks undecodable bytes, and is a sign of UTF-16 without a mark as well.
                if (fault := text.find("\0")) >= 0:
                    line = lines + text.count("\n", 0, fault)
                    raise UsageError(f"{path}, line {line}, is not {encoding} text. {remedy}")
                yield text.replace("\ufeff", "")
                advance(file.tell() - done)
                if not data:
                    return
                data = stream.read(_CHUNK_BYTES)
                done = file.tell()
                lines += text.count("\n")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a damaged gzip file ({error}). Restore it.") from error
    except UnicodeError as error:
        raise UsageError(f"{path}, line 1, is not {encoding} text ({error}). {remedy}") from error
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        return codecs.getincrementaldecoder(encoding)("feedline-nul")
    except LookupError:
        raise UsageError(f"unknown encoding {encoding!r}. Try 'utf-8' or 'cp1252'.") from None


codecs.register_error("feedline-nul", lambda error: ("\0", getattr(error, "end", 0)))
