"""Nested values that JSON would change, as MessagePack. See ``docs/shard-format.md``."""

import os
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from feedline.contract.values.copies import as_array, in_native_order, is_plain_array, is_tensor
from feedline.contract.values.pictures import is_pil
from feedline.core.batch import Array
from feedline.plugins.codecs.plain import BuiltinCodec
from feedline.shards.format import npy

# MessagePack's extension types.
_TUPLE, _ARRAY, _SCALAR, _LONG_INTEGER, _TENSOR, _SPELLED = 1, 2, 3, 4, 5, 6
_PLAIN = (str, bytes, int, float, complex, type(None), os.PathLike)
_STARTS_A_TUPLE = object()
#: What tables hold beside numbers and text: how each becomes a plain value, and comes back.
_SPELLINGS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{kind: (kind.isoformat, kind.fromisoformat) for kind in (datetime, date, time)},
    timedelta: (
        lambda span: span // timedelta.resolution,
        lambda count: count * timedelta.resolution,
    ),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
}
# Only these are ever built from what a shard says.
_TORCHVISION_KINDS = ("Image", "Video", "Mask", "BoundingBoxes", "KeyPoints")
_ATTRIBUTES = ("format", "canvas_size", "clamping_mode")


class Tree(BuiltinCodec):
    """Dicts, lists and tuples of arrays, bytes, text and numbers, such as detection targets."""

    def feedline_holds(self, value: Any) -> bool:
        if isinstance(value, dict):
            return all(map(self.feedline_holds, value.items()))
        if isinstance(value, list | tuple):
            return all(map(self.feedline_holds, value))
        if isinstance(value, np.ndarray | np.generic):
            return not value.dtype.hasobject and (value.ndim == 0 or is_plain_array(value))
        return (
            isinstance(value, _PLAIN)
            or type(value) in _SPELLINGS
            or is_tensor(value)
            or is_pil(value)
        )

    def encode(self, value: Any) -> bytes:
        import msgpack

        return msgpack.packb(value, default=_packable, strict_types=True)

    def decode(self, data: bytes) -> Any:
        import msgpack

        return msgpack.unpackb(data, ext_hook=_unpacked, list_hook=_sequence, strict_map_key=False)


def _packable(value: Any) -> Any:
    from msgpack import ExtType

    if is_tensor(value):
        return ExtType(_TENSOR, Tree().encode([as_array(value), *_kind_of(value)]))
    value = as_array(value)
    if isinstance(value, tuple):
        return [ExtType(_TUPLE, b""), *value]
    if isinstance(value, np.ndarray):
        return ExtType(_ARRAY, npy.dumps(value))
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, np.generic | complex):
        return ExtType(_SCALAR, npy.dumps(np.asarray(value)))
    if isinstance(value, int):
        return ExtType(_LONG_INTEGER, b"%d" % value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if (spelled := type(value)) in _SPELLINGS:
        return ExtType(_SPELLED, Tree().encode([spelled.__name__, _SPELLINGS[spelled][0](value)]))
    bases: list[Any] = [dict, list, bytes, float]
    for kind in bases:
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _unpacked(code: int, data: bytes) -> Any:
    if code == _TUPLE:
        return _STARTS_A_TUPLE
    if code == _LONG_INTEGER:
        return int(data)
    if code == _TENSOR:
        return _as_kind(*Tree().decode(data))
    if code == _SPELLED:
        name, plain = Tree().decode(data)
        return {kind.__name__: pair[1] for kind, pair in _SPELLINGS.items()}[name](plain)
    if code not in (_ARRAY, _SCALAR):
        raise ValueError(f"it holds a value of the unknown type {code}. Upgrade Feedline.")
    array = in_native_order(npy.loads(data))
    return array if code == _ARRAY else array[()]


def _sequence(items: list[Any]) -> Any:
    return tuple(items[1:]) if items and items[0] is _STARTS_A_TUPLE else items


def _kind_of(tensor: Any) -> tuple[str, dict[str, Any]]:
    """Its kind's name, and the arguments that make such a tensor of an array."""
    for kind in type(tensor).__mro__:
        if kind.__module__.startswith("torchvision.") and kind.__name__ in _TORCHVISION_KINDS:
            arguments = {n: getattr(tensor, n) for n in _ATTRIBUTES if hasattr(tensor, n)}
            if "format" in arguments:
                arguments["format"] = arguments["format"].name
            if "canvas_size" in arguments:
                arguments["canvas_size"] = tuple(map(int, arguments["canvas_size"]))
            return kind.__name__, arguments
    return "Tensor", {}


def _as_kind(array: Array, kind: str, arguments: dict[str, Any]) -> Any:
    import torch

    # By its spelling: NumPy has two types for uint64, and torch takes only one of them.
    tensor = torch.from_numpy(array.view(array.dtype.str))
    if kind == "Tensor":
        return tensor
    if kind not in _TORCHVISION_KINDS:
        raise ValueError(f"it holds a tensor of the unknown kind {kind!r}. Upgrade Feedline.")
    from torchvision import __version__, tv_tensors

    # The default, and what torchvision did to upright boxes before it had the argument.
    given = {n: value for n, value in arguments.items() if (n, value) != ("clamping_mode", "soft")}
    try:
        return getattr(tv_tensors, kind)(tensor, **given)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"torchvision {__version__} cannot make its {kind} with {arguments}. "
            "Upgrade torchvision."
        ) from error
