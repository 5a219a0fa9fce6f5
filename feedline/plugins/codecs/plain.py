"""Codecs for arrays, integers, text, JSON and raw bytes."""

import json
import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json

from feedline.contract.bases import Codec
from feedline.contract.values.copies import as_array
from feedline.contract.values.pictures import is_pil
from feedline.core.batch import Array
from feedline.core.serialising import to_json
from feedline.shards.format import npy
from feedline.storage.members import Buffer, Members

# A path is as good as its text.
_JSON_SCALARS = (str, int, float, type(None), np.int64, np.bool_, os.PathLike)


class BuiltinCodec(Codec):
    """The traits that all of them have."""

    thread_safe = True
    returns_copies = True


class Npy(BuiltinCodec):
    """A NumPy array of any shape. Never pickles."""

    def feedline_holds(self, value: Any) -> bool:
        if isinstance(value, np.ndarray | np.generic):
            return not value.dtype.hasobject
        return isinstance(value, float | complex) or is_pil(value)

    def encode(self, value: Any) -> bytes:
        return npy.dumps(np.asarray(as_array(value)))

    def decode(self, data: bytes) -> Array:
        return npy.loads(data)

    def encode_batch(self, column: Any) -> Sequence[Buffer]:
        from feedline.plugins.codecs.npy_batches import members_of

        is_numeric = isinstance(column, np.ndarray) and column.dtype.kind in "biufc"
        if is_numeric and column.dtype.isnative:
            return members_of(column)
        return super().encode_batch(column)

    def decode_batch(self, members: Members) -> Any:
        from feedline.plugins.codecs.npy_batches import arrays_in

        column = arrays_in(members)
        return super().decode_batch(members) if column is None else column


class Integer(BuiltinCodec):
    """An integer as decimal text."""

    def feedline_holds(self, value: Any) -> bool:
        return isinstance(value, int | np.integer)

    def encode(self, value: Any) -> bytes:
        return b"%d" % operator.index(bool(value) if isinstance(value, np.bool_) else value)

    def decode(self, data: bytes) -> int:
        return int(data)


class Text(BuiltinCodec):
    """Text as UTF-8."""

    def feedline_holds(self, value: Any) -> bool:
        return isinstance(value, str)

    def encode(self, value: Any) -> bytes:
        if not isinstance(value, str):
            raise TypeError(f"expected text, not {type(value).__name__}")
        return value.encode()

    def decode(self, data: bytes) -> str:
        return data.decode()

    def encode_batch(self, column: Any) -> list[bytes]:
        return list(map(str.encode, column))

    def decode_batch(self, members: Members) -> list[str]:
        texts = str(members.joined(b"\0").data, "utf-8").split("\0")
        return texts if len(texts) == len(members) else [str(each, "utf-8") for each in members]


class Json(BuiltinCodec):
    """Dicts, lists and whatever else JSON holds."""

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

    def encode_batch(self, column: Any) -> list[bytes]:
        return list(map(str.encode, map(to_json, column)))

    def decode_batch(self, members: Members) -> list[Any]:
        texts = _as_bytes(members)
        try:
            return list(map(from_json, texts))
        except ValueError:  # Unlike json, it refuses deep nesting and byte order marks.
            return list(map(self.decode, texts))


class BytesCodec(BuiltinCodec):
    """The base of codecs that take bytes."""

    def feedline_holds(self, value: Any) -> bool:
        return isinstance(value, bytes)


class Raw(BytesCodec):
    """Bytes as they are."""

    def encode(self, value: Any) -> bytes:
        return need_bytes(value)

    def decode(self, data: bytes) -> bytes:
        return data


def _as_bytes(members: Members) -> list[bytes]:
    """Quickest where none holds a zero byte."""
    parts = members.joined(b"\0").tobytes().split(b"\0")
    return parts if len(parts) == len(members) else list(map(bytes, members))


def with_the_rest(values: Iterable[Any], done: Array, members: Members, codec: Any) -> list[Any]:
    """Complete a batch decode: where ``done`` is false, ``codec.decode`` gives the value."""
    rows = zip(values, done.tolist(), members, strict=True)
    return [value if is_done else codec.decode(bytes(member)) for value, is_done, member in rows]


def need_bytes(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"expected bytes, not {type(value).__name__}")
    return bytes(value)
