"""Pickling for another process that runs the same Python."""

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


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
