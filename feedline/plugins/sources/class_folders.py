"""Finding the pictures of a folder, and numbering its classes."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize

from feedline.core.errors import UsageError, listing
from feedline.plugins.codecs.picture_reading import picture_suffixes
from feedline.storage.file_kinds import advice_for
from feedline.storage.paths import is_litter, warn_of_left_out

NO_LABEL = -1
_FIRST_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm"),
)
_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing"),
}
# As the only folder of a split, these hold pictures of no known class.
_NO_CLASS = {
    *("all", "data", "image", "images", "img", "imgs", "none", "pictures", "photos", "unknown"),
    *("unlabeled", "unlabelled", "test", "testing", "val", "valid", "validation"),
}


@dataclass
class Listing:
    folder: Path
    #: In the order of their numbers, as the folders spell them.
    classes: list[str]
    names: list[str] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def add(self, relative: str, label: int, suffixes: tuple[str, ...]) -> None:
        for name, entry in _files_below(self.folder, relative):
            if not entry.name.lower().endswith(suffixes):
                self.left_out.append(name)
                continue
            if not entry.is_file():
                raise UsageError(f"{entry.path} is a broken link. Mend or remove it.")
            self.names.append(name)
            self.labels.append(label)
            self.sizes.append(entry.stat().st_size)


def composed(name: str) -> str:
    return normalize("NFC", name)


def list_pictures(root: Path, split: str | None) -> Listing:
    folder, splits = _choose_split(root, split)
    labelled = _with_classes(splits)
    spellings = {composed(name): name for each in labelled for name in _subfolders(each)}
    found = Listing(folder, [spellings[name] for name in sorted(spellings)])
    if found.classes != sorted(found.classes):
        warnings.warn(
            f"Some class folders of {root} have accents as separate characters, as macOS writes "
            "them. Classes are numbered by their composed names, and so not as torchvision numbers "
            "them here: see meta['class_to_idx'], or rename the folders.",
            stacklevel=2,
        )
    if folder in labelled:
        labels = {composed(name): label for label, name in enumerate(found.classes)}
        for name in sorted(_subfolders(folder), key=composed):
            found.add(name, labels[composed(name)], picture_suffixes())
        found.left_out += [entry.name for entry in _visible(folder) if not entry.is_dir()]
    else:
        found.add("", NO_LABEL, picture_suffixes())
        warnings.warn(f"{folder} has no class folders, so its labels are -1.", stacklevel=2)
    if not found.names:
        tables = [name for name in found.left_out if not name.lower().endswith(picture_suffixes())]
        raise UsageError(
            f"{folder} has no pictures inside class folders. Lay them out as <class>/<picture>, "
            f"or name them in a table, for fl.source('table', files=...).{advice_for(tables)}"
        )
    warn_of_left_out(folder, found.left_out, "pictures inside class folders")
    return found


def list_as_released(root: Path, split: str | None) -> Listing:
    """The first release knew fewer formats, and took each spelling and folder for a class."""
    folder, splits = _choose_split(root, split)
    found = Listing(
        folder, sorted({name for each in splits.values() for name in _subfolders(each)})
    )
    for label, name in enumerate(found.classes):
        found.add(name, label, _FIRST_SUFFIXES)
    return found


def _with_classes(splits: dict[str, Path]) -> list[Path]:
    trained = set(map(composed, _subfolders(splits["train"]))) if "train" in splits else set()
    labelled = []
    for split, folder in splits.items():
        names = _subfolders(folder)
        is_apart = split != "train" and bool(trained) and trained.isdisjoint(map(composed, names))
        if is_apart and len(names) <= 1 and _NO_CLASS.issuperset(map(str.lower, names)):
            continue
        if is_apart and len(names) == 1:
            warnings.warn(
                f"{folder / names[0]} counts as a class, though train has none of that name, and "
                "so may shift the others' numbers. If it is unlabelled, name it 'images'.",
                stacklevel=2,
            )
        labelled.append(folder)
    return labelled


def _choose_split(root: Path, split: str | None) -> tuple[Path, dict[str, Path]]:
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
        return root, {"": root}
    if split not in splits:
        raise UsageError(f"{root} has no {split!r} folder. It holds: {listing(present) or 'none'}.")
    return splits[split], splits


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [each for each in entries if not is_litter(each.name)]
    return sorted(shown, key=lambda entry: entry.name)


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in _visible(folder) if entry.is_dir()]


def _files_below(
    root: Path, relative: str, above: tuple[str, ...] = ()
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Each with its path from ``root``, following links but not their loops."""
    real = os.path.realpath(root / relative)
    if real in above or not os.path.isdir(real):
        return
    for entry in _visible(root / relative):
        name = f"{relative}/{entry.name}" if relative else entry.name
        if entry.is_dir():
            yield from _files_below(root, name, (*above, real))
        else:
            yield name, entry
