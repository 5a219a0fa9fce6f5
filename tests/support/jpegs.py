"""JPEG files of every kind, and ways to spoil them. Run as a module, it fuzzes their crops."""

import resource
import signal
import sys
import warnings
from unittest import mock

import numpy as np
import simplejpeg
from PIL import Image

import feedline as fl
from feedline.core import limits
from feedline.plugins.stages.geometry import pictures
from tests.support.mutations import saved

SAMPLINGS = "444", "422", "420", "440", "411"
KINDS = (*SAMPLINGS, "grey", "progressive", "restarts", "rgb", "turned", "trailer")


def jpeg(rng, height, width, kind):
    pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
    if kind in SAMPLINGS:
        return simplejpeg.encode_jpeg(pixels, 90, colorsubsampling=kind)
    (exif := Image.Exif())[0x0112] = int(rng.integers(1, 9))
    options = {
        "progressive": {"progressive": True, "subsampling": int(rng.integers(3))},
        "restarts": {"restart_marker_blocks": int(rng.integers(1, 5))},
        "rgb": {"keep_rgb": True},
        "turned": {"exif": exif},
    }
    image = Image.fromarray(pixels).convert("L" if kind == "grey" else "RGB")
    return saved(image, "JPEG", **options.get(kind, {})) + b"more" * (kind == "trailer")


def files_of(files, mode=None):
    return fl.source("arrays", data={"image": [fl.Encoded("jpg", each, mode) for each in files]})


def by_codec(pipeline, positions):
    """As where libjpeg cannot be called."""
    with mock.patch.object(pictures, "_sound_library", return_value=None):
        return pipeline.read(positions)


def spoilt(rng, file):
    data = bytearray(file)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(min(len(data), 700) if rng.random() < 0.6 else len(data)))
        match rng.integers(5):
            case 0:
                del data[max(at, 4) :]
            case 1:
                del data[at : at + int(rng.integers(1, 40))]
            case 2:
                data[at:at] = bytes([255, rng.integers(0xC0, 256)])
            case _:
                data[at] = rng.integers(256)
        data = data or bytearray(file)
    return bytes(data)


def fuzz(rounds, seed):
    """A crop is that of the whole picture, or else a named error. Gives how many were errors."""
    rng, errors = np.random.default_rng(seed), 0
    sound = [jpeg(rng, *rng.integers(20, 90, 2), kind) for kind in KINDS * 3]
    for number in range(rounds):
        files = files_of([spoilt(rng, sound[number % len(sound)])])
        try:
            found = files.apply("random_resized_crop", size=9)[0]["image"]
        except fl.SampleError:
            errors += 1
            continue
        try:
            expected = files.map(dict).apply("random_resized_crop", size=9)[0]["image"]
        except fl.SampleError:
            continue  # The damage lies below the crop.
        np.testing.assert_array_equal(found, expected, f"round {number}")
    return errors


def main(rounds, seed):
    warnings.simplefilter("ignore")
    limits.IMAGE_PIXELS = 2**22
    fuzz(200, seed)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    with open("/proc/self/statm") as sizes:
        mapped = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30,) * 2)
    signal.alarm(60 + rounds // 20)
    errors = fuzz(rounds, seed + 1)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - usage.ru_maxrss) // 1024
    print(f"{errors} errors in {rounds} files; {grown} MB more memory")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
