"""A shard set as a source."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np

from feedline.contract.argument_types import Incidental, as_names, as_optional_names
from feedline.contract.encoded import expanded
from feedline.contract.values.pictures import JPEG_SUFFIXES, PICTURE_MODES, codec_for_new_values
from feedline.core.batch import KEY, ORIGIN, Batch, Column, Indices, Keys
from feedline.core.errors import RowError, ShardError, UsageError, unknown
from feedline.plugins.codecs.orientation import AS_STORED
from feedline.plugins.sources.base import (
    BuiltinSource,
    Wanted,
    is_wanted,
    scanned_column,
    those_wanted,
    value_shares,
)
from feedline.plugins.sources.picture_fields import turn_of, warn_if_parted
from feedline.plugins.sources.shard_members import MemberDecoder
from feedline.storage.cache.disk_cache import DiskCache

if TYPE_CHECKING:
    from feedline.shards.foreign.indexing import Rules
    from feedline.shards.reading.files import ShardFiles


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
        exif: Whether to turn pictures upright by their EXIF tag.
        unclosed: Whether to read other tools' tars that lack their end marker. Such a tar may also
            have been cut short.
        version: For a set that has been appended to, the write after which to open it, from 1. It
            then has the samples, splits and orders that it had then. By default, the latest.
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
        exif: Annotated[bool, Incidental] = True,
        unclosed: Annotated[bool, Incidental] = False,
        version: Annotated[int | None, Incidental] = None,
    ) -> None:
        from feedline.shards.finding import open_files
        from feedline.shards.foreign.indexing import Rules
        from feedline.storage.remote.stores import Stores

        cache = DiskCache("shards", cache_dir, cache_size)
        self._opening = functools.partial(open_files, path, Stores(storage_options, timeout), cache)
        self._given_fields, self._verify, self._decode = fields, verify, decode or {}
        self._masks, self._exif = as_optional_names(masks), exif
        self._start(self._opening(Rules(PICTURE_MODES, unclosed), version))

    def indexed_by(self, rules: "Rules") -> Self:
        """A copy that reads other tools' tars by other rules."""
        other = copy.copy(self)
        if self._reader.files.is_foreign:
            other._start(self._opening(rules))
        return other

    def _start(self, files: "ShardFiles") -> None:
        from feedline.shards.reading.reader import ShardReader, ShardStore

        masks, exif = self._masks, self._exif
        self.index = index = files.index
        self._decoder = MemberDecoder(index, files.is_foreign, self._decode, masks, exif)
        self.feedline_evidence = None if exif and masks is None else f"masks={masks} exif={exif}"
        self._reader = ShardReader(files, self._decoder, self._verify)
        wanted = dict.fromkeys(as_names(self._given_fields or index.schema))
        for name in wanted:
            if name not in index.schema and name != KEY:
                raise unknown("field", name, index.schema, "fields=")
        self.fields = [name for name in wanted if name != KEY]
        self._with_keys = KEY in wanted
        self._origins: Keys | None = None
        pictures = {n: each for n, each in self._decoder.pictures.items() if n in self.fields}
        #: The (JPEG field, mask) pairs that EXIF might turn apart. Emptied after the first warning.
        self._may_be_parted = [
            (photo, mask)
            for photo, mask in itertools.permutations(pictures, 2)
            if exif
            and pictures[mask].may_be_mask
            and not set(index.schema[photo].codecs).isdisjoint(JPEG_SUFFIXES)
        ]
        self.blocks = np.diff(index.starts)
        self.feedline_store = ShardStore(self._reader)
        self.feedline_folders = {folder.url: folder.storage_options for folder in files.folders()}
        self.feedline_columns = {name: (field, _shares) for name, field in index.derived.items()}
        self.meta = index.meta
        self.fingerprint = index.fingerprint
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
            if pair[0] in names and self._warn_if_parted(indices, *pair):
                self._may_be_parted = []
                break
        if self._with_keys and is_wanted(KEY, fields):
            batch[KEY] = self._reader.keys(indices)
        return batch

    def _warn_if_parted(self, indices: Indices, photo: str, mask: str) -> bool:
        photos = self._reader.files_of(indices, photo)
        turned = [row for row, data in enumerate(photos) if data and turn_of(data) != AS_STORED]
        masks = self._reader.files_of(indices[turned], mask) if turned else []
        pairs = zip(turned, masks, strict=True)
        return any(data and warn_if_parted(photo, mask, photos[row], data) for row, data in pairs)

    def column(self, name: str) -> Column:
        if name not in self.index.schema:
            raise KeyError(name)
        is_plain = self._decoder.is_plain(self.index.schema[name])
        if is_plain and (stored := self._reader.stored_column(name)) is not None:
            return stored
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

    def feedline_origins(self, indices: Indices) -> Keys:
        if self._origins is None:
            self._origins = self._reader.stored_column(ORIGIN)
        if self._origins is None:
            raise ShardError(f"the sidecar of {self._reader.files.show(0)} has no origins")
        return self._origins[indices]

    def name_sample(self, index: int) -> str:
        name = f"sample {self._reader.name_sample(index)}"
        if "file" in self.index.schema:
            # A damaged sample is named too, for its error.
            with contextlib.suppress(ShardError, RowError, UsageError):
                (file,) = expanded(self._reader.read(np.array([index]), ["file"])["file"])
                return f"file {file} ({name})" if isinstance(file, str) else name
        return name


def _shares(value: Any) -> Any:
    """What a derived column is taken to depend on, since a set cannot store the real function.

    Moving a field's pixels keeps their shares, and so keeps the column valid.
    """
    return value_shares(value) if isinstance(value, np.ndarray) else value
