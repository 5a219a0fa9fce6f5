"""From a file, folder, glob, list or URL to the files of a table, and their reader."""

import dataclasses
import glob
import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feedline.core.errors import UsageError, listing
from feedline.plugins.sources.base import remote_matches
from feedline.plugins.sources.table.columnar import ColumnarRows
from feedline.plugins.sources.table.delimited import DelimitedRows
from feedline.plugins.sources.table.json_lines import JsonRows
from feedline.plugins.sources.table.options import TextOptions
from feedline.plugins.sources.table.stored import Rows, TableFile
from feedline.storage import urls
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.file_kinds import (
    ARROW,
    DELIMITED,
    JSON,
    PARQUET,
    TEXT,
    Kind,
    advice_for,
    kind_of,
)
from feedline.storage.paths import (
    files_below,
    files_matching,
    held_out_name,
    training_siblings,
    warn_of_left_out,
)
from feedline.storage.remote.stores import Stores

_TABLE_KINDS = (PARQUET, ARROW, DELIMITED, JSON)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_STATE = "state.json"
_DESCRIPTIONS = (_STATE, "dataset_info.json", "dataset_infos.json", "dataset_dict.json")


class Found(NamedTuple):
    files: list[str]
    #: The files of each of the other splits, with which these share their classes.
    others: list[list[str]]
    #: If these are held out, the name of their split, and the files that are trained on.
    held_out: str | None = None
    trained: Sequence[str] = ()


def find_tables(where: Any, split: str | None, stores: Stores) -> Found:
    places = [where] if isinstance(where, str | os.PathLike) else list(where)
    if not places:
        raise UsageError("path= is an empty list")
    parts = [_find_one(urls.checked(place), split, stores) for place in places]
    found = Found([f for part in parts for f in part.files], [o for p in parts for o in p.others])
    if split is not None:
        is_held_out = _SPLITS.get(split.lower()) in ("valid", "test")
        return found._replace(held_out=split if is_held_out and found.others else None)
    paths = [Path(each).absolute() for each in found.files if not urls.is_remote(each)]
    if not paths or not all(map(held_out_name, paths)):
        return found
    trained = training_siblings(paths[0])
    is_named_by_folder = not held_out_name(Path(paths[0].name))
    if is_named_by_folder and (len(paths) > 1 or not trained):
        beside = (file for each in training_siblings(paths[0].parent) for file in files_below(each))
        trained = [file for file in beside if file.suffix == paths[0].suffix]
    if not trained or {*trained} & {*paths}:
        return found
    return found._replace(held_out=held_out_name(paths[0]), trained=[*map(str, trained)])


def _find_one(url: str, split: str | None, stores: Stores) -> Found:
    shown, is_remote = urls.shown(url), urls.is_remote(url)
    is_there = not is_remote and os.path.exists(url)
    is_pattern = not is_there and not urls.is_http(url) and glob.has_magic(url)
    is_file = os.path.isfile(url) or (is_remote and (urls.is_http(url) or bool(kind_of(url))))
    if is_file and not is_pattern:
        if split is not None:
            raise UsageError(f"split= picks among a folder's files, and {shown} is one file")
        return Found([url], [])
    if not (is_there or is_remote or is_pattern):
        raise UsageError(f"{shown} does not exist. Check the path.")
    root = re.sub(r"[^/]*[*?[].*", "", url) if is_pattern else url.rstrip("/") + "/"
    if is_remote:
        every = remote_matches(url if is_pattern else f"{root}**", stores)
    else:
        every = list(map(str, files_matching(url) if is_pattern else files_below(Path(root))))
    names = _tables_among([each.removeprefix(root) for each in every], root, shown, stores)
    # A glob says by itself which files it means.
    groups = {"": names} if is_pattern and split is None else _by_split(names, split)
    return _chosen({key: [root + n for n in group] for key, group in groups.items()}, split, shown)


def _tables_among(names: list[str], root: str, shown: str, stores: Stores) -> list[str]:
    if "index.json" in names and any(name.endswith(".tar") for name in names):
        raise UsageError(f"{shown} is a shard set, not a table. Read it with fl.open(...).")
    states = [name for name in names if name.rpartition("/")[2] == _STATE]
    if saved := [file for name in states for file in _saved_files(root, name, names, stores)]:
        return saved
    names = [name for name in names if name.rpartition("/")[2] not in _DESCRIPTIONS]
    tables = [name for name in names if kind_of(name) in _TABLE_KINDS]
    # Beside other tables, a .json file is a description.
    tables = [name for name in tables if not name.lower().endswith(".json")] or tables
    if not tables:
        raise UsageError(f"there is no table at {shown}. Check the path.{advice_for(names)}")
    kinds = {kind_of(name): name for name in tables}
    if len(kinds) > 1:
        raise UsageError(
            f"{shown} holds tables of several formats, such as {listing(kinds.values())}. Name the "
            "ones that you mean, by a glob or a list."
        )
    warn_of_left_out(shown, sorted({*names} - {*tables}), "tables")
    return tables


def _saved_files(root: str, state: str, names: Sequence[str], stores: Stores) -> list[str]:
    """In the order of ``save_to_disk``, and without the files that ``map`` caches beside them."""
    folder, name = stores.around(root + state)
    try:
        files = [each["filename"] for each in json.loads(folder.read(name))["_data_files"]]
    except (ValueError, KeyError, TypeError):
        if state.removesuffix(_STATE) + "dataset_info.json" not in names:
            return []
        raise UsageError(
            f"{state} does not list the files of its Dataset as save_to_disk did. Give the source "
            "what datasets.load_from_disk() returns."
        ) from None
    return [state.removesuffix(_STATE) + file for file in files]


def _by_split(names: Sequence[str], asked: str | None) -> dict[str, list[str]]:
    known = _SPLITS | (
        {asked.lower(): asked.lower()} if asked and asked.lower() not in _SPLITS else {}
    )
    groups: dict[str, list[str]] = {}
    for name in names:
        words = (
            word
            for word in known
            if re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", name.lower())
        )
        groups.setdefault(known.get(max(words, key=len, default=""), ""), []).append(name)
    return groups


def _chosen(groups: dict[str, list[str]], split: str | None, shown: str) -> Found:
    if split is None:
        if len(groups) > 1:
            some = listing(key or os.path.basename(files[0]) for key, files in groups.items())
            raise UsageError(
                f"{shown} holds several splits: {some}. Add split={max(groups)!r}, or name the "
                "files by a glob or a list."
            )
        return Found(next(iter(groups.values())), [])
    if (key := _SPLITS.get(split.lower(), split.lower())) not in groups:
        some = listing(filter(None, groups)) or "none"
        raise UsageError(f"{shown} has no files of the split {split!r}. Its splits: {some}.")
    return Found(groups[key], [files for other, files in groups.items() if other not in (key, "")])


def open_rows(
    urls: Sequence[str],
    stores: Stores,
    cache: DiskCache,
    options: TextOptions,
    spelled: Collection[str],
) -> Rows:
    files = [TableFile(url, stores, cache) for url in urls]
    kinds = {_reading_of(file): file for file in files}
    if len(kinds) > 1:
        found = " and ".join(f"{file} is {kind.name}" for kind, file in kinds.items())
        raise UsageError(
            f"{found}. Read them as separate sources, and join those with fl.concat()."
        )
    if DELIMITED in kinds:
        return DelimitedRows(files, options, spelled)
    refuse_text_options(options, str(files[0]), *(["encoding"] if JSON in kinds else []))
    return JsonRows(files, options) if JSON in kinds else ColumnarRows(files)


def _reading_of(file: TableFile) -> Kind:
    start = file.start()
    kind = kind_of(file.name, start)
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{file} is only a pointer of Git LFS. Fetch its content: git lfs pull")
    if kind is None or kind == TEXT:
        return JSON if start.lstrip(b"\xef\xbb\xbf \r\n").startswith((b"{", b"[{")) else DELIMITED
    if kind not in _TABLE_KINDS:
        raise UsageError(f"{file} is {kind.name}, not a table. {kind.remedy}")
    return PARQUET if kind == ARROW else kind


def refuse_text_options(options: TextOptions, shown: str, *allowed: str) -> None:
    for name, value in dataclasses.asdict(options).items():
        if value and name not in allowed:
            raise UsageError(
                f"{name}= is for CSV and TSV files, and {shown} is none. Leave it out."
            )
