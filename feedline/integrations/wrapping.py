"""For frameworks that take a ``DataLoader`` by its class, and offer no hook for another loader."""

import functools
from collections.abc import Callable
from typing import Any


def wrap_method(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on it is ``wrapper(original, self, ...)``, which leaves all else to the original."""
    original = getattr(kind, name, None)
    if original is None or getattr(original, "wrapped_by_feedline", False):
        return

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    vars(method)["wrapped_by_feedline"] = True
    setattr(kind, name, method)
