"""Decoding JPEG files with libjpeg-turbo: whole, or only as far and as finely as a crop needs."""

import io
import struct
from dataclasses import dataclass

import numpy as np

from feedline.contract.values.pictures import Box, Region, picture_extension
from feedline.core import limits
from feedline.core.batch import Array
from feedline.core.runtime import buffers
from feedline.plugins.codecs.orientation import AS_STORED, Turn, orientation_of

_EXIF, _SCAN, _FILL, _FRAMES = 0xE1, 0xDA, 0xFF, (0xC0, 0xC1, 0xC2)
_END = b"\xff\xd9"
# Colour is interpolated between rows, so a row is exact only with some more below it.
_SPARE_ROWS = 16
# Below this, two of the decoder's scales may give one size.
_LEAST_SCALED_WIDTH = 16
_UNWRITTEN = np.frombuffer(b"\x00\xff\x13\xe7\x5a\x01\xfe\x80", np.uint8)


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

        It cannot skip anything else safely: libjpeg's own interface for regions ends the process
        on a bad file. One that may be cut short is decoded to its end, so that this is noticed.
        """
        height = bottom + _SPARE_ROWS
        frame = _segment(self.data, _FRAMES)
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
