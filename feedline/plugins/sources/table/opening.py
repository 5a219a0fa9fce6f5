"""Choosing the reader for a table's files."""

import dataclasses
from collections.abc import Collection, Sequence

from feedline.core.errors import UsageError
from feedline.plugins.sources.table.columnar import ColumnarRows
from feedline.plugins.sources.table.delimited import DelimitedRows
from feedline.plugins.sources.table.files import TableFile
from feedline.plugins.sources.table.finding import TABLE_KINDS
from feedline.plugins.sources.table.json_lines import JsonRows
from feedline.plugins.sources.table.options import TextOptions
from feedline.plugins.sources.table.stored import Rows
from feedline.storage.disk_cache import DiskCache
from feedline.storage.file_kinds import ARROW, DELIMITED, JSON, PARQUET, TEXT, Kind, kind_of
from feedline.storage.stores import Stores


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
    if kind in (None, TEXT):
        return JSON if start.lstrip(b"\xef\xbb\xbf \r\n").startswith((b"{", b"[{")) else DELIMITED
    assert kind is not None
    if kind not in TABLE_KINDS:
        raise UsageError(f"{file} is {kind.name}, not a table. {kind.remedy}")
    return PARQUET if kind == ARROW else kind


def refuse_text_options(options: TextOptions, shown: str, *allowed: str) -> None:
    for name, value in dataclasses.asdict(options).items():
        if value and name not in allowed:
            raise UsageError(
                f"{name}= is for CSV and TSV files, and {shown} is none. Leave it out."
            )
