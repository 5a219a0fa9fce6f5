"""Splitting lines into cells, and finding out what parts them."""

import contextlib
import csv
import importlib.util
from collections.abc import Iterable, Sequence
from typing import Any

from feedline.core import limits

#: How many of a file's first lines tell its layout.
SNIFFED_LINES = 40
_DELIMITERS = ",\t;|"
_SNIFFED_CHARACTERS = 2**13


def _own_parser() -> Any:
    """A second instance of the module behind ``csv.reader``, which takes cells of any length.

    ``csv.field_size_limit`` holds for every reader of every thread, so even a brief change would
    reach the user's own. Each instance of the module has a limit to itself.
    """
    spec: Any = importlib.util.find_spec(csv.reader.__module__)
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    # On a Python whose instances share their state, a long cell is an error that names the limit.
    if parser.Error is not csv.Error:
        parser.field_size_limit(limits.CELL_CHARACTERS)
    return parser


#: Has ``reader`` and ``Error``, as ``csv`` does.
parser = _own_parser()


def find_delimiter(lines: Sequence[str], preferred: Iterable[str] = ()) -> str | None:
    """The one that splits most lines alike. Ties go to the preferred, then to the sniffer's."""
    if not any(each in line for line in lines for each in _DELIMITERS):
        return None
    candidates = [*preferred]
    with contextlib.suppress(csv.Error):
        sample = "".join(line for line in lines if line.strip())[:_SNIFFED_CHARACTERS]
        candidates.append(csv.Sniffer().sniff(sample, _DELIMITERS).delimiter)

    def agreement(delimiter: str) -> float:
        rows = parser.reader(lines, delimiter=delimiter, skipinitialspace=True)
        widths = [len(cells) for cells in rows if "".join(cells).strip()]
        # One column of sentences may have commas in most rows, but not in its header too.
        is_split = widths and (widths[0] > 1 or len(set(widths[1:])) == 1 or delimiter != ",")
        alike = max((widths.count(width) for width in widths if width > 1), default=0)
        return alike / len(widths) if is_split and 2 * alike >= len(widths) else 0

    best = max([*candidates, *_DELIMITERS], key=agreement)
    return best if agreement(best) else None
