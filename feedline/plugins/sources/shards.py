"""A shard set as a source, which decodes its members or hands them on as files."""

import contextlib
import functools
import io
import itertools
import zipfile
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np

from feedline.contract.argument_types import Incidental, as_names, as_optional_names
from feedline.contract.codec_adapter import CodecChain, Codecs, ReadingFunction
from feedline.contract.encoded import EncodedColumn, decoded, expanded
from feedline.contract.facts import BY_FIELD
from feedline.contract.registry import registry
from feedline.contract.values.pictures import (
    JPEG_SUFFIXES,
    PICTURE_CODECS,
    PICTURE_MODES,
    codec_for_new_values,
    picture_extension,
)
from feedline.core import limits
from feedline.core.batch import KEY, Array, Batch, Column, Indices, row_by_row, stack
from feedline.core.errors import (
    ChainError,
    RowError,
    ShardError,
    UsageError,
    listing,
    unknown,
    warn,
)
from feedline.plugins.codecs.picture_reading import AS_STORED, picture_suffixes, turn_of
from feedline.plugins.codecs.plain import Raw
from feedline.plugins.sources.base import (
    BuiltinSource,
    Wanted,
    is_wanted,
    scanned_column,
    those_wanted,
    value_shares,
)
from feedline.plugins.sources.picture_fields import class_maps_among, parting, picture_fields
from feedline.shards.foreign.suffixes import INTEGER_SUFFIXES
from feedline.shards.format.index import LEFT_OUT, OTHER_TOOL, Index
from feedline.shards.format.schema import StoredField
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.members import Members

if TYPE_CHECKING:
    from feedline.shards.reading.files import ShardFiles

_ALIASES = {
    **dict.fromkeys(INTEGER_SUFFIXES, "cls"),
    **dict.fromkeys(("text", "transcript"), "txt"),
    **dict.fromkeys(JPEG_SUFFIXES, "jpg"),
    "jsn": "json",
}
_SAFE_IN_WEBDATASET = ("cbor", "mp", "msg", "npz", "tb", "ten")


class Shards(BuiltinSource):
    """WebDataset shards, Feedline's or anyone's: a folder, URL, tar, pattern or wids index.

    This is the source behind ``fl.open``, and the way to name shards in a recipe.

    Args:
        path: A folder, a tar, a list of tars, a glob, a brace pattern or a wids index, as a local
            path or a URL.
        fields: The only fields to read; by default, all. ``"__key__"`` adds each sample's key.
        verify: Whether to check each tar member's checksum as it is read.
        decode: ``{extension: function of bytes}``, used in place of the codec for those extensions,
            as in ``{"pkl": pickle.loads}``. It works on any set. Without it, pickles and unknown
            types in other tools' tars stay bytes. It is an error if no key matches an extension in
            the set, and a warning if only some do.
        storage_options: Passed to fsspec for a remote store, such as credentials or an endpoint.
        cache_dir: The disk cache's folder. By default ``FEEDLINE_CACHE_DIR``, else the user's cache
            folder.
        cache_size: How much the disk cache keeps of these files, in bytes or as in ``"20GB"``. By
            default ``FEEDLINE_CACHE_SIZE``, else 50 GB.
        timeout: How many seconds a remote store may fail or stay silent, retries included. By
            default ``FEEDLINE_TIMEOUT``, else 60.
        masks: The fields whose palette pictures hold class numbers. By default, those with a name
            such as ``mask``, ``seg`` or ``label``.
        exif: Whether to turn pictures upright by their EXIF tag. By default they are, but one that
            this may part from its mask is refused.
        unclosed: Whether to read other tools' tars that lack their end marker. Such a tar may also
            have been cut short.
        version: For a set that has been appended to, the write after which to open it, from 1. It
            then has the samples, splits and orders that it had then. By default, the latest.
        fetch: How a remote set is read: ``"shards"`` downloads whole tars into the disk cache, and
            ``"ranges"`` only the samples. ``"auto"`` takes whole tars if they fit the cache for
            training, or if most of each will be used.
        index: The folder or URL that ``feedline index --to`` has put these tars' indexes in.
        on_error: ``"skip"`` leaves out tars that are missing or damaged. It warns, and lists their
            faults in ``meta["left_out"]``.
    """

    feedline_leaves_encoded = True

    def __init__(
        self,
        path: Annotated[str | Path | Sequence[str | Path], Incidental],
        fields: Annotated[Sequence[str] | str | None, Incidental] = None,
        verify: Annotated[bool, Incidental] = True,
        decode: Annotated[Mapping[str, Callable[[bytes], Any]] | None, Incidental] = None,
        storage_options: Annotated[Any, Incidental] = None,
        cache_dir: Annotated[Path | None, Incidental] = None,
        cache_size: Annotated[int | str | None, Incidental] = None,
        timeout: Annotated[float | None, Incidental] = None,
        masks: Annotated[Sequence[str] | str | None, Incidental] = None,
        exif: Annotated[bool | None, Incidental] = None,
        unclosed: Annotated[bool, Incidental] = False,
        version: Annotated[int | None, Incidental] = None,
        fetch: Annotated[Literal["auto", "shards", "ranges"], Incidental] = "auto",
        index: Annotated[str | Path | None, Incidental] = None,
        on_error: Annotated[Literal["raise", "skip"], Incidental] = "raise",
    ) -> None:
        from feedline.shards.finding import open_files
        from feedline.shards.foreign.indexing import Rules
        from feedline.shards.reading.files import Opening
        from feedline.storage.remote.stores import Stores

        cache = DiskCache("shards", cache_dir, cache_size)
        opening = Opening(cache, on_error == "skip", fields is not None)
        stores, self._fetch = Stores(storage_options, timeout, only_reads=True), fetch
        self._opening = functools.partial(open_files, path, index, stores, opening)
        self._given_fields, self._verify, self._decode = fields, verify, decode or {}
        self._masks, self._exif = as_optional_names(masks), exif
        files = self._opening(Rules(PICTURE_MODES, unclosed), version)
        if files.doubt and fields is None:
            raise UsageError(files.doubt)
        if faults := [*files.left_out.values()]:
            warn(f"{len(faults):,} of these tars are left out. " + listing(faults))
        self._start(files)

    def _start(self, files: "ShardFiles") -> None:
        from feedline.shards.reading.origins import StoredOrigins
        from feedline.shards.reading.reader import ShardReader
        from feedline.shards.reading.store import ShardStore

        masks, exif = self._masks, self._exif is not False
        self.index = index = files.index
        self._decoder = _MemberDecoder(index, files.is_foreign, self._decode, masks, exif)
        self.feedline_evidence = None if exif and masks is None else f"masks={masks} exif={exif}"
        self._reader = ShardReader(files, self._decoder, self._verify, self._fetch)
        wanted = dict.fromkeys(as_names(self._given_fields or index.schema))
        for name in wanted:
            if name not in index.schema and name != KEY:
                raise unknown("field", name, index.schema, "fields=")
        self.fields = [name for name in wanted if name != KEY]
        self._with_keys = KEY in wanted
        self.is_foreign, self.feedline_families = files.is_foreign, index.families
        photos = (n for n, each in sorted(self._decoder.pictures.items()) if not each.may_be_mask)
        main_field = next(photos, None) if files.is_foreign else None
        self.origins = StoredOrigins(files, main_field, functools.partial(_usual_lot, index))
        pictures = {n: each for n, each in self._decoder.pictures.items() if n in self.fields}
        stated = index.meta.get(BY_FIELD, {})
        #: The (JPEG field, mask) pairs that EXIF might turn apart, and no source has checked.
        self._may_be_parted = [
            (photo, mask)
            for photo, mask in itertools.permutations(pictures, 2)
            if self._exif is None
            and mask not in stated
            and pictures[mask].may_be_mask
            and not set(index.schema[photo].codecs).isdisjoint(JPEG_SUFFIXES)
        ]
        self.is_size_known = files.is_wholly_indexed
        self.blocks = np.diff(index.starts)
        self.feedline_store = ShardStore(self._reader, self.fields)
        self.feedline_folders = {folder.url: folder.storage_options for folder in files.folders()}
        self.feedline_columns = {name: (field, _shares) for name, field in index.derived.items()}
        self.meta = index.meta | {BY_FIELD: class_maps_among(pictures.values()) | stated}
        self.meta |= {LEFT_OUT: [*files.left_out.values()]} if files.left_out else {}
        self.fingerprint = files.fingerprint
        self.preferred_codecs = {
            name: codec
            for name, field in index.schema.items()
            if not files.is_foreign
            and self._decoder.is_plain(field)
            and (codec := codec_for_new_values(field))
        }

    def __len__(self) -> int:
        return int(self.index.starts[-1])

    def read(self, indices: Indices, fields: Wanted = None, encoded: Container[str] = ()) -> Batch:
        names = those_wanted(self.fields, fields)
        batch = self._reader.read(indices, names, encoded) if names else {}
        for pair in self._may_be_parted:
            if pair[0] in names and (cause := self._parting(indices, *pair)):
                if self.is_foreign:
                    raise ChainError(cause)
                warn(f"In this set {cause}")  # A set always reads as it was stored.
                self._may_be_parted = []
        if self._with_keys and is_wanted(KEY, fields):
            batch[KEY] = self._reader.keys(indices)
        return batch

    def _parting(self, indices: Indices, photo: str, mask: str) -> str | None:
        photos = self._reader.files_of(indices, photo)
        turned = [row for row, data in enumerate(photos) if data and turn_of(data) != AS_STORED]
        masks = self._reader.files_of(indices[turned], mask) if turned else []
        pairs = zip(turned, masks, strict=True)
        causes = (parting(photo, mask, photos[row], data) for row, data in pairs if data)
        return next(filter(None, causes), None)

    def column(self, name: str) -> Column:
        if name not in self.index.schema:
            raise KeyError(name)
        is_plain = self._decoder.is_plain(self.index.schema[name])
        if is_plain and (stored := self._reader.stored_column(name)) is not None:
            return stored
        if name in self.fields:
            raise KeyError(name)  # It is then read like any field, and only as far as it is needed.
        return scanned_column(self._reader.read, name, len(self))

    def feedline_lengths(self, name: str) -> Indices | None:
        from feedline.shards.reading.reader import stored_lengths

        if name not in self.fields or not self._decoder.is_plain(self.index.schema[name]):
            return None
        return stored_lengths(self._reader.files, name)

    def unreadable_fields(self) -> dict[str, str]:
        """For each field whose codec is missing here, what to do about it."""
        reasons = {}
        for name in self.fields:
            for extension in self.index.schema[name].codecs:
                try:
                    self._decoder.codec(name, extension)
                except UsageError as error:
                    reasons[name] = str(error)
        return reasons

    def feedline_origins(self, indices: Indices) -> Array:
        from feedline.kernels.origins import unsettled

        return unsettled(*self.origins.at(indices), self.index.families)

    def feedline_inputs(self, portable: bool) -> Iterable[Any]:
        if portable:
            return ()
        return self.fields, self._with_keys, self._reader.files.evidence(), self._decode

    def name_sample(self, index: int) -> str:
        name = f"sample {self._reader.name_sample(index)}"
        if "file" in self.index.schema:
            # A damaged sample is named too, for its error.
            with contextlib.suppress(ShardError, RowError, UsageError):
                (file,) = expanded(self._reader.read(np.array([index]), ["file"])["file"])
                return f"file {file} ({name})" if isinstance(file, str) else name
        return name


def _usual_lot(index: Index) -> int:
    from feedline.migrations.lots import lot_of

    return lot_of(index)


def _shares(value: Any) -> Any:
    """What a derived column is taken to depend on, since a set cannot store the real function.

    Moving a field's pixels keeps their shares, and so keeps the column valid.
    """
    return value_shares(value) if isinstance(value, np.ndarray) else value


class _MemberDecoder:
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
        parts = {part for each in self._extensions for part in each.split(".")}
        foreign = {each for each in parts if is_foreign or index.plugins.get(each) == OTHER_TOOL}
        self._codecs = _ForeignCodecs(functions, foreign) if foreign else Codecs(functions)
        self._unclaimed = foreign - set(registry().names("codec"))
        files = [name for name, field in index.schema.items() if self._holds_pictures(field)]
        self.pictures = picture_fields(files, masks, exif)
        for name, picture in self.pictures.items():
            picture.as_rgb = index.schema[name].mode == "RGB"
            # What Feedline stored is the user's own choice, and a JPEG has no palette.
            picture.is_in_doubt &= is_foreign and not picture.as_rgb
            picture.is_mask &= not picture.as_rgb
            picture.is_class_map &= picture.is_mask

    def _holds_pictures(self, field: StoredField) -> bool:
        """Files that were made elsewhere, and not from arrays that Feedline was given."""
        return field.shape is None and any(map(self._is_picture, field.codecs))

    def _is_picture(self, extension: str) -> bool:
        if self._codecs.is_overridden(extension):
            return False
        is_unclaimed = extension in self._unclaimed
        return extension in PICTURE_CODECS or (is_unclaimed and _is_picture_suffix(extension))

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

    def _storable(self, extension: str | None, data: bytes) -> tuple[str | None, bool]:
        """The extension under which a member may go into another set as it is, and whether it can
        be taken to decode. Pictures are too slow to try, and are judged by their first bytes."""
        if extension in (*PICTURE_CODECS, *JPEG_SUFFIXES):
            return extension if extension in PICTURE_CODECS else "jpg", bool(
                picture_extension(data)
            )
        # Arrays are as quick to encode as to copy, and their layout is then known exactly.
        return None if extension in ("npy", "cls") else extension, not self._is_foreign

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


def _is_picture_suffix(name: str) -> bool:
    """The commonest others are told without loading Pillow's formats."""
    if name in (*INTEGER_SUFFIXES, "json", "npy", "txt"):
        return False
    return name in (*JPEG_SUFFIXES, "png") or f".{name}" in picture_suffixes()


class _ForeignCodecs(Codecs):
    def __init__(self, functions: Mapping[str, Callable[[bytes], Any]], foreign: set[str]) -> None:
        super().__init__(functions)
        self._foreign = foreign

    def _make(self, name: str) -> Any:
        if name not in self._foreign:
            return super()._make(name)
        registered = registry().names("codec")
        if name in registered or name in _ALIASES:
            return super()._make(name if name in registered else _ALIASES[name])
        if _is_picture_suffix(name):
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
