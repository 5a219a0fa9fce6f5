"""Whether this is a quick run. A variable says so, for the processes that a suite starts."""

import os
from typing import TypeVar

Size = TypeVar("Size")

_VARIABLE = "FEEDLINE_BENCH_QUICK"


def be_quick() -> None:
    """Call it before importing a suite."""
    os.environ[_VARIABLE] = "1"


def sized(full: Size, quick: Size) -> Size:
    return quick if _VARIABLE in os.environ else full
