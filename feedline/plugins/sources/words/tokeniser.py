"""Numbering the words of a text as they first appear.

With a large vocabulary the time goes on waiting for memory. So a short word lies in its slot of
the hash table itself, and the slots of many words are asked for before the first is looked at.
"""

import re

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.intrinsics import bit_length, load8, load64, prefetch
from feedline.kernels.jit import i64, inlined, kernel, u64

#: Set in the last token of each line.
ENDS_LINE = np.uint32(2**31)

_OTHER_SPACES = re.compile("[\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]")
_NEWLINE = 10
_WORDS, _BYTES = range(2)
_AT_ONCE = 256
#: The bytes of a word that fit into a key. A longer one's key is its hash, with the top bit set.
_SHORT, _HASHED = 7, u64(2**63)
_ONES, _HIGH_BITS = u64(0x0101010101010101), u64(0x8080808080808080)
_ODD = u64(0x9E3779B97F4A7C15)


def encoded(text: str) -> Array:
    """A text that ends in whitespace, with room after it: words are read eight bytes at a time."""
    text = text if text.isascii() else _OTHER_SPACES.sub(" ", text)
    return np.frombuffer(text.encode() + bytes(8), np.uint8)[:-8]


class Tokeniser:
    def __init__(self) -> None:
        self._sizes = np.zeros(2, np.int64)
        self._spellings = np.empty(0, np.uint8)
        self._starts = np.zeros(1, np.int64)
        self._counts = np.zeros(0, np.int64)
        #: A key, or 0, and the number of its word.
        self._slots = np.zeros((0, 2), np.uint64)

    @property
    def counts(self) -> Array:
        return self._counts[: self._sizes[_WORDS]]

    @property
    def spellings(self) -> Array:
        """The words as UTF-8, each followed by a newline."""
        return self._spellings[: self._sizes[_BYTES]]

    def tokens(self, data: Array) -> tuple[Array, bool]:
        """Those of an ``encoded`` text, and whether a line ends before the first."""
        out = np.empty(len(data) // 2 + 2, np.uint32)
        at, count, out[0] = 0, 1, 0
        while at < len(data):
            self._make_room(len(data))
            tables = self._slots, self._starts, self._counts, self._spellings, self._sizes
            at, count = _tokenise(data, at, out, count, *tables)
        return out[1:count], bool(out[0])

    def _make_room(self, text_bytes: int) -> None:
        words, used = self._sizes.tolist()
        if used + text_bytes > len(self._spellings):
            self._spellings = np.pad(self._spellings[:used], (0, used + 2 * text_bytes))
        if words + _AT_ONCE > len(self._counts):
            more = max(len(self._counts), 1024)
            self._counts, self._starts = (
                np.pad(e, (0, more)) for e in (self._counts, self._starts)
            )
            # NumPy asks for huge pages, and numba does not.
            old, self._slots = self._slots, np.zeros((2 * len(self._counts), 2), np.uint64)
            _rehash(old, self._slots)


@inlined
def _is_space(byte: int) -> bool:
    return byte <= 32 and (byte >= 28 or 9 <= byte <= 13)


@inlined
def _slot_of(key: int, mask: int) -> int:
    return ((key ^ (key >> u64(29))) * _ODD >> u64(32)) & mask


@kernel
def _rehash(old: Array, slots: Array) -> None:
    mask = u64(len(slots) - 1)
    for row in range(len(old)):
        key = old[row, 0]
        if key != 0:
            slot = _slot_of(key, mask)
            while slots[slot, 0] != 0:
                slot = (slot + u64(1)) & mask
            slots[slot, 0], slots[slot, 1] = key, old[row, 1]


@inlined
def _word_at(address: int, start: int) -> tuple[int, int]:
    """Its key and its end."""
    eight = u64(load64(address + start))
    # The lowest bit of this lies in the first byte that is 32 or less.
    low = (eight - _ONES * u64(33)) & ~eight & _HIGH_BITS
    end = start + (i64(bit_length(low & (~low + u64(1))) >> u64(3)) - 1 if low else 8)
    while not _is_space(load8(address + end)):
        end += 1
    length = u64(end - start)
    if length <= u64(_SHORT):
        return eight & ((u64(1) << length * u64(8)) - u64(1)) | length << u64(56), end
    hashed = length
    for at in range(start, end, 8):
        hashed = (hashed ^ u64(load64(address + min(at, end - 8)))) * _ODD
        hashed ^= hashed >> u64(32)
    return hashed | _HASHED, end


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
    keys, spans = np.empty(_AT_ONCE, np.uint64), np.empty((_AT_ONCE, 2), np.int64)
    while at < len(data) and sizes[_WORDS] + _AT_ONCE <= len(counts):
        found = 0
        while at < len(data) and found < _AT_ONCE:
            if not _is_space(data[u64(at)]):
                spans[found, 0] = at
                keys[found], at = _word_at(i64(data.ctypes.data), at)
                prefetch(i64(slots.ctypes.data) + 16 * i64(_slot_of(keys[found], mask)))
                spans[found, 1], out[count + found], found = at, 0, found + 1
            if data[u64(at)] == _NEWLINE:
                out[count + found - 1] |= ENDS_LINE
            at += 1
        for number in range(found):
            key, start, length = keys[number], spans[number, 0], spans[number, 1] - spans[number, 0]
            slot, word = _slot_of(key, mask), -1
            while word < 0:
                if slots[slot, 0] == key:
                    word = i64(slots[slot, 1])
                    if key & _HASHED:
                        same, first = starts[word + 1] - starts[word] == length + 1, starts[word]
                        for place in range(length if same else 0):
                            same &= spellings[u64(first + place)] == data[u64(start + place)]
                        word = word if same else -1
                elif not slots[slot, 0]:
                    word, first = sizes[_WORDS], sizes[_BYTES]
                    slots[slot, 0], slots[slot, 1] = key, word
                    for place in range(length):
                        spellings[first + place] = data[start + place]
                    spellings[first + length] = _NEWLINE
                    sizes[_WORDS], sizes[_BYTES] = word + 1, first + length + 1
                    starts[word + 1] = sizes[_BYTES]
                slot = (slot + u64(1)) & mask
            out[count + number] |= word
        for number in range(found):
            counts[u64(out[count + number] & (ENDS_LINE - 1))] += 1
        count += found
    return at, count
