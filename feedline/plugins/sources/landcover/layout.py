"""Which files make up each tile, by their names or as the user lists them."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from feedline.core.errors import UsageError
from feedline.plugins.sources.landcover.arguments import Given, Images, LabelFiles
from feedline.plugins.sources.landcover.places import Finder, Place, as_path
from feedline.plugins.sources.landcover.polygons import (
    SHAPEFILE_PARTS,
    VECTOR_SUFFIXES,
    holds_polygons,
)
from feedline.storage.urls import redacted

_SUFFIXES = (".tif", ".tiff")
_IMAGERY = ("naip", "naip-new")
_ROLES = {"landcover": "mask", "lc": "mask", "nlcd": "coarse"}


@dataclass(frozen=True)
class TileFiles:
    name: str
    #: Empty for labels that were found without their image.
    images: tuple[Place, ...]
    mask: Place | None = None
    coarse: Place | None = None


def tiles_by_name(finder: Finder, folder: Given, imagery: str | None) -> list[TileFiles]:
    """Azure's ``<base>_NAIP.tif`` and Chesapeake's ``<base>_naip-new.tif``, with their siblings."""
    roles = _ROLES | dict.fromkeys((imagery.lower(),) if imagery else _IMAGERY, "image")
    found: dict[Path, dict[str, Place]] = {}
    for file in finder.find(folder, _SUFFIXES):
        base, _, ending = as_path(file).stem.rpartition("_")
        if base and (role := roles.get(ending.lower())):
            rival = found.setdefault(as_path(file).with_name(base), {}).setdefault(role, file)
            if rival != file:
                raise UsageError(f"both {rival} and {file} claim to be a tile's {role}. Move one.")
    if not any("image" in files for files in found.values()):
        endings = " or ".join(f"<base>_{name}.tif" for name in roles if roles[name] == "image")
        raise UsageError(
            f"{redacted(str(folder))} has no imagery named {endings}. For any other layout, give "
            "images= and masks= as paths, globs or lists."
        )
    names = _short_names(list(found))
    return [
        TileFiles(name, (files.pop("image"),) if "image" in files else (), **files)
        for name, files in zip(names, found.values(), strict=True)
    ]


def tiles_as_given(
    finder: Finder,
    images: Images,
    masks: LabelFiles,
    coarse: LabelFiles,
    are_polygons: bool,
    in_order: Callable[[list[Place]], list[Place]],
) -> list[TileFiles]:
    """With ``are_polygons``, a folder of labels is searched for those."""
    scenes: list[tuple[Place, ...]] = []
    for entry in [images] if isinstance(images, Given) else images or ():
        if isinstance(entry, Given):
            scenes += [(file,) for file in finder.find(entry, _SUFFIXES)]
        else:
            scenes.append(
                tuple(file for each in entry for file in in_order(finder.find(each, _SUFFIXES)))
            )
    if not (scenes and all(scenes)):
        raise UsageError("images= is an empty list, or has one")
    paths = [_path_of(scene) for scene in scenes]
    if len({*paths}) < len(paths):
        paths = [as_path(scene[0]) for scene in scenes]
    suffixes = (*VECTOR_SUFFIXES, *SHAPEFILE_PARTS) if are_polygons else _SUFFIXES
    labels = {"masks": masks, "coarse": coarse}
    paired = (_pair(finder, paths, given, name, suffixes) for name, given in labels.items())
    names = _short_names([path.with_suffix("") for path in paths])
    return [TileFiles(*row) for row in zip(names, scenes, *paired, strict=True)]


def by_their_numbers(bands: list[Place]) -> list[Place]:
    """B2 comes before B10, and B8A after B8."""

    def key(place: Place) -> list[str | int]:
        parts = re.split(r"([0-9]+)", str(as_path(place)).replace("_", "."))
        return [int(part) if at % 2 else part for at, part in enumerate(parts)]

    return sorted(bands, key=key)


def check_needed(
    files: list[TileFiles],
    attribute: object,
    layer: object,
    names: object,
    remap: object,
    coarse_remap: object,
) -> None:
    """Refuse arguments for a kind of label file that no tile has."""
    labels = [place for tile in files for place in (tile.mask, tile.coarse) if place]
    if (attribute, layer) != (None, None) and not any(map(holds_polygons, labels)):
        raise UsageError("attribute= and layer= are for polygons, and no label file holds any.")
    if names is not None and not any(tile.mask for tile in files):
        raise UsageError("class_names= names the values of the fine labels, and there are none.")
    if remap is not None and not any(tile.mask for tile in files):
        raise UsageError(
            "remap= is for the fine labels, and there are none. Leave it out, or for coarse labels "
            "give coarse_remap=."
        )
    if coarse_remap is not None and not any(tile.coarse for tile in files):
        raise UsageError(
            "coarse_remap= is for the coarse labels, and there are none. Leave it out, or for fine "
            "labels give remap=."
        )


def _path_of(scene: tuple[Place, ...]) -> Path:
    """A path to name and pair a scene by: the whole words that begin all its files' paths."""
    first = as_path(scene[0])
    words = zip(*(re.findall(r"[\W_]*[^\W_]+", str(as_path(f))) for f in scene), strict=False)
    shared = "".join(each[0] for each in itertools.takewhile(lambda w: len({*w}) == 1, words))
    return Path(shared + first.suffix) if len(scene) > 1 and shared else first


def _short_names(paths: list[Path]) -> list[str]:
    root = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(root)) for path in paths]


def _pair(
    finder: Finder,
    images: list[Path],
    labels: LabelFiles,
    argument: str,
    suffixes: tuple[str, ...],
) -> Sequence[Place | None]:
    """A list goes by order, one file serves every image, and a glob or folder goes by name."""

    def find(given: Given) -> list[Place]:
        found = finder.find(given, suffixes)
        return [f for f in found if as_path(f).suffix.lower() not in SHAPEFILE_PARTS] or found

    if labels is None:
        return [None] * len(images)
    if not isinstance(labels, Given):
        listed = [file for each in labels for file in (find(each) if each else [None])]
        if len(listed) != len(images):
            raise UsageError(
                f"{argument}= lists {len(listed)} files for {len(images)} images. Give one for "
                "each, in the same order, with None where a tile has none."
            )
        return listed
    files = find(labels)
    if finder.is_one_file(labels) or len(files) == len(images) == 1:
        return [files[0]] * len(images)
    image_keys, label_keys = _name_keys(images, [as_path(file) for file in files])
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
