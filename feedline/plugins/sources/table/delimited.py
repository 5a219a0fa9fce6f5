"""CSV and TSV files: read once to find the type of each column, and once to convert them.

Python's reader splits the rows. pyarrow's cannot skip a space before a quoted cell, and lets a
stray quote swallow the rows after it.
"""

import contextlib
import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO
from unicodedata import normalize

import pyarrow as pa
import xxhash

from feedline.core.errors import UsageError, warn
from feedline.plugins.sources.table.cell_types import TEXT, Evidence, converted
from feedline.plugins.sources.table.options import TextOptions, folded, spelling_of
from feedline.plugins.sources.table.stored import StoredRows, TableFile
from feedline.storage.compressed import plain_suffix
from feedline.storage.csv_rows import SNIFFED_LINES, find_delimiter, parser
from feedline.storage.text_files import open_text

_CHUNK_CHARACTERS, _FIRST_ROWS = 2**20, 64
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_TOTALS = ("total", "totals", "total:", "sum", "grand total")

#: The number of a row's first line, and its cells.
Row = tuple[int, list[str]]


@dataclass
class _Sheet:
    """``rows`` gives those that are not blank, each with the number of its first line."""

    shown: str
    delimiter: str
    names: list[str]
    rows: Iterator[Row]
    #: What the user is to be warned of.
    doubts: list[str]

    def chunks(self) -> Iterator[tuple[tuple[int, ...], list[tuple[str, ...]]]]:
        """The line numbers of some rows, and their cells by column."""
        count = _FIRST_ROWS
        while chunk := list(itertools.islice(self.rows, count)):
            width = len(self.names)
            lines, rows = zip(
                *(row if len(row[1]) == width else self._fitted(*row) for row in chunk), strict=True
            )
            yield lines, list(zip(*rows, strict=True))
            characters = sum(len(cell) + 50 for row in rows[:: len(rows) // 16 + 1] for cell in row)
            count = max(1, 4 * _CHUNK_CHARACTERS * min(len(rows), 16) // characters)

    def _fitted(self, line: int, cells: list[str]) -> Row:
        """Spreadsheets add and drop empty cells at the end of a row."""
        names = self.names
        if not "".join(cells[len(names) :]).strip() and not any(names[len(cells) :]):
            return line, [*cells, *[""] * len(names)][: len(names)]
        if len(cells) < len(names):
            fault = f"ends before the column {names[len(cells)]!r}"
        else:
            fault = f"goes on after the last column, {names[-1]!r}"
        raise UsageError(
            f"{self.shown}, line {line}, has {len(cells)} cells and {fault}. Mend the row, quoting "
            f"any cell that holds {self.delimiter!r}, or give delimiter= or header= if those were "
            "misread."
        )


def _read_sheet(text: TextIO, shown: str, options: TextOptions, quoted: bool) -> _Sheet:
    head = [line.lstrip("\ufeff") for line in itertools.islice(text, SNIFFED_LINES)]
    delimiter = options.delimiter
    if head and (stated := _STATED_DELIMITER.fullmatch(head[0])):
        delimiter, head[0] = delimiter or stated[1], "\n"
    if isinstance(options.header, int):
        head += itertools.islice(text, options.header)
        head[: options.header - 1] = ["\n"] * min(options.header - 1, len(head))
    of_suffix = "\t" if plain_suffix(shown) in (".tsv", ".tab") else ""
    delimiter = delimiter or find_delimiter(head, preferred=of_suffix) or of_suffix or ","
    dialect = {
        "delimiter": delimiter,
        "skipinitialspace": _has_spaces_after(delimiter, head),
        "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    }
    rows = _rows(itertools.chain(head, text), shown, dialect)
    if not isinstance(options.header, int | None):
        return _Sheet(shown, delimiter, list(options.header), rows, [])
    first = list(itertools.islice(rows, SNIFFED_LINES))
    if not first:
        raise UsageError(f"{shown} is empty: it has no header and no rows")
    place = 0 if options.header else _header_among(first)
    line, header = first[place]
    doubts = []
    if place:
        doubts.append(
            f"The header of {shown} is taken to be line {line}, and the lines above it are left "
            f"out. Give header={line} to confirm that, or another line's number."
        )
    names = [normalize("NFC", name.strip()) for name in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(
            f"{shown}, line {line}, names two columns {twice[0]!r}. Rename one, or give header= as "
            "the number of the header's line, or as a list of names if it has none."
        )
    return _Sheet(shown, delimiter, names, itertools.chain(first[place + 1 :], rows), doubts)


class _QuotingError(UsageError):
    """A quote is not closed where its cell ends."""


def _rows(lines: Iterator[str], shown: str, dialect: dict[str, Any]) -> Iterator[Row]:
    reader, line = parser.reader(lines, strict=True, **dialect), 1
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = reader.line_num + 1
    except parser.Error as error:
        raise _QuotingError(
            f"{shown}, line {line}, has a quote that does not end with its cell ({error}). Close "
            "it, and double any quote inside the cell."
        ) from None


def _has_spaces_after(delimiter: str, head: list[str]) -> bool:
    """If the header has them, they are layout and not text."""
    header = next((line for line in head if delimiter in line), "")
    return delimiter != " " and 0 < header.count(f"{delimiter} ") == header.count(delimiter)


def _header_among(rows: list[Row]) -> int:
    """The first row, unless it begins a title or notes that are narrower than what follows."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    place = filled.index(max(filled))
    if place == 0:
        return 0
    follows_a_gap = rows[place][0] > rows[place - 1][0] + 1
    is_titled = max(filled[:place]) == 1 and filled[place] > 2 and place < len(rows) - 1
    is_narrow = max(filled[:place]) < filled[place] - 1 or max(filled[:place]) == 1
    return place if is_titled or (follows_a_gap and is_narrow) else 0


class DelimitedRows(StoredRows):
    def __init__(
        self, files: Sequence[TableFile], options: TextOptions, spelled: Collection[str]
    ) -> None:
        """The cells of the ``spelled`` columns are parts of paths, so that 1.10 is not 1.1."""
        self._options = options
        self._layout = f"{options.encoding} {options.delimiter!r} {options.header}"
        super().__init__(files, f"delimited survey {self._layout}")
        self._types: dict[str, tuple[str, str | None]] = {}
        self._doubts: dict[str, str | None] = {}
        given = {self.column_for(name, "dtypes="): dtype for name, dtype in options.dtypes.items()}
        in_paths = {spelling_of(name, self.names) for name in spelled}
        has_semicolons = any(survey["delimiter"] == ";" for survey in self._surveys)
        for name in self.names:
            each = [Evidence(**s["columns"][name]) for s in self._surveys if name in s["names"]]
            evidence = functools.reduce(Evidence.merged, each)
            dtype, decimal = evidence.decided(options.decimal, has_semicolons)
            if name in given:
                dtype, decimal = given[name], options.decimal or decimal
            elif name in in_paths and (dtype != "int64" or decimal):
                dtype = TEXT
            elif dtype == TEXT:
                self._doubts[name] = evidence.doubt(name, str(self))
            self._types[name] = dtype, decimal

    def check_use(self, names: Sequence[str]) -> None:
        super().check_use(names)
        of_files = [doubt for survey in self._surveys for doubt in survey["doubts"]]
        for doubt in filter(None, [*of_files, *map(self._doubts.get, names)]):
            warn(doubt)

    @contextlib.contextmanager
    def _sheet(self, file: TableFile, quoted: bool) -> Iterator[_Sheet]:
        encoding = self._options.encoding
        with file.opened() as raw, open_text(raw, str(file), encoding, newline="") as text:
            yield _read_sheet(text, str(file), self._options, quoted)

    def _survey(self, file: TableFile) -> dict[str, Any]:
        try:
            with self._sheet(file, quoted=True) as sheet:
                return _surveyed(sheet, self._options) | {"quoted": True}
        except _QuotingError:
            # Many TSV files quote nothing, and so may begin a cell with a quotation.
            with self._sheet(file, quoted=False) as sheet, contextlib.suppress(UsageError):
                if sheet.delimiter == "\t":
                    return _surveyed(sheet, self._options) | {"quoted": False}
            raise

    def _chunks(self, number: int, name: str) -> list[pa.Array]:
        file, survey = self._files[number], self._surveys[number]
        places = dict(zip(survey["names"], survey["places"], strict=True))

        def convert() -> Iterator[dict[str, pa.Array]]:
            with self._sheet(file, survey["quoted"]) as sheet:
                for lines, columns in sheet.chunks():
                    yield {
                        each: self._converted(file, each, columns[place], lines)
                        for each, place in places.items()
                    }

        return file.chunks(name, f"delimited {self._layout} {self._types}", convert)

    def _converted(
        self, file: TableFile, name: str, cells: Sequence[str], lines: Sequence[int]
    ) -> pa.Array:
        try:
            return converted(pa.array(cells, pa.string()), *self._types[name])
        except pa.ArrowInvalid:
            if len(cells) == 1:
                raise UsageError(
                    f"{file}, line {lines[0]}, column {name!r}: {cells[0]!r} is no "
                    f"{self._types[name][0]}. Mend it, or give another type in dtypes=."
                ) from None
        half = len(cells) // 2
        halves = (slice(half), slice(half, None))
        return pa.concat_arrays([self._converted(file, name, cells[h], lines[h]) for h in halves])


def _surveyed(sheet: _Sheet, options: TextOptions) -> dict[str, Any]:
    evidence = [Evidence() for _ in sheet.names]
    hashes = [xxhash.xxh3_64() for _ in sheet.names]
    count, last_line, last_cell = 0, 0, ""
    for lines, columns in sheet.chunks():
        count, last_line, last_cell = count + len(lines), lines[-1], columns[0][-1]
        for cells, known, content in zip(columns, evidence, hashes, strict=True):
            known.add(pa.array(cells, pa.string()), sheet.shown, lines)
            content.update("\x1f".join([*cells, ""]).encode())
    places = _named_places(sheet, evidence)
    doubts = list(sheet.doubts)
    if folded(last_cell) in _TOTALS:
        doubts.append(
            f"{sheet.shown}, line {last_line}, is read as a sample, but looks like totals."
        )
    if options.header is None and _looks_like_data(sheet.names, evidence):
        doubts.append(
            f"The first row of {sheet.shown} is taken for its header, but holds numbers. If it has "
            "no header, give the columns' names as header=[...]. Otherwise give header=1."
        )
    return {
        "rows": count,
        "content": " ".join(sorted(hashes[place].hexdigest() for place in places.values())),
        "names": list(places),
        "places": list(places.values()),
        "columns": {name: dataclasses.asdict(evidence[place]) for name, place in places.items()},
        "delimiter": sheet.delimiter,
        "doubts": doubts,
    }


def _named_places(sheet: _Sheet, evidence: list[Evidence]) -> dict[str, int]:
    """An empty column needs no name, and pandas leaves its index without one."""
    places = {}
    for place, name in enumerate(sheet.names):
        if name or (place == 0 and "index" not in sheet.names and not evidence[0].is_blank):
            places[name or "index"] = place
        elif not evidence[place].is_blank:
            raise UsageError(
                f"column {place + 1} of {sheet.shown} has no name in its header. Name it, or if "
                "another line is the header, give that line's number as header=."
            )
    return places


def _looks_like_data(names: list[str], evidence: list[Evidence]) -> bool:
    """Whether each column of numbers has a number for its name, other than pandas' 0, 1, 2."""
    numeric = [
        n for n, e in zip(names, evidence, strict=True) if e.filled and "float" in e.readings
    ]
    as_cells = Evidence()
    if not numeric or [n for n in names if n] == [str(n) for n in range(sum(map(bool, names)))]:
        return False
    as_cells.add(pa.array(numeric), "", range(len(numeric)))
    return bool(as_cells.filled) and "float" in as_cells.readings
