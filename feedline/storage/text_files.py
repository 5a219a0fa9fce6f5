"""Text files, however they were saved: any line ending, a byte-order mark, compression."""

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from feedline.core import limits
from feedline.core.errors import UsageError
from feedline.storage import compressed
from feedline.storage.file_kinds import TELLING_BYTES, kind_of

_CHUNK_BYTES = 4 * 2**20
# The encodings that have a byte-order mark. That of UTF-32 begins as that of UTF-16 does.
_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_ENCODING_REMEDY = "Give its encoding, as in encoding='cp1252', or save it as UTF-8."


def read_text(path: Path, encoding: str | None = None, remedy: str = _ENCODING_REMEDY) -> str:
    return "".join(text_chunks(path, encoding, remedy=remedy))


def text_chunks(
    path: Path,
    encoding: str | None = None,
    advance: Callable[[int], None] = lambda count: None,
    remedy: str = _ENCODING_REMEDY,
) -> Iterator[str]:
    """A file's text in pieces, with ``\\n`` for each line ending and no byte-order marks."""
    try:
        with path.open("rb") as file, open_text(file, str(path), encoding, remedy) as text:
            done = 0
            while chunk := text.read(_CHUNK_BYTES):
                if "\0" in chunk:  # As in UTF-16 without a mark.
                    raise UnicodeError
                yield chunk.replace("\ufeff", "")
                advance(file.tell() - done)
                done = file.tell()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from error


def next_line(text: TextIO, shown: str) -> str:
    """Empty at the end. One that is too long is refused before all of it is in memory."""
    if len(line := text.readline(limits.CELL_CHARACTERS)) == limits.CELL_CHARACTERS:
        raise too_long(shown)
    return line


def too_long(shown: str) -> UsageError:
    return UsageError(
        f"{shown} has a line or cell of {limits.CELL_CHARACTERS:,} characters or more, the limit. "
        "Keep such values in files of their own, and name those with files=."
    )


@contextlib.contextmanager
def open_text(
    file: BinaryIO,
    shown: str,
    encoding: str | None = None,
    remedy: str = _ENCODING_REMEDY,
    newline: str | None = None,
) -> Iterator[TextIO]:
    """In the encoding of its mark, else in the one given, else UTF-8. Nothing is guessed."""
    try:
        start = compressed.decompressed(file).read(TELLING_BYTES)
        marked = (each for each in _MARKED if start.startswith("\ufeff".encode(each)))
        encoding = next(marked, encoding or "utf-8")
        try:
            with _decoded(file, encoding, "strict", newline) as text:
                yield text
        except UnicodeError as error:
            if kind := kind_of("", start):
                raise UsageError(f"{shown} is {kind.name}, not text. {kind.remedy}") from error
            number, line = _first_bad_line(file, encoding)
            fault = f"is not {encoding} text. {remedy}"
            if "\0" in line:
                fault = (
                    f"has a NUL character. Remove it, unless the file is not {encoding}. {remedy}"
                )
            raise UsageError(f"{shown}, line {number}, {fault}") from error
    except compressed.DAMAGE as error:
        raise UsageError(
            f"{shown} is a damaged gzip or other packed file ({error}). Restore it."
        ) from error


@contextlib.contextmanager
def _decoded(file: BinaryIO, encoding: str, errors: str, newline: str | None) -> Iterator[TextIO]:
    try:
        text = io.TextIOWrapper(compressed.decompressed(file), encoding, errors, newline)
    except LookupError:
        raise UsageError(f"unknown encoding {encoding!r}. Try 'utf-8' or 'cp1252'.") from None
    try:
        yield text
    finally:
        text.detach()


def _first_bad_line(file: BinaryIO, encoding: str) -> tuple[int, str]:
    with contextlib.suppress(UnicodeError), _decoded(file, encoding, "replace", None) as text:
        for number, line in enumerate(text, 1):
            if "\ufffd" in line or "\0" in line:
                return number, line
    return 1, ""
