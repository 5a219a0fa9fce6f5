"""Fields whose values are files: those that a row names, and pictures inside its cells."""

import os
import string
from collections.abc import Callable
from typing import Any
from unicodedata import normalize

from feedline.contract.encoded import Encoded
from feedline.contract.registry import registry
from feedline.contract.values.masks import with_class_numbers
from feedline.contract.values.pictures import as_rgb, from_pil, picture_extension
from feedline.core.errors import UsageError
from feedline.plugins.codecs.jpeg_reading import open_jpeg
from feedline.plugins.codecs.orientation import turned
from feedline.plugins.codecs.picture_reading import opened, picture_suffixes
from feedline.plugins.sources.picture_fields import PictureField, turn_of
from feedline.storage import urls
from feedline.storage.folder import Folder


class Template:
    """A path such as ``train/{id}.jpg``."""

    def __init__(self, field: str, text: str) -> None:
        try:
            self._parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise UsageError(f"files= cannot take {text!r} for {field!r}: {error}") from None
        self.columns = list(
            dict.fromkeys(name for _, name, _, _ in self._parts if name is not None)
        )
        if not self.columns or "" in self.columns:
            raise UsageError(
                f"files= needs a column's name in braces, as in {{{field!r}: 'train/{{id}}.jpg'}}, "
                f"not {text!r}"
            )

    def filled(self, cells: dict[str, Any]) -> str:
        pieces = []
        for text, name, form, _ in self._parts:
            pieces.append(text)
            if name is not None:
                cell = cells[name].strip() if isinstance(cells[name], str) else cells[name]
                if cell is None or cell == "":
                    raise UsageError(f"its column {name!r} is empty, and so names no file")
                try:
                    pieces.append(format(cell, form or ""))
                except (ValueError, TypeError):
                    raise UsageError(
                        f"its column {name!r} holds {cell!r}, which the format {form!r} in files= "
                        f"does not take. Write just {{{name}}} to use it as it is."
                    ) from None
        return "".join(pieces)


def read_named(folder: Folder, name: str, column: str) -> bytes:
    """Also if the table spells it in another Unicode form, or as Windows does."""
    if urls.is_remote(name) or (
        folder.is_remote and (os.path.isabs(name) or ".." in name.split("/"))
    ):
        raise UsageError(
            f"its column {column!r} names {urls.redacted(name)}, which is not below the "
            "table's folder. Download such files first."
        )
    try:
        return folder.read(name)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        slashed = name.replace("\\", "/")
        for spelling in {normalize("NFC", slashed), normalize("NFD", slashed)} - {name}:
            if folder.exists(spelling):
                return folder.read(spelling)
    raise UsageError(
        f"its column {column!r} names the file {folder.show(name)}, which is missing. Paths in "
        "files= start at the table's folder."
    )


def _is_picture(name: str, data: bytes) -> bool:
    return bool(picture_extension(data)) or name.lower().endswith(picture_suffixes())


def named_value(name: str, data: bytes, pictures: PictureField) -> Any:
    """A picture, or what the codec of its extension reads, or else bytes."""
    if not _is_picture(name, data):
        codecs, suffixes = registry().names("codec"), os.path.basename(name).lower().split(".")[1:]
        known = suffixes[-2:] if suffixes[-1:] in (["gz"], ["zst"]) else suffixes[-1:]
        is_read = known and all(suffix in codecs for suffix in known)
        return Encoded(".".join(known), data) if is_read else data
    value = pictures.value(data)
    # As in tars, photos are RGB even where a few are grey.
    if picture_extension(data) == "jpg" and not (pictures.as_rgb or pictures.is_mask):
        file = open_jpeg(data)
        if file is None or file.channels != 3:
            return as_rgb(value.decode() if isinstance(value, Encoded) else value)
    return value


def is_image(feature: Any) -> bool:
    """Whether Hugging Face's description of a column, or of a part of one, is an ``Image``."""
    is_declared = isinstance(feature, dict) and feature.get("_type") == "Image"
    return is_declared and feature.get("decode", True)


def holds_images(feature: Any) -> bool:
    """Whether it is an image, or has one at any depth."""
    if isinstance(feature, dict):
        return is_image(feature) or any(map(holds_images, feature.values()))
    return isinstance(feature, list) and any(map(holds_images, feature))


def with_pictures(cell: Any, feature: Any, decode: Callable[[Any, Any], Any]) -> Any:
    """A cell in which ``decode(cell, feature)`` has replaced each image, however deep."""
    if cell is None or not holds_images(feature):
        return cell
    if is_image(feature):
        return decode(cell, feature)
    if isinstance(feature, list) or "_type" in feature:
        item = feature[0] if isinstance(feature, list) else feature["feature"]
        if isinstance(cell, dict):  # The older Sequence of a dict is stored as a dict of lists.
            return {key: with_pictures(cell[key], [item[key]], decode) for key in cell}
        return [with_pictures(each, item, decode) for each in cell]
    return {key: with_pictures(each, feature.get(key), decode) for key, each in cell.items()}


def in_mode(data: bytes, mode: str, pictures: PictureField) -> Any:
    """For an Image that names one of Pillow's modes."""
    if (image := opened(data)) is None or image.mode == mode:
        return pictures.value(data)
    image = image.convert(mode)
    pixels = from_pil(with_class_numbers("mask", image) if pictures.is_mask else image)
    return turned(pixels, turn_of(data)) if pictures.exif else pixels
