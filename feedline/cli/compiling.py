"""``feedline compile``: filling the kernel cache, for good or for a process that is starting."""

import os
import sys
import tempfile
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

from feedline.cli.compile_jobs import EVERY_JOB, jobs_for
from feedline.cli.data import AsJson
from feedline.cli.output import counted, print_json, say
from feedline.core.errors import UsageError, listing
from feedline.core.terminal import progress
from feedline.kernels.ahead import helpers


def compile_kernels(
    as_json: AsJson = False,
    beside: Annotated[Path | None, typer.Option(hidden=True)] = None,
    names: Annotated[list[str] | None, typer.Option("--for", hidden=True)] = None,
) -> None:
    """Fill the kernel cache, as for a container image or before a cluster's first job."""
    from feedline.kernels.jit import keep_quiet

    keep_quiet()
    if beside:
        return _run_as_helper(beside, names or [])
    with tempfile.TemporaryDirectory() as scratch, progress("Compiling", len(EVERY_JOB)) as advance:
        for job in EVERY_JOB:
            job(Path(tempfile.mkdtemp(dir=scratch)))
            advance(1)
    used = [kernel for kernel in loaded_kernels().values() if kernel.signatures]
    folders = [kernel.files.folder if hasattr(kernel, "files") else None for kernel in used]
    if None in folders:
        raise UsageError("kernels cannot be kept here. Set NUMBA_CACHE_DIR to a writable folder.")
    compiled = sum(len(kernel.stats.cache_misses) for kernel in used)
    cached = sum(len(kernel.stats.cache_hits) for kernel in used)
    folder = listing(dict.fromkeys(folders))
    if as_json:
        return print_json({"compiled": compiled, "cached": cached, "folder": folder})
    say(f"Compiled {counted(compiled, 'kernel')}, beside {cached:,} already cached in {folder}.")


def loaded_kernels() -> dict[str, Any]:
    """By module and name."""
    from numba.extending import is_jitted

    modules = {name: each for name, each in sys.modules.items() if name.startswith("feedline.")}
    return {
        f"{home}.{name}": value
        for home, module in modules.items()
        for name, value in vars(module).items()
        if is_jitted(value) and value.__module__ == home
        if not value.targetoptions.get("no_cpython_wrapper")
    }


def _run_as_helper(folder: Path, names: list[str]) -> None:
    """Last first, since the process that is helped begins with the first."""
    helpers.folder = folder
    threading.Thread(target=_end_with_input, daemon=True).start()
    for job in reversed(jobs_for(names)):
        try:
            (own := folder / job.__name__).mkdir()
        except FileExistsError:  # Another helper has taken it.
            continue
        job(own)


def _end_with_input() -> None:
    """A process that is killed cannot end its helpers, but its pipes to them close."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
