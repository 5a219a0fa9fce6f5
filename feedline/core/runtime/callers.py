"""Who has called into Feedline."""

import inspect
import itertools
from collections.abc import Iterator
from types import FrameType


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def callers() -> Iterator[FrameType]:
    """The frames outside Feedline, the nearest first."""
    frame = inspect.currentframe()
    while frame:
        if not module_of(frame).startswith("feedline."):
            yield frame
        frame = frame.f_back


def call_site() -> int:
    """Equal each time that a loop comes round to the same call."""
    frames = [*callers()]
    # The columns tell two calls in one line apart. The offset itself may move as code warms up.
    columns = itertools.islice(frames[0].f_code.co_positions(), frames[0].f_lasti // 2, None)
    return hash((next(columns), *((each.f_code.co_filename, each.f_lineno) for each in frames)))
