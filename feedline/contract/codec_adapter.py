"""One batch interface over codecs, and over chains of them such as ``npy.zst``."""

import ast
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.contract.arguments import bind
from feedline.contract.registry import registry
from feedline.contract.traits import CodecTraits
from feedline.contract.values.copies import copied, own_value
from feedline.core.batch import Column, row_by_row
from feedline.core.compact import Ragged
from feedline.core.digest import call_text
from feedline.core.errors import PluginError, UsageError, explain
from feedline.core.runtime.locks import Lock
from feedline.storage.members import Buffer, Members, as_members

_PART = re.compile(r"([^.()]+)(?:\((.*?)\))?(?:\.|$)")
_COLUMNS = (np.ndarray, list, Ragged, Members)
# Codecs that are not thread-safe may share a library, or be one instance, so all take turns.
_turn = Lock()


class CodecAdapter:
    """One codec. A failure that one value causes is raised as a RowError."""

    def __init__(self, codec: Any, name: str) -> None:
        self.codec, self.name = codec, name
        self.traits = traits = CodecTraits.of(codec, f"codec {name!r}")
        self.open_picture = traits.open_picture if traits.thread_safe else None

    def encode(self, values: Any) -> Sequence[Buffer]:
        def encode_one(value: Any) -> bytes:
            return self._own_bytes(self.codec.encode(value))

        def encode_all(encode_batch: Callable[[Column], Any]) -> Sequence[Buffer]:
            members = encode_batch(values)
            if isinstance(members, Members) and self.traits.returns_copies:
                return members
            return [self._own_bytes(member) for member in members]

        return self._run("encode_batch", encode_all, encode_one, values)

    def decode(self, members: Sequence[Buffer]) -> Any:
        """A column whose values need not be stacked yet, a ``Ragged``, or ``Members``."""

        def decode_all(decode_batch: Callable[[Members], Any]) -> Any:
            column = decode_batch(as_members(members))
            if self.traits.returns_copies and isinstance(column, _COLUMNS):
                return column
            if isinstance(column, Ragged):
                return Ragged(column.values.copy(), column.shapes, column.starts)
            column = column if isinstance(column, np.ndarray) else list(column)
            return column if self.traits.returns_copies else copied(column)

        return self._run(
            "decode_batch", decode_all, lambda member: self.codec.decode(bytes(member)), members
        )

    def _run(
        self, method: str, on_all: Callable[..., Any], on_one: Callable[..., Any], items: Any
    ) -> Any:
        each_item = _as_bytes(items) if isinstance(items, Members) else items
        with contextlib.nullcontext() if self.traits.thread_safe else _turn:
            if (batch_method := getattr(self.traits, method)) is None:
                return row_by_row(on_one, each_item)
            try:
                results = on_all(batch_method)
            except Exception as error:
                # This finds the value at fault, if there is one.
                row_by_row(on_one, each_item)
                raise PluginError(
                    f"the {method} of codec {self.name!r} fails on values that it takes one by "
                    f"one: {explain(error)}"
                ) from error
        if len(results) != len(items):
            raise PluginError(
                f"the {method} of codec {self.name!r} gave {len(results)} rows for {len(items)}"
            )
        return results

    def _own_bytes(self, data: Any) -> bytes:
        try:
            return data if type(data) is bytes else bytes(memoryview(data))
        except TypeError:
            kind = type(data).__name__
            raise PluginError(f"codec {self.name!r} must encode to bytes, not {kind}") from None


def _as_bytes(members: Members) -> Iterator[bytes]:
    """A generator, so that no buffer is made unless it is needed."""
    yield from map(bytes, members)


class CodecChain:
    """The first codec turns a value into bytes; each later one takes bytes to bytes."""

    def __init__(self, parts: list[CodecAdapter], spelling: str) -> None:
        self.parts = parts
        self.extension = ".".join(part.name for part in parts)
        #: The extension, with the arguments that were given.
        self.spelling = spelling
        self.is_lossy = any(part.traits.lossy for part in parts)
        #: Reads the header of a picture whose parts can be decoded by themselves.
        self.open_picture = parts[0].open_picture if len(parts) == 1 else None
        # What one codec hands to the next is then still in the processor's cache.
        self._decodes_in_one_pass = all(
            part.traits.thread_safe and not part.traits.decode_batch for part in parts
        )

    def holds(self, value: Any) -> bool | None:
        """Whether a value will come back exactly; None if the first codec does not say."""
        holds = self.parts[0].traits.holds
        return None if holds is None else bool(holds(value))

    def encode(self, values: Any) -> Sequence[Buffer]:
        for part in self.parts:
            values = part.encode(values)
        return values

    def decode(self, members: Sequence[Buffer]) -> Any:
        """A column whose values need not be stacked yet, or a ``Ragged``."""
        if self._decodes_in_one_pass:
            return row_by_row(self._decode_one, members)
        values: Any = members
        for part in reversed(self.parts):
            values = part.decode(values)
        return list(map(bytes, values)) if isinstance(values, Members) else values

    def _decode_one(self, value: Any) -> Any:
        for part in reversed(self.parts):
            value = part.codec.decode(bytes(value))
        return value


class ReadingFunction:
    """A function from bytes to a value, as a codec that only reads."""

    def __init__(self, decode: Callable[[bytes], Any], thread_safe: bool = False) -> None:
        self._decode, self.thread_safe = decode, thread_safe

    def decode(self, data: bytes) -> Any:
        return own_value(self._decode(data))


class Codecs:
    """Makes each codec once. Pickling carries them to where they may not be registered."""

    def __init__(self, functions: Mapping[str, Callable[[bytes], Any]] | None = None) -> None:
        #: The user's own decoders by extension, which stand in for any codec.
        self.functions = functions or {}
        self._made: dict[str, CodecChain] = {}

    def __call__(self, spelling: str) -> CodecChain:
        """The codec for an extension, whose parts may have arguments: ``npy.zst(level=9)``."""
        if not isinstance(spelling, str):
            raise UsageError(
                f"a codec is named by text such as 'png' or 'jpg(quality=90)', not by {spelling!r}"
            )
        if spelling not in self._made:
            made = [self._part(name, arguments) for name, arguments in self._parse(spelling)]
            parts, texts = zip(*made, strict=True)
            self._made[spelling] = CodecChain(list(parts), ".".join(texts))
        return self._made[spelling]

    def is_overridden(self, extension: str) -> bool:
        return not self.functions.keys().isdisjoint(extension.split("."))

    def _part(self, name: str, arguments: dict[str, Any]) -> tuple[CodecAdapter, str]:
        if name in self.functions:
            return CodecAdapter(ReadingFunction(self.functions[name]), name), name
        if not arguments:
            return CodecAdapter(self._make(name), name), name
        factory = registry().find("codec", name).factory
        bound = bind(f"codec {name!r}", factory, arguments)
        self._make(name)  # Fail now if readers, who know no arguments, could not make it.
        # Arguments that equal their defaults stay in the text: any asks for files to be re-encoded.
        text = call_text(name, **bound.identifying, **bound.defaults).removesuffix("()")
        return CodecAdapter(factory(**bound.values), name), text

    def _make(self, name: str) -> Any:
        """A codec without arguments. The subclass for other tools' tars knows further names."""
        entry = registry().find("codec", name)
        codec = entry.factory(**bind(f"codec {name!r}", entry.factory, {}).values)
        if not (hasattr(codec, "encode") and hasattr(codec, "decode")):
            raise PluginError(f"codec {name!r} of {entry.package} needs encode() and decode()")
        return codec

    def _parse(self, spelling: str) -> list[tuple[str, dict[str, Any]]]:
        """The name and arguments of each codec in a chain. That subclass overrides this too."""
        matches = list(_PART.finditer(spelling))
        with contextlib.suppress(SyntaxError, ValueError):
            if matches and "".join(match[0] for match in matches) == spelling:
                return [(match[1], _keywords(match[2] or "")) for match in matches]
        raise UsageError(
            f"{spelling!r} names no codec. Write it as in 'npy.zst', or with arguments as in "
            "'jpg(quality=90)' and 'npy.zst(level=9)'."
        )


def _keywords(text: str) -> dict[str, Any]:
    call = ast.parse(f"codec({text})", mode="eval").body
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError(text)
    return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
