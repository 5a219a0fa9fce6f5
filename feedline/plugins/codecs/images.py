"""PNG and JPEG. Pictures are channels-first arrays, turned upright by their EXIF tag."""

import io
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Le

from feedline.contract.values.pictures import (
    as_pil,
    fits_pillow,
    from_pil,
    is_pil,
    picture_extension,
)
from feedline.core.batch import Array
from feedline.core.compact import Ragged, as_ragged
from feedline.plugins.codecs.picture_reading import JpegFile, decode_image, open_jpeg
from feedline.plugins.codecs.plain import BuiltinCodec, with_the_rest
from feedline.storage.members import Members


class Png(BuiltinCodec):
    """A lossless picture: uint8 with 1 to 4 channels, or uint16 with one.

    It takes arrays of C×H×W or H×W, Pillow images, and the bytes of PNG files, which are stored as
    they are. It decodes to C×H×W.

    Args:
        level: From 0, for no compression, to 9, for the smallest and slowest. It is given as in
            ``"png(level=9)"``.
    """

    def __init__(self, level: Annotated[int, Ge(0), Le(9)] = 6) -> None:
        self._level = level

    def feedline_holds(self, value: Any) -> bool:
        if is_pil(value):
            return value.mode not in ("I", "F")
        if isinstance(value, np.ndarray):
            return value.ndim == 3 and value.dtype.kind == "u" and fits_pillow(value)
        return isinstance(value, bytes) and picture_extension(value) == "png"

    def encode(self, value: Any) -> bytes:
        from feedline.plugins.codecs.png import files_of

        if isinstance(value, bytes):
            return _already_encoded(value, "png")
        image = _png_planes(value)
        return files_of(Ragged(image.reshape(-1), [image.shape]), self._level)[0]

    def encode_batch(self, column: Any) -> list[bytes]:
        from feedline.plugins.codecs.png import files_of

        has_files = isinstance(column, list) and any(isinstance(v, bytes) for v in column)
        pictures = None if has_files else as_ragged(list(map(_png_planes, column)))
        return (
            list(map(self.encode, column)) if pictures is None else files_of(pictures, self._level)
        )

    def decode(self, data: bytes) -> Array:
        return decode_image(data)

    def decode_batch(self, members: Members) -> Any:
        from feedline.plugins.codecs.png import pictures_in

        pictures, done = pictures_in(members)
        if not done.all():
            return with_the_rest(pictures, done, members, self)
        return pictures.expanded() if (pictures.shapes == pictures.shapes[:1]).all() else pictures


class Jpeg(BuiltinCodec):
    """A lossy picture: uint8 with 1 or 3 channels.

    It takes arrays of C×H×W or H×W, Pillow images, and the bytes of JPEG files, which are stored as
    they are. It decodes to C×H×W. Pixels are only ever encoded with it if ``codecs`` asks for that.

    Args:
        quality: From 1, for the smallest, to 100, for the most faithful. It is given as in
            ``"jpg(quality=90)"``. Colour is never subsampled.
    """

    feedline_lossy = True

    def __init__(self, quality: Annotated[int, Ge(1), Le(100)] = 95) -> None:
        self._quality = quality

    def feedline_holds(self, value: Any) -> bool:
        return isinstance(value, bytes) and picture_extension(value) == "jpg"

    def encode(self, value: Any) -> bytes:
        if isinstance(value, bytes):
            return _already_encoded(value, "jpg")
        image = _planes(value)
        if image.dtype != np.uint8 or len(image) not in (1, 3):
            raise ValueError(f"JPEG cannot hold {len(image)} channels of {image.dtype}; use npy")
        return saved(image, format="JPEG", quality=self._quality, subsampling=0)

    def decode(self, data: bytes) -> Array:
        return decode_image(data)

    def feedline_open_picture(self, data: bytes) -> JpegFile | None:
        return open_jpeg(data)


def _already_encoded(data: bytes, extension: str) -> bytes:
    if picture_extension(data) != extension:
        raise ValueError(f"these bytes are not a {extension} file")
    return data


def _planes(value: Any) -> Array:
    image = from_pil(value) if is_pil(value) else np.asarray(value)
    if image.ndim not in (2, 3):
        raise ValueError(f"a picture is H×W or C×H×W, not of shape {image.shape}")
    return image[None] if image.ndim == 2 else image


def _png_planes(value: Any) -> Array:
    image = _planes(value)
    if image.dtype.kind != "u" or not fits_pillow(image):
        raise ValueError(f"PNG cannot hold {len(image)} channels of {image.dtype}; use npy")
    if not image.size:
        raise ValueError(f"PNG cannot hold an empty picture, of shape {image.shape}; use npy")
    return image


def to_pil(value: Any) -> Any:
    if (image := as_pil(planes := _planes(value))) is None:
        raise ValueError(
            f"Pillow cannot hold {len(planes)} channels of {planes.dtype}. Cast to uint8, and keep "
            "at most four bands."
        )
    return image


def saved(image: Array, **options: Any) -> bytes:
    buffer = io.BytesIO()
    to_pil(image).save(buffer, **options)
    return buffer.getvalue()
