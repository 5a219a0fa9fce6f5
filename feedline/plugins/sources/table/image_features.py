"""Pictures inside the cells of a table, as Hugging Face's ``Image`` feature describes them."""

from collections.abc import Callable
from typing import Any

from feedline.contract.masks import with_class_numbers
from feedline.contract.pictures import from_pil
from feedline.plugins.codecs.orientation import turned
from feedline.plugins.codecs.picture_reading import opened
from feedline.plugins.sources.picture_fields import PictureField, turn_of
from feedline.plugins.sources.table.file_fields import read_named
from feedline.storage.folder import Folder


def held_file(cell: dict[str, Any], folder: Callable[[], Folder], column: str) -> bytes:
    return cell["bytes"] or read_named(folder(), cell["path"] or "", [column])


def is_image(feature: Any) -> bool:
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
    pixels = from_pil(
        with_class_numbers("mask", image.convert(mode)) if pictures.is_mask else image.convert(mode)
    )
    return turned(pixels, turn_of(data)) if pictures.exif else pixels
