"""Text files, however they were saved: any line ending, a byte-order mark, compression."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

from feedline.core.errors import UsageError
from feedline.storage import compressed
from feedline.storage.file_kinds import Kind, kind_of

_CHUNK_BYTES = 4 * 2**20
_ENCODING_REMEDY = "Give its encoding, as in encoding='cp1252', or save it as UTF-8."


def read_text(path: Path, *encodings: str, remedy: str = _ENCODING_REMEDY) -> str:
    return "".join(text_chunks(path, *encodings, remedy=remedy))


def text_chunks(
    path: Path,
    *encodings: str,
    advance: Callable[[int], None] = lambda count: None,
    remedy: str = _ENCODING_REMEDY,
) -> Iterator[str]:
    """A file's text in pieces, with ``\\n`` for each line ending and no byte-order marks."""
    try:
        with path.open("rb") as file, open_text(file, str(path), encodings, remedy) as text:
            done = 0
            while chunk := text.read(_CHUNK_BYTES):
                if "\0" in chunk:  # As in UTF-16 without a mark.
                    raise UnicodeError
                yield chunk.replace("\ufeff", "")
                advance(file.tell() - done)
                done = file.tell()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from error


@contextlib.contextmanager
def open_text(
    file: BinaryIO,
    shown: str,
    encodings: Sequence[str] = (),
    remedy: str = _ENCODING_REMEDY,
    newline: str | None = None,
) -> Iterator[TextIO]:
    """In the encoding of its mark, else the first of ``encodings`` that fits, else UTF-8."""
    try:
        start = compressed.decompressed(file).read(_CHUNK_BYTES if len(encodings) > 1 else 512)
        encoding = _encoding_of(start, encodings or ["utf-8"])
        try:
            with _decoded(file, encoding, "strict", newline) as text:
                yield text
        except UnicodeError as error:
            line, kind = _first_bad_line(file, encoding), kind_of("", start)
            raise _not_text(shown, line, encoding, kind, remedy) from error
    except compressed.DAMAGE as error:
        raise UsageError(
            f"{shown} is a damaged gzip or other packed file ({error}). Restore it."
        ) from error


def _encoding_of(start: bytes, encodings: Sequence[str]) -> str:
    from bs4 import UnicodeDammit

    verdict = UnicodeDammit(start + b"    ", user_encodings=encodings)
    fitting = (each for each in encodings if each.lower() == verdict.original_encoding)
    return verdict.detector.sniffed_encoding or next(fitting, encodings[-1])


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


def _first_bad_line(file: BinaryIO, encoding: str) -> int:
    with contextlib.suppress(UnicodeError), _decoded(file, encoding, "replace", None) as text:
        return next((n for n, line in enumerate(text, 1) if "\ufffd" in line or "\0" in line), 1)
    return 1


def _not_text(shown: str, line: int, encoding: str, kind: Kind | None, remedy: str) -> UsageError:
    if kind:
        return UsageError(f"{shown} is {kind.name}, not text. {kind.remedy}")
    return UsageError(f"{shown}, line {line}, is not {encoding} text. {remedy}")
