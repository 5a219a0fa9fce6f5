"""Which files make up each tile."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from feedline.core.errors import UsageError
from feedline.storage.paths import find_files

#: In a list of labels, None stands for a tile that has none.
Labels: TypeAlias = Path | Sequence[Path | None] | None

_SUFFIXES = (".tif", ".tiff")
_IMAGERY = ("naip", "naip-new")
_ROLES = {"landcover": "mask", "lc": "mask", "nlcd": "coarse"}


@dataclass(frozen=True)
class TileFiles:
    name: str
    #: None for labels that were found without their image.
    image: Path | None
    mask: Path | None = None
    coarse: Path | None = None


def tiles_by_name(folder: Path, imagery: str | None) -> list[TileFiles]:
    """Azure's ``<base>_NAIP.tif`` and Chesapeake's ``<base>_naip-new.tif``, with their siblings."""
    roles = _ROLES | dict.fromkeys((imagery.lower(),) if imagery else _IMAGERY, "image")
    found: dict[Path, dict[str, Path]] = {}
    for file in find_files(folder, _SUFFIXES):
        base, _, ending = file.stem.rpartition("_")
        if base and (role := roles.get(ending.lower())):
            rival = found.setdefault(file.with_name(base), {}).setdefault(role, file)
            if rival != file:
                raise UsageError(f"both {rival} and {file} claim to be a tile's {role}. Move one.")
    if not any("image" in files for files in found.values()):
        endings = " or ".join(f"<base>_{name}.tif" for name in roles if roles[name] == "image")
        raise UsageError(
            f"{folder} has no imagery named {endings}. For any other layout, give images= and "
            "masks= as paths, globs or lists."
        )
    names = _short_names(list(found))
    return [
        TileFiles(name, files.get("image"), files.get("mask"), files.get("coarse"))
        for name, files in zip(names, found.values(), strict=True)
    ]


def tiles_as_given(images: Path | Sequence[Path], masks: Labels, coarse: Labels) -> list[TileFiles]:
    files = find_files(images, _SUFFIXES)
    if not files:
        raise UsageError("images= is an empty list")
    names = _short_names([file.with_suffix("") for file in files])
    labels = _pair(files, masks, "masks"), _pair(files, coarse, "coarse")
    return [TileFiles(*row) for row in zip(names, files, *labels, strict=True)]


def _short_names(paths: list[Path]) -> list[str]:
    root = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(root)) for path in paths]


def _pair(images: list[Path], labels: Labels, argument: str) -> list[Path | None]:
    """A list goes by order, one file serves every image, and a glob or folder goes by name."""
    if labels is None:
        return [None] * len(images)
    if not isinstance(labels, Path):
        listed = [f for each in labels for f in (find_files(each, _SUFFIXES) if each else [None])]
        if len(listed) != len(images):
            raise UsageError(
                f"{argument}= lists {len(listed)} files for {len(images)} images. Give one for "
                "each, in the same order, with None where a tile has none."
            )
        return listed
    files = find_files(labels, _SUFFIXES)
    if labels.expanduser().is_file() or len(files) == len(images) == 1:
        return [files[0]] * len(images)
    image_keys, label_keys = _name_keys(images, files)
    by_key = dict(zip(label_keys, files, strict=True))
    ambiguous = len(by_key) < len(files) or len(set(image_keys)) < len(images)
    if ambiguous or not by_key.keys() & image_keys:
        raise UsageError(
            f"the files of {argument}= cannot be paired with the images by name, as with "
            f"{files[0]} and {images[0]}. Give both as lists in the same order."
        )
    bare = [image for image, key in zip(images, image_keys, strict=True) if key not in by_key]
    if bare and (spare := sorted(by_key.keys() - image_keys)):
        raise UsageError(
            f"{bare[0]} has no match in {argument}=, and {by_key[spare[0]]} matches no image. "
            "Rename one, or give both as lists in the same order."
        )
    return [by_key.get(key) for key in image_keys]


def _name_keys(images: list[Path], labels: list[Path]) -> list[list[tuple[str, ...]]]:
    """The words and numbers of each path, less those that only say which group it is in."""
    root = os.path.commonpath([path.parent for path in (*images, *labels)])
    groups = [
        [re.findall(r"\d+|[^\W\d_]+", str(p.relative_to(root).with_suffix("")).lower()) for p in g]
        for g in (images, labels)
    ]
    everywhere = [functools.reduce(set.intersection, map(set, group)) for group in groups]
    somewhere = [set().union(*group) for group in groups]
    telling = (everywhere[0] - somewhere[1]) | (everywhere[1] - somewhere[0])
    return [[tuple(word for word in words if word not in telling) for words in g] for g in groups]
