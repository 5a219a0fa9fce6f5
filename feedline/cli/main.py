"""The entry point: it lists the commands, and turns mistakes into a few plain lines."""

import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from feedline.cli.info import info
from feedline.cli.output import errors
from feedline.cli.plugins import plugins
from feedline.cli.write import write
from feedline.core.errors import FeedlineError
from feedline.core.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (write, info, plugins):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"feedline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Write data sources to WebDataset shards, and look into them."""


def main() -> None:
    # --debug is accepted after the command's name too, which is where people append it.
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    try:
        app(arguments, prog_name="feedline")
    except (FeedlineError, OSError) as error:
        if "--debug" in sys.argv:
            raise
        errors.print(f"Error: {error}")
        if frames := _authors_frames(error):
            errors.print("".join(traceback.format_list(frames)), end="")
        sys.exit(1)


def _authors_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Where a plugin's own code raised: the frame that we called, if it is not a library's."""
    frames = traceback.extract_tb(error.__cause__.__traceback__) if error.__cause__ else []
    package = Path(__file__).parents[1]
    ours = [place for place, f in enumerate(frames) if Path(f.filename).is_relative_to(package)]
    if not ours or Path(frames[ours[-1]].filename).name not in ("adapter.py", "functions.py"):
        return []
    return list(frames[ours[-1] + 1 :])
