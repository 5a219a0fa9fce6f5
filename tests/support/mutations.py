"""Sound members of each kind, and ways to spoil them. Run as a module, it fuzzes."""

import ctypes
import gzip
import io
import json
import mmap
import resource
import struct
import sys
import warnings
import zlib

import numpy as np
import zstandard
from PIL import Image

import feedline as fl
from feedline.contract.codec_adapter import Codecs
from feedline.contract.values.copies import is_identical
from feedline.core import limits
from feedline.core.errors import RowError


def npy(array, **options):
    np.lib.format.write_array(buffer := io.BytesIO(), np.asanyarray(array), **options)
    return buffer.getvalue()


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def handmade_png(rng, height, width, depth, colour_type, extra=b"", pieces=1):
    """Noise behind every filter, so each of them is undone on arbitrary bytes."""
    length = (width * {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour_type] * depth + 7) // 8
    lines = rng.integers(0, 256, (height, 1 + length), np.uint8)
    lines[:, 0] = (np.arange(height) + rng.integers(5)) % 5
    stream = np.frombuffer(zlib.compress(lines.tobytes()), np.uint8)
    header = struct.pack(">IIBB3x", width, height, depth, colour_type)
    palette = chunk(b"PLTE", rng.bytes(3 << depth)) if colour_type == 3 else b""
    pixels = b"".join(chunk(b"IDAT", part.tobytes()) for part in np.array_split(stream, pieces))
    parts = chunk(b"IHDR", header), palette, extra, pixels, chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


PNG_KINDS = [(1, 0), (2, 0), (4, 0), (8, 0), (16, 0), (8, 2), (8, 4), (8, 6)]
PNG_KINDS += [(depth, 3) for depth in (1, 2, 4, 8)]


def sound_members(rng):
    text = b"to be or not to be " * 9
    pixels = Image.fromarray(rng.integers(0, 256, (70, 40, 3), np.uint8))
    return {
        "npy": [npy(np.ones(shape, "u2")) for shape in [(), (0,), (7,), (12, 3), (1, 0, 10)]],
        "gz": [gzip.compress(text), gzip.compress(b""), gzip.compress(text, 0) * 2],
        "zst": [zstandard.compress(text), zstandard.compress(rng.bytes(40))],
        "txt": ["één twee 三 🙂".encode(), b""],
        "json": [json.dumps({"a": [1, -0.5e-7, None, True], "é\n": 2**70, "c": "🙂"}).encode()],
        "png": [
            handmade_png(rng, 6, 5, *kind, chunk(b"tEXt", b"Title\0a"), 2) for kind in PNG_KINDS
        ],
        "jpg": [saved(pixels, "JPEG"), saved(pixels, "JPEG", progressive=True, subsampling=0)],
    }


def spoiled(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, how = rng.integers(len(data) + 1), rng.integers(5)
        telling = rng.choice(list(b'\0\xff\x01\x10 ,()0189-.e[]"\\'))
        byte = bytes([telling if rng.integers(2) else rng.integers(256)])
        data[at : at + (1, 1, 0, 1, len(data))[how]] = byte if how < 3 else b""
    return with_sound_checksums(data) if data[1:4] == b"PNG" and rng.integers(4) else bytes(data)


def with_sound_checksums(png):
    at = 8
    while (end := at + 8 + int.from_bytes(png[at : at + 4])) + 4 <= len(png):
        png[end : end + 4] = zlib.crc32(png[at + 4 : end]).to_bytes(4)
        at = end + 4
    return bytes(png)


class Cliff:
    """Puts a member right before a page that ends the process when it is read."""

    def __init__(self):
        size = 4 * mmap.PAGESIZE
        self.memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)[:size]
        edge = ctypes.c_void_p(self.memory.ctypes.data + size)
        assert ctypes.CDLL(None).mprotect(edge, mmap.PAGESIZE, 0) == 0

    def members(self, *members):
        data = self.memory[len(self.memory) - sum(map(len, members)) :]
        data[:] = np.frombuffer(b"".join(members), np.uint8)
        return fl.Members(data, list(map(len, members)))


def outcome(work):
    try:
        return work()
    except Exception as error:
        if {type(error), type(error.__cause__)} & {MemoryError, fl.PluginError}:
            raise
        return RowError


def check(extension, sound, bad, cliff):
    """Whether it decodes. A batch may be laxer than ``decode`` only about what holds no data."""
    chain = Codecs()(extension)
    alone = outcome(lambda: chain.parts[0].codec.decode(bad))
    found = outcome(lambda: chain.decode(cliff.members(sound, bad))[1])
    if found is RowError:
        assert alone is RowError, bad
    elif alone is RowError:
        assert extension in ("gz", "png"), bad
    else:
        found = np.asarray(found) if extension == "npy" else found
        assert is_identical(alone, found), bad
    return found is not RowError


def check_crop(bad, rng):
    """Where both decode, the crop of a file is that of its picture."""
    files = fl.source([{"image": fl.Encoded("jpg", bad)}])
    crop = {"size": 8, "seed": int(rng.integers(100))}
    found = outcome(lambda: files.apply("random_crop", **crop)[0]["image"])
    alone = outcome(lambda: files.map(dict).apply("random_crop", **crop)[0]["image"])
    assert alone is RowError or is_identical(alone, found), bad
    return found is not RowError


def fuzz(rounds, seed=0):
    """How many spoiled members of each kind were still decoded."""
    rng, cliff, decoded = np.random.default_rng(seed), Cliff(), {}
    for extension, members in sound_members(rng).items():
        decoded[extension] = 0
        for number in range(rounds // 4 if extension == "jpg" else rounds):
            sound = members[number % len(members)]
            bad = spoiled(sound, rng)
            is_jpeg = extension == "jpg"
            decoded[extension] += (
                check_crop(bad, rng) if is_jpeg else check(extension, sound, bad, cliff)
            )
    return decoded


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    limits.IMAGE_PIXELS = 2**20
    fuzz(12)  # Kernels compile before the caps are set.
    with open("/proc/self/statm") as status:
        used = int(status.read().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used + 3 * 2**29,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (240, 240))
    print(json.dumps(fuzz(*map(int, sys.argv[1:]))))
