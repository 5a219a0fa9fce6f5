"""What the picture files of one field mean: colours or class numbers, turned or as stored."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.encoded import Encoded
from feedline.contract.values.masks import (
    has_palette,
    is_named_as_mask,
    is_named_as_picture,
    is_named_as_target,
    palette_in_doubt,
)
from feedline.contract.values.pictures import (
    PNG_COLOUR_AT,
    PNG_DEPTH_AT,
    as_rgb,
    is_palette_png,
    picture_extension,
)
from feedline.core.batch import Array
from feedline.core.errors import ChainError, unknown
from feedline.plugins.codecs.picture_reading import (
    AS_STORED,
    decode_image,
    is_tiff,
    opened,
    turn_of,
    without_orientation,
)

_OPAQUE, _LIKE_COLOUR = 255, 8
_PNG_WITH_ALPHA = (b"\4", b"\6")


@dataclass
class PictureField:
    name: str
    as_rgb: bool = False
    exif: bool = True
    is_mask: bool = False
    #: Whether neither its name nor ``masks=`` says if it is a mask.
    is_in_doubt: bool = False
    #: Whether it surely holds classes. A ``target`` may as well be a picture.
    is_class_map: bool = False
    #: Whether it is RGB only by default, so that a picture which that would spoil is refused.
    refuses_loss: bool = False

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
        if self.is_in_doubt and has_palette(opened(data)):
            raise palette_in_doubt(self.name, f"give masks=[{self.name!r}]. If not, give masks=[]")
        if not self.as_rgb:
            return pixels
        if self.refuses_loss:
            self._refuse_loss(pixels, data)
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
        return depth == b"\x10" or (colour in _PNG_WITH_ALPHA and self.refuses_loss)

    def _refuse_loss(self, pixels: Array, data: bytes) -> None:
        bands = len(pixels)
        # A TIFF's further band may be infrared. One that is opaque throughout is only alpha.
        has_bands = is_tiff(data) and bands not in (1, 3) and pixels[-1].min() < _OPAQUE
        if (
            pixels.dtype != np.uint8
            or has_bands
            or (bands in (2, 4) and _is_drawn_in_alpha(pixels))
        ):
            raise ChainError(
                f"field {self.name!r} has a picture with {bands} bands of {pixels.dtype}, which "
                "8-bit RGB would spoil. Give as_rgb=False to keep its depth and bands, or "
                "as_rgb=True to convert it all the same."
            )


def _is_drawn_in_alpha(pixels: Array) -> bool:
    """Whether most of what shows has the very colour that the transparent ground would get."""
    colours, shows = pixels[:-1].astype(np.int16), pixels[-1] > _OPAQUE // 2
    if shows.all() or not shows.any():
        return bool(np.ptp(pixels[-1]) and not np.ptp(colours))
    ground = np.median(colours[:, ~shows], axis=1, keepdims=True)
    is_hidden = (np.abs(colours[:, shows] - ground) <= _LIKE_COLOUR).all(axis=0)
    return bool(is_hidden.mean() > 0.5 and shows.mean() < 0.9)


def picture_fields(
    names: Collection[str], masks: Collection[str] | None, exif: bool
) -> dict[str, PictureField]:
    """``masks`` lists the masks among ``names``; without it they are known by their names."""
    if strangers := set(masks or ()) - set(names):
        raise unknown("picture field", min(strangers), names, "masks=")

    def described(name: str) -> PictureField:
        is_mask = is_named_as_mask(name) if masks is None else name in masks
        is_settled = masks is not None or is_mask or is_named_as_picture(name) or len(names) == 1
        is_class_map = is_mask and (masks is not None or not is_named_as_target(name))
        return PictureField(name, False, exif, is_mask, not is_settled, is_class_map)

    return {name: described(name) for name in names}


def class_maps_among(pictures: Iterable[PictureField]) -> dict[str, Any]:
    """For a source's ``meta``, so that those move with the image."""
    return {each.name: {"is_class_map": True} for each in pictures if each.is_class_map}


def parting(picture: str, mask: str, picture_file: bytes, mask_file: bytes) -> str | None:
    """What to say if EXIF turns a picture, and may so part it from its mask."""
    turn, masks_turn = turn_of(picture_file), turn_of(mask_file)
    if turn in (AS_STORED, masks_turn) or not (theirs := opened(mask_file)):
        return None
    # Only a mask that was drawn on the upright picture has its sides the other way round.
    if turn[0] != masks_turn[0] and (ours := opened(picture_file)) and ours.size != theirs.size:
        return None
    return (
        f"an EXIF tag turns a picture of field {picture!r}, and not that of {mask!r}. If the masks "
        "were drawn on the pixels as stored, give exif=False, and if on upright ones, exif=True."
    )
