"""Encoding many pictures as PNG files at once."""

import struct
import zlib
from collections.abc import Sequence

import numpy as np

from feedline.core import buffers
from feedline.core.batch import Array
from feedline.core.compact import Ragged
from feedline.kernels.jit import i64, inlined, kernel, u64
from feedline.plugins.codecs.compressors import deflated
from feedline.plugins.codecs.png_format import SIGNATURE, predicted
from feedline.storage.members import Buffer, Members

_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}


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
    return b"".join([SIGNATURE, *chunks])


def _chunk(kind: bytes, body: Buffer) -> bytes:
    checksum = zlib.crc32(body, zlib.crc32(kind))
    return b"".join([len(body).to_bytes(4), kind, body, checksum.to_bytes(4)])


@inlined
def _residue(kind: int, line: Array, above: Array, at: int, step: int) -> int:
    """As a signed byte."""
    guess = predicted(kind, line[u64(at - step)], above[u64(at)], above[u64(at - step)])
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
