"""Telling other packages' objects without importing those packages."""

import sys
from typing import Any


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Of any of a module's classes. Until the module is loaded, nothing can be."""
    loaded = sys.modules.get(module)
    return isinstance(value, tuple([getattr(loaded, name, ()) for name in names]))
