"""Walking the headers of a tar in compiled code: ustar, GNU and PAX."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from feedline.core import limits
from feedline.core.batch import Array
from feedline.kernels.crc32c import ALL_ONES, feed
from feedline.kernels.intrinsics import load64
from feedline.kernels.jit import helper, i64, inlined, kernel, u64
from feedline.shards.format.sidecar import BLOCK

_FAULTS = (
    "",
    "it is cut short",
    "a header is damaged, or this is not a tar",
    f"an extended header is malformed or over {limits.EXTENDED_HEADER_BYTES:,} bytes",
    f"a name is over {limits.NAME_BYTES:,} bytes",
    f"a member is over {limits.MEMBER_BYTES:,} bytes",
    "a member is a sparse file or continues from another volume",
    "there is data after the end of the archive, as when tars are joined with cat",
)
_DONE, _CUT, _BAD_HEADER, _BAD_EXTENSION, _LONG_NAME, _LARGE, _SPARSE, _TRAILING, _FULL = range(9)
_EXTENDED_BYTES = limits.EXTENDED_HEADER_BYTES
_NAME_BYTES = limits.NAME_BYTES
_MEMBER_BYTES = limits.MEMBER_BYTES
_SIZE, _CHECKSUM, _KIND, _MAGIC, _PREFIX = 124, 148, 156, 257, 345
_FILE, _CONTIGUOUS, _LINK, _SYMLINK, _FOLDER, _PIPE = b"071256"
_PAX, _SOLARIS_PAX, _LONG, _GNU_SPARSE, _CONTINUED, _SLASH, _DOT, _SPACE, _ZERO = b"xXLSM/. 0"
_PATH_KEY = np.frombuffer(b"path=", np.uint8)
_SIZE_KEY = np.frombuffer(b"size=", np.uint8)
_SPARSE_KEY = np.frombuffer(b"GNU.sparse.", np.uint8)
_USTAR = np.frombuffer(b"ustar\0", np.uint8)
_SPLIT, _UNSPLIT, _HIDDEN = range(3)
_AT, _COUNT, _NAMES_USED, _LINKS = range(4)


class CutShortError(ValueError):
    """A tar is sound as far as it goes."""


class UnclosedError(CutShortError):
    """It ends between two members."""


@dataclass(frozen=True)
class TarListing:
    """The regular files that are parts of samples. A name is its key, a dot and its suffix."""

    keys: list[bytes]
    suffixes: list[bytes]
    #: Block of the data, size and checksum.
    records: Array
    links: int
    #: The files that are left out for having no dot in their names.
    without_suffix: list[bytes]


def walk(tar: Array, may_be_unclosed: bool = False) -> TarListing:
    """Raises ValueError for a damaged tar."""
    state, status = np.zeros(4, np.int64), _FULL
    records, names = np.empty((0, 3), np.uint32), np.empty(0, np.uint8)
    while status == _FULL:
        room = 2 * len(records) + 4096
        records = np.concatenate([records, np.empty((room - len(records), 3), np.uint32)])
        names = np.concatenate([names, np.empty(32 * room, np.uint8)])
        status = _walk(tar, state, records, names)
    is_unclosed = status == _CUT and state[_COUNT] and not tar[state[_AT] :].any()
    if status != _DONE and not (is_unclosed and may_be_unclosed):
        kind = UnclosedError if is_unclosed else CutShortError if status == _CUT else ValueError
        raise kind(f"{_FAULTS[status]} (at byte {state[_AT]:,})")
    parts = names[: state[_NAMES_USED]].tobytes().split(b"\0")
    keys, suffixes, records, bare = parts[0:-1:2], parts[1::2], records[: state[_COUNT]], []
    if not all(suffixes):
        bare = [key for key, suffix in zip(keys, suffixes, strict=True) if not suffix]
        keys, records = [*compress(keys, suffixes)], records[[*map(bool, suffixes)]]
    return TarListing(keys, [*filter(None, suffixes)], records, int(state[_LINKS]), bare)


@helper
def _number(tar: Array, at: int, length: int, base: int) -> int:
    """Digits between blanks, or GNU's binary form; -1 if it is neither or absurdly large."""
    value, started, ended = 0, False, False
    binary = 1 if base == 8 and tar[at] == 128 else 0
    for byte in tar[at + binary : at + length]:
        if binary:
            value = value * 256 + byte
        elif byte == 0 or byte == _SPACE:
            ended = started
        elif ended or not _ZERO <= byte < _ZERO + base:
            return -1
        else:
            value, started = value * base + byte - _ZERO, True
        if value > 2**50:
            return -1
    return value


@inlined
def _starts_with(tar: Array, at: int, stop: int, text: Array) -> bool:
    same = at + len(text) <= stop
    for place in range(len(text)):
        same = same and tar[at + place] == text[place]
    return same


@inlined
def _text_length(tar: Array, at: int, most: int) -> int:
    length = 0
    while length < most and tar[at + length]:
        length += 1
    return length


@helper
def _is_sound(tar: Array, at: int) -> bool:
    """Old tars summed signed bytes."""
    total = high = 0
    for place in range(at, at + BLOCK):
        total, high = total + tar[u64(place)], high + (tar[u64(place)] >> 7)
    for place in range(at + _CHECKSUM, at + _KIND):
        total += _SPACE - i64(tar[place])
    stated = _number(tar, at + _CHECKSUM, 8, 8)
    return stated == total or stated == total - 256 * high


@helper
def _read_pax(tar: Array, at: int, stop: int, given: Array) -> int:
    """Note a path's place and length, and a size, from records of ``<length> <key>=<value>``."""
    while at < stop and tar[at]:
        digits = 0
        while at + digits < stop and tar[at + digits] != _SPACE:
            digits += 1
        start, end = at + digits + 1, at + _number(tar, at, digits, 10) - 1
        if not start < end < stop or tar[end] != 10:
            return _BAD_EXTENSION
        if _starts_with(tar, start, end, _PATH_KEY):
            given[0] = start + 5
            given[1] = _text_length(tar, start + 5, end - start - 5)
        elif _starts_with(tar, start, end, _SIZE_KEY):
            given[2] = _number(tar, start + 5, end - start - 5, 10)
            if given[2] < 0:
                return _BAD_EXTENSION
        elif _starts_with(tar, start, end, _SPARSE_KEY):
            return _SPARSE
        at = end + 1
    return _DONE


@helper
def _split_name(names: Array, start: int, end: int) -> int:
    """Put a NUL for the first dot of the last part, if the name is one that a sample can have."""
    base = dot = start
    for place in range(start, end):
        if names[place] == _SLASH:
            base = dot = place + 1
        elif names[place] == _DOT and dot == base:
            dot = place
    if base == end or names[base] == _DOT:
        return _HIDDEN
    if dot == base or dot == end - 1:
        return _UNSPLIT
    names[dot] = 0
    return _SPLIT


@kernel
def _walk(tar: Array, state: Array, records: Array, names: Array) -> int:
    # What extended headers say of the next member: its name's place and length, and its size.
    given, at, address = np.full(3, -1), state[_AT], i64(tar.ctypes.data)
    while True:
        if state[_COUNT] == len(records) or state[_NAMES_USED] + _NAME_BYTES + 3 > len(names):
            return _FULL
        if at + BLOCK > len(tar):
            return _CUT
        if not _is_sound(tar, at):
            if load64(address + at) or tar[at : at + BLOCK].any():
                return _BAD_HEADER
            if tar[at:].any():
                return _TRAILING
            return _DONE if at + 2 * BLOCK <= len(tar) and at == state[_AT] else _CUT
        kind = tar[at + _KIND]
        data = at + BLOCK
        size = _number(tar, at + _SIZE, 12, 8)
        is_extension = kind > _CONTIGUOUS and kind != _GNU_SPARSE and kind != _CONTINUED
        size = given[2] if given[2] >= 0 and not is_extension else size
        size = 0 if _LINK <= kind <= _PIPE and size >= 0 else size
        if size < 0:
            return _BAD_HEADER
        if is_extension and size > _EXTENDED_BYTES:
            return _BAD_EXTENSION
        if size > _MEMBER_BYTES or kind in (_GNU_SPARSE, _CONTINUED):
            return _LARGE if size > _MEMBER_BYTES else _SPARSE
        if data + size > len(tar):
            return _CUT
        header, at = at, data + (size + BLOCK - 1) // BLOCK * BLOCK
        if kind == _LONG:
            given[0], given[1] = data, _text_length(tar, data, size)
        elif kind in (_PAX, _SOLARIS_PAX):
            status = _read_pax(tar, data, data + size, given)
            if status != _DONE:
                return status
        if is_extension:
            state[_AT] = at if given[0] < 0 and given[2] < 0 else state[_AT]
            continue
        if given[1] > _NAME_BYTES:
            return _LONG_NAME
        start = end = state[_NAMES_USED]
        if given[0] < 0:
            given[0], given[1] = header, _text_length(tar, header, 100)
            if tar[header + _PREFIX] and _starts_with(tar, header + _MAGIC, data, _USTAR):
                length = _text_length(tar, header + _PREFIX, 155)
                for place in range(length):
                    names[end + place] = tar[header + _PREFIX + place]
                names[end + length], end = _SLASH, end + length + 1
        for place in range(given[1]):
            names[end + place] = tar[given[0] + place]
        end += given[1]
        first = start
        while end - first > 2 and names[first] == _DOT and names[first + 1] == _SLASH:
            first += 2
        if first > start:
            for place in range(end - first):
                names[start + place] = names[first + place]
            end -= first - start
        outcome = _split_name(names, start, end)
        state[_LINKS] += outcome == _SPLIT and kind in (_LINK, _SYMLINK)
        if outcome != _HIDDEN and kind in (0, _FILE, _CONTIGUOUS):
            if outcome == _UNSPLIT:
                names[end], end = 0, end + 1
            row = state[_COUNT]
            checksum = feed(ALL_ONES, address + data, size, i64(0), address + at, i64(0))
            records[row, 0] = data // BLOCK
            records[row, 1] = size
            records[row, 2] = checksum ^ ALL_ONES
            names[end], state[_NAMES_USED], state[_COUNT] = 0, end + 1, row + 1
        given[:], state[_AT] = -1, at
