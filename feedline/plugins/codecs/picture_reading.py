"""Decoding a picture of any format, and turning it upright by its EXIF tag.

libjpeg-turbo reads JPEG files: whole, or only as far and as finely as a crop needs. Pillow reads
the rest, or GDAL where Pillow would lose bits or bands.
"""

import contextlib
import functools
import io
import re
import struct
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from feedline.contract.values.pictures import (
    PNG_COLOUR_AT,
    PNG_DEPTH_AT,
    Box,
    Region,
    channels_first,
    from_pil,
    picture_extension,
)
from feedline.core import limits
from feedline.core.batch import Array
from feedline.core.errors import ignoring_warnings
from feedline.core.runtime import buffers

# For EPS Pillow would run another program, and it cannot decode the others.
_UNREAD_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
_DEEP_PPM = re.compile(rb"P6\s+(#.*\n\s*)*\d+\s+\d+\s+(\d{4,}|[3-9]\d\d)\s")
_BITS_TAG, _SAMPLES_TAG, _PLANES_TAG, _FORMAT_TAG = 258, 277, 284, 339
_IN_PLANES, _SIGNED = 2, 2

_EXIF, _SCAN, _FILL, _SEQUENTIAL = 0xE1, 0xDA, 0xFF, (0xC0, 0xC1)
_END = b"\xff\xd9"
# Colour is interpolated between rows, so a row is exact only with some more below it.
_SPARE_ROWS = 16
# Below this, two of the decoder's scales may give one size.
_LEAST_SCALED_WIDTH = 16
_UNWRITTEN = np.frombuffer(b"\x00\xff\x13\xe7\x5a\x01\xfe\x80", np.uint8)

#: Whether to swap the axes, and then the steps along rows and columns.
Turn: TypeAlias = tuple[bool, int, int]

AS_STORED: Turn = False, 1, 1
_ORIENTATION_TAG = 0x0112
_TURNS: dict[int, Turn] = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@functools.cache
def _formats() -> tuple[str, ...]:
    from PIL import Image

    Image.init()
    return tuple(name for name in Image.ID if name not in _UNREAD_FORMATS)


@functools.cache
def picture_suffixes() -> tuple[str, ...]:
    """Those of the formats that the installed Pillow reads, with their dots."""
    from PIL import Image

    formats = {*_formats(), "MPO"}
    return tuple(sorted(s for s, name in Image.registered_extensions().items() if name in formats))


def is_tiff(data: bytes) -> bool:
    return bool(_TIFF.match(data))


def decode_image(data: bytes, upright: bool = True, as_numbers: bool = False) -> Array:
    """C×H×W. With ``as_numbers`` a palette is not looked up. A file cut short is an error."""
    if upright and (file := open_jpeg(data)) and (pixels := file.pixels()) is not None:
        return channels_first(pixels)
    if (image := opened(data)) is None:
        if is_tiff(data):
            return _by_gdal(data, "GTiff")
        raise ValueError("it is not a picture in any known format" if data else "the file is empty")
    with image:
        _check_size(image.height, image.width)
        driver = _driver_for(data, image, upright)
        if not driver:
            image.load()  # This turns a TIFF, and takes its tag away.
        turn = orientation_of(image) if upright else AS_STORED
        if driver:
            return turned(_by_gdal(data, driver), turn)
        has_numbers = as_numbers and image.mode in ("P", "PA")
        return turned(np.array(image.getchannel(0))[None] if has_numbers else from_pil(image), turn)


def opened(data: bytes) -> Any:
    """A Pillow image of which only the header has been read, or None."""
    from PIL import Image, UnidentifiedImageError

    if is_tiff(data) and _has_too_many_bands(data):
        return None
    try:
        return Image.open(io.BytesIO(data), formats=_formats())
    except UnidentifiedImageError:
        return None
    except ValueError:
        if picture_extension(data) != "png" or (plain := _without_profile(data)) == data:
            raise
    return opened(plain)


def _has_too_many_bands(data: bytes) -> bool:
    """Pillow would log an error for each such file before it gives up."""
    from PIL import TiffImagePlugin

    with contextlib.suppress(Exception), ignoring_warnings(UserWarning):  # Opening will say why.
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if b"+" in data[2:4] else 8])
        (file := io.BytesIO(data)).seek(tags.next)
        tags.load(file)
        return bool(tags.get(_SAMPLES_TAG, 1) > TiffImagePlugin.MAX_SAMPLESPERPIXEL)
    return False


def _without_profile(png: bytes) -> bytes:
    """Pillow refuses a colour profile or a note of over 1 MiB. Neither changes the pixels."""
    at, kept = 8, [png[:8]]
    while at < len(png):
        stop = at + 12 + int.from_bytes(png[at : at + 4])
        kept += [] if png[at + 4 : at + 8] in (b"iCCP", b"zTXt", b"iTXt") else [png[at:stop]]
        at = stop
    return b"".join(kept)


def _driver_for(data: bytes, image: Any, upright: bool) -> str | None:
    if picture_extension(data) == "png":
        return "PNG" if data[PNG_DEPTH_AT] == 16 and data[PNG_COLOUR_AT] else None
    if _DEEP_PPM.match(data):
        return "PNM"
    if not is_tiff(data) or image.format != "TIFF":
        return None
    samples, bits = image.tag_v2.get(_SAMPLES_TAG, 1), np.max(image.tag_v2.get(_BITS_TAG, 1))
    loses_bands = samples > len(image.getbands()) or image.mode == "RGBX"
    loses_bits = bits > 8 and (samples > 1 or not image.mode.startswith(("I;16", "F")))
    would_be_turned = not upright and orientation_of(image) != AS_STORED
    is_signed = np.max(image.tag_v2.get(_FORMAT_TAG, 1)) == _SIGNED
    is_misread = is_signed or (bits > 8 and image.tag_v2.get(_PLANES_TAG) == _IN_PLANES)
    return "GTiff" if loses_bands or loses_bits or is_misread or would_be_turned else None


def _by_gdal(data: bytes, driver: str) -> Array:
    from rasterio.errors import NotGeoreferencedWarning, RasterioError
    from rasterio.io import MemoryFile

    try:
        with MemoryFile(data) as memory:
            with ignoring_warnings(NotGeoreferencedWarning):
                raster = memory.open(driver=driver)  # It closes with the memory.
            _check_size(raster.height, raster.width * max(raster.count // 4, 1))
            return raster.read()
    except RasterioError as error:
        raise ValueError(f"it is a damaged picture ({error.__cause__ or error})") from None


def _check_size(height: int, width: int) -> None:
    if height * width > limits.IMAGE_PIXELS:
        raise ValueError(
            f"it is {width}×{height}, over the limit of {limits.IMAGE_PIXELS:,} pixels"
        )


@dataclass(frozen=True, slots=True)
class JpegFile:
    data: bytes
    channels: int
    #: As stored, before it is turned upright.
    height: int
    width: int
    upright: Turn

    @property
    def shape(self) -> tuple[int, int, int]:
        if self.upright[0]:
            return self.channels, self.width, self.height
        return self.channels, self.height, self.width

    def pixels(self, reduction: int = 1) -> Array | None:
        """Upright and H×W×C. None leaves a file with any flaw to Pillow, which is laxer."""
        pixels = self._decoded(self.data, self.height, reduction)
        if pixels is None:
            return None
        swap, row_step, column_step = self.upright
        return (pixels.swapaxes(0, 1) if swap else pixels)[::row_step, ::column_step]

    def region(self, box: Box, most_reduction: int) -> Region | None:
        top, left, high, wide = box
        can_scale = self.width >= _LEAST_SCALED_WIDTH
        reduction = next(r for r in (8, 4, 2, 1) if r == 1 or (can_scale and r <= most_reduction))
        if self.upright == AS_STORED:
            pixels = self._down_to(top + high, reduction)
            return None if pixels is None else Region(pixels, 0, 0, reduction)
        if (pixels := self.pixels(reduction)) is None:
            return None
        # A last, partial pixel comes first along an axis that is mirrored.
        above, beside = (
            (side - length * reduction) * (step < 0)
            for side, length, step in zip(
                self.shape[1:], pixels.shape, self.upright[1:], strict=False
            )
        )
        y, x = (top - above) // reduction, (left - beside) // reduction
        bottom, right = -((above - top - high) // reduction), -((beside - left - wide) // reduction)
        part = pixels[y:bottom, x:right]
        return Region(part, above + y * reduction, beside + x * reduction, reduction)

    def _down_to(self, bottom: int, reduction: int) -> Array | None:
        """The decoder stops early if the header says that the picture ends there.

        A file that may be cut short is decoded to its end, so that this is noticed. So is a
        progressive one, whose blocks may be smoothed with those below.
        """
        height = bottom + _SPARE_ROWS
        frame = _segment(self.data, _SEQUENTIAL)
        if height >= self.height or frame is None or not self.data.endswith(_END):
            return self.pixels(reduction)
        shortened = bytearray(self.data)
        shortened[frame + 5 : frame + 7] = height.to_bytes(2)
        return self._decoded(shortened, height, reduction, is_whole=False)

    def _decoded(
        self, data: bytes | bytearray, height: int, reduction: int, is_whole: bool = True
    ) -> Array | None:
        import simplejpeg

        size = -(-height // reduction), -(-self.width // reduction)
        pixels = buffers.empty((*size, self.channels), np.uint8)
        # Stopping early needs strict=False, which also hides errors. So the buffer's end is
        # marked, and decoding has failed if the mark is still there afterwards.
        last = pixels.reshape(-1)[-len(_UNWRITTEN) :]
        if not is_whole:
            last[:] = _UNWRITTEN
        options = {"min_height": size[0], "min_width": size[1]} if reduction > 1 else {}
        space = "GRAY" if self.channels == 1 else "RGB"
        try:
            found = simplejpeg.decode_jpeg(data, space, buffer=pixels, strict=is_whole, **options)
        except (ValueError, KeyError):
            return None
        is_written = is_whole or last.tobytes() != _UNWRITTEN.tobytes()
        return pixels if is_written and found.shape == pixels.shape else None


def open_jpeg(data: bytes) -> JpegFile | None:
    """None leaves CMYK, odd files and those over the limit to Pillow."""
    import simplejpeg

    if picture_extension(data) != "jpg":
        return None
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    if space in ("CMYK", "YCCK") or not 0 < height * width <= limits.IMAGE_PIXELS:
        return None
    return JpegFile(data, 1 if space == "Gray" else 3, height, width, jpeg_orientation(data))


def _walk_to(data: bytes, markers: tuple[int, ...]) -> int:
    """The tables and the tags come as segments, before the scan of the pixels."""
    at, stops = 2, (*markers, _SCAN, _FILL)
    while at + 1 < len(data) and data[at] == 0xFF and data[at + 1] not in stops:
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return at


def _segment(data: bytes, markers: tuple[int, ...]) -> int | None:
    at = _walk_to(data, markers)
    return at if at + 1 < len(data) and data[at] == 0xFF and data[at + 1] in markers else None


def jpeg_orientation(data: bytes) -> Turn:
    at = _walk_to(data, (_EXIF,))
    if data[at : at + 2] == bytes([0xFF, _SCAN]):
        return AS_STORED
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data)) as image:
            return orientation_of(image)
    except (OSError, ValueError, TypeError, SyntaxError, struct.error):
        return AS_STORED


def without_orientation(data: bytes) -> bytes:
    """Without its EXIF and XMP segments, if they would turn it. Its pixels are untouched."""
    if jpeg_orientation(data) != AS_STORED:
        while (at := _segment(data, (_EXIF,))) is not None:
            data = data[:at] + data[at + 2 + int.from_bytes(data[at + 2 : at + 4]) :]
    return data


def orientation_of(image: Any) -> Turn:
    """Of a Pillow image."""
    try:
        return _TURNS.get(int(image.getexif().get(_ORIENTATION_TAG, 1)), AS_STORED)
    except Exception:  # Cameras write broken tags, and viewers show such pictures as stored.
        return AS_STORED


def turn_of(data: bytes) -> Turn:
    if picture_extension(data) == "jpg":
        return jpeg_orientation(data)
    # Pillow decodes a whole PNG to look for a tag after its pixels.
    may_be_tagged = picture_extension(data) != "png" or any(
        word in data for word in (b"eXIf", b"exif", b"xmp")
    )
    return orientation_of(image) if may_be_tagged and (image := opened(data)) else AS_STORED


def turned(planes: Array, turn: Turn) -> Array:
    swap, row_step, column_step = turn
    view = (planes.swapaxes(1, 2) if swap else planes)[:, ::row_step, ::column_step]
    return np.ascontiguousarray(view)
