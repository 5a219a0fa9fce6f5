"""Reading the headers of many JPEG files at once. Only the common, sound forms are taken."""

import numpy as np

from feedline.core import limits
from feedline.core.batch import Array
from feedline.kernels.intrinsics import load8, load64
from feedline.kernels.jit import i64, inlined, kernel
from feedline.storage.members import Members

#: What is found out about each file. No channels mean that it is not taken. ``FIRST_ALIKE`` is the
#: first row that holds the same bytes.
CHANNELS, HEIGHT, WIDTH, MAY_BE_TURNED, FIRST_ALIKE = range(5)

_START, _EXIF, _SCAN = 0xFFD8, 0xFFE1, 0xFFDA
_BASELINE, _PROGRESSIVE, _HUFFMAN, _LAST_FRAME = 0xFFC0, 0xFFC2, 0xFFC4, 0xFFCF
_ORIENTATION, _SHORT, _ENTRY_BYTES = 0x0112, 3, 12
_EXIF_WORD, _XMP_WORD = (int.from_bytes(word, "little") for word in (b"Exif\0\0", b"iff:Orie"))
_XMP_WORD_BYTES = len("iff:Orientation")
#: How far back a repeat is looked for.
_NEAR_ROWS = 1024


def headers_of(members: Members) -> Array:
    facts = np.zeros((len(members), 5), np.int64)
    _read_headers(members.addresses, members.sizes, limits.IMAGE_PIXELS, facts)
    return facts


@inlined
def _short(at: int, is_little: bool) -> int:
    first, second = i64(load8(at)), i64(load8(at + 1))
    return second << 8 | first if is_little else first << 8 | second


@inlined
def _may_be_turned(at: int, stop: int) -> bool:
    """False only if an EXIF or XMP segment surely leaves the picture as it is stored."""
    if at + 14 > stop:
        return True
    if i64(load64(at)) & 0xFFFFFFFFFFFF != _EXIF_WORD:
        for word in range(at, stop - _XMP_WORD_BYTES):
            if i64(load64(word)) == _XMP_WORD:
                value = word + _XMP_WORD_BYTES + (2 if load8(word + _XMP_WORD_BYTES) == 61 else 1)
                if value >= stop or 50 <= load8(value) <= 57:  # A digit from 2 on.
                    return True
        return False
    tiff, is_little = at + 6, load8(at + 6) == 73
    high, low = (tiff + 6, tiff + 4) if is_little else (tiff + 4, tiff + 6)
    table = tiff + _short(low, is_little)
    if _short(tiff + 2, is_little) != 42 or _short(high, is_little) or table + 2 > stop:
        return True
    end = table + 2 + _ENTRY_BYTES * _short(table, is_little)
    for entry in range(table + 2, end if end <= stop else 0, _ENTRY_BYTES):
        if _short(entry, is_little) == _ORIENTATION:
            count = _short(entry + 4, is_little) + _short(entry + 6, is_little)
            is_plain = _short(entry + 2, is_little) == _SHORT and count == 1
            if not is_plain or _short(entry + 8, is_little) > 1:
                return True
    return end > stop


@inlined
def _channels_in(frame: int, stop: int) -> int:
    """0 unless it has 8 bits, and is grey or has one of the usual samplings of colour."""
    count = i64(load8(frame + 5))
    if load8(frame) != 8 or frame + 6 + 3 * count > stop or (count != 1 and count != 3):
        return 0
    luma = load8(frame + 7)
    is_usual = luma == 0x11 or luma == 0x21 or luma == 0x22 or luma == 0x12 or luma == 0x41
    if count == 3 and (load8(frame + 10) != 0x11 or load8(frame + 13) != 0x11):
        return 0
    return count if is_usual else 0


@inlined
def _are_equal(left: int, right: int, size: int) -> bool:
    """Both have at least 8 bytes."""
    at = 0 if left != right else size
    while at < size and load64(left + min(at, size - 8)) == load64(right + min(at, size - 8)):
        at += 8
    return at >= size


@kernel
def _read_headers(addresses: Array, sizes: Array, most_pixels: int, facts: Array) -> None:
    for row in range(len(sizes)):
        at, end, channels = addresses[row] + 2, addresses[row] + sizes[row], 0
        marker = _short(at - 2, False) if sizes[row] > 8 else 0
        is_sound = marker == _START
        while is_sound and marker != _SCAN and at + 4 <= end:
            marker, stop = _short(at, False), at + 2 + _short(at + 2, False)
            is_sound = _BASELINE <= marker < 0xFFFF and at + 4 <= stop <= end
            if is_sound and marker == _EXIF:
                facts[row, MAY_BE_TURNED] |= _may_be_turned(at + 4, stop)
            elif is_sound and marker <= _LAST_FRAME and marker != _HUFFMAN:
                is_sound = marker <= _PROGRESSIVE and at + 10 <= stop and not channels
                if is_sound:
                    facts[row, HEIGHT], facts[row, WIDTH] = (
                        _short(at + 5, False),
                        _short(at + 7, False),
                    )
                    channels = _channels_in(at + 4, stop)
                    is_sound = channels > 0
            at = stop
        pixels = facts[row, HEIGHT] * facts[row, WIDTH]
        is_taken = is_sound and marker == _SCAN and 0 < pixels <= most_pixels
        facts[row, CHANNELS], facts[row, FIRST_ALIKE] = channels * is_taken, row
        for other in range(max(row - _NEAR_ROWS, 0), row * is_taken):
            if sizes[other] == sizes[row] and _are_equal(
                addresses[other], addresses[row], sizes[row]
            ):
                facts[row, FIRST_ALIKE] = facts[other, FIRST_ALIKE]
                break
