"""JSON Lines, and JSON files that hold one list of objects.

pyarrow's own reader makes dates of text and floats of long integers, and stops at a column of
mixed types. So the lines are parsed as JSON, and pyarrow types the values.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import pyarrow as pa
import xxhash

from feedline.core.batch import Indices
from feedline.core.errors import UsageError
from feedline.core.nested import leaf_types
from feedline.plugins.sources.table.columns import TableColumn
from feedline.plugins.sources.table.options import TextOptions
from feedline.plugins.sources.table.stored import (
    StoredRows,
    TableFile,
    schema_from_text,
    schema_to_text,
    unified_type,
)
from feedline.storage.text_files import open_text

_CHUNK_CHARACTERS = 2**20
_LISTED_ROWS = 4096
#: Stands for a column that no Arrow type holds exactly. JSON has no bytes of its own.
_MIXED = pa.large_binary()
# Objects that are keyed by ids would have every key in every row.
_MOST_TYPE_CHARACTERS = 2**14


class JsonRows(StoredRows):
    def __init__(self, files: Sequence[TableFile], options: TextOptions) -> None:
        self._encoding = options.encoding
        super().__init__(files, f"json survey {self._encoding}")
        self._types: dict[str, pa.DataType] = {}
        for survey in self._surveys:
            for each in schema_from_text(survey["schema"]):
                self._types[each.name] = _common(self._types.get(each.name), each.type)

    def check_use(self, names: Sequence[str]) -> None:
        """A key that a line lacks is None there, in any file."""

    def _survey(self, file: TableFile) -> dict[str, Any]:
        types: dict[str, pa.DataType] = {}
        count, content = 0, xxhash.xxh3_64()
        for records in self._records(file, content):
            count += len(records)
            for name in dict.fromkeys(name for record in records for name in record):
                kind = _type_of([record.get(name) for record in records])
                types[name] = _common(types.get(name), kind)
        schema = schema_to_text(pa.schema(types))
        return {"rows": count, "content": content.hexdigest(), "names": [*types], "schema": schema}

    def _chunks(self, number: int, name: str) -> list[pa.Array]:
        file = self._files[number]

        def convert() -> Iterator[dict[str, pa.Array]]:
            for records in self._records(file):
                yield {each: self._as_array(file, each, records) for each in self._types}

        return file.chunks(name, f"json {self._encoding} {self._types}", convert)

    def _as_array(self, file: TableFile, name: str, records: list[dict[str, Any]]) -> pa.Array:
        values, kind = [record.get(name) for record in records], self._types[name]
        try:
            return pa.array([*map(json.dumps, values)] if kind == _MIXED else values, kind)
        except pa.ArrowInvalid as error:
            raise UsageError(
                f"{file}, column {name!r}, has fractions, and an integer that no float holds "
                f"({error}). Quote it."
            ) from None

    def column(self, name: str) -> TableColumn:
        column = super().column(name)
        return _MixedColumn(column) if self._types[name] == _MIXED else column

    def _records(self, file: TableFile, content: Any = None) -> Iterator[list[dict[str, Any]]]:
        with file.opened() as raw, open_text(raw, str(file), self._encoding) as text:
            for numbered in _numbered_values(text, str(file), content):
                for place, value in numbered:
                    if not isinstance(value, dict):
                        raise UsageError(
                            f"{file}, {place}, holds no object. Give each row as "
                            '{"column": value, ...}, on a line of its own.'
                        )
                yield [value for _, value in numbered]


class _MixedColumn(TableColumn):
    """Values of several types, each kept as its JSON text."""

    def __init__(self, texts: TableColumn) -> None:
        self._texts = texts

    def cells(self, indices: Indices) -> list[Any]:
        return [None if text is None else json.loads(text) for text in self._texts.cells(indices)]


def _numbered_values(text: TextIO, shown: str, content: Any) -> Iterator[list[tuple[str, Any]]]:
    before, has_begun = 0, False
    while lines := text.readlines(_CHUNK_CHARACTERS):
        lines = [line.strip("\ufeff \t\n") for line in lines]
        filled = [(number, line) for number, line in enumerate(lines, before + 1) if line]
        if filled and not has_begun and filled[0][1].startswith("["):
            whole = "\n".join([*lines, text.read()])
            items = [*enumerate(_parsed(shown, before + 1, whole), 1)]
            if content:
                content.update(json.dumps(items).encode())
            for start in range(0, len(items), _LISTED_ROWS):
                yield [(f"item {n}", item) for n, item in items[start : start + _LISTED_ROWS]]
            return
        if content:
            content.update("".join(line for _, line in filled).encode())
        if filled:
            yield [(f"line {number}", _parsed(shown, number, line)) for number, line in filled]
        before, has_begun = before + len(lines), has_begun or bool(filled)


def _parsed(shown: str, first_line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise UsageError(
            f"{shown}, line {line}, is not valid JSON ({getattr(error, 'msg', error)}). A table "
            "has one whole object on each line, or is one list of objects."
        ) from None


def _type_of(values: list[Any]) -> pa.DataType:
    try:
        kind = pa.array(values).type
    except (pa.ArrowException, OverflowError, UnicodeError):
        return _MIXED
    # Among floats, pyarrow takes true for 1.0.
    hides_truths = "double" in str(kind) and "bool" not in str(kind) and bool in leaf_types(values)
    return _MIXED if hides_truths else kind


def _common(earlier: pa.DataType | None, kind: pa.DataType) -> pa.DataType:
    if kind == _MIXED or (earlier is not None and earlier == _MIXED):
        return _MIXED
    try:
        common = unified_type([kind if earlier is None else earlier, kind])
    except pa.ArrowException:
        return _MIXED
    return common if len(str(common)) <= _MOST_TYPE_CHARACTERS else _MIXED
