"""Codecs for arrays, integers, text, JSON and raw bytes."""

import json
import operator
from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.core.jsonable import to_json
from feedline.shards.format import npy


class Npy:
    """A NumPy array of any shape. Never pickles."""

    thread_safe = True

    def encode(self, value: Any) -> bytes:
        return npy.dumps(np.asarray(value))

    def decode(self, data: bytes) -> Array:
        return npy.loads(data)


class Integer:
    """An integer as decimal text."""

    thread_safe = True

    def encode(self, value: Any) -> bytes:
        return b"%d" % operator.index(bool(value) if isinstance(value, np.bool_) else value)

    def decode(self, data: bytes) -> int:
        return int(data)


class Text:
    """Text as UTF-8."""

    thread_safe = True

    def encode(self, value: Any) -> bytes:
        if not isinstance(value, str):
            raise TypeError(f"expected text, not {type(value).__name__}")
        return value.encode()

    def decode(self, data: bytes) -> str:
        return data.decode()


class Json:
    """Dicts, lists and whatever else JSON holds."""

    thread_safe = True

    def encode(self, value: Any) -> bytes:
        return to_json(value).encode()

    def decode(self, data: bytes) -> Any:
        return json.loads(data)


class Raw:
    """Bytes as they are."""

    thread_safe = True

    def encode(self, value: Any) -> bytes:
        return need_bytes(value)

    def decode(self, data: bytes) -> bytes:
        return data


def need_bytes(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"expected bytes, not {type(value).__name__}")
    return bytes(value)
