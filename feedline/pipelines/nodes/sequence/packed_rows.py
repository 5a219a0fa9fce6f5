"""Copying pieces of documents into their rows, and numbering the tokens there."""

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.checking import fill_value
from feedline.core.compact import Ragged
from feedline.core.runtime import buffers
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import i64, kernel, u64
from feedline.pipelines.ordering.packs import Pieces


def filled(
    documents: Ragged, pieces: Pieces, shape: tuple[int, int], fill: float, name: str
) -> Array:
    """``documents`` has a row for each piece."""
    dtype, inner = documents.values.dtype, documents.shapes[0, 1:].tolist()
    out = buffers.empty((*shape, *inner), dtype)
    blank = np.full(out.shape[1:], fill_value(fill, dtype, name)[0], dtype)
    token_bytes = blank.nbytes // shape[1]
    sources = documents.starts * dtype.itemsize + pieces.starts * token_bytes
    sources += documents.values.ctypes.data
    runs = pieces.rows, sources, pieces.sizes * token_bytes
    _fill(*runs, blank.ctypes.data, blank.nbytes, out.ctypes.data)
    return out


def numbered(pieces: Pieces, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Each token's place in its piece, and its piece's place in the row. Padding is piece -1."""
    position_ids, document_ids = buffers.empty(shape, np.int64), buffers.empty(shape, np.int32)
    _number(pieces.rows, pieces.sizes, position_ids, document_ids)
    return position_ids, document_ids


@kernel
def _fill(
    rows: Indices, sources: Indices, sizes: Indices, blank: int, row_bytes: int, out: int
) -> None:
    used = 0
    for piece in range(len(rows)):
        start = i64(out + rows[piece] * row_bytes)
        copy_bytes(start + used, sources[piece], sizes[piece])
        used += sizes[piece]
        if piece + 1 == len(rows) or rows[piece + 1] != rows[piece]:
            copy_bytes(start + used, blank, row_bytes - used)
            used = 0


@kernel
def _number(rows: Indices, sizes: Indices, position_ids: Array, document_ids: Array) -> None:
    used = number = 0
    for piece in range(len(rows)):
        positions, documents = position_ids[rows[piece]], document_ids[rows[piece]]
        for place in range(sizes[piece]):
            positions[u64(used + place)], documents[u64(used + place)] = place, number
        used, number = used + sizes[piece], number + 1
        if piece + 1 == len(rows) or rows[piece + 1] != rows[piece]:
            for place in range(len(positions) - used):
                positions[u64(used + place)], documents[u64(used + place)] = place, -1
            used = number = 0
