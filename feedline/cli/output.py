"""Printing. Text from data and plugins is never read as markup or as terminal codes."""

import json
import textwrap
from typing import Any

from rich.console import Console
from rich.table import Table

from feedline.core.serialising import as_plain_json
from feedline.core.terminal import printable

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

_BAR_WIDTH = 24


def say(line: str) -> None:
    console.print(printable(line), soft_wrap=True)


def say_indented(paragraph: str) -> None:
    for line in textwrap.wrap(printable(paragraph), max(console.width - 4, 20)):
        say(f"    {line}")


def complain(text: str) -> None:
    errors.print("\n".join(map(printable, text.split("\n"))))


def print_json(report: Any) -> None:
    print(json.dumps(as_plain_json(report), indent=2))


def print_table(rows: list[list[Any]], *headers: str) -> None:
    """A header that starts with ``>`` stands over a column of figures."""
    table = Table(box=None, show_header=bool(headers), pad_edge=False, header_style="bold")
    for header in headers or [""] * len(rows[0]):
        table.add_column(
            header.lstrip(">"), overflow="fold", justify="right" if header[:1] == ">" else "left"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table)


def bar(share: float) -> str:
    return ("█" if console.encoding.startswith("utf") else "#") * round(share * _BAR_WIDTH)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
