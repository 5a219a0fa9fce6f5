"""Finding the codec for an extension, which may be a chain such as ``npy.zst``."""

from typing import Any

from feedline.contract.protocols import Codec
from feedline.contract.registry import registry
from feedline.core.errors import PluginError, UsageError
from feedline.core.locks import Lock


class Chain:
    """The first codec turns a value into bytes; each later one takes bytes to bytes."""

    def __init__(self, codecs: list[Codec]) -> None:
        self._codecs = codecs

    def encode(self, value: Any) -> bytes:
        for codec in self._codecs:
            value = codec.encode(value)
            if not isinstance(value, bytes | bytearray | memoryview):
                raise PluginError(f"{type(codec).__name__}.encode must return bytes")
            value = bytes(value)
        return bytes(value)

    def decode(self, data: bytes) -> Any:
        for codec in reversed(self._codecs):
            data = codec.decode(data)
        return data


class _OneAtATime:
    """A registered instance is shared by every reader, so one lock serves them all."""

    _lock = Lock()

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def encode(self, value: Any) -> bytes:
        with self._lock:
            return bytes(memoryview(self._codec.encode(value)))

    def decode(self, data: bytes) -> Any:
        with self._lock:
            return self._codec.decode(data)


class Codecs:
    """A ``CodecFinder`` that makes each codec once."""

    def __init__(self) -> None:
        self._made: dict[str, Codec] = {}

    def __call__(self, extension: str) -> Codec:
        if extension not in self._made:
            if not isinstance(extension, str):
                raise UsageError(f"a codec is named by its extension, not by {extension!r}")
            self._made[extension] = Chain([self._part(part) for part in extension.split(".")])
        return self._made[extension]

    def _part(self, name: str) -> Codec:
        entry = registry().find("codec", name)
        codec: Codec = entry.factory()
        if not (hasattr(codec, "encode") and hasattr(codec, "decode")):
            raise PluginError(f"codec {name!r} of {entry.package} needs encode() and decode()")
        return self._guarded(codec)

    @staticmethod
    def _guarded(codec: Codec) -> Codec:
        return codec if getattr(codec, "thread_safe", False) else _OneAtATime(codec)
