"""What the picture files of one field mean: colours or class numbers, turned or as stored."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from feedline.contract.encoded import Encoded
from feedline.contract.values.masks import (
    has_palette,
    is_named_as_mask,
    is_named_as_picture,
    warn_of_palette,
)
from feedline.contract.values.pictures import (
    PNG_COLOUR_AT,
    PNG_DEPTH_AT,
    as_rgb,
    is_palette_png,
    picture_extension,
)
from feedline.core.batch import Array
from feedline.core.errors import unknown, warn
from feedline.plugins.codecs.picture_reading import (
    AS_STORED,
    Turn,
    decode_image,
    is_tiff,
    jpeg_orientation,
    opened,
    orientation_of,
    without_orientation,
)

_PNG_WITH_ALPHA = (b"\4", b"\6")


@dataclass
class PictureField:
    name: str
    as_rgb: bool = False
    exif: bool = True
    is_mask: bool = False
    #: Whether neither its name nor ``masks=`` says if it is a mask.
    is_in_doubt: bool = False
    _warned: set[str] = field(default_factory=set)

    @property
    def may_be_mask(self) -> bool:
        return self.is_mask or self.is_in_doubt

    @property
    def is_plain(self) -> bool:
        """Whether the codecs read its files rightly by themselves."""
        return self.exif and not self.may_be_mask

    def value(self, data: bytes) -> Encoded | Array:
        """The file, still encoded, if plain decoding gives the right pixels; else those pixels."""
        extension, mode = picture_extension(data), "RGB" if self.as_rgb else None
        if extension == "jpg" and not self.exif:
            data = without_orientation(data)
        if extension and not self._must_decode(data, extension):
            return Encoded(extension, data, mode)  # type: ignore[arg-type]
        pixels = decode_image(data, self.exif, self.is_mask)
        if self.is_in_doubt and has_palette(opened(data)) and self._is_first("palette"):
            warn_of_palette(self.name, f"give masks=[{self.name!r}]. If not, give masks=[]")
        if not self.as_rgb:
            return pixels
        self._warn_of_loss(pixels, data)
        if extension and (self.exif or turn_of(data) == AS_STORED):
            return Encoded(extension, data, "RGB", is_checked=True)
        is_float = pixels.dtype.kind == "f"
        return as_rgb(
            np.rint(np.nan_to_num(pixels).clip(0, 1) * 255).astype(np.uint8) if is_float else pixels
        )

    def _must_decode(self, data: bytes, extension: str) -> bool:
        if not self.exif and turn_of(data) != AS_STORED:
            return True
        if extension == "jpg":
            return False
        if not self.as_rgb:
            return self.may_be_mask and is_palette_png(data)
        depth, colour = (data[at : at + 1] for at in (PNG_DEPTH_AT, PNG_COLOUR_AT))
        return depth == b"\x10" or (colour in _PNG_WITH_ALPHA and "loss" not in self._warned)

    def _warn_of_loss(self, pixels: Array, data: bytes) -> None:
        bands = len(pixels)
        is_drawn_in_alpha = bands in (2, 4) and np.ptp(pixels[-1]) and not np.ptp(pixels[:-1])
        has_more = pixels.dtype != np.uint8 or (is_tiff(data) and bands not in (1, 3))
        if (has_more or is_drawn_in_alpha) and self._is_first("loss"):
            warn(
                f"Field {self.name!r} has a picture with {bands} bands of {pixels.dtype}, of which "
                "8-bit RGB keeps only a part. Give as_rgb=False to keep its depth and bands."
            )

    def _is_first(self, warning: str) -> bool:
        is_first = warning not in self._warned
        self._warned.add(warning)
        return is_first


def picture_fields(
    names: Collection[str], masks: Collection[str] | None, exif: bool
) -> dict[str, PictureField]:
    """``masks`` lists the masks among ``names``; without it they are known by their names."""
    if strangers := set(masks or ()) - set(names):
        raise unknown("picture field", min(strangers), names, "masks=")

    def described(name: str) -> PictureField:
        is_mask = is_named_as_mask(name) if masks is None else name in masks
        is_settled = masks is not None or is_mask or is_named_as_picture(name) or len(names) == 1
        return PictureField(name, exif=exif, is_mask=is_mask, is_in_doubt=not is_settled)

    return {name: described(name) for name in names}


def turn_of(data: bytes) -> Turn:
    if picture_extension(data) == "jpg":
        return jpeg_orientation(data)
    # Pillow decodes a whole PNG to look for a tag after its pixels.
    may_be_tagged = picture_extension(data) != "png" or any(
        word in data for word in (b"eXIf", b"exif", b"xmp")
    )
    return orientation_of(image) if may_be_tagged and (image := opened(data)) else AS_STORED


def warn_if_parted(picture: str, mask: str, picture_file: bytes, mask_file: bytes) -> bool:
    """Warn, and return True, if EXIF turns a picture and does not turn its mask alike."""
    turn = turn_of(picture_file)
    if turn == AS_STORED or turn == turn_of(mask_file):
        return False
    warn(
        f"Some pictures of field {picture!r} are turned by their EXIF tag, and those of {mask!r} "
        "are not. If the masks were drawn on the pixels as stored, give exif=False."
    )
    return True
