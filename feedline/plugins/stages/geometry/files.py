"""Images that reach a crop still encoded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.contract.bases import FusedPass
from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import Encoded, EncodedColumn, decoded
from feedline.contract.values.pictures import picture_extension
from feedline.core.batch import (
    Array,
    Batch,
    Keys,
    byte_count,
    column_of,
    cut,
    interleave,
    join,
    take_rows,
)
from feedline.core.errors import ChainError, in_rows
from feedline.core.runtime.chunks import ChunkSizer
from feedline.plugins.codecs.picture_reading import opened, turn_of
from feedline.plugins.stages.geometry.declared import Declared
from feedline.plugins.stages.geometry.pictures import Pictures

#: Boxes often end a pixel or two beyond their picture.
_SLACK = 2
_FIRST_SLICE = 16
_SLICE_BYTES = 6 * 2**20


class PictureFiles:
    """Divides a batch into the files that open as pictures, and all else, which it decodes."""

    def __init__(self, field: str, moved: Sequence[str], declared: Declared) -> None:
        self._field, self._moved, self._declared = field, moved, declared
        self._codecs = Codecs()
        # Large pictures are cropped while they are still in the processor's cache.
        self._slices = ChunkSizer(_FIRST_SLICE, most_bytes=_SLICE_BYTES, least_rows=2)

    def apply(
        self,
        batch: Batch,
        keys: Sequence[Keys],
        on_pictures: FusedPass | None,
        on_decoded: FusedPass,
    ) -> Batch:
        column: Any = column_of(batch, self._field)
        if self._declared.has_coordinates and not isinstance(column, np.ndarray):
            self._refuse_turned(batch, column)
        if isinstance(column, EncodedColumn):
            if not (on_pictures and column.codec.open_picture):
                return self._decoding(batch, keys, on_decoded)
        elif isinstance(column, np.ndarray) or Encoded not in map(type, column):
            return on_decoded(batch, keys)
        pictures = Pictures.of(column, self._codecs) if on_pictures else None
        if not (on_pictures and pictures and (is_open := pictures.shapes[:, 0] > 0).any()):
            return self._decoding({**batch, self._field: list(column)}, keys, on_decoded)
        if is_open.all():
            return on_pictures({**batch, self._field: pictures}, keys)

        # Each row goes its own way, since a draft must not depend on its neighbours.
        mixed = {**batch, self._field: list(column)}
        groups = np.flatnonzero(is_open), np.flatnonzero(~is_open)
        with in_rows(groups[0]):
            opened = self.apply(*_some(mixed, keys, groups[0]), on_pictures, on_decoded)
        with in_rows(groups[1]):
            others = self._decoding(*_some(mixed, keys, groups[1]), on_decoded)
        moved = (name for name in self._moved if name in batch)
        return batch | {n: interleave([opened[n], others[n]], groups, n) for n in moved}

    def _refuse_turned(self, batch: Batch, column: Any) -> None:
        """Coordinates that fit both the stored and the upright picture count as upright."""
        for row, value in enumerate(column):
            data = value.data if isinstance(value, Encoded) else b""
            if picture_extension(data) and turn_of(data)[0] and (image := opened(data)):
                reach, stored = self._declared.reach(batch, row), np.array(image.size)
                if (reach <= stored + _SLACK).all() and (reach > stored[::-1] + _SLACK).any():
                    raise ChainError(
                        f"an EXIF tag turns a picture of field {self._field!r}, and its boxes or "
                        "keypoints fit only the pixels as stored. Give its source exif=False. For "
                        "your own source, decode such files yourself or remove their tag."
                    )

    def _decoding(self, batch: Batch, keys: Sequence[Keys], on_decoded: FusedPass) -> Batch:
        parts = []
        for span in self._slices.spans(0, len(keys[0])):
            with in_rows(range(span.start, span.stop)):
                part = cut(batch, span)
                part[self._field] = decoded(part[self._field], self._codecs)
                self._slices.learn(span.stop - span.start, byte_count(part))
                parts.append(on_decoded(part, [each[span] for each in keys]))
        moved = (name for name in self._moved if name in batch)
        return batch | {name: join([part[name] for part in parts], name) for name in moved}


def _some(batch: Batch, keys: Sequence[Keys], rows: Array) -> tuple[Batch, list[Keys]]:
    return take_rows(batch, rows), [each[rows] for each in keys]
