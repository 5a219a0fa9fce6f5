"""Telling a framework's call from the user's, where the two mean different things."""

import sys
from types import FrameType


def caller_in(*modules: str) -> FrameType | None:
    """The nearest frame in one of these modules, unless another package's code lies in between."""
    packages = {"feedline", *(module.partition(".")[0] for module in modules)}
    frame: FrameType | None = sys._getframe(1)
    while frame and (name := frame.f_globals.get("__name__", "")).partition(".")[0] in packages:
        if name in modules:
            return frame
        frame = frame.f_back
    return None
