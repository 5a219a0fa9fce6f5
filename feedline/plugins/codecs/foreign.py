"""Decoders for the members of foreign shards. What has no safe decoder stays bytes."""

import functools
import io
import zipfile
from typing import Any

from feedline.contract.codec_adapter import Codecs, ReadingFunction
from feedline.contract.registry import registry
from feedline.core import limits
from feedline.plugins.codecs.picture_reading import picture_suffixes
from feedline.plugins.codecs.plain import Raw
from feedline.shards.foreign.suffixes import INTEGER_SUFFIXES, JPEG_SUFFIXES

_ALIASES = {
    **dict.fromkeys(INTEGER_SUFFIXES, "cls"),
    **dict.fromkeys(("text", "transcript"), "txt"),
    **dict.fromkeys(JPEG_SUFFIXES, "jpg"),
    "jsn": "json",
}
_SAFE_IN_WEBDATASET = ("cbor", "mp", "msg", "npz", "tb", "ten")


def is_picture_suffix(name: str) -> bool:
    """The commonest others are told without loading Pillow's formats."""
    if name in (*INTEGER_SUFFIXES, "json", "npy", "txt"):
        return False
    return name in (*JPEG_SUFFIXES, "png") or f".{name}" in picture_suffixes()


class ForeignCodecs(Codecs):
    def _make(self, name: str) -> Any:
        registered = registry().names("codec")
        if name in registered or name in _ALIASES:
            return super()._make(name if name in registered else _ALIASES[name])
        if is_picture_suffix(name):
            return super()._make("png")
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
    try:
        return decoders[extension](data)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"to read .{extension} members, install the package {error.name}"
        ) from None
