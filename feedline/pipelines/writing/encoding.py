"""Choosing each field's codec, and turning its values into tar members without losing anything."""

import contextlib
import dataclasses
import enum
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from feedline.contract.codec_adapter import CodecChain, Codecs
from feedline.contract.encoded import Encoded, decoded, restored
from feedline.contract.registry import registry
from feedline.contract.values.copies import is_identical
from feedline.contract.values.pictures import PICTURE_CODECS, PICTURE_MODES, is_pil
from feedline.core import limits
from feedline.core.batch import (
    NUMBERS,
    Array,
    Batch,
    Column,
    exact_array,
    promoted,
    row_by_row,
    stack,
)
from feedline.core.errors import RowError, UsageError, in_rows, unknown, warn
from feedline.shards.format.schema import StoredField, dtype_name
from feedline.shards.writing.shard_writer import SMALL_COLUMN_BYTES, FieldMembers, merge_in_shard
from feedline.storage.members import Buffer, Members, as_members

# In order of preference: other tools read all but the last.
_EXACT_CODECS = ("txt", "bin", "npy", "json", "tree")
_WITH_LAYOUT = (np.ndarray, np.number, np.bool_)


class Choice(enum.Enum):
    """Who chose a field's codec, which decides what becomes of a value that it does not hold."""

    #: The value gets the codec that is natural for it.
    DEFAULT = enum.auto()
    #: A source's. As the default, but only once a trial has shown that the value is changed.
    PREFERRED = enum.auto()
    #: The user's. The value is refused, unless the codec is lossy.
    CHOSEN = enum.auto()


class _Member(NamedTuple):
    field: StoredField
    data: Buffer
    needs_layout: bool = False


def _natural_codec(value: Any, codecs: Codecs) -> CodecChain | None:
    """The built-in codec that holds a value exactly, if one does."""
    extensions = ("png", "npy") if is_pil(value) else _EXACT_CODECS
    return next((codec for codec in map(codecs, extensions) if codec.holds(value)), None)


def _is_file(value: Any) -> TypeGuard[Encoded]:
    """Whether a value came as a file, and not as an array that a codec has stored."""
    return isinstance(value, Encoded) and value.extension is not None and value.shape is None


def _is_scalars(column: Any) -> TypeGuard[Array]:
    return isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "biufc"


def _survives(value: Any, codec: CodecChain) -> bool:
    """Whether a value comes back unchanged: the codec says so, or a round trip shows it."""
    if codec.holds(value):
        return True
    try:
        (back,) = codec.decode(codec.encode([value]))
        return not codec.is_lossy and _needs_layout(value, back) is not None
    except RowError:
        return False


@dataclass(frozen=True)
class Encoder:
    name: str
    codec: CodecChain
    choice: Choice
    #: For single numbers, the dtype of the first samples. A batch of mixed numbers is promoted as a
    #: whole, so they are converted back to this, or stored bytes would depend on the batching.
    scalar_dtype: str | None
    codecs: Codecs

    @property
    def spelling(self) -> str:
        return self.codec.spelling

    @property
    def follows_chunks(self) -> bool:
        return self.codec.extension.startswith(("json", "tree"))

    def encode(self, column: Column) -> FieldMembers:
        has_files = isinstance(column, list) and Encoded in map(type, column)
        kept = [self._keeps(value) for value in column] if has_files else []
        if any(kept):
            return self._with_files(list(column), np.array(kept))
        values = promoted(decoded(column, self.codecs))
        if self.scalar_dtype and _is_scalars(values) and values.dtype != self.scalar_dtype:
            values = _by_value(values, np.dtype(self.scalar_dtype))
        if isinstance(values, np.ndarray) and dtype_name(values.dtype):
            if self.spelling == "npy" and values[0].nbytes < limits.MEMBER_BYTES // 2:
                return FieldMembers.as_npy(values)
            if self.spelling == "cls" and values.ndim == 1 and values.dtype.kind in "iu":
                return FieldMembers.as_decimals(values)
        if not has_files and all(self.codec.holds(value) for value in values):
            with contextlib.suppress(RowError):  # Value by value, there may be a way or a reason.
                return self._at_once(values)
        return self._joined(values, self._members(values, column))

    def _at_once(self, values: Column) -> FieldMembers:
        parts = _within_limit(self.codec.encode(values))
        layouts = map(_layout, values[:1] if isinstance(values, np.ndarray) else values)
        fields = (StoredField((self.codec.extension,), *each) for each in dict.fromkeys(layouts))
        field = functools.reduce(StoredField.merge, fields)
        return FieldMembers(field, values, np.zeros(len(parts), int), b"", as_members(parts))

    def _keeps(self, value: Any) -> bool:
        """Whether a value that is still encoded goes into the shard as it is."""
        if not isinstance(value, Encoded):
            return False
        if value.extension == self.spelling:
            return True
        return _is_file(value) and self.choice is not Choice.CHOSEN

    def _with_files(self, column: list[Any], kept: Array) -> FieldMembers:
        found: dict[int, tuple[Any, _Member]] = {}
        rows = np.flatnonzero(kept).tolist()
        with in_rows(rows):
            files = row_by_row(self._as_it_is, [column[row] for row in rows])
        found.update(zip(rows, files, strict=True))
        if rows := np.flatnonzero(~kept).tolist():
            given = [column[row] for row in rows]
            with in_rows(rows):
                values = decoded(given, self.codecs)
                pairs = zip(values, self._members(values, given), strict=True)
            found.update(zip(rows, pairs, strict=True))
        every_value, members = zip(*(found[row] for row in range(len(column))), strict=True)
        return self._joined(list(every_value), members)

    def _as_it_is(self, file: Encoded) -> tuple[Any, _Member]:
        """Its member, and its value if the sidecar may repeat that."""
        extension, shape, value = file.extension or "", file.shape, None
        codec = file.codec or self.codecs(extension)
        sides = [side or 0 for side in shape or ()]
        is_small_or_ragged = shape is not None and math.prod(sides) <= SMALL_COLUMN_BYTES
        # A broken file should stop the write, not the training.
        if is_small_or_ragged or not file.is_checked:
            try:
                (value,) = decoded([file], self.codecs)
            except RowError as failure:
                raise failure.__cause__ or failure from None
        if shape is None:
            mode = file.mode if extension in PICTURE_CODECS else None
            if file.mode and not mode:
                raise UsageError(f"only jpg and png files are stored with a mode, not {extension}")
            return None, _Member(StoredField((extension,), mode=mode), file.data)
        shape = shape if value is None else np.shape(value)
        alike = np.broadcast_to(np.zeros((), file.dtype), shape)  # type: ignore[arg-type]
        needs_layout = codec.holds(alike) is False and not codec.is_lossy
        return value, _Member(StoredField((extension,), file.dtype, shape), file.data, needs_layout)

    def _members(self, values: Column, given: Column) -> list[_Member]:
        held = [self.codec.holds(value) for value in values]
        codecs = [
            self.codec if is_held else self._codec_for(value)
            for value, is_held in zip(values, held, strict=True)
        ]
        try:
            members = self._encoded(values, codecs, all(held))
        except RowError:
            if self.choice is not Choice.PREFERRED:
                raise
            for row, value in enumerate(values):
                if not _survives(value, codecs[row]):
                    codecs[row] = _natural_codec(value, self.codecs) or codecs[row]
            members = self._encoded(values, codecs, all_held=False)
        for row, file in enumerate(given if isinstance(given, list) else []):
            # Such a picture shares its shard's mode with the files that went in as they were.
            if _is_file(file) and file.mode and codecs[row].extension in PICTURE_CODECS:
                field = StoredField((codecs[row].extension,), mode=file.mode)
                members[row] = _Member(field, members[row].data)
        return members

    def _codec_for(self, value: Any) -> CodecChain:
        """For a value that the field's codec is not known to hold."""
        codec = self.codec
        # Single numbers keep one codec, so that they stay a column of the sidecar.
        if self.choice is Choice.CHOSEN or isinstance(value, NUMBERS):
            return codec
        if self.choice is Choice.PREFERRED and not codec.is_lossy:
            return codec
        return _natural_codec(value, self.codecs) or codec

    def _encoded(self, values: Column, codecs: list[CodecChain], all_held: bool) -> list[_Member]:
        members: dict[int, _Member] = {}
        for codec in dict.fromkeys(codecs):
            rows = [row for row, each in enumerate(codecs) if each is codec]
            part = values if len(rows) == len(values) else stack([values[row] for row in rows])
            with self._refusing(codec), in_rows(rows):
                made = self._encoded_with(codec, part)
                checked = made if all_held else self._checked(codec, part, made)
            members.update(zip(rows, checked, strict=True))
        return [members[row] for row in range(len(values))]

    @contextlib.contextmanager
    def _refusing(self, codec: CodecChain) -> Iterator[None]:
        try:
            yield
        except RowError as failure:
            refusal = UsageError(
                f"field {self.name!r} cannot be stored as {codec.extension} "
                f"({failure.__cause__}). Convert it, or choose a codec with "
                f"codecs={{{self.name!r}: ...}}."
            )
            refusal.__cause__ = failure.__cause__
            raise RowError(failure.row) from refusal

    def _encoded_with(self, codec: CodecChain, values: Column) -> list[_Member]:
        parts = _within_limit(codec.encode(values))
        layouts = list(map(_layout, values))
        fields = {layout: StoredField((codec.extension,), *layout) for layout in set(layouts)}
        return list(map(_Member, map(fields.__getitem__, layouts), parts))

    def _checked(self, codec: CodecChain, values: Column, members: list[_Member]) -> list[_Member]:
        """Decodes those that may not come back as they went in."""
        doubtful = [row for row, value in enumerate(values) if self._is_in_doubt(codec, value)]
        with in_rows(doubtful):
            backs = codec.decode([members[row].data for row in doubtful]) if doubtful else []
        for row, back in zip(doubtful, backs, strict=True):
            if (needs_layout := _needs_layout(values[row], back)) is None:
                exact = _natural_codec(values[row], self.codecs)
                advice = f", which {exact.extension} would not" if exact else ""
                if codec.holds(values[row]) is None:
                    advice += "; if that is meant, set feedline_lossy = True on the codec"
                raise RowError(row) from ValueError(f"that would change its value{advice}")
            # Whoever chooses JSON for lists of numbers, which are arrays here, expects lists.
            if self.choice is Choice.CHOSEN and isinstance(back, list):
                needs_layout &= not is_identical(values[row], exact_array(back))
            members[row] = members[row]._replace(needs_layout=needs_layout)
        return members

    def _is_in_doubt(self, codec: CodecChain, value: Any) -> bool:
        return not ((self.choice is Choice.CHOSEN and codec.is_lossy) or codec.holds(value))

    def _joined(self, values: Column, members: Sequence[_Member]) -> FieldMembers:
        """From each sample's own description and bytes."""
        fields, parts, needs = zip(*members, strict=True)
        distinct = {id(each): each for each in fields}.values()
        merge = functools.partial(merge_in_shard, self.name, PICTURE_MODES)
        field = functools.reduce(merge, distinct)
        codecs = np.array([field.codecs.index(each.codecs[0]) for each in fields])
        return FieldMembers(field, values, codecs, b"", as_members(parts), any(needs))


def _within_limit(parts: Sequence[Buffer]) -> Sequence[Buffer]:
    sizes = parts.sizes if isinstance(parts, Members) else np.fromiter(map(len, parts), np.int64)
    if (too_large := sizes > limits.MEMBER_BYTES).any():
        raise RowError(int(too_large.argmax())) from ValueError("a member holds at most 4 GiB")
    return parts


def _layout(value: Any) -> tuple[str | None, tuple[int, ...] | None]:
    if isinstance(value, _WITH_LAYOUT):
        return dtype_name(value.dtype), value.shape
    return None, None


def _needs_layout(value: Any, back: Any) -> bool | None:
    """Whether a value comes back only with the help of its schema; None if not even then."""
    if is_identical(value, restored(back, None, None, None)):
        return False
    try:
        return is_identical(value, restored(back, None, *_layout(value))) or None
    except (TypeError, ValueError, OverflowError):
        return None


def _by_value(numbers: Array, usual: np.dtype[Any]) -> Column:
    """Each in the usual dtype if that holds it exactly, and else in a wider one that does."""
    given = numbers.tolist()
    wider: list[Any] = [np.int64, np.uint64, np.float64] if usual.kind in "biu" else [np.float64]
    stored: list[Any] = list(numbers)
    for dtype in [*reversed(wider), usual]:
        # Not catch_warnings, whose filters all the writing threads share.
        with np.errstate(all="ignore"):
            converted = (numbers if np.dtype(dtype).kind == "c" else numbers.real).astype(dtype)
        for row, (value, new) in enumerate(zip(given, converted.tolist(), strict=True)):
            if value == new or (value != value and new != new):
                stored[row] = converted[row]
    return converted if all(value.dtype == usual for value in stored) else stored


@dataclass(frozen=True)
class CodecChoice:
    """Called with the first samples, it gives an encoder for each field."""

    chosen: Mapping[str, str]
    preferred: Mapping[str, str]
    codecs: Codecs = dataclasses.field(default_factory=Codecs)

    def __call__(self, first: Batch) -> dict[str, Encoder]:
        if not isinstance(self.chosen, Mapping):
            raise UsageError(
                f"codecs= takes a dict such as {{'image': 'png'}}, not {self.chosen!r}"
            )
        if absent := self.chosen.keys() - first.keys():
            raise unknown("field", next(iter(absent)), first, "codecs=")
        return {name: self._encoder(name, column) for name, column in first.items()}

    def _encoder(self, name: str, column: Column) -> Encoder:
        files = [value for value in column if _is_file(value)]
        # The other values decide the codec.
        rows = [row for row, value in enumerate(column) if not _is_file(value)]
        others = [column[row] for row in rows] if files else column
        with in_rows(rows):
            values = promoted(decoded(others, self.codecs))
        if name in self.chosen:
            codec, choice = self.codecs(self.chosen[name]), Choice.CHOSEN
        else:
            codec, choice = self._unchosen(name, values, others, files)
        scalar_dtype = dtype_name(values.dtype) if _is_scalars(values) else None
        return Encoder(name, codec, choice, scalar_dtype, self.codecs)

    def _unchosen(
        self, name: str, values: Column, given: Column, files: list[Encoded]
    ) -> tuple[CodecChain, Choice]:
        default = self.codecs(self._default_extension(values, files))
        if not _is_registered(self.preferred.get(name)):
            return default, Choice.DEFAULT
        codec = self.codecs(self.preferred[name])
        to_encode = [
            value
            for value, before in zip(values, given, strict=True)
            if not (isinstance(before, Encoded) and before.extension == codec.spelling)
        ]
        if not all(_natural_codec(value, self.codecs) for value in to_encode):
            return codec, Choice.CHOSEN  # Nothing else can store them.
        changed = [value for value in to_encode if not _survives(value, codec)]
        if not changed:
            return codec, Choice.PREFERRED
        if codec.is_lossy or codec.holds(changed[0]) is None:
            warn(
                f"Field {name!r} is stored as {default.extension}, since {codec.extension}, which "
                f"its source prefers, would change its values. To accept that, give "
                f"codecs={{{name!r}: {codec.spelling!r}}}."
            )
        return default, Choice.DEFAULT

    def _default_extension(self, values: Column, files: list[Encoded]) -> str:
        """For the values that are no files, or if there are none, for those that may follow."""
        if not len(values):
            first = files[0].extension or ""
            return "npy" if first in PICTURE_CODECS or not _is_registered(first) else first
        extension, tree = _plain_extension(values), self.codecs("tree")
        if extension == "json" and any(_natural_codec(v, self.codecs) is tree for v in values):
            return "tree"
        return extension


def _is_registered(spelling: str | None) -> bool:
    """Other tools' members may be of types that no codec writes."""
    names = re.sub(r"\(.*?\)", "", spelling or "").split(".")
    return {*names} <= {*registry().names("codec")}


def _plain_extension(values: Column) -> str:
    """Of the codecs that other tools read too, the one for such values."""
    if isinstance(values, np.ndarray):
        fits_int64 = values.dtype.kind in "iu" and values.dtype != np.uint64
        return "cls" if values.ndim == 1 and fits_int64 else "npy"
    kinds: list[tuple[Any, str]] = [(np.ndarray, "npy"), (str, "txt"), (bytes, "bin")]
    for kind, extension in kinds:
        if all(isinstance(value, kind) for value in values):
            return extension
    return "png" if all(map(is_pil, values)) else "json"
