"""Pictures as channels-first arrays, and telling their files apart."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from feedline.core.batch import Array
from feedline.core.runtime import buffers
from feedline.shards.format.schema import Modes, StoredField

_PLAIN_MODES = {"L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B"}
_SIGNATURES = {"jpg": b"\xff\xd8\xff", "png": b"\x89PNG\r\n\x1a\n"}
#: Where a PNG file states its bits a sample, and its colour type.
PNG_DEPTH_AT, PNG_COLOUR_AT = 24, 25

PICTURE_CODECS = frozenset({"jpg", "jpeg", "png"})
JPEG_SUFFIXES = ("jfif", "jpe", "jpeg", "jpg")
#: Other tools' photos may be grey or CMYK here and there, and are all read as RGB.
PICTURE_MODES = Modes(PICTURE_CODECS, dict.fromkeys(JPEG_SUFFIXES, "RGB"))

#: Top, left, height and width.
Box: TypeAlias = Sequence[int]


class Region(NamedTuple):
    """Some pixels of a picture, each of which stands for ``reduction`` squared of its own."""

    #: H×W×C of uint8.
    pixels: Array
    #: Where they begin, in the picture's own pixels.
    top: int
    left: int
    reduction: int


class OpenPicture(Protocol):
    """What a codec's ``feedline_open_picture`` gives."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    def region(self, box: Box, most_reduction: int) -> tuple[Array, int, int, int] | None:
        """A ``Region`` that covers the box, or None if the file must be decoded as usual."""


def is_pil(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, getattr(module, "Image", ()))


def from_pil(image: Any) -> Array:
    """C×H×W, with palettes expanded and other colour spaces turned into RGB."""
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode not in _PLAIN_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return channels_first(np.asarray(image))


def fits_pillow(planes: Array) -> bool:
    most = {"uint8": 4, "uint16": 1, "float32": 1}.get(planes.dtype.name, 0)
    return planes.ndim == 3 and 1 <= len(planes) <= most


def as_pil(picture: Array) -> Any:
    """Of C×H×W or H×W. None if Pillow has no such mode."""
    from PIL import Image

    if not fits_pillow(planes := picture[None] if picture.ndim == 2 else picture):
        return None
    pixels = planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
    return Image.fromarray(np.array(pixels, order="C"))


def channels_first(pixels: Array) -> Array:
    if pixels.shape[2:] == (3,) and pixels.dtype == np.uint8 and pixels.flags.carray:
        from feedline.kernels.pixels import split_rgb

        planes = buffers.empty((3, *pixels.shape[:2]), np.uint8)
        split_rgb(pixels.reshape(-1), planes.reshape(3, -1))
        return planes
    planes = pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
    return np.array(planes, dtype=planes.dtype.newbyteorder("="), order="C")


def as_rgb(image: Array) -> Array:
    """Three 8-bit channels: grey is repeated, alpha is dropped, 16 bits are scaled down."""
    if image.ndim not in (2, 3):
        raise ValueError(f"a picture is C×H×W or H×W, not of shape {image.shape}")
    if image.ndim == 2:
        image = image[None]
    if image.dtype.kind == "f":
        raise ValueError("a floating-point picture has no 8-bit form")
    if image.dtype != np.uint8:
        # Typed bounds, since NumPy 2.0 refuses a Python number that int16 cannot hold.
        image = (image.clip(np.uint16(0), np.uint16(65535)) >> 8).astype(np.uint8)
    return np.repeat(image[:1], 3, axis=0) if len(image) < 3 else image[:3]


def picture_extension(data: bytes) -> str | None:
    """``jpg`` or ``png`` by content, since file names often say otherwise."""
    return next((name for name, start in _SIGNATURES.items() if data.startswith(start)), None)


def is_palette_png(data: bytes) -> bool:
    return picture_extension(data) == "png" and data[PNG_COLOUR_AT : PNG_COLOUR_AT + 1] == b"\3"


def codec_for_new_values(stored: StoredField) -> str | None:
    """None if it has several, or holds picture files that went in as they were."""
    is_jpeg_files = "jpg" in stored.codecs[0].split(".") and stored.shape is None
    return None if len(stored.codecs) > 1 or stored.mode or is_jpeg_files else stored.codecs[0]
