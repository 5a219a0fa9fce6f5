"""Which split each file of a folder belongs to, by its path."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from feedline.core.errors import UsageError, listing
from feedline.plugins.sources.base import SPLIT_SPELLINGS

_USUAL = {spelling: split for split, each in SPLIT_SPELLINGS.items() for spelling in each}
_SHARD = re.compile(r"[-._]\d+-of-\d+.*")
_NUMBER = re.compile(r"([-_. ]*(part|shard|chunk|batch)?[-_. ]*\d+)+$")
_JOINT = re.compile(
    r"(?<=[A-Za-z])(?=Train|Test|Val(id|idation)?(?![a-z]))"
    r"|(?i:(?<=train)|(?<=test)|(?<=val)|(?<=valid))(?=[A-Z][a-z]|(set|data)(?![a-z]))"
)


class _Place(NamedTuple):
    split: str
    #: The folders above the one, or the file, that names its split.
    configuration: str


def usual_name(split: str) -> str | None:
    return _USUAL.get(split.lower())


def _in_words(name: str) -> str:
    """In lower case, and with the words of fraudTrain or testset apart."""
    return _JOINT.sub("_", name).lower()


def _stem(file: str) -> str:
    stem = re.sub(r"(\.[a-z]\w*)$", "", re.sub(r"\.(gz|bz2|xz|zstd?)$", "", _in_words(file)))
    return _SHARD.sub("", re.sub(r"\.(snappy|gz|zstd|lz4)$", "", stem))


def _words_of(name: str, known: Iterable[str]) -> set[str]:
    return {word for word in known if re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", name)}


def _places(names: Sequence[str], asked: str | None, by_folder: bool) -> list[_Place]:
    known = {*_USUAL, *([asked] if asked else [])}

    paths = [name.split("/") for name in names]
    spelled = {_stem(path[-1]) for path in paths}

    def plain(name: str) -> str:
        """Numbers count a split's files, but not in train_fold1, or train_10 beside train."""
        bare = _NUMBER.sub("", name)
        is_counted = bare in known or name[len(bare) :][:1] in "-_. "
        is_own = name in known or bare in spelled or bare.endswith("fold") or not is_counted
        return name if is_own else bare

    stems = [_stem(p[-1]) if _SHARD.search(p[-1]) else plain(_stem(p[-1])) for p in paths]
    # Hugging Face's shards carry the name of their split, whatever that is.
    sharded = {_stem(path[-1]) for path in paths if _SHARD.search(path[-1])}
    stems_below = collections.defaultdict[str, set[str]](set)
    for path, stem in zip(paths, stems, strict=True):
        for depth in range(1, len(path)):
            stems_below["/".join(path[:depth])] |= {stem} & known

    def place(path: list[str], stem: str) -> _Place:
        folders = [plain(_in_words(each).removeprefix("split=")) for each in path[:-1]]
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
    spellings = (asked, *SPLIT_SPELLINGS.get(_USUAL.get(asked, ""), ()))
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
    asked = asked and _in_words(asked)
    places = _places(names, asked, by_folder)
    groups = collections.defaultdict(list)
    for name, place in zip(names, places, strict=True):
        groups[place.split].append(name)
    splits = pick_split(groups, asked, shown)
    own = places[names.index(splits.own[0])].split
    configurations = sorted({each.configuration or "." for each in places if each.split == own})
    if own and len(configurations) > 1 and not is_glob:
        raise UsageError(
            f"{shown} holds several configurations: {listing(configurations)}. Give the path of "
            "one, or a glob to merge them."
        )
    return splits


def pick_split(files: Mapping[str, list[str]], asked: str | None, shown: str) -> Splits:
    groups = {_in_words(split): each for split, each in files.items()}
    if asked is None and len(groups) > 1:
        some = listing(key or _stem(each[0].rpartition("/")[2]) for key, each in groups.items())
        likeliest = min(filter(None, groups), key=lambda each: ("train" not in each, len(each)))
        raise UsageError(
            f"{shown} holds several splits: {some}. Add split={likeliest!r}, or name the files "
            "by a glob or a list."
        )
    own = next(iter(groups)) if asked is None else _chosen([*groups], _in_words(asked), shown)
    others = {split: files for split, files in groups.items() if split not in (own, "")}
    trained = [split for split in others if _words_of(split, SPLIT_SPELLINGS["train"])]
    is_trained = bool(_words_of(own, SPLIT_SPELLINGS["train"])) and "train" not in trained
    nearest = [] if is_trained or not trained else others[min(trained, key=len)]
    return Splits(groups[own], [*others.values()], nearest)
