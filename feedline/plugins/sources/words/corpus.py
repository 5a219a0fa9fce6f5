"""A corpus tokenised once, in the disk cache. It knows no vocabulary, table or end marker."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
import xxhash

from feedline.core.batch import Array, Indices
from feedline.core.errors import UsageError, replaced
from feedline.core.runtime import buffers
from feedline.core.runtime.parallel import in_order
from feedline.core.terminal import progress
from feedline.kernels.jit import i64, inlined, kernel, u64
from feedline.plugins.sources.words.tokeniser import ENDS_LINE, Tokeniser, encoded
from feedline.storage.cache.disk_cache import BundleWriter, DiskCache, read_bundle
from feedline.storage.paths import file_stamp
from feedline.storage.text_files import text_chunks

_FORMAT = "tokens 2"
#: For random access, the token is noted at which each run of this many pairs begins.
_PAIRS_A_MARK = 32
#: And for each run of this many tokens, where it begins once end markers stand between the lines.
_TOKENS_A_MARK = 64
_LONGEST_WORD = 2**20
_COPIED_BYTES = 2**22
STREAMS = ("input1", "input2", "label1", "label2", "word1", "word2")


class Corpus:
    def __init__(self, files: list[Path], encoding: str | None, cache: DiskCache) -> None:
        self._arguments = files, encoding, cache
        key = f"{_FORMAT} {encoding} {[file_stamp(file) for file in files]}"
        make = functools.partial(_write, files, encoding, cache.folder)
        parts = read_bundle(cache.get(key, make))
        self._tokens = parts["tokens"]
        self._marks = parts["marks"]
        self._stream_marks = parts["stream marks"]
        self._spellings = parts["words"]
        #: How often each word occurs, in order of first appearance.
        self.counts: Array = parts["counts"]
        #: Lines that are not empty.
        self.lines: int = parts["lines"]
        self.content: str = parts["content"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self._arguments, self.content)

    def words(self) -> list[str]:
        return self._spellings.tobytes().decode().split("\n")[:-1]

    def pair_count(self, with_end_marker: bool, across_lines: bool) -> int:
        words = len(self._tokens) + (self.lines if with_end_marker else 0)
        return max(words - (1 if across_lines else self.lines), 0)

    def streams(
        self, first_pairs: Indices, length: int, cells: Array, end_marker: bool, across_lines: bool
    ) -> Array:
        """``cells`` has the id, row and column of each word, and last those of the end marker.

        Past the last pair there are zeros.
        """
        out = buffers.empty((len(STREAMS), len(first_pairs), length), np.int64)
        counts = np.minimum(self.pair_count(end_marker, across_lines) - first_pairs, length)
        out[:, counts < length] = 0
        fill, marks = (_across, self._stream_marks) if across_lines else (_within, self._marks)
        fill(self._tokens, marks, first_pairs, counts, cells, end_marker, out)
        return out


def _reopened(arguments: tuple[Any, ...], content: str) -> Corpus:
    corpus = Corpus(*arguments)
    if corpus.content != content:
        raise replaced(arguments[0][0])
    return corpus


def _write(files: list[Path], encoding: str | None, folder: Path, file: BinaryIO) -> None:
    tokeniser = Tokeniser()
    hasher = xxhash.xxh3_64()
    writer = BundleWriter(file)
    total = lines = 0
    with (
        tempfile.TemporaryFile(dir=folder) as marks,
        tempfile.TemporaryFile(dir=folder) as stream_marks,
        progress("Tokenising", sum(each.stat().st_size for each in files)) as advance,
    ):

        def noted(tokens: Array) -> Array:
            nonlocal total, lines
            starts = np.flatnonzero(tokens < ENDS_LINE)
            marks.write((starts[(lines - total) % _PAIRS_A_MARK :: _PAIRS_A_MARK] + total).data)
            marked = np.arange(-total % _TOKENS_A_MARK, len(tokens), _TOKENS_A_MARK)
            lines_before = lines + marked - np.searchsorted(starts, marked)
            stream_marks.write((total + marked + lines_before).data)
            total, lines = total + len(tokens), lines + len(tokens) - len(starts)
            hasher.update(tokens.data)
            return tokens

        writer.add("tokens", map(noted, _token_chunks(files, encoding, tokeniser, advance)))
        writer.add("marks", _read_back(marks))
        writer.add("stream marks", _read_back(stream_marks))
    hasher.update(tokeniser.spellings.data)
    writer.add("words", [tokeniser.spellings])
    writer.add("counts", [tokeniser.counts])
    writer.finish(lines=lines, content=hasher.hexdigest())


def _read_back(file: IO[bytes]) -> Iterator[Array]:
    starts = range(0, file.tell() + 1, _COPIED_BYTES)
    file.seek(0)
    return (np.frombuffer(file.read(_COPIED_BYTES), np.int64) for _ in starts)


def _token_chunks(
    files: list[Path], encoding: str | None, tokeniser: Tokeniser, advance: Callable[[int], None]
) -> Iterator[Array]:
    """A chunk is held back until it is known whether its last token ends a line."""
    held = np.zeros(0, np.uint32)
    for path in files:
        texts = _whole_words(path, text_chunks(path, encoding, advance=advance))
        # Words are numbered in order, so one thread does that while this one reads and writes.
        for tokens, line_ended in in_order(tokeniser.tokens, map(encoded, texts), threads=1):
            if line_ended:
                held[-1:] |= ENDS_LINE
            if len(tokens):
                yield held
                held = tokens
    yield held


def _whole_words(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    rest = ""
    for chunk in chunks:
        text = rest + chunk
        rest = "" if text[-1:].isspace() else "".join(text[-_LONGEST_WORD:].rsplit(None, 1)[-1:])
        if len(rest) == _LONGEST_WORD:
            raise UsageError(
                f"{path} has a word of a million characters. Put spaces between words."
            )
        yield text[: len(text) - len(rest)]
    yield rest + "\n"


@inlined
def _put(out: Array, row: int, place: int, cells: Array, first: int, second: int) -> None:
    word, next_word = u64(first & (ENDS_LINE - 1)), u64(second & (ENDS_LINE - 1))
    out[0, row, place] = cells[word, 1]
    out[1, row, place] = out[2, row, place] = cells[word, 2]
    out[3, row, place] = cells[next_word, 1]
    out[4, row, place], out[5, row, place] = cells[word, 0], cells[next_word, 0]


@kernel
def _within(
    tokens: Array,
    marks: Array,
    first_pairs: Indices,
    counts: Indices,
    cells: Array,
    has_end_marker: bool,
    out: Array,
) -> None:
    for row in range(len(first_pairs)):
        # With an end marker each token begins a pair; without, the last of a line does not.
        at = first_pairs[row]
        if not has_end_marker:
            at = marks[first_pairs[row] // _PAIRS_A_MARK]
            for _ in range(first_pairs[row] % _PAIRS_A_MARK):
                at += 1
                while tokens[u64(at)] >= ENDS_LINE:
                    at += 1
        for place in range(counts[row]):
            while not has_end_marker and tokens[u64(at)] >= ENDS_LINE:
                at += 1
            token = tokens[u64(at)]
            following = len(cells) - 1 if token >= ENDS_LINE else i64(tokens[u64(at + 1)])
            _put(out, row, place, cells, token, following)
            at += 1


@kernel
def _across(
    tokens: Array,
    marks: Array,
    first_pairs: Indices,
    counts: Indices,
    cells: Array,
    has_end_marker: bool,
    out: Array,
) -> None:
    for row in range(len(first_pairs)):
        at, place = first_pairs[row], 0
        if has_end_marker:
            mark = i64(np.searchsorted(marks, at, side="right")) - 1
            at, place = mark * _TOKENS_A_MARK, marks[mark] - at
        word = i64(tokens[u64(at)])
        while place < counts[row]:
            if has_end_marker and word >= ENDS_LINE:
                following = len(cells) - 1
            else:
                at += 1
                following = i64(tokens[u64(at)])
            if place >= 0:
                _put(out, row, place, cells, word, following)
            word, place = following, place + 1
