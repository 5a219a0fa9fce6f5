"""Pictures in one folder per class."""

import os
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal
from unicodedata import normalize

import numpy as np

from feedline.contract.argument_types import Incidental, as_names
from feedline.contract.encoded import Encoded
from feedline.contract.facts import NOTES
from feedline.contract.numbering import following, lookalikes
from feedline.core.batch import Array, Batch, Column, Indices, Keys, row_by_row, stack
from feedline.core.digest import digest
from feedline.core.errors import UsageError, listing, unknown, warn
from feedline.plugins.codecs.images import saved
from feedline.plugins.codecs.picture_reading import picture_suffixes
from feedline.plugins.sources.base import SPLIT_SPELLINGS, BuiltinSource, Wanted, is_wanted
from feedline.plugins.sources.picture_fields import PictureField
from feedline.storage.file_kinds import advice_for, kind_of
from feedline.storage.paths import is_stray, training_siblings, warn_of_left_out

_NO_LABEL = -1
# As the only folder of a split, these hold pictures of no known class.
_NO_CLASS = {
    *("all", "data", "image", "images", "img", "imgs", "none", "pictures", "photos", "unknown"),
    *("unlabeled", "unlabelled", "test", "testing", "val", "valid", "validation"),
}
_HASHED_FILES = 16
#: Photos that Pillow reads only with a plugin, or not at all.
_OTHER_PHOTOS = (".heic", ".heif", ".avif", ".jxl", ".dcm", ".exr", ".svg")
_RAW_PHOTOS = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")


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
                raise UsageError(f"{entry.path} is a broken link. Fix or remove it.")
            self.names.append(name)
            self.labels.append(label)
            self.sizes.append(entry.stat().st_size)


def _composed(name: str) -> str:
    return normalize("NFC", name)


def _list_pictures(
    root: Path, split: str | None, has_classes: bool, ignore: Collection[str]
) -> Listing:
    folder, splits = choose_split(root, split)
    is_bare = split is None and not subfolders(root) and training_siblings(root)
    labelled = [] if is_bare else _with_classes(splits)
    spellings = {_composed(name): name for each in labelled for name in subfolders(each)}
    found = Listing(folder, [spellings[name] for name in sorted(spellings)])
    if not has_classes:
        _refuse_doubtful_classes(root, splits, labelled, [*map(_composed, found.classes)])
    if found.classes != sorted(found.classes):
        warn(
            f"Some class folders of {root} have accents as separate characters, as macOS writes "
            "them. Classes are numbered by their composed names, and so not as torchvision numbers "
            "them here: see meta['class_to_idx'], or rename the folders."
        )
    if folder in labelled:
        labels = {_composed(name): label for label, name in enumerate(found.classes)}
        for name in sorted(subfolders(folder), key=_composed):
            found.add(name, labels[_composed(name)], picture_suffixes())
        found.left_out += [entry.name for entry in _visible(folder) if not entry.is_dir()]
    else:
        found.add("", _NO_LABEL, picture_suffixes())
        if "test" not in folder.name.lower():
            warn(f"{folder} has no class folders, so its labels are -1.")
    if not found.names:
        tables = [name for name in found.left_out if not name.lower().endswith(picture_suffixes())]
        raise UsageError(
            f"{folder} has no pictures inside class folders. Lay them out as <class>/<picture>, "
            f"or name them in a table, for fl.source('table', files=...).{advice_for(tables)}"
        )
    endings = tuple(f".{each.lstrip('.').lower()}" for each in ignore)
    left_out = [name for name in found.left_out if not name.lower().endswith(endings)]
    _refuse_unread_photos(found, left_out)
    warn_of_left_out(folder, left_out, "pictures inside class folders")
    return found


def _refuse_unread_photos(found: Listing, left_out: list[str]) -> None:
    """A camera's raw file beside its JPEG is the same photo."""
    raw = [name for name in left_out if name.lower().endswith(_RAW_PHOTOS)]
    stems = {os.path.splitext(name)[0] for name in found.names} if raw else set()
    lost = [name for name in left_out if name.lower().endswith(_OTHER_PHOTOS)]
    if lost := lost + [name for name in raw if os.path.splitext(name)[0] not in stems]:
        raise UsageError(
            f"{found.folder} has {len(lost):,} photos that Pillow cannot read, such as {lost[0]}. "
            "Convert them, register a plugin with Pillow first, or leave them out with "
            f"ignore=[{os.path.splitext(lost[0])[1].lower()!r}]."
        )


def _classes_in(folder: Path) -> list[str]:
    return sorted(map(_composed, subfolders(folder)))


def _is_unlabelled(names: list[str], trained: list[str]) -> bool:
    is_apart = bool(trained) and set(trained).isdisjoint(names)
    return is_apart and len(names) <= 1 and _NO_CLASS.issuperset(map(str.lower, names))


def _with_classes(splits: dict[str, Path]) -> list[Path]:
    trained = _classes_in(splits["train"]) if "train" in splits else []
    return [each for each in splits.values() if not _is_unlabelled(_classes_in(each), trained)]


def _refuse_doubtful_classes(
    root: Path, splits: dict[str, Path], labelled: list[Path], classes: list[str]
) -> None:
    if pair := lookalikes(classes):
        raise UsageError(
            f"{root} has the classes {pair[0]!r} and {pair[1]!r}. Put their pictures into one "
            f"folder. If they are two classes, list them all: classes={classes}."
        )
    trained = _classes_in(splits["train"]) if "train" in splits else []
    for folder in labelled if trained else ():
        if len(names := _classes_in(folder)) == 1 and names[0] not in trained:
            raise UsageError(
                f"{folder / names[0]} is the only folder there, and train has none of that name. "
                f"If it is unlabelled, name it 'images'. If it is a class, give classes={classes}."
            )


def choose_split(root: Path, split: str | None) -> tuple[Path, dict[str, Path]]:
    """The folder to read, and all those whose classes share its mapping."""
    present = subfolders(root)
    splits = {
        name: root / folder
        for name, spellings in SPLIT_SPELLINGS.items()
        for spelling in reversed(spellings)
        for folder in present
        if folder.lower() == spelling
    }
    # Further classes of a dev folder would renumber those of train in users' stored runs.
    if (valid := splits.get("valid")) and valid.name.lower() == "dev":
        trained = _classes_in(splits["train"]) if "train" in splits else []
        if not {*_classes_in(valid)} <= {*trained}:
            del splits["valid"]
    if split is None:
        # "train" may also be a class, as among vehicles; then it holds pictures, not folders.
        nested = [name for name, folder in splits.items() if subfolders(folder)]
        if len(nested) > 1 or (nested and len(splits) == len(present)):
            raise UsageError(f"{root} holds splits, not classes. Add split={nested[0]!r}.")
        return root, {"": root}
    if split not in splits:
        raise UsageError(f"{root} has no {split!r} folder. It holds: {listing(present) or 'none'}.")
    return splits[split], splits


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [each for each in entries if not is_stray(each.name)]
    return sorted(shown, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[str]:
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


class ImageFolder(BuiltinSource):
    """Pictures in one folder per class, as RGB of their own sizes.

    Samples have ``image``, as uint8 of 3×H×W, and ``label``. Classes are numbered in the order of
    their folders' names, as ``meta["class_to_idx"]`` records. A folder such as ``val`` numbers them
    as the ``train`` beside it does. It reads the formats that Pillow
    does, and TIFFs of any depth and bands. JPEG and PNG files go into shards untouched, unless a
    stage may have changed them or ``write`` is given another codec for them.

    Args:
        path: The folder that holds the class folders or, with ``split``, the split folders.
        split: Which split's folder to read. ``training``, ``val``, ``validation`` and ``testing``
            are found too, and ``dev`` if ``train`` has all its classes. All splits number their
            classes alike, even if one lacks a class. In a split without class folders every label
            is -1.
        as_rgb: False keeps each picture's own depth and bands. By default they become 8-bit RGB,
            but one that this would spoil is refused. True converts those too.
        exif: Whether to turn pictures upright by their EXIF tag.
        names: Whether to add the field ``file``: the picture's path from ``path``.
        classes: All the class names, in the order of their numbers, for a folder that has only
            some of them or should number them otherwise.
        ignore: Suffixes of files in the class folders that cannot be read and are to be left out,
            as in ``[".heic"]``.
    """

    feedline_leaves_encoded = True

    def __init__(
        self,
        path: Path,
        split: Literal["train", "valid", "test"] | None = None,
        as_rgb: Annotated[bool | None, Incidental] = None,
        exif: Annotated[bool, Incidental] = True,
        names: Annotated[bool, Incidental] = False,
        classes: Sequence[str] | None = None,
        ignore: Annotated[Sequence[str] | str, Incidental] = (),
    ) -> None:
        self._root, self._split = Path(path).expanduser().absolute(), split
        if not self._root.is_dir():
            kind = kind_of(self._root.name)
            raise UsageError(
                f"{self._root} is not a folder. Give one that has a folder for each class."
                + (f" This is {kind.name}. {kind.remedy}" if kind else "")
            )
        as_rgb, refuses_loss = as_rgb is not False, as_rgb is None
        self._pictures = PictureField("image", as_rgb, exif, refuses_loss=refuses_loss)
        self._with_names = names
        self.feedline_evidence = None if as_rgb and exif else f"as_rgb={as_rgb} exif={exif}"
        self._classes = None if classes is None else [*map(_composed, classes)]
        self._take(_list_pictures(self._root, split, classes is not None, as_names(ignore)))
        self._number_as_in_training()

    def _take(self, found: Listing) -> None:
        self._folder = found.folder
        # One array of bytes, so that forked workers share it and no object is kept per sample.
        self._names = np.array([os.fsencode(name) for name in found.names])
        self._labels = np.array(found.labels, np.int64)
        numbers = {_composed(name): label for label, name in enumerate(found.classes)}
        if self._classes is not None:
            listed = {name: number for number, name in enumerate(self._classes)}
            if len(listed) < len(self._classes):
                raise UsageError("classes= names a class twice. List each once.")
            numbers = self._renumbered(numbers, listed)
        self._numbers, self.meta = numbers, {"class_to_idx": numbers}
        hashed = range(0, len(self), max(1, -(-len(self) // _HASHED_FILES)))
        contents = (digest(self._file(index).read_bytes()) for index in hashed)
        self.fingerprint = digest(*found.classes, self._labels, np.array(found.sizes), *contents)

    def _number_as_in_training(self) -> None:
        """Its fingerprint stays, so that its order does not depend on what lies beside it."""
        beside = training_siblings(self._folder)
        if not beside:
            return
        own, names = self._numbers, _classes_in(beside[0])
        trained = {name: number for number, name in enumerate(names)}
        self._follow_training(beside if self._split is None and self._classes is None else ())
        if self.trained and _is_unlabelled([*own], names):
            self._labels, self._numbers = np.full_like(self._labels, _NO_LABEL), trained
        elif self.trained:
            self._numbers = self._renumbered(own, following(trained, own))
        self.meta = {"class_to_idx": self._numbers, NOTES: {"held_out": self._folder.name}}

    def _renumbered(self, found: dict[str, int], numbers: dict[str, int]) -> dict[str, int]:
        for name in found:
            if name not in numbers:
                raise unknown("class", name, numbers, f"the folders of {self._root} under classes=")
        # The last entry is for the label -1.
        self._labels = np.array([*map(numbers.get, found), _NO_LABEL])[self._labels]
        return numbers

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

    def feedline_origins(self, indices: Indices) -> Keys:
        from feedline.kernels.origins import file_names

        return file_names(map(os.fsdecode, self._names[indices]))

    def feedline_files(self, indices: Indices) -> list[str]:
        return [f"{self._folder}/{os.fsdecode(name)}" for name in self._names[indices]]

    def feedline_inputs(self, portable: bool) -> Iterator[Path]:
        return map(self._file, range(len(self)))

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
        # A set's identity follows its bytes, so these have to stay Pillow's.
        return Encoded("png", saved(picture, format="PNG"), "RGB", is_checked=True)
