"""From a file, folder, glob, list or URL to the files of a table, and their reader."""

import dataclasses
import glob
import json
import os
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feedline.core.errors import UsageError, listing
from feedline.plugins.sources.base import remote_files_below, remote_matches
from feedline.plugins.sources.table.cards import declared_files
from feedline.plugins.sources.table.columnar import ColumnarRows
from feedline.plugins.sources.table.delimited import DelimitedRows
from feedline.plugins.sources.table.json_lines import JsonRows
from feedline.plugins.sources.table.options import TextOptions
from feedline.plugins.sources.table.partitions import PartitionedRows, partitions_of
from feedline.plugins.sources.table.splits import Splits, pick_split, split_files, usual_name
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
_STATE, _DICT, _CARD = "state.json", "dataset_dict.json", "README.md"
_LOG = re.compile(r"(?<![^/])(_delta_log|_spark_metadata|metadata(?=/[^/]*\.metadata\.json$))(?=/)")
_JOB_MARK = re.compile(r"(?<![^/])_(started|committed)_\d+$")
_HIDDEN = re.compile(r"(?<![^/])_([^/=]*/|[^/.]*$|[^/]*\.parquet$)")
_DESCRIPTIONS = (_STATE, "dataset_info.json", "dataset_infos.json", _DICT)


class Found(NamedTuple):
    files: list[str]
    #: The files of each of the other splits, with which these share their classes.
    others: list[list[str]]
    #: If these are held out, the name of their split, and the files that are trained on.
    held_out: str | None = None
    trained: Sequence[str] = ()
    #: If the files that are trained on are among ``others``, those.
    reference: Sequence[str] = ()
    #: For each file that lies in folders such as ``year=2024``, what those say.
    partitions: Mapping[str, Mapping[str, str]] = {}


def find_tables(where: Any, split: str | None, config: str | None, stores: Stores) -> Found:
    places = [where] if isinstance(where, str | os.PathLike) else list(where)
    if not places:
        raise UsageError("path= is an empty list")
    parts = [_find_one(urls.checked(place), split, config, stores) for place in places]
    found = Found(
        [file for part in parts for file in part.files],
        [files for part in parts for files in part.others],
        reference=[file for part in parts for file in part.reference],
        partitions={file: each for part in parts for file, each in part.partitions.items()},
    )
    if split is not None:
        is_held_out = usual_name(split) in ("valid", "test")
        return found._replace(held_out=split if is_held_out and found.others else None)
    paths = [Path(each) for each in found.files if not urls.is_remote(each)]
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


def _find_one(url: str, split: str | None, config: str | None, stores: Stores) -> Found:
    shown, is_remote = urls.shown(url), urls.is_remote(url)
    kind = stores.kind_at(url)
    is_pattern = kind is None and not urls.is_http(url) and glob.has_magic(url)
    if config is not None and (is_pattern or kind == "file"):
        raise UsageError(f"config= picks among a folder's files, and {shown} is no folder")
    if kind == "file" or (kind is None and is_remote and not is_pattern and kind_of(url)):
        if split is not None:
            raise UsageError(f"split= picks among a folder's files, and {shown} is one file")
        return Found([url], [])
    if not (kind or is_remote or is_pattern):
        raise UsageError(f"{shown} does not exist. Check the path.")
    root = re.sub(r"[^/]*[*?[].*", "", url) if is_pattern else url.rstrip("/") + "/"
    if is_remote:
        every = remote_matches(url, stores) if is_pattern else remote_files_below(root, stores)
    else:
        every = list(map(str, files_matching(url) if is_pattern else files_below(Path(root))))
    every = _committed([each.removeprefix(root) for each in every], shown)
    if not is_pattern:
        own, others, trained = _splits_in(root, every, split, config, shown, stores)
    elif split is None:  # A glob says by itself which files it means.
        own, others, trained = _tables_among(every, root, shown, stores), [], []
    else:
        names = _tables_among(every, root, shown, stores)
        own, others, trained = split_files(names, split, shown, _DICT in every, True)
    partitions = {root + name: partitions_of(name) for name in every}
    files, reference, *beside = ([root + name for name in each] for each in (own, trained, *others))
    return Found(files, beside, reference=reference, partitions=partitions)


def _committed(names: list[str], shown: str) -> list[str]:
    """Spark keeps what is unfinished, and its own notes, under a leading underscore."""
    for name in names:
        if log := _LOG.search(name):
            raise UsageError(
                f"{shown} is a Delta, Iceberg or streaming table, and only its log in {log[0]} "
                "says which files count. Read it with its own library, as in "
                "DeltaTable(path).to_pyarrow_table(), and give fl.source that table."
            )
    marks = [name.rpartition("/")[2].split("_") for name in names if _JOB_MARK.search(name)]
    failed = {job for _, mark, job in marks if ["", "committed", job] not in marks}
    kept = [name for name in names if not any(f"-tid-{job}-" in name for job in failed)]
    return [name for name in kept if not _HIDDEN.search(name)] or kept


def _splits_in(
    root: str, every: list[str], split: str | None, config: str | None, shown: str, stores: Stores
) -> Splits:
    folder, declared = config or "", dict[str, list[str]]()
    if _CARD in every:
        place, name = stores.around(root + _CARD)
        folder, declared = declared_files(place.read(name), config, every, shown)
    if declared:
        tables = {key: _tables_among(each, root, shown, stores) for key, each in declared.items()}
        return pick_split(tables, split, shown)
    below = f"{posixpath.normpath(folder)}/".removeprefix("./")
    if not (every := [name for name in every if name.startswith(below)]) and config:
        raise UsageError(f"{shown} has no configuration {config!r}. Check its name.")
    return split_files(
        _tables_among(every, root, shown, stores), split, shown, _DICT in every, False
    )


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


def open_rows(
    urls: Sequence[str],
    stores: Stores,
    cache: DiskCache,
    options: TextOptions,
    spelled: Collection[str],
    partitions: Mapping[str, Mapping[str, str]],
) -> Rows:
    rows = _rows_in([TableFile(url, stores, cache) for url in urls], options, spelled)
    of_files = [partitions.get(url, {}) for url in urls]
    return PartitionedRows(rows, of_files) if any(of_files) else rows


def _rows_in(files: list[TableFile], options: TextOptions, spelled: Collection[str]) -> Rows:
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
        if value not in (None, {}) and name not in allowed:
            raise UsageError(
                f"{name}= is for CSV and TSV files, and {shown} is none. Leave it out."
            )
