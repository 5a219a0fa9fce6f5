"""Decoders for the members of foreign shards. What has no safe decoder stays bytes."""

import functools
import io
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

from feedline.contract.codec_adapter import Codecs
from feedline.contract.protocols import Codec
from feedline.contract.registry import registry
from feedline.contract.values import own_value
from feedline.core import limits
from feedline.plugins.codecs.plain import Raw
from feedline.shards.foreign.suffixes import INTEGER_SUFFIXES

_ALIASES = {
    **dict.fromkeys(("jpeg", "bmp", "gif", "pbm", "pgm", "ppm", "webp"), "png"),
    **dict.fromkeys(INTEGER_SUFFIXES, "cls"),
    **dict.fromkeys(("text", "transcript"), "txt"),
    "jsn": "json",
}
_SAFE_IN_WEBDATASET = ("cbor", "mp", "msg", "npz", "tb", "ten")


class _Decoder:
    def __init__(self, decode: Callable[[bytes], Any]) -> None:
        self._decode = decode

    def encode(self, value: Any) -> bytes:
        raise TypeError("this type can only be read")

    def decode(self, data: bytes) -> Any:
        return own_value(self._decode(data))


class ForeignCodecs(Codecs):
    def __init__(self, asked: Mapping[str, Callable[[bytes], Any]]) -> None:
        super().__init__()
        self._asked = {extension.lstrip(".").lower(): each for extension, each in asked.items()}

    def _part(self, name: str) -> Codec:
        if name in self._asked:
            return self._guarded(_Decoder(self._asked[name]))
        registered = registry().names("codec")
        if name in registered or name in _ALIASES:
            return super()._part(name if name in registered else _ALIASES[name])
        if name in _SAFE_IN_WEBDATASET:
            return _Decoder(functools.partial(_with_webdataset, name))
        return Raw()


def _with_webdataset(extension: str, data: bytes) -> Any:
    from webdataset.autodecode import decoders

    if extension == "npz":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(each.file_size for each in archive.infolist())
        if size > limits.DECOMPRESSED_MEMBER_BYTES:
            raise ValueError("it unzips to more than 1 GiB, the limit for a member")
    return decoders[extension](data)
