"""Columns that stand in the names of folders, as in ``year=2024/part-0.parquet``."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from feedline.core.digest import digest
from feedline.core.runs import locate_in_runs, run_starts
from feedline.plugins.sources.table.columns import ObjectColumn, TableColumn
from feedline.plugins.sources.table.stored import Rows
from feedline.storage.folder import Folder

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions_of(path: str) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {unquote(name): unquote(value) for name, equals, value in pairs if name and equals}


class PartitionedRows(Rows):
    def __init__(self, rows: Rows, of_files: Sequence[Mapping[str, str]]) -> None:
        self._rows, self._of_files = rows, of_files
        self._added = [*dict.fromkeys(n for each in of_files for n in each if n not in rows.names)]
        self.names, self.counts, self.features = (
            rows.names + self._added,
            rows.counts,
            rows.features,
        )

    def __str__(self) -> str:
        return str(self._rows)

    def content(self) -> str:
        return self._rows.content()

    def beside_content(self) -> list[str]:
        own = [digest(n, *(each.get(n, _NULL) for each in self._of_files)) for n in self._added]
        return self._rows.beside_content() + own

    def stamp(self) -> Any:
        return self._rows.stamp(), self._of_files

    def check_use(self, names: Sequence[str]) -> None:
        self._rows.check_use([name for name in names if name not in self._added])

    def column(self, name: str) -> TableColumn:
        """As in pyarrow, it is numbers if all its values are whole ones."""
        if name not in self._added:
            return self._rows.column(name)
        texts, starts = [each.get(name, _NULL) for each in self._of_files], run_starts(self.counts)
        are_whole = all(re.fullmatch(r"-?[0-9]{1,18}", each) for each in {*texts} - {_NULL})
        values = [None if e == _NULL else np.int64(e) if are_whole else e for e in texts]
        return ObjectColumn(lambda at: [values[n] for n in locate_in_runs(starts, np.array(at))[0]])

    def name_row(self, index: int) -> str:
        return self._rows.name_row(index)

    def folder_of(self, index: int) -> Folder:
        return self._rows.folder_of(index)
