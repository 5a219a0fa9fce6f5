"""Decoding a picture of any format: by Pillow, or by GDAL where Pillow would lose bits or bands."""

import contextlib
import functools
import io
import re
from typing import Any

import numpy as np

from feedline.contract.values.pictures import (
    PNG_COLOUR_AT,
    PNG_DEPTH_AT,
    channels_first,
    from_pil,
    picture_extension,
)
from feedline.core import limits
from feedline.core.batch import Array
from feedline.core.errors import ignoring_warnings
from feedline.plugins.codecs.jpeg_reading import open_jpeg
from feedline.plugins.codecs.orientation import AS_STORED, orientation_of, turned

# For EPS Pillow would run another program, and it cannot decode the others.
_UNREAD_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
_DEEP_PPM = re.compile(rb"P6\s+(#.*\n\s*)*\d+\s+\d+\s+(\d{4,}|[3-9]\d\d)\s")
_BITS_TAG, _SAMPLES_TAG = 258, 277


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
        raise ValueError("it is not a picture in any known format")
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

    with contextlib.suppress(UnidentifiedImageError):
        return Image.open(io.BytesIO(data), formats=_formats())
    return None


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
    return "GTiff" if loses_bands or loses_bits or would_be_turned else None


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
