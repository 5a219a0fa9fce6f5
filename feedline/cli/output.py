"""Printing. Text from data and plugins is never read as markup or as terminal codes."""

import re

from rich.console import Console
from rich.table import Table

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(value: object) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def print_table(rows: list[list[object]], *headers: str) -> None:
    table = Table(box=None, show_header=bool(headers), pad_edge=False, header_style="bold")
    for header in headers or [""] * len(rows[0]):
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
