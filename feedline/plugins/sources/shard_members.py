"""Decoding the members of shards, or handing them on as files."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from feedline.contract.codec_adapter import CodecChain, Codecs
from feedline.contract.encoded import EncodedColumn
from feedline.contract.pictures import picture_extension
from feedline.contract.registry import registry
from feedline.core.errors import UsageError, listing, unknown
from feedline.plugins.codecs.foreign import ForeignCodecs
from feedline.shards.format.index import Index
from feedline.shards.format.schema import PICTURE_CODECS, Field
from feedline.storage.members import Members

# Another tool's members of these types are stored anew, in whatever codec suits their values.
_GENERAL_CODECS = {"bin", "cls", "gz", "json", "npy", "txt", "zst"}


class MemberDecoder:
    def __init__(
        self, index: Index, is_foreign: bool, decode: Mapping[str, Callable[[bytes], Any]]
    ) -> None:
        self._extensions = {each for field in index.schema.values() for each in field.codecs}
        self._plugins, self._is_foreign = index.plugins, is_foreign
        functions = {extension.lstrip(".").lower(): each for extension, each in decode.items()}
        self._check_matches(functions)
        self._codecs = (ForeignCodecs if is_foreign else Codecs)(functions)
        self._file_types = set(registry().names("codec")) - _GENERAL_CODECS

    def __getstate__(self) -> dict[str, Any]:
        # The codecs that have been made travel along, to where they may not be registered.
        for extension in self._extensions:
            with contextlib.suppress(UsageError):
                self._codecs(extension)
        return vars(self)

    def _check_matches(self, functions: Mapping[str, Any]) -> None:
        present = sorted({part for each in self._extensions for part in each.split(".")})
        unused = [extension for extension in functions if extension not in present]
        if unused and len(unused) == len(functions):
            raise unknown("extension", unused[0], present, "decode=")
        if unused:
            warnings.warn(
                f"decode= has no use for {listing(unused)}: the members of these shards end in "
                f"{listing(present)}.",
                stacklevel=2,
            )

    def is_plain(self, field: Field) -> bool:
        return not any(map(self._codecs.is_overridden, field.codecs))

    def column(
        self, name: str, field: Field, extension: str, members: Members, encoded: bool
    ) -> Any:
        codec = self.codec(name, extension)
        # The user's own function decides what a member becomes.
        is_own = self._codecs.is_overridden(extension)
        mode: Any = field.mode if extension in PICTURE_CODECS and not is_own else None
        has_layout = not (is_own or field.dtype is None or field.shape is None)
        dtype, shape = (field.dtype, field.shape) if has_layout else (None, None)
        storable = functools.partial(self._storable, None if is_own else extension)
        column = EncodedColumn(members, codec, mode, dtype, shape, storable)
        return column if encoded else column.decoded()

    def _storable(self, extension: str | None, data: bytes) -> str | None:
        """The extension under which a member may go into another set as it is."""
        if extension in PICTURE_CODECS:
            return extension if picture_extension(data) == extension else None
        if self._is_foreign:
            return extension if extension in self._file_types else None
        # Arrays are as quick to encode as to copy, and their layout is then known exactly.
        return None if extension in ("npy", "cls") else extension

    def codec(self, name: str, extension: str) -> CodecChain:
        try:
            return self._codecs(extension)
        except UsageError:
            known = {*registry().names("codec"), *self._codecs.functions}
            missing = [part for part in extension.split(".") if part not in known]
            if not missing:
                raise
        package = self._plugins.get(missing[0])
        plugin = f"the plugin {package}" if package else "the plugin that wrote it"
        advice = (
            f"field {name!r} needs the codec {missing[0]!r}, which is not registered. Install or "
            f"register {plugin}, leave the field out with fields=, or give a function for it, as "
            f"in decode={{{missing[0]!r}: bytes}}."
        )
        raise UsageError(" ".join([advice, *registry().failure_reports()]))
