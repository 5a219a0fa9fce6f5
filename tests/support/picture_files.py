"""The bytes of picture files, and what Pillow reads from them."""

import io

import numpy as np
from PIL import Image

CLASSES = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 255]), (12, 16))


def saved(image, form, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(out := io.BytesIO(), form, **options)
    return out.getvalue()


def photo(form, seed=0, mode="RGB", **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    return saved(Image.fromarray(pixels).convert(mode), form, **options)


def palette_mask(form="PNG", **options):
    image = Image.frombytes("P", (16, 12), CLASSES.tobytes())
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[7] * 756, 224, 224, 192])
    return saved(image, form, **options)


def as_stored(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).transpose(2, 0, 1)
