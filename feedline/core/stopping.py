"""Telling work on other threads that its result is no longer wanted.

Whatever may wait for long, on a store or a lock, waits through this module.
"""

import contextvars
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

#: How often a wait looks up.
POLL_SECONDS = 0.05

_events: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar(
    "stopping", default=()
)


class Stopped(BaseException):
    """Like KeyboardInterrupt, it is no Exception: nothing may take it for a bad sample."""


def stoppable(work: Callable[..., Result], *events: threading.Event) -> Callable[..., Result]:
    """For another thread. It is stopped by these events, and by whatever stops this thread."""
    inherited = (*_events.get(), *events)

    def run(*arguments: Any) -> Result:
        token = _events.set(inherited)
        try:
            return work(*arguments)
        finally:
            _events.reset(token)

    return run


def check_stopped() -> None:
    events = _events.get()
    # At exit Python waits for workers before any handler of ours would run.
    is_exiting = getattr(threading, "_SHUTTING_DOWN", False)
    if events and (is_exiting or any(event.is_set() for event in events)):
        raise Stopped


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, POLL_SECONDS))
        check_stopped()
