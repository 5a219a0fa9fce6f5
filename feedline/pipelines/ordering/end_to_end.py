"""Rows cut from one line of all the documents, which each epoch permutes within their groups."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.locks import cached_property
from feedline.core.runs import run_starts
from feedline.kernels.jit import U64, brief_kernel, i64, inlined, kernel, u64
from feedline.kernels.random import subkey
from feedline.pipelines.ordering.epochs import RecentPlans
from feedline.pipelines.ordering.packs import Documents, Pieces
from feedline.pipelines.ordering.permutation import permute

#: An epoch's plan notes where on the line each run of this many documents begins.
_DOCUMENTS_A_MARK = 16


@dataclass(frozen=True)
class EndToEnd:
    documents: Documents
    row_length: int
    row_starts: Indices

    @classmethod
    def plan(cls, documents: Documents, row_length: int) -> "EndToEnd":
        tokens = [documents.lengths[group].sum(dtype=np.int64) for group in documents.groups]
        return cls(documents, row_length, -(-run_starts(tokens) // row_length))

    @cached_property
    def _marks(self) -> RecentPlans[Indices]:
        return RecentPlans()

    def __reduce__(self) -> tuple[type, tuple[Documents, int, Indices]]:
        return EndToEnd, (self.documents, self.row_length, self.row_starts)

    def pieces(self, rows: Indices, key: int) -> Pieces:
        line = u64(key), self.documents.lengths, self.documents.group_starts
        marks = self._marks.get(key, lambda _: _marked(*line))
        return Pieces(*_cut(rows, self.row_length, marks, *line))


@inlined
def _document_at(place: int, key: U64, group_starts: Indices) -> int:
    group = i64(np.searchsorted(group_starts, place, side="right")) - 1
    first = group_starts[group]
    return first + permute(place - first, group_starts[group + 1] - first, subkey(key, group))


@kernel
def _marked(key: U64, lengths: Array, group_starts: Indices) -> Indices:
    marks, tokens = np.empty(-(-len(lengths) // _DOCUMENTS_A_MARK), np.int64), 0
    for place in range(len(lengths)):
        if place % _DOCUMENTS_A_MARK == 0:
            marks[place // _DOCUMENTS_A_MARK] = tokens
        tokens += lengths[_document_at(place, key, group_starts)]
    return marks


@brief_kernel
def _cut(
    rows: Indices, row_length: int, marks: Indices, key: U64, lengths: Array, group_starts: Indices
) -> Indices:
    found = []
    for number, row in enumerate(rows):
        begin, end = row * row_length, (row + 1) * row_length
        mark = np.searchsorted(marks, begin, side="right") - 1
        place, tokens = mark * _DOCUMENTS_A_MARK, marks[mark]
        while tokens < end and place < len(lengths):
            document = _document_at(place, key, group_starts)
            start, stop = max(begin - tokens, 0), min(end - tokens, lengths[document])
            if start < stop:
                found.append((number, document, start, stop - start))
            place, tokens = place + 1, tokens + lengths[document]
    out = np.empty((4, len(found)), np.int64)
    for at, piece in enumerate(found):
        out[0, at], out[1, at], out[2, at], out[3, at] = piece
    return out
