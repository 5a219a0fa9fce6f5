"""Decoders for the members of foreign shards. What has no safe decoder stays bytes."""

import functools
import io
import zipfile
from typing import Any

from feedline.contract.codec_adapter import Codecs, ReadingFunction
from feedline.contract.registry import registry
from feedline.core import limits
from feedline.plugins.codecs.plain import Raw
from feedline.shards.foreign.suffixes import INTEGER_SUFFIXES

_ALIASES = {
    **dict.fromkeys(("bmp", "gif", "pbm", "pgm", "ppm", "webp"), "png"),
    **dict.fromkeys(INTEGER_SUFFIXES, "cls"),
    **dict.fromkeys(("text", "transcript"), "txt"),
    "jpeg": "jpg",
    "jsn": "json",
}
_SAFE_IN_WEBDATASET = ("cbor", "mp", "msg", "npz", "tb", "ten")


class ForeignCodecs(Codecs):
    def _make(self, name: str) -> Any:
        registered = registry().names("codec")
        if name in registered or name in _ALIASES:
            return super()._make(name if name in registered else _ALIASES[name])
        if name in _SAFE_IN_WEBDATASET:
            return ReadingFunction(functools.partial(_with_webdataset, name), thread_safe=True)
        return Raw()

    def _parse(self, spelling: str) -> list[tuple[str, dict[str, Any]]]:
        """A member's suffix may hold any character."""
        return [(name, {}) for name in spelling.split(".")]


def _with_webdataset(extension: str, data: bytes) -> Any:
    from webdataset.autodecode import decoders

    if extension == "npz":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(each.file_size for each in archive.infolist())
        if size > limits.DECOMPRESSED_MEMBER_BYTES:
            raise ValueError("it unzips to more than 1 GiB, the limit for a member")
    return decoders[extension](data)
