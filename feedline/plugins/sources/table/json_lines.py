"""JSON Lines, and JSON documents that hold a table.

pyarrow's own reader makes dates of text and floats of long integers, and gives every object the
keys of all others. So the lines are parsed as JSON, and only numbers, text and their lists get a
type. Any other value is kept as it was written.
"""

import gc
import itertools
import json
import marshal
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import pyarrow as pa
import pydantic_core
import xxhash

from feedline.contract.values.copies import own_value
from feedline.core import limits
from feedline.core.batch import Indices, stack
from feedline.core.errors import UsageError, listing
from feedline.core.nested import leaf_types
from feedline.plugins.sources.table.columns import TableColumn
from feedline.plugins.sources.table.options import TextOptions
from feedline.plugins.sources.table.stored import (
    StoredRows,
    TableFile,
    repeated,
    schema_from_text,
    schema_to_text,
    unified_type,
)
from feedline.storage.compressed import plain_suffix
from feedline.storage.text_files import next_line, open_text

_Records = list[dict[str, Any]]

_CHUNK_CHARACTERS = 2**20
_LISTED_ROWS = 4096
_DEEPEST_LIST = 8
#: Stands for a column that no Arrow type holds exactly. JSON has no bytes of its own.
_MIXED = pa.large_binary()
#: A batch may have no other column.
_ROWS = "\0rows"
_NAMES_OF_ROWS = {"data", "rows", "records", "items", "examples", "samples", "results"}
_NAMES_OF_TURNS = {"messages", "conversation", "conversations", "turns"}


class JsonRows(StoredRows):
    def __init__(self, files: Sequence[TableFile], options: TextOptions) -> None:
        self._encoding, self._is_alone = options.encoding, len(files) == 1
        # Values are kept in marshal's format, which is the quickest, and may change with Python.
        self._layout = f"{self._encoding} {self._is_alone} {sys.version_info[:2]}"
        self._batches: dict[TableFile, list[pa.RecordBatch]] = {}
        super().__init__(files, f"json survey {self._layout}")
        self._types: dict[str, pa.DataType] = {}
        for survey in self._surveys:
            for each in schema_from_text(survey["schema"]):
                self._types[each.name] = _common(self._types.get(each.name), each.type)

    def check_use(self, names: Sequence[str]) -> None:
        """A key that a line lacks is None there, in any file."""

    def _as_parsed(self, file: TableFile) -> list[pa.RecordBatch]:
        """Each has the types that suit its own rows. The last one has the content's digest."""

        def parse() -> Iterator[dict[str, pa.Array]]:
            content = xxhash.xxh3_64()
            for records, text in self._records(file, content):
                names = dict.fromkeys(itertools.chain.from_iterable(records))
                columns = {n: [record.get(n) for record in records] for n in names}
                typed = {n: _typed(each, text, str(file)) for n, each in columns.items()}
                yield typed | {_ROWS: pa.nulls(len(records))}
            yield {"content": pa.array([content.hexdigest()])}

        if file not in self._batches:
            self._batches[file] = file.batches(f"json {self._layout}", parse)
        return self._batches[file]

    def _survey(self, file: TableFile) -> dict[str, Any]:
        *batches, last = self._as_parsed(file)
        types: dict[str, pa.DataType] = {}
        for each in (each for batch in batches for each in batch.schema if each.name != _ROWS):
            types[each.name] = _common(types.get(each.name), each.type)
        counted = {"rows": sum(map(len, batches)), "content": last["content"][0].as_py()}
        return counted | {"names": [*types], "schema": schema_to_text(pa.schema(types))}

    def _chunks(self, number: int, name: str) -> list[pa.Array]:
        file, kind = self._files[number], self._types[name]
        batches = self._as_parsed(file)[:-1]
        if all(name in each.schema.names and each[name].type == kind for each in batches):
            return [batch[name] for batch in batches]

        def convert() -> Iterator[dict[str, pa.Array]]:
            for records, _ in self._records(file, xxhash.xxh3_64()):
                values = [record.get(name) for record in records]
                try:
                    yield {name: _as_written(values) if kind == _MIXED else pa.array(values, kind)}
                except pa.ArrowInvalid as error:
                    raise UsageError(
                        f"{file}, column {name!r}, has fractions, and an integer that no float "
                        f"holds ({error}). Quote it."
                    ) from None

        return [*file.table(f"json {self._layout} {name!r} {kind}", convert).column(name).chunks]

    def column(self, name: str) -> TableColumn:
        column = super().column(name)
        return _MixedColumn(column) if self._types[name] == _MIXED else column

    def _records(self, file: TableFile, content: Any) -> Iterator[tuple[_Records, str | None]]:
        """Some rows at a time, and their text if they are lines."""
        shown, before = str(file), 0
        with file.opened() as raw, open_text(raw, shown, self._encoding) as text:
            for block in _blocks(text, shown):
                lines = [line.strip("\ufeff \t") for line in block.removesuffix("\n").split("\n")]
                filled = [*filter(None, lines)]
                if filled and not before and _is_document(file.name, filled):
                    rows = self._rows_of(shown, block.lstrip("\ufeff") + text.read(), content)
                    for start in range(0, len(rows), _LISTED_ROWS):
                        yield rows[start : start + _LISTED_ROWS], None
                    return
                content.update("".join(filled).encode())
                if filled:
                    yield _objects(shown, before, lines, filled), block
                before += len(lines)

    def _rows_of(self, shown: str, text: str, content: Any) -> _Records:
        rows = document = _parsed(shown, 1, text)
        if isinstance(document, dict):
            rows = _rows_in(shown, document, self._is_alone)
        is_as_a_line = len(rows) == 1 and rows[0] is document
        content.update(
            (text.strip() if is_as_a_line else json.dumps([*enumerate(rows, 1)])).encode()
        )
        for number, row in enumerate(rows, 1):
            _check_object(row, f"{shown}, item {number}")
        return list(rows)


class _MixedColumn(TableColumn):
    def __init__(self, packed: TableColumn) -> None:
        self._packed = packed

    def cells(self, indices: Indices) -> list[Any]:
        return [*map(marshal.loads, self._packed.cells(indices))]

    def read(self, indices: Indices) -> Any:
        """They are new already, so only lists of numbers need a change."""
        return stack([own_value(c) if _is_of_numbers(c) else c for c in self.cells(indices)])


def _is_of_numbers(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and not isinstance(cell[0], dict | str)


def _blocks(text: TextIO, shown: str) -> Iterator[str]:
    """Of whole lines. A document may be one line of any length."""
    is_first = True
    while block := text.read(_CHUNK_CHARACTERS):
        may_be_document = is_first and (plain_suffix(shown) == ".json" or block.lstrip()[:1] == "[")
        yield block + (
            text.readline() + text.readline() if may_be_document else next_line(text, shown)
        )
        is_first = False


def _is_document(name: str, lines: list[str]) -> bool:
    """A ``.json`` file may also be JSON Lines, of which the first is then a whole object."""
    if lines[0].startswith("["):
        return True
    if plain_suffix(name) != ".json" or not lines[0].startswith("{"):
        return False
    try:
        return len(lines) == 1 or not isinstance(json.loads(lines[0]), dict)
    except (ValueError, RecursionError):
        return True


def _rows_in(shown: str, document: dict[str, Any], is_alone: bool) -> list[Any]:
    """One of several files may be a single row, with a list of objects in it."""
    values = [*document.values()]
    lists = [n for n, v in document.items() if v and isinstance(v, list) and isinstance(v[0], dict)]
    if len(lists) == 1 and lists[0].lower() in _NAMES_OF_TURNS:
        return [document]
    is_split = {"columns", "data"} <= document.keys() <= {"columns", "index", "data"}
    if is_split and "data" not in lists:
        return _split_rows(shown, **document)
    if (
        len(lists) == 1
        and lists != ["columns"]
        and (is_alone or lists[0].lower() in _NAMES_OF_ROWS)
    ):
        return list(document[lists[0]])
    if values and all(isinstance(each, dict) for each in values):
        by_column, by_row = (all(map(str.isdecimal, each)) for each in (values[0], document))
        if by_column and all(each.keys() == values[0].keys() for each in values):
            return [{name: each[row] for name, each in document.items()} for row in values[0]]
        if by_row:
            is_counted = [*document] == [*map(str, range(len(values)))]
            return values if is_counted else [{"index": n} | row for n, row in document.items()]
    if is_alone and (lists or all(isinstance(each, dict | list) for each in values)):
        raise UsageError(
            f"{shown} is one object with the keys {listing(document)}, and it is unclear what its "
            "rows are. Give fl.source the list that json.load finds, or save it as JSON Lines."
        )
    return [document]


def _split_rows(shown: str, columns: Any, data: Any, index: Any = None) -> _Records:
    """As pandas saves them with ``orient="split"``. An index of numbers only counts the rows."""
    listed = columns if isinstance(columns, list) else [None]
    titles = [each.get("name") if isinstance(each, dict) else each for each in listed]
    if not (isinstance(data, list) and all(isinstance(t, str | int | float) for t in titles)):
        raise UsageError(
            f'{shown} needs a list of names as "columns", and a list of rows as "data". Fix it, or '
            "save it as JSON Lines."
        )
    if twice := repeated(names := [*map(str, titles)]):
        raise UsageError(f"{shown} has two columns {twice[0]!r}. Rename one.")
    for number, row in enumerate(data, 1):
        if not isinstance(row, list) or len(row) > len(names):
            raise UsageError(
                f"{shown}, item {number}, is no list of values for its {len(names)} columns. Give "
                'each value a name in "columns".'
            )
    rows = [dict(zip(names, row, strict=False)) for row in data]
    if isinstance(index, list) and len(index) == len(rows) and str in map(type, index):
        return [{"index": name} | row for name, row in zip(index, rows, strict=True)]
    return rows


def _objects(shown: str, before: int, lines: list[str], filled: list[str]) -> _Records:
    """All in one call, unless some line is at fault."""
    try:
        records: _Records = pydantic_core.from_json(f"[{','.join(filled)}]", cache_strings="keys")
        ends = {line[0] + line[-1] for line in filled}
        if len(records) == len(filled) and ends == {"{}"} and {*map(type, records)} == {dict}:
            return records
    except ValueError:
        pass
    numbered = ((number, line) for number, line in enumerate(lines, before + 1) if line)
    return [_check_object(_parsed(shown, n, line), f"{shown}, line {n}") for n, line in numbered]


def _check_object(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(
            f'{place}, holds no object. Give each row as {{"column": value, ...}}, on a line of '
            "its own."
        )
    return value


def _parsed(shown: str, first_line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep(shown) from None
    except ValueError as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise UsageError(
            f"{shown}, line {line}, is not valid JSON ({getattr(error, 'msg', error)}). A table "
            "has one whole object on each line, or is one list of objects."
        ) from None


def _too_deep(shown: str) -> UsageError:
    return UsageError(
        f"{shown} has a value that is nested over {limits.JSON_DEPTH} levels deep, the limit. "
        "Flatten it, or store it as text."
    )


def _typed(values: list[Any], text: str | None, shown: str) -> pa.Array:
    first = next(filter(None, values), None)
    has_objects = dict in map(type, values) or (
        isinstance(first, list) and dict in map(type, first)
    )
    try:
        kind = _MIXED if has_objects else pa.infer_type(values)
        is_plain = "struct" not in str(kind) and str(kind).count("list") <= _DEEPEST_LIST
        # Among floats, pyarrow takes true for 1.0.
        is_in_doubt = "double" in str(kind) and (not text or "true" in text or "false" in text)
        hides_truths = is_in_doubt and bool in leaf_types(values)
        if kind != _MIXED and is_plain and not hides_truths:
            return pa.array(values, kind)
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
        pass
    _check_depth(values, shown)
    return _as_written(values)


def _as_written(values: list[Any]) -> pa.Array:
    return pa.array([*map(marshal.dumps, values)], _MIXED)


def _check_depth(values: list[Any], shown: str) -> None:
    level = values
    for _ in range(limits.JSON_DEPTH + 1):
        if not (level := gc.get_referents(*level)):
            return
    raise _too_deep(shown)


def _common(earlier: pa.DataType | None, kind: pa.DataType) -> pa.DataType:
    if earlier is None or earlier == kind:
        return kind
    try:
        return _MIXED if _MIXED in (earlier, kind) else unified_type([earlier, kind])
    except pa.ArrowException:
        return _MIXED
