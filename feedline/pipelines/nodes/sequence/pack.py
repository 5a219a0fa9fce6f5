"""Rows of one length, each made of pieces of several documents."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from feedline.contract.facts import Facts
from feedline.contract.fields import Records
from feedline.contract.padding import IGNORED, are_labels, fills_for, padded_as
from feedline.contract.request import NO_FIELDS, PLAIN, FieldSet, Request, Scan
from feedline.contract.traits import Form
from feedline.core.batch import NUMBERS, ORIGIN, Array, Batch, Column, Indices, promoted
from feedline.core.checking import field_name, fill_value, whole_number
from feedline.core.compact import Ragged, as_ragged
from feedline.core.digest import call_text, derive_key, digest
from feedline.core.errors import (
    SampleError,
    UsageError,
    in_rows,
    listing,
    unknown,
    warn,
)
from feedline.core.runtime import buffers
from feedline.kernels.intrinsics import copy_bytes
from feedline.kernels.jit import i64, kernel, u64
from feedline.kernels.origins import MIXED, SCATTERED, Origins, with_marks
from feedline.pipelines.nodes.draw.shuffle import shuffles_in
from feedline.pipelines.ordering.packs import (
    BestFit,
    Documents,
    EndToEnd,
    Packs,
    Pieces,
    piece_counts,
)
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import (
    Node,
    NodeTraits,
    Order,
    Route,
    check_table_fits,
    every_position,
)
from feedline.pipelines.plan.origins import origins
from feedline.pipelines.plan.reading import read_sound
from feedline.pipelines.plan.scanning import (
    field_names,
    probed_positions,
    scanned,
    scanned_lengths,
)
from feedline.pipelines.plan.tree import code_of, first_in_order, name_sample, unshuffled

NUMBERING = ("position_ids", "document_ids")
_STAGE = "pack()"
_LONGEST_ROW = 2**24
_LONGEST_DOCUMENT = 2**31 - 1
_WASTEFUL_READS = 100
_PROBED_DOCUMENTS, _JUDGED_DOCUMENTS = 16, 1024
_TOO_LONG = ("cut", "truncate", "drop")


@dataclass(frozen=True, eq=False)
class Pack(Node):
    parent: Node
    #: The fields, each with what pads it. The first is the one whose lengths were planned.
    fills: Mapping[str, float]
    row_length: int
    documents: Documents
    packs: Packs
    key: int
    #: Whether documents stay whole, and are not joined end to end.
    whole: bool
    #: Whether documents lose all that goes beyond a row.
    truncates: bool = False

    @property
    def size(self) -> int:
        return int(self.packs.row_starts[-1])

    @property
    def parents(self) -> tuple[Node, ...]:
        return (self.parent,)

    def with_parents(self, parents: tuple[Node, ...]) -> Self:
        return dataclasses.replace(self, parent=parents[0])

    def _pieces(self, positions: Indices) -> Pieces:
        """With the parent's positions for documents. The pieces of a row are next to each other."""
        epochs, indices = np.divmod(positions, self.size)
        parts = []
        for epoch in np.unique(epochs).tolist():
            rows = np.flatnonzero(epochs == epoch)
            found = self.packs.pieces(indices[rows], derive_key(self.key, epoch))
            documents = found.documents + epoch * self.parent.size
            parts.append(found._replace(rows=rows[found.rows], documents=documents))
        return Pieces(*map(np.concatenate, zip(*parts, strict=True)))

    def route(self, positions: Indices) -> list[Route]:
        pieces = self._pieces(positions)
        is_first = np.diff(pieces.rows, prepend=-1) != 0
        kinds = (each for each in (is_first, ~is_first) if each.any())
        return [Route(self.parent, pieces.rows[each], pieces.documents[each]) for each in kinds]

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        pieces, shape = self._pieces(positions), (len(positions), self.row_length)
        batch: Batch = {}
        if names := [name for name in self.fills if name in request.fields]:
            wanted, firsts, places = np.unique(
                pieces.documents, return_index=True, return_inverse=True
            )
            with in_rows(pieces.rows[firsts]):
                columns = self._read_documents(wanted, names, request)
            for name, column in columns.items():
                batch[name] = _filled(column[places], pieces, shape, self.fills[name], name)
        if any(name in request.fields for name in NUMBERING):
            batch |= zip(NUMBERING, _numbered(pieces, shape), strict=True)
        if request.origins:
            batch[ORIGIN] = origins(self, positions)
        return request.narrowed(batch)

    def _read_documents(
        self, positions: Indices, names: list[str], request: Request
    ) -> dict[str, Ragged]:
        asked = request.asking(FieldSet.of(names), NO_FIELDS, dict.fromkeys(names, Form.RAGGED))
        batch = self.parent.read(positions, dataclasses.replace(asked, origins=False))
        for name in names:
            if name not in batch:
                raise unknown("field", name, field_names(self.parent, int(positions[0])), _STAGE)
        return {name: self._checked(name, batch[name], positions) for name in names}

    def _checked(self, name: str, column: Any, positions: Indices) -> Ragged:
        rows = as_ragged(column)
        if rows is None or (rows.shapes[:, 1:] != rows.shapes[0, 1:]).any():
            raise UsageError(
                f"pack() needs arrays of numbers in field {name!r}, with one dtype and differing "
                "only in their first side. Tokenise text with map() first, and give parts of "
                "several dtypes one with apply('cast')."
            )
        planned = self.documents.lengths[positions % self.parent.size]
        lengths = (
            rows.shapes[:, 0].clip(max=self.row_length) if self.truncates else rows.shapes[:, 0]
        )
        if (is_wrong := lengths != planned).any():
            row, first = int(is_wrong.argmax()), next(iter(self.fills))
            remedy = f"It must be as long as {first!r}. Fix it, or leave it out with select."
            if name == first:
                remedy = (
                    "Fix the column that gave its lengths, or put the stage that changes them "
                    "at random after pack()."
                )
            reason = f"field {name!r} has the length {rows.shapes[row, 0]:,}, not {planned[row]:,}."
            sample = name_sample(self.parent, int(positions[row]))
            raise SampleError(_STAGE, f"{reason} {remedy}", row, sample)
        return rows

    def column(self, name: str, positions: Indices | None = None) -> Column:
        return scanned(self, name, positions)

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        if name not in (known := (*self.fills, *NUMBERING)):
            raise unknown("field", name, known)
        return np.full(len(every_position(self, positions)), self.row_length)

    @property
    def blocks(self) -> Indices:
        sizes = np.diff(self.packs.row_starts)
        return sizes[sizes > 0]

    def varies(self, name: str | None) -> bool:
        return True

    @property
    def traits(self) -> NodeTraits:
        return NodeTraits(Order.DRAWN, _STAGE, continues=not self.whole, descent=_packed)


def _packed(origins: Origins, positions: Indices) -> Origins:
    return with_marks(origins, MIXED, removed=int(SCATTERED))


def pack(
    base: Built[Node],
    field: Any,
    length: int,
    whole: bool,
    pad: Any,
    lengths: str | None,
    seed: int | None,
    too_long: str | None,
) -> Built[Node]:
    fills = _fills(field, pad, base.facts.records)
    if too_long not in (None, *_TOO_LONG):
        raise unknown("too_long", too_long, _TOO_LONG, _STAGE)
    row_length = whole_number("the length of pack()", length, most=_LONGEST_ROW)
    if not isinstance(whole, bool):
        raise UsageError(f"the whole of pack() must be True or False, not {whole!r}")
    by = None if lengths is None else field_name("the lengths of pack()", lengths)
    lineage, key = base.lineage.keyed("pack", seed)
    fixed = _fixed_order(base.node)
    own_lengths = _lengths(fixed, next(iter(fills)), by)
    beside = _fields_by_token(fixed, own_lengths, next(iter(fills)))
    hiding = [name for name, rows in beside.items() if (rows.values == IGNORED).any()]
    facts = base.facts
    if whole and too_long is None:
        facts = _with_cut_prompts(facts, fixed, own_lengths, row_length, beside)
    further = [name for name in beside if name not in fills]
    fills |= fills_for(further, base.facts.records, pad if isinstance(pad, Mapping) else None)
    fills |= {n: IGNORED for n in further if n in hiding and not fills[n]}
    for name in pad.keys() - fills.keys() if isinstance(pad, Mapping) else ():
        raise unknown("field", name, fills, "the pad of pack()")
    kept_lengths = _kept_lengths(own_lengths, row_length, too_long)
    documents = Documents.grouped(kept_lengths, fixed.blocks, row_length)
    _check_pieces(documents, row_length)
    packs = (BestFit if whole else EndToEnd).plan(documents, row_length)
    node: Node = Pack(
        fixed, fills, row_length, documents, packs, key, whole, too_long == "truncate"
    )
    # A shuffle before pack() could not change the packs, so it shuffles their rows instead.
    if shuffles := shuffles_in(base.node):
        node = dataclasses.replace(shuffles[0], parent=node)

    settings = {"length": row_length, "whole": whole, "seed": lineage.seed}
    call = call_text("pack", field, **settings, pad=pad or 0, too_long=too_long)
    stamp = digest(documents.lengths, documents.group_starts)
    lineage = lineage.then_ordering(call, call_text("pack", **settings), lengths=stamp)
    return Built(node, lineage, facts.forgetting("codec", "derivation", "is_final"))


def _fills(field: Any, pad: Any, records: Records) -> dict[str, float]:
    given = field if isinstance(field, list | tuple) and field else [field]
    names = [field_name("the field of pack()", name) for name in given]
    if taken := [name for name in names if name in (*NUMBERING, "attention_mask")]:
        raise UsageError(
            f"pack() cannot pack {listing(taken)}. Leave that out: it makes position_ids and "
            "document_ids itself, and with an attention_mask documents would see each other."
        )
    numbers = pad.values() if isinstance(pad, Mapping) else [] if pad is None else [pad]
    if not all(isinstance(each, NUMBERS) for each in numbers):
        raise UsageError(
            f"the pad of pack() must be a number, or a dict of numbers for {listing(names)}, not "
            f"{pad!r}"
        )
    return fills_for(names, records, pad)


def _fields_by_token(node: Node, lengths: Indices, first: str) -> dict[str, Ragged]:
    """Some documents' values, in each field that has one for each of their tokens."""
    start = int((lengths > 0).argmax())
    rows, batch = read_sound(node, start + np.flatnonzero(lengths[start:][:_PROBED_DOCUMENTS]))
    found = {}
    for name, column in batch.items():
        values = None if name in NUMBERING else as_ragged(column)
        if values is None:
            continue
        is_by_token = np.array_equal(values.shapes[:, 0], lengths[rows])
        if name == "attention_mask" and is_by_token and not values.values.all():
            raise UsageError(
                "these documents are padded already, as their attention_mask shows, and pack() "
                "would pack the padding. Tokenise without it. If the mask means something else, "
                "rename it."
            )
        if name == "labels" and not is_by_token and first != name:
            raise UsageError(
                f"field 'labels' is not as long as {first!r}, so pack() cannot keep it. Join each "
                "prompt and answer with map(), with -100 on the prompt, or drop that field."
            )
        if is_by_token and name != "attention_mask":
            found[name] = values
    return found


def _with_cut_prompts(
    base: Facts, node: Node, lengths: Indices, row_length: int, beside: dict[str, Ragged]
) -> Facts:
    """Labels that hide a cut prompt are refused. Flags may mean anything, so they are marked."""
    too_long = np.flatnonzero(lengths > row_length)
    labels = [name for name in beside if are_labels(name, base.records)]
    flags = [name for name, rows in beside.items() if np.isin(rows.values, (0, 1)).all()]
    asked, hiding = Request(FieldSet.of([*labels, *flags]), scan=Scan()), set()
    judged = min(len(too_long), _JUDGED_DOCUMENTS) if labels or flags else 0
    for start in range(0, judged, _PROBED_DOCUMENTS):
        batch = read_sound(node, too_long[start : start + _PROBED_DOCUMENTS], asked)[1]
        for name, column in batch.items():
            rows = [np.asarray(each) for each in column]
            if name in labels and any((row == IGNORED).any() for row in rows):
                raise UsageError(
                    f"{len(too_long):,} documents are longer than a row, with up to "
                    f"{lengths.max():,} tokens, and {name!r} hides their prompts. Cutting one "
                    "would part its answer from its prompt. Raise length, or give "
                    "too_long='truncate', 'drop' or 'cut'."
                )
            if name in flags and any(row.any() and not row[0].any() for row in rows):
                hiding.add(name)
    return base.stating({name: {"hides_cut_prompts": True} for name in sorted(hiding)})


def _kept_lengths(lengths: Indices, row_length: int, too_long: str | None) -> Indices:
    if too_long == "truncate":
        return np.minimum(lengths, row_length)
    if too_long == "drop" and not (lengths := lengths * (lengths <= row_length)).any():
        raise UsageError(f"every document is longer than {row_length:,} tokens. Raise length.")
    return lengths


def _fixed_order(node: Node) -> Node:
    if code_of(node).follows_batch:
        raise UsageError("pack() follows pad, and would pack the padding. Leave that stage out.")
    if drawn := first_in_order(node, Order.DRAWN):
        raise UsageError(
            f"pack() follows {drawn.name}, which gives other samples in each epoch, so the number "
            "of rows would change. Pack each part first, and then mix() or shuffle() the rows. To "
            "make parts, use where() or split()."
        )
    return unshuffled(node)


def _lengths(node: Node, field: str, by: str | None) -> Indices:
    lengths = node.lengths(field) if by is None else _stated_lengths(node, by)
    if not 0 < lengths.max() <= _LONGEST_DOCUMENT:
        raise UsageError(
            f"the longest value of field {field!r} has {lengths.max():,} tokens, and pack() takes "
            f"from 1 to {_LONGEST_DOCUMENT:,}."
        )
    if by is None and node.varies(field):
        probed = probed_positions(node)
        if (scanned_lengths(node, field, node.size + probed) != lengths[probed]).any():
            raise UsageError(
                f"a random stage changes the length of field {field!r} from epoch to epoch, so the "
                "number of rows would change. Put it after pack(), or write() its results first."
            )
    return lengths


def _stated_lengths(node: Node, name: str) -> Indices:
    column = promoted(node.column(name))
    if (
        isinstance(column, list)
        or column.ndim > 1
        or column.dtype.kind not in "iu"
        or column.min() < 0
    ):
        raise UsageError(f"the column {name!r} must hold each sample's length, as a whole number")
    return column


def _check_pieces(documents: Documents, row_length: int) -> None:
    pieces = tokens = tokens_read = 0.0
    for group in documents.groups:
        lengths = documents.lengths[group].astype(float)
        counts = piece_counts(lengths, row_length)
        pieces, tokens = pieces + counts.sum(), tokens + lengths.sum()
        tokens_read += (counts * lengths).sum()
    check_table_fits(int(pieces), "Use longer rows, or pack parts of the data and mix() those.")
    if tokens_read > _WASTEFUL_READS * tokens:
        warn(
            f"Each row of pack() reads its documents whole, and these are so long that a shuffled "
            f"epoch will read every token about {tokens_read / tokens:,.0f} times. Store them in "
            "pieces of a few rows each."
        )


def _filled(
    documents: Ragged, pieces: Pieces, shape: tuple[int, int], fill: float, name: str
) -> Array:
    """``documents`` has a row for each piece."""
    dtype, fill = padded_as(documents.values.dtype, fill)
    values, inner = documents.values.astype(dtype, copy=False), documents.shapes[0, 1:].tolist()
    out = buffers.empty((*shape, *inner), dtype)
    blank = np.full(out.shape[1:], fill_value(fill, dtype, name)[0], dtype)
    token_bytes = blank.nbytes // shape[1]
    sources = documents.starts * dtype.itemsize + pieces.starts * token_bytes
    sources += values.ctypes.data
    runs = pieces.rows, sources, pieces.sizes * token_bytes
    _fill(*runs, blank.ctypes.data, blank.nbytes, out.ctypes.data)
    return out


def _numbered(pieces: Pieces, shape: tuple[int, int]) -> tuple[Array, Array]:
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
