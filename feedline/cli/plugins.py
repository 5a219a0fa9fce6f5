"""``feedline plugins`` and ``feedline new-plugin``."""

import collections
import inspect
import keyword
import os
import re
import shlex
import string
import warnings
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import docstring_parser
import typer

from feedline.cli.data import AsJson, is_registered
from feedline.cli.output import complain, console, print_json, print_table, say, say_indented
from feedline.contract.hooks import KINDS, PROJECT
from feedline.contract.registry import Entry, PluginWarning, registry
from feedline.contract.signatures import parameters_of, type_text
from feedline.contract.usual_names import advice_on_name
from feedline.core.errors import UsageError, unknown

Report = dict[str, Any]


def plugins(
    name: Annotated[str | None, typer.Argument(help="Explain the arguments of this one.")] = None,
    as_json: AsJson = False,
) -> None:
    """List every source, stage and codec with its package, or explain one's arguments."""
    entries = _registered()
    reports = [_report(entry) for entry in entries if name in (None, entry.name)]
    if name is not None and not reports:
        reports = [_recipe_report(name, entries)]
    if as_json:
        return print_json(reports)
    if name is None:
        rows = [[each[key] for key in ("kind", "name", "package", "summary")] for each in reports]
        print_table(rows, "Kind", "Name", "Package", "Summary")
        console.print()
        return say("Recipes can also name methods, such as split. Try: feedline plugins split")
    for each in reports:
        _show(each)


def _registered() -> list[Entry]:
    with warnings.catch_warnings(action="ignore", category=PluginWarning):
        known = registry()
    entries = [entry for kind in KINDS for entry in known.entries(kind)]
    for report in known.failure_reports():
        complain(report)
    for (kind, claimed), count in collections.Counter((e.kind, e.name) for e in entries).items():
        if count > 1:
            complain(f"The {kind} {claimed!r} cannot be used: {count} packages claim it.")
    return entries


def _recipe_report(name: str, entries: list[Entry]) -> Report:
    """Of a method, which a recipe names as a stage, or of a combination, named as a source."""
    from feedline.pipelines import recipes

    methods, combinations = recipes.methods(), recipes.combinations()
    if name not in methods | combinations:
        advice = next(filter(None, (advice_on_name(kind, name) for kind in KINDS)), "")
        valid = [*(entry.name for entry in entries), *methods, *combinations]
        raise unknown("name", name, valid, advice=advice)
    kind = "method" if name in methods else "combination"
    report = _report(Entry(kind, name, (methods | combinations)[name], PROJECT))
    first = report["arguments"].pop(0)
    if name in combinations:
        parts = {"name": "parts", "type": "list", "meaning": "Recipes, inline or by file name."}
        report["arguments"].insert(0, first | parts)
    return report


def _report(entry: Entry) -> Report:
    text = inspect.cleandoc(entry.factory.__doc__ or "")
    described = docstring_parser.parse(text).params
    meanings = {each.arg_name.lstrip("*"): each.description or "" for each in described}
    arguments = [
        _argument(parameter, meanings.get(name, ""))
        for name, parameter in parameters_of(entry.factory).items()
    ]
    facts = {"kind": entry.kind, "name": entry.name, "package": entry.package}
    return facts | {"summary": _plain(text.partition("\n")[0]), "arguments": arguments}


def _argument(parameter: inspect.Parameter, meaning: str) -> Report:
    """The default is as one would type it, since JSON cannot hold every value."""
    takes_any = parameter.kind == parameter.VAR_KEYWORD
    has_default = parameter.default is not parameter.empty
    return {
        "name": f"**{parameter.name}" if takes_any else parameter.name,
        "type": type_text(parameter.annotation),
        "required": not (has_default or takes_any),
        "default": repr(parameter.default) if has_default else None,
        "meaning": _plain(meaning),
    }


def _plain(text: str) -> str:
    return " ".join(text.replace("``", "").split())


def _show(report: Report) -> None:
    kind, name, package = (report[key] for key in ("kind", "name", "package"))
    say(f"{kind.capitalize()} {name}, from {package}. {report['summary']}")
    for argument in report["arguments"]:
        console.print()
        say(f"{argument['name']}: {argument['type']}{_default_text(argument)}")
        if argument["meaning"]:
            say_indented(argument["meaning"])


def _default_text(argument: Report) -> str:
    if argument["required"]:
        return ", required"
    if argument["default"] is None:
        return ""
    return " = " + re.sub(r"(\.\d{3})\d+", r"\1", argument["default"])


def new_plugin(
    name: Annotated[str, typer.Argument(help="The name of its source, such as my_data.")],
    folder: Annotated[Path | None, typer.Option(help="By default, ./NAME.")] = None,
) -> None:
    """Start an installable plugin, with a source, a stage and their tests."""
    source = name.lower().replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", source) or keyword.iskeyword(source):
        raise UsageError(
            f"{name!r} cannot name a plugin. Use letters, digits and _, as in my_data."
        )
    if is_registered(source):
        raise UsageError(f"there is a source named {source!r} already. Choose another name.")
    target = (folder or Path(name)).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} exists and is not empty. Choose another name, or --folder.")
    # The prefix keeps a name such as "random" from shadowing another module.
    module = f"feedline_{source.removeprefix('feedline_')}"
    words = {"name": source, "module": module, "package": module.replace("_", "-")}
    files = {"pyproject": "pyproject.toml", "plugin": f"{module}.py", "test": f"test_{source}.py"}
    target.mkdir(parents=True, exist_ok=True)
    for template, file in files.items():
        text = (resources.files("feedline.cli") / "template" / f"{template}.txt").read_text("utf-8")
        (target / file).write_text(string.Template(text).substitute(words), "utf-8")
    say(f"Made {target}. Put your data into {files['plugin']}, then:")
    install = f"pip install --editable {shlex.quote(os.path.join('.', target))}"
    for line in (
        install,
        f"feedline check {source}",
        f"feedline preview {source}",
        f"feedline write {source} shards",
    ):
        say(f"  {line}")
