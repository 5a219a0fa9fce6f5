"""What is shown on a terminal or in a notebook: text that comes from data, and progress bars."""

import html
import multiprocessing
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
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    kind = _in_notebook if _is_kernel() else _on_terminal if is_terminal else None
    if not (kind and _display.acquire(blocking=False)):
        yield lambda amount: None
        return
    try:
        with kind(description, total, time.monotonic() + _QUIET_SECONDS) as advance:
            yield advance
    finally:
        _display.release()


def _is_kernel() -> bool:
    """A forked worker must leave the kernel's sockets alone."""
    ipython = sys.modules.get("IPython") if "ipykernel" in sys.modules else None
    has_kernel = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return has_kernel and multiprocessing.parent_process() is None


@contextmanager
def _in_notebook(description: str, total: int, show_from: float) -> Iterator[Callable[[int], None]]:
    """Plain HTML, which needs no widgets."""
    functions: Any = sys.modules["IPython"].display
    amounts: list[int] = []
    done, shown, turn = 0, None, threading.Lock()

    def advance(amount: int) -> None:
        nonlocal done, shown, show_from
        amounts.append(amount)
        if time.monotonic() < show_from or not turn.acquire(blocking=False):
            return
        try:
            done += sum(amounts.pop() for _ in range(len(amounts)))
            text = f"{description}: {done:,}" + (f" of {total:,}" if total else "")
            level = f' value="{done}" max="{total}"' if total else ""
            bar = f"<progress{level}></progress> {html.escape(text)}"
            forms = {"text/plain": printable(text), "text/html": bar}
            if shown is None:
                shown = functions.display(forms, raw=True, display_id=True)
            else:
                shown.update(forms, raw=True)
            show_from = time.monotonic() + _QUIET_SECONDS
        finally:
            turn.release()

    try:
        yield advance
    finally:
        if shown is not None:
            shown.update({"text/plain": "", "text/html": ""}, raw=True)


@contextmanager
def _on_terminal(description: str, total: int, show_from: float) -> Iterator[Callable[[int], None]]:
    bar = _bar()
    task = bar.add_task(description, total=total or None)

    def advance(amount: int) -> None:
        bar.advance(task, amount)
        if time.monotonic() > show_from:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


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
