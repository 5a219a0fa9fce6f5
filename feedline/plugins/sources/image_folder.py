"""Pictures in one folder per class."""

import copy
import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np

from feedline.contract.encoded import Encoded
from feedline.contract.protocols import Incidental
from feedline.core.batch import Array, Batch, Column, Indices, row_by_row, stack
from feedline.core.digest import digest
from feedline.core.errors import UsageError, unknown
from feedline.plugins.codecs.images import Png
from feedline.plugins.sources.base import BuiltinSource, Wanted, is_wanted
from feedline.plugins.sources.class_folders import (
    Listing,
    composed,
    list_as_released,
    list_pictures,
)
from feedline.plugins.sources.picture_fields import PictureField
from feedline.storage.file_kinds import kind_of

_HASHED_FILES = 16


class ImageFolder(BuiltinSource):
    """Pictures in one folder per class, as RGB of their own sizes.

    Samples have ``image``, as uint8 of 3×H×W, and ``label``. Classes are numbered in the order of
    their folders' names, as ``meta["class_to_idx"]`` records. It reads the formats that Pillow
    does, and TIFFs of any depth and bands. JPEG and PNG files go into shards untouched, unless a
    stage may have changed them or ``write`` is given another codec for them.

    Args:
        path: The folder that holds the class folders or, with ``split``, the split folders.
        split: Which split's folder to read. ``training``, ``val``, ``validation`` and ``testing``
            are found too. All splits number their classes alike, even if one lacks a class. In a
            split without class folders every label is -1.
        as_rgb: False keeps each picture's own depth and bands.
        exif: Whether to turn pictures upright by their EXIF tag.
        names: Whether to add the field ``file``: the picture's path from ``path``.
        classes: All the class names, in the order of their numbers, for a folder that has only
            some of them or should number them otherwise.
    """

    feedline_leaves_encoded = True

    def __init__(
        self,
        path: Path,
        split: Literal["train", "valid", "test"] | None = None,
        as_rgb: Annotated[bool, Incidental] = True,
        exif: Annotated[bool, Incidental] = True,
        names: Annotated[bool, Incidental] = False,
        classes: Sequence[str] | None = None,
    ) -> None:
        self._root, self._split = Path(path).expanduser().absolute(), split
        if not self._root.is_dir():
            kind = kind_of(self._root.name)
            raise UsageError(
                f"{self._root} is not a folder. Give one that has a folder for each class."
                + (f" This is {kind.name}. {kind.remedy}" if kind else "")
            )
        self._pictures, self._with_names = PictureField("image", as_rgb, exif), names
        self.feedline_evidence = None if as_rgb and exif else f"as_rgb={as_rgb} exif={exif}"
        self._classes = None if classes is None else [*map(composed, classes)]
        self._take(list_pictures(self._root, split))

    def _take(self, found: Listing) -> None:
        self._folder = found.folder
        # One array of bytes, so that forked workers share it and no object is kept per sample.
        self._names = np.array([os.fsencode(name) for name in found.names])
        self._labels = np.array(found.labels, np.int64)
        self.meta = {"class_to_idx": {composed(n): label for label, n in enumerate(found.classes)}}
        if self._classes is not None:
            self._renumber(self._classes)
        hashed = range(0, len(self), max(1, -(-len(self) // _HASHED_FILES)))
        contents = (digest(self._file(index).read_bytes()) for index in hashed)
        self.fingerprint = digest(*found.classes, self._labels, np.array(found.sizes), *contents)

    def _renumber(self, classes: list[str]) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        if len(numbers) < len(classes):
            raise UsageError("classes= names a class twice. List each once.")
        for name in self.meta["class_to_idx"]:
            if name not in numbers:
                raise unknown("class", name, numbers, f"the folders of {self._root} under classes=")
        # The last entry is for the label -1.
        self._labels = np.array([*map(numbers.get, self.meta["class_to_idx"]), -1])[self._labels]
        self.meta = {"class_to_idx": numbers}

    def feedline_as_released(self) -> Self:
        earlier, found = copy.copy(self), list_as_released(self._root, self._split)
        if found.names and self._classes is None:
            earlier._take(found)
        return earlier

    def __len__(self) -> int:
        return len(self._labels)

    def read(
        self,
        indices: Indices,
        fields: Wanted = None,
        encoded: Container[str] = (),
        stored: Container[str] = (),
    ) -> Batch:
        batch: Batch = {"label": self._labels[indices]}
        if self._with_names and is_wanted("file", fields):
            batch["file"] = self._relative_paths(indices)
        if not is_wanted("image", fields):
            return batch
        picture = self._as_file if "image" in stored else self._picture
        return {"image": stack(row_by_row(picture, indices.tolist())), **batch}

    def column(self, name: str) -> Column:
        if name == "file" and self._with_names:
            return self._relative_paths(np.arange(len(self)))
        return {"label": self._labels}[name]

    def name_sample(self, index: int) -> str:
        return f"file {self._file(index)}"

    def _file(self, index: int) -> Path:
        return self._folder / os.fsdecode(self._names[index])

    def _relative_paths(self, indices: Indices) -> list[str]:
        start = "" if self._folder == self._root else f"{self._folder.name}/"
        return [start + os.fsdecode(name) for name in self._names[indices]]

    def _picture(self, index: int) -> Encoded | Array:
        return self._pictures.value(self._file(index).read_bytes())

    def _as_file(self, index: int) -> Any:
        picture = self._picture(index)
        if isinstance(picture, Encoded) or not self._pictures.as_rgb:
            return picture
        # In the bytes that the first release wrote, since a source cannot tell whose set this is.
        return Encoded("png", Png().feedline_earlier_encode(picture), "RGB", is_checked=True)
