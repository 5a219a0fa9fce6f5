"""Decoding the members of shards, or handing them on as files."""

import contextlib
import functools
import io
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline.contract.codec_adapter import CodecChain, Codecs, ReadingFunction
from feedline.contract.encoded import EncodedColumn, decoded
from feedline.contract.registry import registry
from feedline.contract.values.pictures import JPEG_SUFFIXES, PICTURE_CODECS, picture_extension
from feedline.core import limits
from feedline.core.batch import row_by_row, stack
from feedline.core.errors import UsageError, listing, unknown, warn
from feedline.plugins.codecs.picture_reading import picture_suffixes
from feedline.plugins.codecs.plain import Raw
from feedline.plugins.sources.picture_fields import picture_fields
from feedline.shards.foreign.suffixes import INTEGER_SUFFIXES
from feedline.shards.format.index import Index
from feedline.shards.format.schema import StoredField
from feedline.storage.members import Members

# Another tool's members of these types are stored anew, in whatever codec suits their values.
_GENERAL_CODECS = {"bin", "cls", "gz", "json", "npy", "txt", "zst"}
_ALIASES = {
    **dict.fromkeys(INTEGER_SUFFIXES, "cls"),
    **dict.fromkeys(("text", "transcript"), "txt"),
    **dict.fromkeys(JPEG_SUFFIXES, "jpg"),
    "jsn": "json",
}
_SAFE_IN_WEBDATASET = ("cbor", "mp", "msg", "npz", "tb", "ten")


class MemberDecoder:
    def __init__(
        self,
        index: Index,
        is_foreign: bool,
        decode: Mapping[str, Callable[[bytes], Any]],
        masks: Sequence[str] | None,
        exif: bool,
    ) -> None:
        self._extensions = {each for field in index.schema.values() for each in field.codecs}
        self._plugins, self._is_foreign = index.plugins, is_foreign
        functions = {extension.lstrip(".").lower(): each for extension, each in decode.items()}
        self._check_matches(functions)
        self._codecs = (ForeignCodecs if is_foreign else Codecs)(functions)
        self._file_types = set(registry().names("codec")) - _GENERAL_CODECS
        files = [name for name, field in index.schema.items() if self._holds_pictures(field)]
        self.pictures = picture_fields(files, masks, exif)
        for name, picture in self.pictures.items():
            picture.as_rgb = index.schema[name].mode == "RGB"
            # What Feedline stored is the user's own choice, and a JPEG has no palette.
            picture.is_in_doubt &= is_foreign and not picture.as_rgb
            picture.is_mask &= not picture.as_rgb

    def _holds_pictures(self, field: StoredField) -> bool:
        """Files that were made elsewhere, and not from arrays that Feedline was given."""
        return field.shape is None and any(map(self._is_picture, field.codecs))

    def _is_picture(self, extension: str) -> bool:
        if self._codecs.is_overridden(extension):
            return False
        is_built_in = extension in PICTURE_CODECS
        is_unclaimed = self._is_foreign and extension not in self._file_types
        return is_built_in or (is_unclaimed and is_picture_suffix(extension))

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
            warn(
                f"decode= has no use for {listing(unused)}: the members of these shards end in "
                f"{listing(present)}."
            )

    def is_plain(self, field: StoredField) -> bool:
        return not any(map(self._codecs.is_overridden, field.codecs))

    def column(
        self, name: str, field: StoredField, extension: str, members: Members, encoded: bool
    ) -> Any:
        picture = self.pictures.get(name)
        if picture and not picture.is_plain and self._is_picture(extension):
            values = stack(row_by_row(picture.value, map(bytes, members)))
            return values if encoded else decoded(values, self._codecs)
        codec = self.codec(name, extension)
        # The user's own function decides what a member becomes.
        is_own = self._codecs.is_overridden(extension)
        mode: Any = field.mode if self._is_picture(extension) else None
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
