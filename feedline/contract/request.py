"""What a read asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def _call(function: Callable[[], Any]) -> Any:
    return function()


@dataclass(frozen=True)
class Request:
    """How a read is to be done."""

    #: For shards: add the ORIGIN column, and leave files ``Encoded`` where nothing changes them.
    for_storage: bool = False
    #: Runs code that is not thread-safe; a reader with many threads sends it all to one.
    run_serial: Callable[[Callable[[], Any]], Any] = _call


PLAIN = Request()
