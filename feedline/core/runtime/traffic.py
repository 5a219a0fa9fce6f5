"""Counting requests to remote stores, for whoever they are made on behalf of."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from feedline.core.runtime.locks import Lock

Result = TypeVar("Result")

_lock = Lock()


@dataclass
class Traffic:
    requests: int = 0
    fetched_bytes: int = 0

    def add(self, requests: int, fetched_bytes: int) -> None:
        with _lock:
            self.requests += requests
            self.fetched_bytes += fetched_bytes

    def counted(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """What it asks for is counted here, also on threads that it gives ``stoppable`` work."""
        token = current_traffic.set(self)
        try:
            return work(*arguments)
        finally:
            current_traffic.reset(token)


current_traffic: contextvars.ContextVar[Traffic | None] = contextvars.ContextVar(
    "traffic", default=None
)


def count_traffic(requests: int = 0, fetched_bytes: int = 0) -> None:
    if traffic := current_traffic.get():
        traffic.add(requests, fetched_bytes)
