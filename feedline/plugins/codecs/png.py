"""Decoding and encoding many PNG files at once, as channels-first arrays.

Only common, sound files are decoded: not interlaced, animated or tagged with an orientation,
without a transparent colour, and with 16 bits only if grey. The others are left to Pillow.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core import limits
from feedline.core.batch import Array
from feedline.core.compact import Ragged
from feedline.core.runtime import buffers
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import helper, i32, i64, inlined, kernel, u64
from feedline.plugins.codecs.compressors import deflated, inflated
from feedline.storage.members import Buffer, Members

_SIGNATURE = np.frombuffer(b"\x89PNG\r\n\x1a\n", np.uint8).copy()
# What is found out about each file. A height of 0 means that it is not taken.
_HEIGHT, _WIDTH, _DEPTH, _SAMPLES, _PALETTE_AT, _COLOURS, _STREAM_SIZE = range(7)
_PALETTE = 3
#: For each colour type, the samples in a pixel.
_SAMPLES_OF = np.array([1, 0, 3, 1, 2, 0, 4])
_FRAME_BYTES = 12
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_IHDR, _PLTE, _IDAT, _IEND = map(int.from_bytes, b"IHDR PLTE IDAT IEND".split())
_HARMLESS = np.array([*map(int.from_bytes, b"bKGD cHRM gAMA iCCP pHYs sBIT sRGB tIME".split())])
_TEXTS = np.array([*map(int.from_bytes, b"iTXt tEXt zTXt".split())])
# Pillow acts on "exif", "Raw profile type exif", "XML:com.adobe.xmp" and other lower-case keys.
_HARMLESS_INITIALS = np.array([chr(code) in "ABCDEFGHIJKLMNOPQSTUVWYZ" for code in range(256)])
_DATE = int.from_bytes(b"date")
_CRC_TABLE = np.array([zlib.crc32(bytes([byte]), 2**32 - 1) ^ (2**32 - 1) for byte in range(256)])


def pictures_in(members: Members) -> tuple[Ragged, Array]:
    """The pictures, and which of them were decoded. The others are empty."""
    files, starts = members.joined(), np.cumsum(members.sizes) - members.sizes
    streams = buffers.empty(files.shape, np.uint8)
    facts = np.zeros((len(members), 7), np.int64)
    _read_chunks(files, starts, members.sizes, streams, facts)
    heights, widths, depths, samples, _, colours, stream_sizes = facts.T

    is_wide = depths == 16
    dtype = np.dtype("<u2" if is_wide.all() else np.uint8)
    taken = (heights > 0) & (heights * widths <= limits.IMAGE_PIXELS) & (is_wide == is_wide.all())
    raw_sizes = taken * heights * (1 + (widths * samples * depths + 7) // 8)
    raw, done = inflated(Members(streams, stream_sizes * taken, starts), raw_sizes, "zlib")
    done &= taken

    shapes = np.stack([np.where(colours, 3, samples), heights, widths], axis=1) * done[:, None]
    sizes = shapes.prod(axis=1) * dtype.itemsize
    out = buffers.empty((int(sizes.sum()),), np.uint8)
    _to_planes(raw.addresses, facts, files, out, np.cumsum(sizes) - sizes, done)
    return Ragged(out.view(dtype), shapes), done


@inlined
def _number(data: Array, at: int) -> int:
    return i64(data[at]) << 24 | i64(data[at + 1]) << 16 | i64(data[at + 2]) << 8 | data[at + 3]


@helper
def _is_among(kind: int, kinds: Array) -> bool:
    found = False
    for place in range(len(kinds)):
        found |= kinds[place] == kind
    return found


@kernel
def _read_chunks(files: Array, starts: Array, sizes: Array, streams: Array, facts: Array) -> None:
    """Gathers each file's compressed pixels into ``streams``, where that file starts."""
    for row in range(len(sizes)):
        start, end = starts[row], starts[row] + sizes[row]
        is_sound = sizes[row] > len(_SIGNATURE)
        for place in range(len(_SIGNATURE) * is_sound):
            is_sound &= files[start + place] == _SIGNATURE[place]
        at, height, colour_type, last_kind, gathered = start + len(_SIGNATURE), 0, 0, 0, 0
        while is_sound and last_kind != _IEND:
            if at + _FRAME_BYTES > end or at + _FRAME_BYTES + _number(files, at) > end:
                break
            length, kind, body = _number(files, at), _number(files, at + 4), at + 8
            if kind == _IDAT:  # The stream has a checksum of its own.
                is_sound = height > 0 and (last_kind == _IDAT or gathered == 0) and length > 0
                target = i64(streams.ctypes.data) + start + gathered
                copy_bytes(target, i64(files.ctypes.data) + body, length)
                gathered += length
            elif last_kind == 0:
                if kind != _IHDR or length != 13 or _number(files, body + 9) & 0xFFFFFF:
                    break
                width, height = _number(files, body), _number(files, body + 4)
                depth, colour_type = i64(files[body + 8]), i64(files[body + 9])
                samples = _SAMPLES_OF[colour_type] if colour_type < len(_SAMPLES_OF) else 0
                is_narrow = samples == 1 and (depth == 1 or depth == 2 or depth == 4)
                is_sound = samples > 0 and 0 < width < 2**24 and 0 < height < 2**24
                is_sound &= depth == 8 or is_narrow or (depth == 16 and colour_type == 0)
                facts[row, _WIDTH], facts[row, _DEPTH], facts[row, _SAMPLES] = width, depth, samples
            elif kind == _PLTE:
                is_sound = colour_type == _PALETTE and gathered == 0 and length % 3 == 0
                is_sound &= length <= 3 * 256 and facts[row, _COLOURS] == 0
                facts[row, _PALETTE_AT], facts[row, _COLOURS] = body, length // 3
            elif _is_among(kind, _TEXTS):
                is_sound = _HARMLESS_INITIALS[files[body]] or _number(files, body) == _DATE
            else:
                is_sound = kind == _IEND or _is_among(kind, _HARMLESS)
            if kind != _IDAT:
                checksum = 0xFFFFFFFF
                for place in range(at + 4, body + length):
                    checksum = _CRC_TABLE[(checksum ^ files[place]) & 255] ^ checksum >> 8
                is_sound &= checksum ^ 0xFFFFFFFF == _number(files, body + length)
            at, last_kind = at + _FRAME_BYTES + length, kind
        has_its_palette = (colour_type == _PALETTE) == (facts[row, _COLOURS] > 0)
        if is_sound and last_kind == _IEND and has_its_palette:
            facts[row, _HEIGHT], facts[row, _STREAM_SIZE] = height, gathered


@inlined
def _predicted(kind: int, left: Any, up: Any, corner: Any) -> Any:
    """What a filter from 1 to 4 expects a byte to be, from those of the neighbouring pixels."""
    if kind < 4:
        return i32(left if kind == 1 else up if kind == 2 else (i32(left) + i32(up)) >> 1)
    from_left, from_up = abs(i32(up) - i32(corner)), abs(i32(left) - i32(corner))
    from_corner = abs(i32(left) + i32(up) - 2 * i32(corner))
    nearer = left if from_left <= from_up else up
    return i32(nearer if min(from_left, from_up) <= from_corner else corner)


@inlined
def _unfilter(kind: int, line: Array, above: Array, length: int, step: int) -> None:
    """Both lines begin with a pixel of zeros, ``step`` bytes long."""
    if kind == 2:
        for at in range(step, step + length):
            line[u64(at)] += above[u64(at)]
    elif kind:
        for at in range(step, step + length):
            left, up, corner = line[u64(at - step)], above[u64(at)], above[u64(at - step)]
            line[u64(at)] += _predicted(kind, left, up, corner)


@kernel
def _to_planes(
    addresses: Array, facts: Array, files: Array, out: Array, starts: Array, done: Array
) -> None:
    for row in range(len(done)):
        if not done[row]:
            continue
        height, width, depth = facts[row, _HEIGHT], facts[row, _WIDTH], facts[row, _DEPTH]
        samples, colours = facts[row, _SAMPLES], facts[row, _COLOURS]
        length, step = (width * samples * depth + 7) // 8, max(samples * depth // 8, 1)
        line, above = np.zeros(step + length, np.uint8), np.zeros(step + length, np.uint8)
        for y in range(height):
            line, above = above, line
            # The filter's kind comes along, into the last of the zeros.
            copy_bytes(
                i64(line.ctypes.data) + step - 1, addresses[row] + y * (1 + length), 1 + length
            )
            kind, line[step - 1] = i64(line[step - 1]), 0
            done[row] &= kind <= 4
            _unfilter(kind, line, above, length, step)
            to = starts[row] + y * width
            if depth == 16:
                for at in range(length):
                    out[to + y * width + (at ^ 1)] = line[step + at]
            elif depth == 8 and not colours:
                for plane in range(samples):
                    for x in range(width):
                        out[u64(to + x)] = line[u64(step + x * samples + plane)]
                    to += height * width
            else:
                highest = (1 << depth) - 1
                for x in range(width):
                    bit = x * depth
                    value = line[step + (bit >> 3)] >> (8 - depth - (bit & 7)) & highest
                    if not colours:
                        out[to + x] = value * (255 // highest)
                    elif value >= colours:
                        done[row] = False
                    else:
                        for plane in range(3):
                            colour = files[facts[row, _PALETTE_AT] + 3 * value + plane]
                            out[to + plane * height * width + x] = colour


def files_of(pictures: Ragged, level: int) -> list[bytes]:
    """Each is C×H×W and not empty: of uint8, or of uint16 with one channel."""
    size = pictures.values.itemsize
    data = pictures.values.astype(f">u{size}", copy=False).view(np.uint8)
    raw_sizes = pictures.sizes * size + pictures.shapes[:, 1]
    raw = buffers.empty((int(raw_sizes.sum()),), np.uint8)
    _filter(data, pictures.starts * size, pictures.shapes, size, raw)
    streams = deflated(Members(raw, raw_sizes), level, "zlib")
    shapes = pictures.shapes.tolist()
    return [_file(shape, 8 * size, each) for shape, each in zip(shapes, streams, strict=True)]


def _file(shape: Sequence[int], depth: int, stream: Buffer) -> bytes:
    channels, height, width = shape
    header = struct.pack(">IIBB3x", width, height, depth, _COLOUR_TYPES[channels])
    chunks = _chunk(b"IHDR", header), _chunk(b"IDAT", stream), _chunk(b"IEND", b"")
    return b"".join([_SIGNATURE.tobytes(), *chunks])


def _chunk(kind: bytes, body: Buffer) -> bytes:
    checksum = zlib.crc32(body, zlib.crc32(kind))
    return b"".join([len(body).to_bytes(4), kind, body, checksum.to_bytes(4)])


@inlined
def _residue(kind: int, line: Array, above: Array, at: int, step: int) -> int:
    """As a signed byte."""
    guess = _predicted(kind, line[u64(at - step)], above[u64(at)], above[u64(at - step)])
    return ((line[u64(at)] - guess * (kind > 0) + 128) & 255) - 128


@kernel
def _filter(data: Array, starts: Array, shapes: Array, size: int, raw: Array) -> None:
    """Each line gets the filter that leaves the smallest residues."""
    to = 0
    for row in range(len(starts)):
        channels, height, width = shapes[row, 0], shapes[row, 1], shapes[row, 2]
        step, length = channels * size, channels * size * width
        line, above = np.zeros(step + length, np.uint8), np.zeros(step + length, np.uint8)
        for y in range(height):
            line, above = above, line
            for plane in range(channels):
                first = starts[row] + (plane * height + y) * width * size
                for x in range(width * size):
                    line[u64(step + x * channels + plane)] = data[u64(first + x)]
            best, least = 0, 2**62
            for kind in range(5):
                total = 0
                for at in range(step, step + length):
                    total += abs(i64(_residue(kind, line, above, at, step)))
                if total < least:
                    best, least = kind, total
            raw[to] = best
            for at in range(length):
                raw[u64(to + 1 + at)] = _residue(best, line, above, step + at, step)
            to += 1 + length
