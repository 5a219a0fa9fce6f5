"""The dialect, header and rows of a CSV or TSV file.

Python's reader splits them. pyarrow's cannot skip a space before a quoted cell, and lets a stray
quote swallow the rows after it.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO
from unicodedata import normalize

from feedline.core.errors import UsageError
from feedline.plugins.sources.table.options import TextOptions
from feedline.storage.compressed import plain_suffix

_DELIMITERS = ",\t;|"
_SNIFFED_LINES, _SNIFFED_CHARACTERS = 40, 2**13
_CHUNK_CHARACTERS, _FIRST_ROWS = 2**20, 64
_LONGEST_CELL = 2**30
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)

Row = tuple[int, list[str]]


@dataclass
class Sheet:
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


def read_sheet(text: TextIO, shown: str, options: TextOptions, quoted: bool) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    head = [line.lstrip("\ufeff") for line in itertools.islice(text, _SNIFFED_LINES)]
    delimiter = options.delimiter
    if head and (stated := _STATED_DELIMITER.fullmatch(head[0])):
        delimiter, head[0] = delimiter or stated[1], "\n"
    if isinstance(options.header, int):
        head += itertools.islice(text, options.header)
        head[: options.header - 1] = ["\n"] * min(options.header - 1, len(head))
    delimiter = delimiter or _sniffed(head, shown)
    dialect = {
        "delimiter": delimiter,
        "skipinitialspace": _has_spaces_after(delimiter, head),
        "quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    }
    rows = _rows(itertools.chain(head, text), shown, dialect)
    if not isinstance(options.header, int | None):
        return Sheet(shown, delimiter, list(options.header), rows, [])
    first = list(itertools.islice(rows, _SNIFFED_LINES))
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
    return Sheet(shown, delimiter, names, itertools.chain(first[place + 1 :], rows), doubts)


class QuotingError(UsageError):
    """A quote is not closed where its cell ends."""


def _rows(lines: Iterator[str], shown: str, dialect: dict[str, Any]) -> Iterator[Row]:
    reader, line = csv.reader(lines, strict=True, **dialect), 1
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise QuotingError(
            f"{shown}, line {line}, has a quote that does not end with its cell ({error}). Close "
            "it, and double any quote inside the cell."
        ) from None


def _sniffed(head: list[str], shown: str) -> str:
    """Of the sniffer's choice and the usual ones, the first that splits most lines alike."""
    usual = "\t" if plain_suffix(shown) in (".tsv", ".tab") else ","
    candidates = [usual, *_DELIMITERS]
    with contextlib.suppress(csv.Error):
        sample = "".join(line for line in head if line.strip())[:_SNIFFED_CHARACTERS]
        candidates.insert(usual == "\t", csv.Sniffer().sniff(sample, _DELIMITERS).delimiter)

    def agreement(delimiter: str) -> float:
        rows = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        widths = [len(cells) for cells in rows if "".join(cells).strip()]
        # One column of sentences may have commas in most rows, but not in its header too.
        is_split = widths and (widths[0] > 1 or len(set(widths[1:])) == 1 or delimiter != ",")
        alike = max((widths.count(width) for width in widths if width > 1), default=0)
        return alike / len(widths) if is_split and 2 * alike >= len(widths) else 0

    best = max(candidates, key=agreement)
    return best if agreement(best) else usual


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
