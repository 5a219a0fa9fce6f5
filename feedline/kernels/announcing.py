"""Saying why nothing seems to happen, once kernels have been compiling for a second."""

import sys
import time
from typing import Any

from numba.core import event

_QUIET_SECONDS = 1.0


class _Announcer(event.Listener):  # type: ignore[misc]
    """Hears of each compilation and of each of its passes. numba's lock lets one run at a time."""

    def __init__(self) -> None:
        self.is_wanted = True
        self._depth = 0
        #: While one of our kernels compiles, when it began.
        self._began: float | None = None
        self._earlier_seconds = 0.0

    def on_start(self, news: Any) -> None:
        if news.kind != "numba:compile":
            return
        home = news.data["dispatcher"].py_func.__module__ or ""
        if not self._depth and home.startswith("feedline."):
            self._began = time.perf_counter()
        self._depth += 1

    def on_end(self, news: Any) -> None:
        if news.kind == "numba:compile":
            self._depth = max(self._depth - 1, 0)
        if self._began is None:
            return
        seconds = self._earlier_seconds + time.perf_counter() - self._began
        if not self._depth:
            self._began, self._earlier_seconds = None, seconds
        if self.is_wanted and seconds > _QUIET_SECONDS:
            self.is_wanted = False
            print(
                "Feedline is compiling kernels, which later runs load. `feedline compile` does "
                "this ahead of time.",
                file=sys.stderr,
            )


_announcer = _Announcer()


def watch_compilation() -> None:
    for kind in ("numba:compile", "numba:run_pass"):
        event.register(kind, _announcer)


def keep_quiet() -> None:
    _announcer.is_wanted = False
