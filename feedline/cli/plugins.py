"""``feedline plugins``."""

import collections
import inspect
import re
import warnings
from typing import Annotated, Any

import typer

from feedline.cli.data import AsJson
from feedline.cli.output import complain, console, print_json, print_table, say
from feedline.contract.hooks import KINDS
from feedline.contract.registry import Entry, PluginWarning, registry
from feedline.contract.signatures import parameters_of, type_text
from feedline.core.errors import unknown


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
        if rows := [[a["name"], a["type"], _default_text(a)] for a in each["arguments"]]:
            console.print()
            print_table(rows, "Argument", "Type", "Default")


def _report(entry: Entry) -> dict[str, Any]:
    parameters = parameters_of(entry.factory)
    summary = inspect.cleandoc(entry.factory.__doc__ or "").partition("\n")[0]
    facts = {"kind": entry.kind, "name": entry.name, "package": entry.package, "summary": summary}
    return facts | {"arguments": [_argument(each) for each in parameters.values()]}


def _argument(parameter: inspect.Parameter) -> dict[str, Any]:
    """The default is as one would type it, since JSON cannot hold every value."""
    takes_any = parameter.kind == parameter.VAR_KEYWORD
    has_default = parameter.default is not parameter.empty
    return {
        "name": f"**{parameter.name}" if takes_any else parameter.name,
        "type": type_text(parameter.annotation),
        "required": not (has_default or takes_any),
        "default": repr(parameter.default) if has_default else None,
    }


def _default_text(argument: dict[str, Any]) -> str:
    if argument["required"]:
        return "required"
    return re.sub(r"(\.\d{3})\d+", r"\1", argument["default"] or "")
