"""Stable names for values: the same on every machine and in every process."""

import functools
import hashlib
import json
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import xxhash

from feedline.core.batch import Array

_LONGEST_LITERAL = 120
#: No literal holds these, since ``repr`` escapes them.
PRIVATE_START, PRIVATE_END = "\x01", "\x02"


class Private(NamedTuple):
    """What was given to a user's own code, and so may be a secret whatever it is called."""

    value: Any


def derive_key(*parts: int | str) -> int:
    """A 64-bit key from its parts. Saved orders depend on it, so it can never change."""
    text = json.dumps(parts, separators=(",", ":"))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def digest(*parts: str | bytes | Array) -> str:
    """Sixteen hex digits that stand for some content."""
    hasher = xxhash.xxh3_64()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype.str}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
            hasher.update(b"%d:%b" % (len(data), data))
    return hasher.hexdigest()


def literal(value: Any) -> str:
    """A short text for an argument, free of memory addresses and hash order."""
    if isinstance(value, Private):
        return f"{PRIVATE_START}{literal(value.value)}{PRIVATE_END}"
    text = _spell(value)
    if len(text) > _LONGEST_LITERAL:
        return f"<{type(value).__name__} {digest(text)}>"
    return text


def call_text(name: str, /, *values: Any, **arguments: Any) -> str:
    """A call as one would type it, leaving out the keywords that are None."""
    keywords = [f"{key}={literal(value)}" for key, value in arguments.items() if value is not None]
    return f"{name}({', '.join([*map(literal, values), *keywords])})"


def _spell(value: Any) -> str:
    if isinstance(value, Enum):
        return _spell(value.value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str | bytes | range):
        return repr(value)
    if isinstance(value, PurePath):
        return repr(value.name)
    if isinstance(value, np.ndarray):
        return _spell(value.tolist()) if value.dtype.kind in "OT" else f"<array {digest(value)}>"
    if isinstance(value, np.dtype):
        return repr(value.name)
    is_torch_dtype = type(value).__module__ == "torch" and type(value).__name__ == "dtype"
    if is_torch_dtype or (isinstance(value, type) and issubclass(value, np.generic)):
        return repr(dtype_text(value))
    if isinstance(value, functools.partial):
        return f"{_spell(value.func)}({_spell(value.args)}, {_spell(value.keywords)})"
    if isinstance(value, Mapping):
        pairs = sorted(f"{_spell(key)}: {_spell(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_spell, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spell, value))}]"
    return str(getattr(value, "__name__", type(value).__name__))


def dtype_text(dtype: Any) -> str:
    """The name of a dtype that is given by name, or as NumPy's or torch's object."""
    return getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
