"""What is shown on a terminal: text that comes from data, and progress bars."""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_QUIET_SECONDS = 0.3
# A terminal has room for one live display; work nested in other work goes without.
# Nobody ever waits for this lock, so a forked child that finds it held just shows no bar.
_display = threading.Lock()


def printable(value: object) -> str:
    """With control characters escaped, so that a terminal does not act on them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield ``advance(amount)``, which any thread may call. A total of 0 is an unknown one."""
    if not (sys.stderr is not None and sys.stderr.isatty() and _display.acquire(blocking=False)):
        yield lambda amount: None
        return
    try:
        bar = _bar()
        task = bar.add_task(description, total=total or None)
        show_from = time.monotonic() + _QUIET_SECONDS

        def advance(amount: int) -> None:
            bar.advance(task, amount)
            if time.monotonic() > show_from:
                bar.start()

        try:
            yield advance
        finally:
            if bar.live.is_started:
                bar.stop()
    finally:
        _display.release()


def _bar() -> Any:
    from rich import progress as columns
    from rich.console import Console

    return columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        columns.MofNCompleteColumn(),
        columns.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
