"""``feedline new-plugin``."""

import keyword
import os
import re
import shlex
import string
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.data import is_registered
from feedline.cli.output import say
from feedline.core.errors import UsageError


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
