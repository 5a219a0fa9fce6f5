"""The entry point: it lists the commands, and turns mistakes into a few plain lines."""

import importlib.util
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from feedline.cli import diagnosis, storage
from feedline.cli.compiling import compile_kernels
from feedline.cli.info import info, preview
from feedline.cli.output import complain
from feedline.cli.plugins import new_plugin, plugins
from feedline.contract.registry import register
from feedline.core.errors import FeedlineError, UsageError, explain
from feedline.core.version import __version__

# The files from which we call plugins' code. Below any other, a failure is our own.
_CALLERS = (
    "cli/main.py",
    "contract/calling.py",
    "contract/codec_adapter.py",
    "contract/handles.py",
    "contract/registry.py",
    "contract/source_adapter.py",
    "contract/stage_adapter.py",
    "contract/values/collecting.py",
    "contract/values/functions.py",
    "nodes/source.py",
    "pipelines/staging.py",
    "streams/source.py",
)

# Help is plain, since the rich form shows flags as if they took a value.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "info": info,
    "preview": preview,
    "write": storage.write,
    "profile": diagnosis.profile,
    "check": diagnosis.check,
    "plugins": plugins,
    "new-plugin": new_plugin,
    "verify": storage.verify,
    "index": storage.index,
    "cache": storage.cache,
    "compile": compile_kernels,
}
for _name, _command in _COMMANDS.items():
    # Left to itself, the list of commands cuts each summary short.
    app.command(_name, short_help=_command.__doc__)(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"feedline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    plugin: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Load a plugin that is not installed.")
    ] = None,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Look at data sources, check them, and write them to WebDataset shards."""
    for path in plugin or ():
        _load_plugin(path.expanduser())


def _load_plugin(path: Path) -> None:
    name = path.stem if path.stem not in sys.modules else f"feedline_plugin_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise UsageError(f"--plugin takes a Python file, and {path} is none")
    sys.path.append(str(path.absolute().parent))  # For the modules beside it.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    register(module)


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(_own_options_first(sys.argv[1:]), prog_name="feedline")
    except Exception as error:
        frames = _authors_frames(error)
        expected = frames or isinstance(error, FeedlineError | OSError | SyntaxError)
        if "--debug" in sys.argv or not expected:
            raise
        complain(f"Error: {explain(error)}\n{''.join(traceback.format_list(frames))}".rstrip())
        sys.exit(1)


def _show_warning(message: Any, *place: Any, **stream: Any) -> None:
    complain(f"Warning: {message}")


def _own_options_first(words: list[str]) -> list[str]:
    """People append these to a command, but the parser wants them before it."""
    own: list[str] = []
    others: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--plugin":
            own += [word, next(rest, "")]
        else:
            (own if word == "--debug" or word.startswith("--plugin=") else others).append(word)
    return own + others


def _authors_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Where a plugin's own code raised: the frames below the last of ours, if we called it."""
    while isinstance(error, FeedlineError) and error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    package = Path(__file__).parents[1]
    ours = [place for place, f in enumerate(frames) if Path(f.filename).is_relative_to(package)]
    if not ours or not frames[ours[-1]].filename.endswith(_CALLERS):
        return []
    below = frames[ours[-1] + 1 :]
    return [
        frame
        for frame in below
        if not frame.filename.startswith("<") and "/pluggy/" not in frame.filename
    ]
