"""Which pieces of which documents make up each packed row. Only their lengths are needed.

Documents share rows only within a *group*, a run of neighbouring blocks, so that a row is cheap to
read. The number of rows is the same in every epoch, and the documents in them are not.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.runs import run_starts
from feedline.core.runtime.locks import cached_property
from feedline.kernels.jit import U64, brief_kernel, i64, inlined, kernel, u64
from feedline.kernels.random import subkey
from feedline.pipelines.ordering.epochs import RecentPlans
from feedline.pipelines.ordering.permutation import permute, shuffled

# Each group wastes half a row on average, and one with few documents has few ways to mix them.
_LEAST_ROWS = 1024
# Planning takes memory for one group at a time.
_MOST_DOCUMENTS = 2**18
#: An epoch's plan notes where on the line each run of this many documents begins.
_DOCUMENTS_A_MARK = 16


class Pieces(NamedTuple):
    """``sizes[i]`` tokens of ``documents[i]``, from ``starts[i]``, come next in ``rows[i]``."""

    rows: Indices
    documents: Indices
    starts: Indices
    sizes: Indices


@dataclass(frozen=True)
class Documents:
    lengths: Array
    #: The first document of each group, and then the number of documents.
    group_starts: Indices

    @classmethod
    def grouped(cls, lengths: Indices, blocks: Indices, row_length: int) -> "Documents":
        cuts = [0]
        tokens = 0
        for start, stop in _spans(blocks):
            tokens += int(lengths[start:stop].sum())
            if tokens >= _LEAST_ROWS * row_length or stop - cuts[-1] >= _MOST_DOCUMENTS:
                cuts.append(stop)
                tokens = 0
        if cuts[-1] < len(lengths):
            cuts.append(len(lengths))
        return cls(lengths.astype(np.int32), np.array(cuts))

    @property
    def groups(self) -> list[slice]:
        return [*map(slice, self.group_starts[:-1].tolist(), self.group_starts[1:].tolist())]


def _spans(blocks: Indices) -> list[tuple[int, int]]:
    """The blocks, with the longest ones cut."""
    starts = run_starts(blocks).tolist()
    return [
        (first, min(first + _MOST_DOCUMENTS, stop))
        for start, stop in itertools.pairwise(starts)
        for first in range(start, stop, _MOST_DOCUMENTS)
    ]


@dataclass(frozen=True)
class BestFit:
    """Rows of whole documents.

    The sizes are packed once, by best fit, which gives slots. In each epoch the pieces of one size
    are dealt among the slots of that size by a keyed permutation, so no epoch needs its own plan.
    """

    #: The first row of each group, and then the number of rows.
    row_starts: Indices
    #: The first piece of each group, and then the number of pieces.
    piece_starts: Indices
    #: The document, start and size of each piece. Within a group the sizes rise.
    table: Array
    #: The pieces row by row, before they are dealt, and where each row starts among them.
    slots: Array
    slot_starts: Array

    @classmethod
    def plan(cls, documents: Documents, row_length: int) -> "BestFit":
        counts = [piece_counts(documents.lengths[g], row_length).sum() for g in documents.groups]
        piece_starts = run_starts(counts)
        table = np.empty((3, piece_starts[-1]), np.int32)
        slots, slot_starts = np.empty(piece_starts[-1], np.int32), []
        for number, group in enumerate(documents.groups):
            first, stop = piece_starts[number : number + 2].tolist()
            _cut(documents.lengths[group], group.start, row_length, table[:, first:stop])
            rows = _best_rows(table[2, first:stop], row_length)
            count = int(rows.max(initial=-1)) + 1
            # Best fit opens its rows in order of their longest piece.
            rows = shuffled(rows, count, u64(number))
            slots[first:stop] = np.argsort(rows, kind="stable") + first
            slot_starts.append((run_starts(np.bincount(rows))[:-1] + first).astype(np.int32))
        row_starts = run_starts([len(each) for each in slot_starts])
        ends = np.concatenate([*slot_starts, piece_starts[-1:]], dtype=np.int32)
        return cls(row_starts, piece_starts, table, slots, ends)

    def pieces(self, rows: Indices, key: int) -> Pieces:
        """Those of some rows in the epoch that has this key. They count ``rows`` from 0."""
        plan = self.piece_starts, self.table, self.slots, self.slot_starts
        return Pieces(*_dealt(rows, u64(key), *plan))


def piece_counts(lengths: Array, row_length: int) -> Array:
    return -(-lengths // row_length)


def _cut(lengths: Array, first_document: int, row_length: int, table: Array) -> None:
    counts = piece_counts(lengths, row_length)
    documents = np.repeat(np.arange(len(lengths), dtype=np.int32), counts)
    starts = (np.arange(len(documents)) - run_starts(counts)[documents]) * row_length
    sizes = np.minimum(lengths[documents] - starts, row_length)
    # NumPy sorts 16-bit numbers by counting.
    order = np.argsort(sizes.astype(np.min_scalar_type(row_length)), kind="stable")
    table[0], table[1], table[2] = documents[order] + first_document, starts[order], sizes[order]


@inlined
def _count(tree: Array, room: int, change: int) -> None:
    node = len(tree) // 2 + room
    while node:
        tree[node] += change
        node >>= 1


@inlined
def _least_room(tree: Array, size: int) -> int:
    node = len(tree) // 2 + size
    while not tree[node]:
        node += 1
        while not node & 1:
            node >>= 1
    while node < len(tree) // 2:
        node = 2 * node + (tree[2 * node] == 0)
    return node - len(tree) // 2


@kernel
def _best_rows(sizes: Array, row_length: int) -> Indices:
    """From the longest piece down, each goes to the row with the least room that holds it."""
    leaves = 1
    while leaves <= row_length:
        leaves *= 2
    # The tree counts the rows with each amount of room. An empty row is always on offer.
    tree = np.zeros(2 * leaves, np.int32)
    _count(tree, row_length, 1)
    # The rows with the same room form a stack.
    tops, below = np.empty(row_length, np.int32), np.empty(len(sizes), np.int32)
    rows, opened = np.empty(len(sizes), np.int64), 0
    for piece in range(len(sizes) - 1, -1, -1):
        room = _least_room(tree, sizes[piece])
        if room == row_length:
            row, opened = opened, opened + 1
        else:
            row = tops[room]
            tops[room] = below[row]
            _count(tree, room, -1)
        rows[piece], room = row, room - sizes[piece]
        below[row], tops[room] = tops[room], row
        _count(tree, room, 1)
    return rows


@brief_kernel
def _dealt(
    rows: Indices, key: U64, piece_starts: Indices, table: Array, slots: Array, slot_starts: Array
) -> Indices:
    count = 0
    for row in rows:
        count += slot_starts[row + 1] - slot_starts[row]
    out, at = np.empty((4, count), np.int64), 0
    for number, row in enumerate(rows):
        group = np.searchsorted(piece_starts, slot_starts[row], side="right") - 1
        first = piece_starts[group]
        sizes = table[2, first : piece_starts[group + 1]]
        for slot in slots[slot_starts[row] : slot_starts[row + 1]][::-1]:
            low = first + np.searchsorted(sizes, table[2, slot])
            high = first + np.searchsorted(sizes, table[2, slot], side="right")
            piece = low + permute(slot - low, high - low, subkey(key, low))
            out[0, at], out[1, at] = number, table[0, piece]
            out[2, at], out[3, at] = table[1, piece], table[2, piece]
            at += 1
    return out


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
        return Pieces(*_cut_into_rows(rows, self.row_length, marks, *line))


Packs = BestFit | EndToEnd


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
def _cut_into_rows(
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
