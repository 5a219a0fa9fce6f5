"""``feedline plugins``."""

import collections
import inspect
import re
import warnings
from typing import Annotated, Any

import typer

from feedline.cli.data import AsJson
from feedline.cli.output import complain, console, print_json, print_table, say
from feedline.core.errors import unknown
from feedline.plugins.registry import KINDS, Entry, PluginWarning, registry
from feedline.plugins.signatures import parameters_of, type_text


def plugins(
    name: Annotated[str | None, typer.Argument(help="Show the arguments of this one.")] = None,
    as_json: AsJson = False,
) -> None:
    """List every source, stage and codec with its package, or show one's arguments."""
    with warnings.catch_warnings(action="ignore", category=PluginWarning):
        known = registry()
    entries = [entry for kind in KINDS for entry in known.entries(kind)]
    for report in known.failure_reports():
        complain(report)
    for (kind, claimed), count in collections.Counter((e.kind, e.name) for e in entries).items():
        if count > 1:
            complain(f"The {kind} {claimed!r} cannot be used: {count} packages claim it.")
    reports = [_report(entry) for entry in entries if name in (None, entry.name)]
    if not reports:
        raise unknown("plugin", name, (entry.name for entry in entries))
    if as_json:
        return print_json(reports)
    if name is None:
        rows = [[each[key] for key in ("kind", "name", "package", "summary")] for each in reports]
        return print_table(rows, "Kind", "Name", "Package", "Summary")
    for each in reports:
        say(
            f"{each['kind'].capitalize()} {each['name']}, from {each['package']}. {each['summary']}"
        )
        if rows := [[a["name"], a["type"], a["default"] or "required"] for a in each["arguments"]]:
            console.print()
            print_table(rows, "Argument", "Type", "Default")


def _report(entry: Entry) -> dict[str, Any]:
    arguments = [
        {
            "name": "*" * 2 * (each.kind == each.VAR_KEYWORD) + name,
            "type": type_text(each.annotation),
            "default": None
            if each.default is each.empty
            else re.sub(r"(\.\d{3})\d+", r"\1", repr(each.default)),
        }
        for name, each in (parameters_of(entry.factory) if entry.kind != "codec" else {}).items()
    ]
    summary = inspect.cleandoc(entry.factory.__doc__ or "").partition("\n")[0]
    facts = {"kind": entry.kind, "name": entry.name, "package": entry.package, "summary": summary}
    return facts | {"arguments": arguments}
