"""JSON for values that may hold NumPy numbers and arrays."""

import json
import os
from typing import Any

import numpy as np


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


to_json = json.JSONEncoder(default=_plain, ensure_ascii=False, separators=(",", ":")).encode


def as_plain_json(value: Any) -> Any:
    """A copy as it would come back from a file."""
    return json.loads(to_json(value))
