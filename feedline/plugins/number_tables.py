"""Small tables of numbers, as people type them and as spreadsheets save them."""

import itertools
import math
import re
from pathlib import Path

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import UsageError
from feedline.storage.csv_rows import SNIFFED_LINES, find_delimiter, parser
from feedline.storage.text_files import read_text

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Colours, and a spreadsheet's errors such as #DIV/0!, are no comments.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A|(?i:([\da-f]{2}){3,4}\b|[\da-f]{3}[,;\t|\"])).*")
# A first line of only these is a faulty row, and no header.
_NO_TITLE = re.compile(r"[-+]?(nan|inf|infinity|\d+/\d+)?", re.IGNORECASE)
_SPACED_NUMBERS = re.compile(r"[-+.,\deE]*\d\s+[-+.]?\d")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_NOT_A_ROW = re.compile(r"[\s,;\"\x1a]*|sep=.?")
_QUOTED = re.compile(r'"[^"]*"')
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d])[;\t|](?=[^\W\d])")
# Beside any of these, a comma is a decimal mark or part of a name.
_BEFORE_COMMAS = ";\t|"
# The typographic one, and what Latin-1 makes of it in a file that is UTF-8.
_MINUS = re.compile("−|" + "−".encode().decode("latin-1"))


def read_table(path: Path, whole: bool = False) -> Array:
    """Rows and columns, between commas, semicolons, tabs or spaces; with or without a header."""
    return _numbers(path, _lines(path)[1], whole)


def read_legend(path: Path) -> tuple[Array, list[str] | None]:
    """A table of whole numbers, less its columns of names, and the titles of the others."""
    header, lines = _lines(path)
    first = next(iter(lines.values()))
    columns = itertools.zip_longest(*lines.values(), fillvalue="")
    is_name = [not any(map(_looks_like_number, each)) for each in columns][: len(first)]
    kept = [place for place in range(len(first)) if not is_name[place]]
    if not kept:
        raise UsageError(f"{path} has no column of numbers alone. Give a code and its new value.")
    if any(is_name) and len(kept) > 1:
        # A last name may be missing, or have been cut at its spaces or commas.
        stop = kept[-1] + 1 if is_name[-1] else None
        lines = {
            number: [
                cell
                for place, cell in enumerate(cells[:stop])
                if place >= len(first) or not is_name[place]
            ]
            for number, cells in lines.items()
        }
    has_titles = len(header) == len(first) or (is_name[-1] and len(header) > max(kept))
    return _numbers(path, lines, whole=True), [header[n] for n in kept] if has_titles else None


def _lines(path: Path) -> tuple[list[str], dict[int, list[str]]]:
    """The cells of the last line of words above the rows, and of each row by its line's number.

    Only ASCII matters in a table, so Latin-1 reads every 8-bit encoding well enough.
    """
    header = ""
    rows: dict[int, str] = {}
    text = read_text(path, "latin-1", remedy="Save it as CSV or plain text.")
    for number, line in enumerate(_MINUS.sub("-", text).split("\n"), 1):
        line = _COMMENT.sub("", line).strip()
        if _NOT_A_ROW.fullmatch(line):
            continue
        words = re.split(r"[\s,;|\"']+", line)
        is_faulty = all(map(_NO_TITLE.fullmatch, words)) and any(map(str.isalnum, line))
        if rows or is_faulty or any(map(_looks_like_number, words)):
            rows[number] = line
        elif any(map(str.isalpha, line)):  # Dashes beneath the titles are none.
            header = line
    if not rows:
        raise UsageError(f"{path} holds no rows of numbers")
    head = [_without_names(line) + "\n" for line in [*rows.values()][:SNIFFED_LINES]]
    usual = find_delimiter(head, _BEFORE_COMMAS)
    return _cells(header, usual), {number: _cells(line, usual) for number, line in rows.items()}


def _numbers(path: Path, lines: dict[int, list[str]], whole: bool) -> Array:
    rows: list[list[float]] = []
    has_decimals = all("," in cell for cells in lines.values() for cell in cells)
    for number, cells in lines.items():
        for cell in cells:
            if whole and _THOUSANDS.fullmatch(cell) and not has_decimals:
                raise UsageError(
                    f"{path}, line {number}: the comma in {cell!r} may set off thousands or "
                    "decimals. Write the number without it."
                )
            if not _is_usable_number(cell.replace(",", "."), whole):
                kind = "whole number" if whole else "number"
                is_short = len(cells) < max(map(len, lines.values()))
                remedy = "Fix it, or fill in the cell that is missing" if is_short else "Fix it"
                raise UsageError(f"{path}, line {number}: {cell!r} is not a {kind}. {remedy}.")
        if rows and len(cells) != len(rows[0]):
            raise UsageError(
                f"{path}, line {number}, has {len(cells)} values, but the rows above have "
                f"{len(rows[0])}. Give every row as many."
            )
        rows.append([float(cell.replace(",", ".")) for cell in cells])
    return np.array(rows, np.int64 if whole else np.float64)


def _without_names(line: str) -> str:
    """Nothing in quotes parts cells, nor does a tab between two words in a line that has commas."""
    line = _QUOTED.sub("name", line)
    return _BETWEEN_WORDS.sub(" ", line) if "," in line else line


def _cells(line: str, usual: str | None) -> list[str]:
    """By the table's usual delimiter, else by the line's own, else by spaces."""
    outside = _without_names(line)
    separator = usual if usual and usual in outside else find_delimiter([outside], _BEFORE_COMMAS)
    line = line.strip(",;| \t")
    if not separator or (separator == "," and _SPACED_NUMBERS.match(line)):
        separator = " "
    cells = next(parser.reader([line], delimiter=separator, skipinitialspace=True))
    cells = [cell.strip(" \t\"'") for cell in cells]
    if separator in "\t ":  # Columns may be lined up by several of these, and follow a comma.
        cells = [cell.rstrip(",'") for cell in cells if cell]
    # Some rows of a typed table mix their separators.
    return [
        each for cell in cells for each in (cell.split() if _SPACED_NUMBERS.match(cell) else [cell])
    ]


def _looks_like_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.replace(",", ".")))


def _is_usable_number(cell: str, whole: bool) -> bool:
    if not (_NUMBER.fullmatch(cell) and math.isfinite(value := float(cell))):
        return False
    return not whole or (value.is_integer() and abs(value) < 2**53)
