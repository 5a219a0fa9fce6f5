"""A corpus tokenised once, in the disk cache. It knows no vocabulary, table or end marker."""

import functools
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
import xxhash

from feedline.core.batch import Array, Indices
from feedline.core.errors import FeedlineError, UsageError
from feedline.core.runtime import buffers
from feedline.core.terminal import progress
from feedline.kernels.jit import i64, inlined, kernel, u64
from feedline.storage.cache.disk_cache import BundleWriter, DiskCache, read_bundle
from feedline.storage.paths import file_stamp
from feedline.storage.text_files import text_chunks

#: Set in the last token of each line.
_ENDS_LINE = np.uint32(2**31)

_OTHER_SPACES = re.compile("[\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]")
_FNV_START, _FNV_PRIME = u64(0xCBF29CE484222325), u64(0x100000001B3)
_NEWLINE = 10
_WORDS, _BYTES = range(2)
_FORMAT = "tokens 2"
#: For random access, the token is noted at which each run of this many pairs begins.
_PAIRS_A_MARK = 32
#: And for each run of this many tokens, where it begins once end markers stand between the lines.
_TOKENS_A_MARK = 64
_LONGEST_WORD = 2**20
_COPIED_BYTES = 2**22
STREAMS = ("input1", "input2", "label1", "label2", "word1", "word2")


class _Tokeniser:
    """Numbers words as they first appear. A dict takes several times as long as this hash table."""

    def __init__(self) -> None:
        self._sizes = np.zeros(2, np.int64)
        self._spellings = np.empty(0, np.uint8)
        self._starts = np.zeros(1, np.int64)
        self._counts = np.zeros(0, np.int64)
        self._slots = np.zeros(0, np.uint64)

    @property
    def counts(self) -> Array:
        return self._counts[: self._sizes[_WORDS]]

    @property
    def spellings(self) -> Array:
        """The words as UTF-8, each followed by a newline."""
        return self._spellings[: self._sizes[_BYTES]]

    def tokens(self, text: str) -> tuple[Array, bool]:
        """Those of a text that ends in whitespace, and whether a line ends before the first."""
        text = text if text.isascii() else _OTHER_SPACES.sub(" ", text)
        data = np.frombuffer(text.encode(), np.uint8)
        out = np.zeros(len(data) // 2 + 2, np.uint32)
        at, count = 0, 1
        while at < len(data):
            self._make_room(len(data))
            tables = self._slots, self._starts, self._counts, self._spellings, self._sizes
            at, count = _tokenise(data, at, out, count, *tables)
        return out[1:count], bool(out[0])

    def _make_room(self, text_bytes: int) -> None:
        words, used = self._sizes.tolist()
        if used + text_bytes > len(self._spellings):
            self._spellings = np.pad(self._spellings[:used], (0, used + text_bytes))
        if words == len(self._counts):
            room = max(2 * len(self._counts), 1024)
            self._counts = np.pad(self._counts, (0, room - words))
            self._starts = np.pad(self._starts, (0, room - words))
            self._slots = _rehashed(self._slots, 2 * room)


@inlined
def _is_space(byte: int) -> bool:
    return byte <= 32 and (byte >= 28 or 9 <= byte <= 13)


@kernel
def _rehashed(old: Array, length: int) -> Array:
    """A slot holds 32 bits of a word's hash above its number plus one, or 0."""
    slots, mask = np.zeros(length, np.uint64), u64(length - 1)
    for entry in old:
        slot = (entry >> u64(32)) & mask
        while entry and slots[slot]:
            slot = (slot + u64(1)) & mask
        if entry:
            slots[slot] = entry
    return slots


@kernel
def _tokenise(
    data: Array,
    at: int,
    out: Array,
    count: int,
    slots: Array,
    starts: Array,
    counts: Array,
    spellings: Array,
    sizes: Array,
) -> tuple[int, int]:
    """Go on until the text ends or the tables are full; return how far, in bytes and tokens."""
    mask = u64(len(slots) - 1)
    while at < len(data) and sizes[_WORDS] < len(counts):
        if _is_space(data[u64(at)]):
            if data[u64(at)] == _NEWLINE:
                out[count - 1] |= _ENDS_LINE
            at += 1
            continue
        start, hashed = at, _FNV_START
        while not _is_space(data[u64(at)]):
            hashed = (hashed ^ u64(data[u64(at)])) * _FNV_PRIME
            at += 1
        hashed = ((hashed ^ (hashed >> u64(29))) * _FNV_START) >> u64(32)
        slot, length, word = hashed & mask, at - start, -1
        while word < 0:
            if not slots[slot]:
                word, first = sizes[_WORDS], sizes[_BYTES]
                slots[slot] = hashed << u64(32) | u64(word + 1)
                for place in range(length):
                    spellings[first + place] = data[start + place]
                spellings[first + length] = _NEWLINE
                sizes[_WORDS], sizes[_BYTES] = word + 1, first + length + 1
                starts[word + 1] = sizes[_BYTES]
            elif slots[slot] >> u64(32) == hashed:
                known = i64(slots[slot] & u64(0xFFFFFFFF)) - 1
                same, first = starts[known + 1] - starts[known] == length + 1, starts[known]
                for place in range(length if same else 0):
                    same &= spellings[u64(first + place)] == data[u64(start + place)]
                word = known if same else -1
            slot = (slot + u64(1)) & mask
        counts[word] += 1
        out[count] = word
        count += 1
    return at, count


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
        raise FeedlineError(f"{arguments[0][0]} has changed since it was opened. Open it again.")
    return corpus


def _write(files: list[Path], encoding: str | None, folder: Path, file: BinaryIO) -> None:
    tokeniser = _Tokeniser()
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
            starts = np.flatnonzero(tokens < _ENDS_LINE)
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
    files: list[Path], encoding: str | None, tokeniser: _Tokeniser, advance: Callable[[int], None]
) -> Iterator[Array]:
    """A chunk is held back until it is known whether its last token ends a line."""
    held = np.zeros(0, np.uint32)
    for path in files:
        for text in _whole_words(path, text_chunks(path, encoding, advance=advance)):
            tokens, line_ended = tokeniser.tokens(text)
            if line_ended:
                held[-1:] |= _ENDS_LINE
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
    word, next_word = u64(first & (_ENDS_LINE - 1)), u64(second & (_ENDS_LINE - 1))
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
                while tokens[u64(at)] >= _ENDS_LINE:
                    at += 1
        for place in range(counts[row]):
            while not has_end_marker and tokens[u64(at)] >= _ENDS_LINE:
                at += 1
            token = tokens[u64(at)]
            following = len(cells) - 1 if token >= _ENDS_LINE else i64(tokens[u64(at + 1)])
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
            if has_end_marker and word >= _ENDS_LINE:
                following = len(cells) - 1
            else:
                at += 1
                following = i64(tokens[u64(at)])
            if place >= 0:
                _put(out, row, place, cells, word, following)
            word, place = following, place + 1
