"""Codecs for arrays, integers, text, JSON and raw bytes."""

import json
import operator
import os
from typing import Any

import numpy as np

from feedline.contract.pictures import is_pil
from feedline.contract.values import as_array
from feedline.core.batch import Array
from feedline.core.jsonable import to_json
from feedline.shards.format import npy

# A path is as good as its text.
_JSON_SCALARS = (str, int, float, type(None), np.int64, np.bool_, os.PathLike)


class Npy:
    """A NumPy array of any shape. Never pickles."""

    thread_safe = True

    def feedline_holds(self, value: Any) -> bool:
        if isinstance(value, np.ndarray | np.generic):
            return not value.dtype.hasobject
        return isinstance(value, float | complex) or is_pil(value)

    def encode(self, value: Any) -> bytes:
        return npy.dumps(np.asarray(as_array(value)))

    def decode(self, data: bytes) -> Array:
        return npy.loads(data)


class Integer:
    """An integer as decimal text."""

    thread_safe = True

    def feedline_holds(self, value: Any) -> bool:
        return isinstance(value, int | np.integer)

    def encode(self, value: Any) -> bytes:
        return b"%d" % operator.index(bool(value) if isinstance(value, np.bool_) else value)

    def decode(self, data: bytes) -> int:
        return int(data)


class Text:
    """Text as UTF-8."""

    thread_safe = True

    def feedline_holds(self, value: Any) -> bool:
        return isinstance(value, str)

    def encode(self, value: Any) -> bytes:
        if not isinstance(value, str):
            raise TypeError(f"expected text, not {type(value).__name__}")
        return value.encode()

    def decode(self, data: bytes) -> str:
        return data.decode()


class Json:
    """Dicts, lists and whatever else JSON holds."""

    thread_safe = True

    def feedline_holds(self, value: Any) -> bool:
        if isinstance(value, _JSON_SCALARS):
            return True
        if isinstance(value, dict):
            keys_are_text = all(isinstance(key, str) for key in value)
            return keys_are_text and all(map(self.feedline_holds, value.values()))
        return isinstance(value, list) and all(map(self.feedline_holds, value))

    def encode(self, value: Any) -> bytes:
        return to_json(value).encode()

    def decode(self, data: bytes) -> Any:
        return json.loads(data)


class BytesCodec:
    """The base of codecs that take bytes."""

    thread_safe = True

    def feedline_holds(self, value: Any) -> bool:
        return isinstance(value, bytes)


class Raw(BytesCodec):
    """Bytes as they are."""

    def encode(self, value: Any) -> bytes:
        return need_bytes(value)

    def decode(self, data: bytes) -> bytes:
        return data


def need_bytes(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"expected bytes, not {type(value).__name__}")
    return bytes(value)
