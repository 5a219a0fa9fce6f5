"""CSV and TSV files: read once to find the type of each column, and once to convert them.

Text stays text unless all of a column is more. Python's reader splits the rows: pyarrow's cannot
skip a space before a quoted cell, and lets a stray quote swallow the rows after it.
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

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from feedline.core.errors import UsageError, warn
from feedline.plugins.sources.table.options import TextOptions, folded, spelling_of
from feedline.plugins.sources.table.stored import StoredRows, TableFile
from feedline.storage.compressed import plain_suffix
from feedline.storage.csv_rows import SNIFFED_LINES, find_delimiter, parser
from feedline.storage.text_files import open_text

#: The number of a row's first line, and its cells.
_Row = tuple[int, list[str]]

_CHUNK_CHARACTERS, _FIRST_ROWS = 2**20, 64
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_TOTALS = ("total", "totals", "total:", "sum", "grand total")

#: No number has a leading zero: that is an id, such as 007.
_WHOLE = r"(0|[1-9]\d*)"
_EXPONENT = r"([eE][-+]?\d+)?"
_SPECIAL = r"[-+]?(?i:nan|inf|infinity)"
_GAP = r"[ \x{a0}\x{202f}']"
#: Each way to read a column, by what all its cells must then look like.
_READINGS = {
    "bool": r"(?i:true|false)",
    "digits": rf"[-+]?{_WHOLE}",
    "int": rf"-?{_WHOLE}",
    "float": rf"[-+]?({_WHOLE}(\.\d*)?|\.\d+){_EXPONENT}|{_SPECIAL}",
    ".": rf"[-+]?({_WHOLE}|[1-9]\d{{0,2}}((,|{_GAP})\d{{3}})+)?(\.\d+)?{_EXPONENT}|{_SPECIAL}",
    ",": rf"[-+]?({_WHOLE}|[1-9]\d{{0,2}}((\.|{_GAP})\d{{3}})+)?(,\d+)?{_EXPONENT}|{_SPECIAL}",
}
_LIKE_A_NUMBER = (
    rf"[-+\x{{2212}}(]?[$€£]?\p{{Nd}}+((,|\.|{_GAP})\p{{Nd}}{{3}})*([.,]\p{{Nd}}+)?[-)%]?"
)
#: Among numbers these are None, as in pyarrow and pandas. Among text they are text.
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None"]
_LONGEST_NUMBER = 64
_TEXT = "str"


@dataclass
class _Sheet:
    """``rows`` gives those that are not blank, each with the number of its first line."""

    shown: str
    delimiter: str
    names: list[str]
    rows: Iterator[_Row]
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

    def _fitted(self, line: int, cells: list[str]) -> _Row:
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


def _rows(lines: Iterator[str], shown: str, dialect: dict[str, Any]) -> Iterator[_Row]:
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


def _header_among(rows: list[_Row]) -> int:
    """The first row, unless it begins a title or notes that are narrower than what follows."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    place = filled.index(max(filled))
    if place == 0:
        return 0
    follows_a_gap = rows[place][0] > rows[place - 1][0] + 1
    is_titled = max(filled[:place]) == 1 and filled[place] > 2 and place < len(rows) - 1
    is_narrow = max(filled[:place]) < filled[place] - 1 or max(filled[:place]) == 1
    return place if is_titled or (follows_a_gap and is_narrow) else 0


@dataclass
class _Evidence:
    """About one column, from all its cells so far."""

    readings: list[str] = dataclasses.field(default_factory=lambda: list(_READINGS))
    filled: int = 0
    like_numbers: int = 0
    is_blank: bool = True
    #: Whether some cell has a point or a comma.
    has_mark: bool = False
    fits_int64: bool = True
    #: Where the first cell is that is neither a plain number nor digits, and its text.
    odd: list[Any] | None = None

    def add(self, cells: pa.Array, shown: str, lines: Sequence[int]) -> None:
        cells = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(cells, 0, _LONGEST_NUMBER + 1))
        is_filled = pc.invert(pc.is_in(cells, pa.array(_MISSING)))
        filled = cells.filter(is_filled)
        self.is_blank &= not pc.max(pc.binary_length(cells)).as_py()
        self.filled += len(filled)
        if not len(filled):
            return
        is_short = pc.max(pc.binary_length(filled)).as_py() <= _LONGEST_NUMBER
        self.readings = [
            r for r in self.readings if is_short and _all(_match(filled, _READINGS[r]))
        ]
        self.has_mark |= bool(self.readings) and pc.any(_match(filled, ".*[.,].*")).as_py()
        self.like_numbers += pc.sum(
            _match(filled, f"{_LIKE_A_NUMBER}|{_READINGS['float']}")
        ).as_py()
        if "int" in self.readings:
            try:
                filled.cast(pa.int64())
            except pa.ArrowInvalid:
                self.fits_int64 = False
        if self.odd is None and "float" not in self.readings:
            is_odd = pc.and_not(is_filled, _match(cells, rf"[-+]?\d+|{_READINGS['float']}"))
            if (row := pc.index(is_odd, True).as_py()) >= 0:
                self.odd = [f"{shown}, line {lines[row]}", cells[row].as_py()]

    def merged(self, later: "_Evidence") -> "_Evidence":
        return _Evidence(
            [reading for reading in self.readings if reading in later.readings],
            self.filled + later.filled,
            self.like_numbers + later.like_numbers,
            self.is_blank and later.is_blank,
            self.has_mark or later.has_mark,
            self.fits_int64 and later.fits_int64,
            self.odd or later.odd,
        )

    def decided(self, decimal: str | None, has_semicolons: bool) -> tuple[str, str | None]:
        """The dtype, and the decimal mark if its numbers are not written plainly."""
        readings = self.readings
        if not self.filled:
            return _TEXT, None
        if "bool" in readings:
            return "bool", None
        if "digits" in readings:  # With a plus sign, or beyond 64 bits, they are ids.
            return "int64" if "int" in readings and self.fits_int64 else _TEXT, None
        if decimal:
            return ("float64", decimal) if decimal in readings else (_TEXT, None)
        # Where cells are parted by semicolons, 1.200 and 1,200 may each be a fraction or not.
        if has_semicolons and "," in readings and self.has_mark:
            return (_TEXT, None) if "." in readings else ("float64", ",")
        return ("float64" if "float" in readings else _TEXT), None

    def doubt(self, name: str, shown: str) -> str | None:
        """For a column that is read as text."""
        is_ambiguous = {".", ","} <= {*self.readings} and self.has_mark
        if not (is_ambiguous or (self.odd and 2 * self.like_numbers >= self.filled)):
            return None
        place, cell = self.odd or (shown, None)
        cause = (
            "its marks may stand for fractions or for thousands"
            if is_ambiguous
            else f"{cell!r} is no plain number"
        )
        return (
            f"{place}: column {name!r} looks like numbers but is read as text, since {cause}. Mend "
            f"it, give decimal=',' or decimal='.', or if it is text, dtypes={{{name!r}: 'str'}}."
        )


def _match(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _all(truths: pa.Array) -> bool:
    return bool(pc.all(truths).as_py())


def _as_values(cells: pa.Array, dtype: str, decimal: str | None) -> pa.Array:
    """Raises ArrowInvalid if some cell is no such value."""
    if dtype == _TEXT:
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.is_in(cells, pa.array(_MISSING)), None, cells)
    if decimal:
        if not _all(_match(cells.drop_null(), _READINGS[decimal])) and len(cells.drop_null()):
            raise pa.ArrowInvalid("no number")
        thousands = r"\." if decimal == "," else ","
        cells = pc.replace_substring(
            pc.replace_substring_regex(cells, f"{thousands}|{_GAP}", ""), ",", "."
        )
    return pc.utf8_ltrim(cells, "+").cast(pa.from_numpy_dtype(np.dtype(dtype)))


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
            each = [_Evidence(**s["columns"][name]) for s in self._surveys if name in s["names"]]
            evidence = functools.reduce(_Evidence.merged, each)
            dtype, decimal = evidence.decided(options.decimal, has_semicolons)
            if name in given:
                dtype, decimal = given[name], options.decimal or decimal
            elif name in in_paths and (dtype != "int64" or decimal):
                dtype = _TEXT
            elif dtype == _TEXT:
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
            return _as_values(pa.array(cells, pa.string()), *self._types[name])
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
    evidence = [_Evidence() for _ in sheet.names]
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


def _named_places(sheet: _Sheet, evidence: list[_Evidence]) -> dict[str, int]:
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


def _looks_like_data(names: list[str], evidence: list[_Evidence]) -> bool:
    """Whether each column of numbers has a number for its name, other than pandas' 0, 1, 2."""
    numeric = [
        n for n, e in zip(names, evidence, strict=True) if e.filled and "float" in e.readings
    ]
    as_cells = _Evidence()
    if not numeric or [n for n in names if n] == [str(n) for n in range(sum(map(bool, names)))]:
        return False
    as_cells.add(pa.array(numeric), "", range(len(numeric)))
    return bool(as_cells.filled) and "float" in as_cells.readings
