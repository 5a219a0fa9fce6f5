"""The fields of a table: its columns, its label, and the files that its rows name."""

import contextlib
import json
import os
import re
import string
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unicodedata import normalize

import numpy as np

from feedline.contract.encoded import Encoded
from feedline.contract.facts import BY_FIELD
from feedline.contract.registry import registry
from feedline.contract.values.copies import own_value
from feedline.contract.values.masks import with_class_numbers
from feedline.contract.values.pictures import as_rgb, from_pil, is_pil, picture_extension
from feedline.contract.values.returned import as_sample
from feedline.core.batch import Indices, row_by_row, stack
from feedline.core.digest import digest
from feedline.core.errors import ChainError, FeedlineError, UsageError, listing
from feedline.core.runtime.locks import Lock
from feedline.plugins.codecs.picture_reading import (
    AS_STORED,
    open_jpeg,
    opened,
    picture_suffixes,
    turn_of,
    turned,
)
from feedline.plugins.sources.picture_fields import (
    PictureField,
    class_maps_among,
    parting,
    picture_fields,
)
from feedline.plugins.sources.table.columnar import class_names
from feedline.plugins.sources.table.columns import ArrowColumn, ObjectColumn, TableColumn
from feedline.plugins.sources.table.labels import Beside, Labels
from feedline.plugins.sources.table.options import Choices
from feedline.plugins.sources.table.stored import Rows
from feedline.storage import urls
from feedline.storage.folder import Folder

_LABEL = "label"
_HASHED_FILES = 16
_MEDIA = re.compile(r"'_type': '(Image|Audio|Video|Pdf|Nifti)'")


class TableReader:
    def __init__(
        self, rows: Rows, choices: Choices, beside: Beside, placeholders: Collection[str]
    ) -> None:
        self.rows, self.size = rows, sum(rows.counts)
        if not self.size:
            raise UsageError(f"{rows} is empty: it has no rows")
        self._templates = {name: Template(name, text) for name, text in choices.files.items()}
        label = None if choices.label is None else self._column_for(choices.label, "label=")
        in_paths = [name for each in self._templates.values() for name in each.columns]
        self._in_paths = {name: self._column_for(name, "files=") for name in in_paths}
        #: For each field that is a column as it stands, that column.
        self._plain = self._plain_fields(choices, label)
        self.fields = [*self._templates, *self._plain, *([] if label is None else [_LABEL])]
        used = [*self._plain.values(), *self._in_paths.values(), label]
        rows.check_use([name for name in dict.fromkeys(used) if name is not None])
        self._columns: dict[str, TableColumn] = {}
        self._lock = Lock()
        self._labels = (
            None if label is None else Labels(rows, label, choices.classes, beside, placeholders)
        )
        self.has_placeholders = bool(self._labels and self._labels.gaps)

        #: Hugging Face's description of each field that is a column, if it has one.
        self._features = {name: rows.features.get(column) for name, column in self._plain.items()}
        held = [name for name, each in self._features.items() if _holds(each, _is_image)]
        self.pictures = picture_fields(
            [*self._templates, *held], choices.masks, choices.exif is not False
        )
        for each in self.pictures.values():
            each.as_rgb = choices.as_rgb and not each.is_mask
        maybe_masks = [n for n, each in self.pictures.items() if each.may_be_mask]
        #: The masks to compare with pictures that EXIF turns.
        self._masks = maybe_masks if choices.exif is None and len(self.pictures) > 1 else []

    def _column_for(self, name: str, argument: str) -> str:
        return self.rows.column_for(name, f"{argument} of {self.rows}")

    def _plain_fields(self, choices: Choices, label: str | None) -> dict[str, str]:
        made = {
            name: {self._in_paths[c] for c in each.columns}
            for name, each in self._templates.items()
        }
        made |= {} if label is None else {_LABEL: {label}}
        if label is not None and _LABEL in self._templates:
            raise UsageError(
                "files= and label= would both give the field 'label'. Rename the first."
            )
        names = self.rows.names if choices.columns is None else choices.columns
        for name in sorted(set(names) & made.keys()):
            if choices.columns is None and name not in made[name]:
                raise UsageError(
                    f"{self.rows} has a column {name!r}, which the field of that name would hide. "
                    "Leave it out with columns=, or choose another name."
                )
        return {name: self._column_for(name, "columns=") for name in names if name not in made}

    @property
    def meta(self) -> dict[str, Any]:
        declared = {name: class_names(feature) for name, feature in self._features.items()}
        named = {name: classes for name, classes in declared.items() if classes}
        meta: dict[str, Any] = {"class_names": named} if named else {}
        meta[BY_FIELD] = class_maps_among(self.pictures.values())
        if self._labels:
            return meta | {"class_to_idx": self._labels.class_to_idx}
        if only := named.get(_LABEL) or (len(named) == 1 and next(iter(named.values()))):
            meta["class_to_idx"] = {name: number for number, name in enumerate(only)}
        return meta

    def content(self) -> tuple[str, str]:
        """Digests of its values, and of some of the files that its rows name."""
        return self.rows.content(), digest(*self._files_content())

    def _files_content(self) -> list[str]:
        """Digests of up to 16 files for each template. It is an error if none of them exists."""
        found = []
        spread = np.arange(0, self.size, -(-self.size // _HASHED_FILES))
        for name in self._templates:
            contents = []
            for index, cells in zip(spread.tolist(), self._cells(name, spread), strict=True):
                with contextlib.suppress(UsageError):
                    contents.append(digest(self._file(name, index, cells)[1]))
            try:
                found += contents or [digest(self._file(name, 0, self._cells(name, spread)[0])[1])]
            except UsageError as error:
                raise UsageError(f"{self.rows.name_row(0)}: {error}") from None
        return found

    def names_unseen_files(self) -> bool:
        """Whether rows name files that are too far away, or too deep in a cell, to watch."""
        if self._templates and self.rows.folder_of(0).is_remote:
            return True
        held = (name for name, each in self._features.items() if _MEDIA.search(str(each)))
        return not all(_has_bytes(self._column(self._plain[name])) for name in held)

    @property
    def _main_field(self) -> str:
        """Of those that are files, the one that a row stands for. Many rows may share a mask."""
        return min(self._templates, key=lambda n: (self.pictures[n].is_mask, n != "image", n))

    def lasting_names(self, indices: Indices) -> Iterator[str]:
        """What the cells make of each row's file, which stays when the files move."""
        template = self._templates[field := self._main_field]
        for index, cells in zip(indices.tolist(), self._cells(field, indices), strict=True):
            try:
                yield template.filled(cells, with_ends=False)
            except UsageError:
                yield f"row {index}"

    def local_files(self, indices: Indices, field: str | None = None) -> list[str | None]:
        template = self._templates[field := field or self._main_field]
        files: list[str | None] = [None] * len(indices)
        for row, cells in enumerate(self._cells(field, indices)):
            if not (folder := self.rows.folder_of(int(indices[row]))).is_remote:
                with contextlib.suppress(UsageError):
                    files[row] = os.path.join(folder.url, _spelling(folder, template.filled(cells)))
        return files

    def read(self, name: str, indices: Indices) -> Any:
        if name == _LABEL and self._labels:
            return self._labels.read(indices)
        if name not in self._templates:
            column = self._column(self._plain[name])
            if name not in self.pictures and _holds(feature := self._features[name], _is_json):
                cells = (_decoded(c, feature, _is_json, _from_json) for c in column.cells(indices))
                return stack([*map(own_value, cells)])
            if name not in self.pictures:
                return _plain_values(name, column, indices)
            if not isinstance(column, ArrowColumn):
                return column.read(indices)  # The Dataset has decoded the pictures itself.
        rows = zip(indices.tolist(), self._cells(name, indices), strict=True)
        return stack(row_by_row(lambda row: self._value(name, *row), rows))

    def name_sample(self, index: int) -> str:
        paths = []
        for name, template in self._templates.items():
            with contextlib.suppress(FeedlineError):
                paths.append(template.filled(self._cells(name, np.array([index]))[0]))
        return self.rows.name_row(index) + (f", with {listing(paths)}" if paths else "")

    def _column(self, name: str) -> TableColumn:
        with self._lock:
            if name not in self._columns:
                self._columns[name] = self.rows.column(name)
            return self._columns[name]

    def _cells(self, name: str, indices: Indices) -> list[Any]:
        """For each row, what a field of files is made from."""
        if name not in self._templates:
            return self._column(self._plain[name]).cells(indices)
        columns = self._templates[name].columns
        cells = (self._column(self._in_paths[each]).cells(indices) for each in columns)
        return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]

    def _file(self, name: str, index: int, cells: Any) -> tuple[str, bytes]:
        if name not in self._templates:
            if data := cells["bytes"]:
                return "", data
            return "", _read_named(self.rows.folder_of(index), cells["path"] or "", name)
        template = self._templates[name]
        path = template.filled(cells)
        return path, _read_named(self.rows.folder_of(index), path, template.columns[0])

    def _value(self, name: str, index: int, cells: Any) -> Any:
        pictures = self.pictures[name]
        if name in self._templates:
            path, data = self._file(name, index, cells)
            self._check_masks(name, index, data)
            return _named_value(path, data, pictures)

        def decode(cell: Any, feature: Any) -> Any:
            data = self._file(name, index, cell)[1]
            self._check_masks(name, index, data)
            mode = None if pictures.as_rgb else feature.get("mode")
            value = _in_mode(data, mode, pictures) if mode else pictures.value(data)
            # Only a field's own value may stay a file.
            return value.decode() if isinstance(value, Encoded) and cell is not cells else value

        cells = _decoded(cells, self._features[name], _is_json, _from_json)
        return _decoded(cells, self._features[name], _is_image, decode)

    def _check_masks(self, name: str, index: int, data: bytes) -> None:
        if not self._masks or turn_of(data) == AS_STORED:
            return
        for mask in self._masks:
            (cells,) = self._cells(mask, np.array([index]))
            is_one_file = mask in self._templates or _is_image(self._features[mask])
            if not (cells and is_one_file):
                continue
            cause = None
            with contextlib.suppress(UsageError):  # The mask's own read says what is wrong.
                cause = parting(name, mask, data, self._file(mask, index, cells)[1])
            if cause:
                raise ChainError(cause)


def _plain_values(name: str, column: TableColumn, indices: Indices) -> Any:
    """A column's own values, except that Pillow images become arrays."""
    values = column.read(indices)
    if isinstance(column, ObjectColumn) and any(map(is_pil, values)):
        return stack([as_sample({name: value}, None)[name] for value in values])
    return values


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

    def filled(self, cells: dict[str, Any], with_ends: bool = True) -> str:
        """The ends are the text before its first column, and after its last."""
        pieces: list[str] = []
        for text, name, form, _ in self._parts:
            if with_ends or (pieces and name is not None):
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


def _spelling(folder: Folder, name: str) -> str:
    """The table may have a file's name in another Unicode form, or as Windows writes it."""
    slashed = name.replace("\\", "/")
    spellings = dict.fromkeys([name, normalize("NFC", slashed), normalize("NFD", slashed)])
    return next(filter(folder.exists, spellings), name) if len(spellings) > 1 else name


def _has_bytes(column: TableColumn) -> bool:
    return isinstance(column, ArrowColumn) and column.has_all("bytes")


def _read_named(folder: Folder, name: str, column: str) -> bytes:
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
        if (spelling := _spelling(folder, name)) != name:
            return folder.read(spelling)
    raise UsageError(
        f"its column {column!r} names the file {folder.show(name)}, which is missing. Paths in "
        "files= start at the table's folder."
    )


def _is_picture(name: str, data: bytes) -> bool:
    return bool(picture_extension(data)) or name.lower().endswith(picture_suffixes())


def _named_value(name: str, data: bytes, pictures: PictureField) -> Any:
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


def _is_image(feature: Any) -> bool:
    """Whether Hugging Face's description of a column, or of a part of one, is an ``Image``."""
    is_declared = isinstance(feature, dict) and feature.get("_type") == "Image"
    return is_declared and feature.get("decode", True)


def _is_json(feature: Any) -> bool:
    is_declared = isinstance(feature, dict) and feature.get("_type") == "Json"
    return is_declared and feature.get("decode", True)


def _from_json(cell: Any, feature: Any) -> Any:
    return json.loads(cell)


def _holds(feature: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Whether it is such a feature, or has one at any depth."""
    parts = feature.values() if isinstance(feature, dict) else feature
    has_parts = isinstance(feature, dict | list)
    return is_wanted(feature) or (has_parts and any(_holds(each, is_wanted) for each in parts))


def _decoded(
    cell: Any, feature: Any, is_wanted: Callable[[Any], bool], decode: Callable[[Any, Any], Any]
) -> Any:
    """A cell in which ``decode(cell, feature)`` has replaced each such part, however deep."""
    if cell is None or not _holds(feature, is_wanted):
        return cell
    if is_wanted(feature):
        return decode(cell, feature)
    if isinstance(feature, list) or "_type" in feature:
        item = feature[0] if isinstance(feature, list) else feature["feature"]
        if isinstance(cell, dict):  # The older Sequence of a dict is stored as a dict of lists.
            return {key: _decoded(cell[key], [item[key]], is_wanted, decode) for key in cell}
        return [_decoded(each, item, is_wanted, decode) for each in cell]
    return {key: _decoded(each, feature.get(key), is_wanted, decode) for key, each in cell.items()}


def _in_mode(data: bytes, mode: str, pictures: PictureField) -> Any:
    """For an Image that names one of Pillow's modes."""
    if (image := opened(data)) is None or image.mode == mode:
        return pictures.value(data)
    image = image.convert(mode)
    pixels = from_pil(with_class_numbers("mask", image) if pictures.is_mask else image)
    return turned(pixels, turn_of(data)) if pictures.exif else pixels
