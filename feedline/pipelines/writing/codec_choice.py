"""Choosing each field's codec from the first samples of a set."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.codec_adapter import CodecChain, Codecs
from feedline.contract.encoded import Encoded, decoded
from feedline.contract.values.pictures import PICTURE_CODECS, is_pil
from feedline.core.batch import Batch, Column, promoted
from feedline.core.errors import RowError, UsageError, in_rows, unknown, warn
from feedline.pipelines.writing.encoding import (
    Choice,
    Encoder,
    is_file,
    is_scalars,
    natural_codec,
    survives,
)
from feedline.shards.format.schema import dtype_name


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
        files = [value for value in column if is_file(value)]
        # The other values decide the codec.
        rows = [row for row, value in enumerate(column) if not is_file(value)]
        others = [column[row] for row in rows] if files else column
        with in_rows(rows):
            values = promoted(decoded(others, self.codecs))
        if name in self.chosen:
            codec, choice = self.codecs(self.chosen[name]), Choice.CHOSEN
            _warn_if_changed(name, codec, values)
        else:
            codec, choice = self._unchosen(name, values, others, files)
        scalar_dtype = dtype_name(values.dtype) if is_scalars(values) else None
        return Encoder(name, codec, choice, scalar_dtype, self.codecs)

    def _unchosen(
        self, name: str, values: Column, given: Column, files: list[Encoded]
    ) -> tuple[CodecChain, Choice]:
        default = self.codecs(self._default_extension(values, files))
        if name not in self.preferred:
            return default, Choice.DEFAULT
        codec = self.codecs(self.preferred[name])
        to_encode = [
            value
            for value, before in zip(values, given, strict=True)
            if not (isinstance(before, Encoded) and before.extension == codec.spelling)
        ]
        if not all(natural_codec(value, self.codecs) for value in to_encode):
            return codec, Choice.CHOSEN  # Nothing else can store them.
        changed = [value for value in to_encode if not survives(value, codec)]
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
            return "npy" if files[0].extension in PICTURE_CODECS else files[0].extension or ""
        extension, tree = _plain_extension(values), self.codecs("tree")
        if extension == "json" and any(natural_codec(v, self.codecs) is tree for v in values):
            return "tree"
        return extension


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


def _warn_if_changed(name: str, codec: CodecChain, values: Column) -> None:
    """For a codec that says neither what it holds nor that it is lossy."""
    if codec.is_lossy or not len(values) or codec.holds(values[0]) is not None:
        return
    try:
        codec.encode(values[:1])
    except RowError:
        return  # The write is about to say so.
    if not survives(values[0], codec):
        warn(
            f"Field {name!r} does not come back from codec {codec.extension!r} as it was written. "
            "If that is meant, set feedline_lossy = True on the codec."
        )
