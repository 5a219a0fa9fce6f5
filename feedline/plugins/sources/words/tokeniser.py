"""Numbering the words of a text in order of first appearance."""

import re

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.jit import i64, inlined, kernel, u64

#: Set in the last token of each line.
ENDS_LINE = np.uint32(2**31)

_OTHER_SPACES = re.compile("[\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]")
_FNV_START, _FNV_PRIME = u64(0xCBF29CE484222325), u64(0x100000001B3)
_NEWLINE = 10
_WORDS, _BYTES = range(2)


class Tokeniser:
    """A hash table over one buffer of words. Python's dict takes several times as long."""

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
            self._spellings = _grown(self._spellings, 2 * used + text_bytes)
        if words == len(self._counts):
            room = max(2 * len(self._counts), 1024)
            self._counts = _grown(self._counts, room)
            self._starts = _grown(self._starts, room + 1)
            self._slots = _rehashed(self._slots, 2 * room)


def _grown(array: Array, length: int) -> Array:
    grown = np.zeros(length, array.dtype)
    grown[: len(array)] = array
    return grown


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
                out[count - 1] |= ENDS_LINE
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
