"""Pictures in one folder per class."""

import os
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from feedline.contract.encoded import Encoded
from feedline.contract.pictures import as_rgb, picture_extension
from feedline.core.batch import Array, Batch, Indices, row_by_row, stack
from feedline.core.digest import digest
from feedline.core.errors import UsageError, listing
from feedline.plugins.codecs.images import Png, decode_image
from feedline.plugins.sources.base import BuiltinSource, Wanted, is_wanted
from feedline.storage.paths import is_litter

_JPEG_EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif")
_EXTENSIONS = (*_JPEG_EXTENSIONS, ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing"),
}
_HASHED_FILES = 16


class ImageFolder(BuiltinSource):
    """Pictures in one folder per class, as RGB of their own sizes.

    Samples have ``image``, as uint8 of 3×H×W, and ``label``. Classes are numbered in the order of
    their folders' names, as ``meta["class_to_idx"]`` records. It reads JPEG, PNG, BMP, GIF, TIFF,
    WebP and PPM, applies EXIF rotation, and passes over hidden files. JPEG and PNG files go into
    shards untouched, unless a stage may have changed them or ``write`` is given another codec for
    them.

    Args:
        path: The folder that holds the class folders or, with ``split``, the split folders.
        split: Which split's folder to read. ``training``, ``val``, ``validation`` and ``testing``
            are found too. All splits number their classes alike, even if one lacks a class.
    """

    feedline_leaves_encoded = True

    def __init__(self, path: Path, split: Literal["train", "valid", "test"] | None = None) -> None:
        root = Path(path).expanduser().absolute()
        if not root.is_dir():
            raise UsageError(f"{root} is not a folder. Give one that has a folder for each class.")
        self._folder, siblings = _choose_split(root, split)
        classes = sorted({name for folder in siblings for name in _subfolders(folder)})
        names: list[str] = []
        labels: list[int] = []
        sizes: list[int] = []
        for label, name in enumerate(classes):
            for file, size in _pictures(self._folder, name):
                names.append(file)
                labels.append(label)
                sizes.append(size)
        if not names:
            raise UsageError(
                f"{self._folder} has no pictures inside class folders. Lay them out as "
                f"<class>/<picture>, with one of the extensions {listing(_EXTENSIONS)}."
            )
        # One array of bytes, so that forked workers share it and no object is kept per sample.
        self._names = np.array([os.fsencode(name) for name in names])
        self._labels = np.array(labels, np.int64)
        self.meta = {"class_to_idx": {name: label for label, name in enumerate(classes)}}
        hashed = range(0, len(names), -(-len(names) // _HASHED_FILES))
        contents = (digest(self._file(index).read_bytes()) for index in hashed)
        self.fingerprint = digest(*classes, self._labels, np.array(sizes), *contents)

    def __len__(self) -> int:
        return len(self._labels)

    def read(
        self,
        indices: Indices,
        fields: Wanted = None,
        encoded: Container[str] = (),
        stored: Container[str] = (),
    ) -> Batch:
        labels = {"label": self._labels[indices]}
        if not is_wanted("image", fields):
            return labels
        convert: Callable[[bytes], Any] = (
            _as_file if "image" in stored else _as_jpeg if "image" in encoded else _as_pixels
        )
        images = row_by_row(lambda index: convert(self._file(index).read_bytes()), indices.tolist())
        return {"image": stack(images), **labels}

    def column(self, name: str) -> Array:
        return {"label": self._labels}[name]

    def name_sample(self, index: int) -> str:
        return f"file {self._file(index)}"

    def _file(self, index: int) -> Path:
        return self._folder / os.fsdecode(self._names[index])


def _as_pixels(data: bytes) -> Array:
    return as_rgb(decode_image(data))


def _as_jpeg(data: bytes) -> Encoded | Array:
    return Encoded("jpg", data, "RGB") if picture_extension(data) == "jpg" else _as_pixels(data)


def _as_file(data: bytes) -> Encoded:
    if extension := picture_extension(data):
        return Encoded(extension, data, "RGB")
    # In the bytes that the first release wrote, since a source cannot tell whose set this is.
    converted = Png().feedline_earlier_encode(_as_pixels(data))
    return Encoded("png", converted, "RGB", is_checked=True)


def _choose_split(root: Path, split: str | None) -> tuple[Path, list[Path]]:
    """The folder to read, and all those whose classes share its mapping."""
    present = _subfolders(root)
    splits = {
        name: root / folder
        for name, spellings in _SPLIT_FOLDERS.items()
        for spelling in reversed(spellings)
        for folder in present
        if folder.lower() == spelling
    }
    if split is None:
        # "train" may also be a class, as among vehicles; then it holds pictures, not folders.
        nested = [name for name, folder in splits.items() if _subfolders(folder)]
        if len(nested) > 1 or (nested and len(splits) == len(present)):
            raise UsageError(f"{root} holds splits, not classes. Add split={nested[0]!r}.")
        return root, [root]
    if split not in splits:
        raise UsageError(f"{root} has no {split!r} folder. It holds: {listing(present) or 'none'}.")
    return splits[split], list(splits.values())


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [each for each in entries if not is_litter(each.name)]
    return sorted(shown, key=lambda entry: entry.name)


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in _visible(folder) if entry.is_dir()]


def _pictures(root: Path, relative: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, int]]:
    """Name and size of each picture below a folder, following links but not their loops."""
    real = os.path.realpath(root / relative)
    if real in above or not os.path.isdir(real):
        return
    for entry in _visible(root / relative):
        if entry.is_dir():
            yield from _pictures(root, f"{relative}/{entry.name}", (*above, real))
        elif entry.name.lower().endswith(_EXTENSIONS):
            if not entry.is_file():
                raise UsageError(f"{entry.path} is a broken link. Mend or remove it.")
            yield f"{relative}/{entry.name}", entry.stat().st_size
