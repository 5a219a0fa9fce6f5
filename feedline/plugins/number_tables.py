"""Small tables of numbers, as people type them and as spreadsheets save them."""

import csv
import itertools
import math
import re
from pathlib import Path

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import UsageError
from feedline.storage.text_files import read_text

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# A spreadsheet's errors, such as #DIV/0!, are no comments.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*")
_SPACED_NUMBERS = re.compile(r"[-+.,\deE]*\d\s+[-+.]?\d")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_NOT_A_ROW = re.compile(r"[\s,;\"\x1a]*|sep=.?")


def read_table(path: Path, whole: bool = False) -> Array:
    """Rows and columns, between commas, semicolons, tabs or spaces; with or without a header."""
    return _numbers(path, _lines(path)[1], whole)


def read_legend(path: Path) -> tuple[Array, list[str] | None]:
    """A table of whole numbers, less its columns of names, and the titles of the others."""
    header, lines = _lines(path)
    if not lines:
        raise UsageError(f"{path} holds no rows of numbers")
    first = next(iter(lines.values()))
    columns = itertools.zip_longest(*lines.values(), fillvalue="")
    is_name = [any(each) and not any(map(_is_numeric, each)) for each in columns][: len(first)]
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
    """The cells of the last line above the rows, and those of each row by its line's number.

    Only ASCII matters in a table, so Latin-1 reads every 8-bit encoding well enough.
    """
    header: list[str] = []
    lines: dict[int, list[str]] = {}
    text = read_text(path, "latin-1", remedy="Save it as CSV or plain text.")
    for number, line in enumerate(text.replace("−", "-").split("\n"), 1):
        line = _COMMENT.sub("", line).strip()
        if _NOT_A_ROW.fullmatch(line):
            continue
        cells = _cells(line)
        if lines or any(map(_is_numeric, re.split(r"[\s,;|\"']+", line))):
            lines[number] = cells
        else:
            header = cells
    return header, lines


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
            if not _is_number(cell.replace(",", "."), whole):
                kind = "whole number" if whole else "number"
                raise UsageError(f"{path}, line {number}: {cell!r} is not a {kind}. Mend it.")
        if rows and len(cells) != len(rows[0]):
            raise UsageError(
                f"{path}, line {number}, has {len(cells)} values, but the rows above have "
                f"{len(rows[0])}. Give every row as many."
            )
        rows.append([float(cell.replace(",", ".")) for cell in cells])
    if not rows:
        raise UsageError(f"{path} holds no rows of numbers")
    return np.array(rows, np.int64 if whole else np.float64)


def _cells(line: str) -> list[str]:
    """A comma separates cells unless something else does, or it is in quotes."""
    outside, line = re.sub(r'"[^"]*"', "", line), line.strip(",;| \t")
    separator = next((each for each in ";\t|" if _separates(each, outside)), ",")
    if separator == "," and ("," not in outside or _SPACED_NUMBERS.match(line)):
        separator = " "
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    cells = [cell.strip(" \t\"'") for cell in cells]
    if separator in "\t ":  # Columns may be lined up by several of these, and follow a comma.
        cells = [cell.rstrip(",'") for cell in cells if cell]
    # Some rows of a typed table mix their separators.
    return [
        each for cell in cells for each in (cell.split() if _SPACED_NUMBERS.match(cell) else [cell])
    ]


def _separates(character: str, line: str) -> bool:
    """A tab between two words of a name does not, in a line that has commas."""
    within_words = rf"(?<=[^\W\d]){re.escape(character)}(?=[^\W\d])"
    return character in (re.sub(within_words, "", line) if "," in line else line)


def _is_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.replace(",", ".")))


def _is_number(cell: str, whole: bool) -> bool:
    if not (_NUMBER.fullmatch(cell) and math.isfinite(value := float(cell))):
        return False
    return not whole or (value.is_integer() and abs(value) < 2**53)
