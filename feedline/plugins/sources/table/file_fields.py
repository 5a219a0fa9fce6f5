"""Fields whose values are the files that a row names, through a template in ``files=``."""

import os
import string
from typing import Any
from unicodedata import normalize

from feedline.contract.encoded import Encoded
from feedline.contract.pictures import as_rgb, picture_extension
from feedline.contract.registry import registry
from feedline.core.errors import UsageError
from feedline.plugins.codecs.jpeg_reading import open_jpeg
from feedline.plugins.codecs.picture_reading import picture_suffixes
from feedline.plugins.sources.picture_fields import PictureField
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


def read_named(folder: Folder, name: str, columns: list[str]) -> bytes:
    """Also if the table spells it in another Unicode form, or as Windows does."""
    if urls.is_remote(name) or (
        folder.is_remote and (os.path.isabs(name) or ".." in name.split("/"))
    ):
        raise UsageError(
            f"its column {columns[0]!r} names {urls.redacted(name)}, which is not below the "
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
        f"its column {columns[0]!r} names the file {folder.show(name)}, which is missing. Paths in "
        "files= start at the table's folder."
    )


def is_picture(name: str, data: bytes) -> bool:
    return bool(picture_extension(data)) or name.lower().endswith(picture_suffixes())


def named_value(name: str, data: bytes, pictures: PictureField) -> Any:
    """A picture, or what the codec of its extension reads, or else bytes."""
    if not is_picture(name, data):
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
