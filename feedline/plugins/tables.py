"""Small tables of numbers, as people type them and as spreadsheets save them."""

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
_NOT_A_ROW = re.compile(r"[\s,;\"\x1a]*|sep=.?")


def read_table(path: Path, whole: bool = False) -> Array:
    """Rows and columns, between commas, semicolons, tabs or spaces; with or without a header.

    Only ASCII matters in a table, so Latin-1 reads every 8-bit encoding well enough.
    """
    rows: list[list[float]] = []
    text = read_text(path, "latin-1", remedy="Save it as CSV or plain text.")
    for number, line in enumerate(text.replace("−", "-").split("\n"), 1):
        line = _COMMENT.sub("", line).strip()
        if _NOT_A_ROW.fullmatch(line):
            continue
        cells = _cells(line)
        wrong = [cell for cell in cells if not _is_number(cell, whole)]
        if not (rows or any(map(_NUMBER.fullmatch, cells))):
            continue  # A title or a header.
        if wrong:
            kind = "whole number" if whole else "number"
            raise UsageError(f"{path}, line {number}: {wrong[0]!r} is not a {kind}. Mend it.")
        if rows and len(cells) != len(rows[0]):
            raise UsageError(
                f"{path}, line {number}, has {len(cells)} values, but the rows above have "
                f"{len(rows[0])}. Give every row as many."
            )
        rows.append([float(cell) for cell in cells])
    if not rows:
        raise UsageError(f"{path} holds no rows of numbers")
    return np.array(rows, np.int64 if whole else np.float64)


def _cells(line: str) -> list[str]:
    # Beside another separator, a comma between two digits is a decimal comma.
    if re.search(r"[;\t]|\d\s+[-+]?\d|\",\s*\"", line):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    cells = re.split(r"\s*[,;|]\s*|\s+", line.strip(",;| \t"))
    return [cell.strip("\"'") for cell in cells]


def _is_number(cell: str, whole: bool) -> bool:
    if not (_NUMBER.fullmatch(cell) and math.isfinite(value := float(cell))):
        return False
    return not whole or (value.is_integer() and abs(value) < 2**53)
