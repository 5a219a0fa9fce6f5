"""Which split each file of a folder belongs to, by its path."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from feedline.core.errors import UsageError, listing

#: In order of preference. ``dev`` is validation only where nothing else is.
_SPELLINGS = {
    "train": ("train", "training"),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test", "testing"),
}
_USUAL = {spelling: split for split, each in _SPELLINGS.items() for spelling in each}
_SHARD = re.compile(r"-\d+-of-\d+.*")
_NUMBER = re.compile(r"([-_. ]*(part|shard|chunk|batch)?[-_. ]*\d+)+$")


class _Place(NamedTuple):
    split: str
    #: The folders above the one, or the file, that names its split.
    configuration: str


def usual_name(split: str) -> str | None:
    return _USUAL.get(split.lower())


def _stem(file: str) -> str:
    stem = re.sub(r"(\.[a-z]\w*)$", "", re.sub(r"\.(gz|bz2|xz|zstd?)$", "", file.lower()))
    return _SHARD.sub("", re.sub(r"\.(snappy|gz|zstd|lz4)$", "", stem))


def _words_of(name: str, known: Iterable[str]) -> set[str]:
    return {word for word in known if re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", name)}


def _places(names: Sequence[str], asked: str | None, by_folder: bool) -> list[_Place]:
    known = {*_USUAL, *([asked] if asked else [])}

    def plain(name: str) -> str:
        return name if name in known else _NUMBER.sub("", name)

    paths = [name.split("/") for name in names]
    stems = [plain(_stem(path[-1])) for path in paths]
    # Hugging Face's shards carry the name of their split, whatever that is.
    sharded = {_stem(path[-1]) for path in paths if _SHARD.search(path[-1])}
    stems_below = collections.defaultdict[str, set[str]](set)
    for path, stem in zip(paths, stems, strict=True):
        for depth in range(1, len(path)):
            stems_below["/".join(path[:depth])] |= {stem} & known

    def place(path: list[str], stem: str) -> _Place:
        folders = [plain(each.lower().removeprefix("split=")) for each in path[:-1]]
        exact = (at for at, folder in enumerate(folders) if by_folder or folder in known)
        # A folder such as train_test_split holds several splits, and is none itself.
        worded = (
            at
            for at, folder in enumerate(folders)
            if len(_words_of(folder, known)) == 1
            and "=" not in folder
            and len(stems_below["/".join(path[: at + 1])]) < 2
        )
        if (at := next(exact, next(worded, None))) is not None:
            split = folders[at]
        else:
            is_named = _words_of(stem, known) or (len(sharded) > 1 and _SHARD.search(path[-1]))
            at, split = len(folders), stem if is_named else ""
        return _Place(split, "/".join(each for each in path[:at] if "=" not in each))

    return [*map(place, paths, stems)]


def _chosen(present: Sequence[str], asked: str, shown: str) -> str:
    spellings = (asked, *_SPELLINGS.get(_USUAL.get(asked, ""), ()))
    if exact := [each for each in spellings if each in present]:
        return exact[0]
    # As in mnist_train and mnist_test. Beside a plain test, auxiliary_train is something else.
    alike = [each for each in present if _words_of(each, spellings)]
    if len(alike) == 1 and _USUAL.keys().isdisjoint(present):
        return alike[0]
    some = listing(filter(None, present)) or "none"
    raise UsageError(f"{shown} has no files of the split {asked!r}. Its splits: {some}.")


class Splits(NamedTuple):
    own: list[str]
    others: list[list[str]]
    #: Those of the split that is trained on, if that is one of the others.
    trained: list[str]


def split_files(
    names: Sequence[str], asked: str | None, shown: str, by_folder: bool, is_glob: bool
) -> Splits:
    """``by_folder`` says that each folder at the top is a split."""
    asked = asked and asked.lower()
    places = _places(names, asked, by_folder)
    groups = collections.defaultdict(list)
    for name, place in zip(names, places, strict=True):
        groups[place.split].append(name)
    if asked is None and len(groups) > 1:
        some = listing(key or files[0].rpartition("/")[2] for key, files in groups.items())
        raise UsageError(
            f"{shown} holds several splits: {some}. Add split={max(groups)!r}, or name the files "
            "by a glob or a list."
        )
    own = next(iter(groups)) if asked is None else _chosen([*groups], asked, shown)
    configurations = sorted({each.configuration for each in places if each.split == own})
    if own and len(configurations) > 1 and not is_glob:
        raise several_configurations(shown, [each or "." for each in configurations])
    others = {split: files for split, files in groups.items() if split not in (own, "")}
    trained = [split for split in others if _words_of(split, _SPELLINGS["train"])]
    is_trained = bool(_words_of(own, _SPELLINGS["train"])) and "train" not in trained
    nearest = [] if is_trained or not trained else others[min(trained, key=len)]
    return Splits(groups[own], [*others.values()], nearest)


def several_configurations(shown: str, names: Sequence[str]) -> UsageError:
    return UsageError(
        f"{shown} holds several configurations: {listing(names)}. Give the path of one, or a glob "
        "to merge them."
    )
