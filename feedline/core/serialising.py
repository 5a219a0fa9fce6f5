"""Values as JSON, and as pickles for another process that runs the same Python."""

import io
import json
import marshal
import os
from types import CodeType
from typing import Any

import cloudpickle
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


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the name of the code's file, and with it the lines of a traceback.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled_with_code(value: Any) -> bytes:
    """Bytes for ``pickle.loads`` that also carry lambdas and a script's own classes."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()
