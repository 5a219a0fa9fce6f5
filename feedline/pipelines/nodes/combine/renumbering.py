"""Giving a part's samples the numbers that it shares with the other parts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import decoded
from feedline.contract.fields import Field
from feedline.contract.numbering import Aligned, Moves, aligned
from feedline.contract.request import PLAIN, Request
from feedline.core.batch import Array, Batch, Column, Indices, promoted
from feedline.core.errors import ChainError, UsageError
from feedline.core.nested import leaves, map_leaves
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, SamePositions, walk
from feedline.pipelines.plan.scanning import field_names, probed_positions, read_field

_REMEDY = (
    "Give the sources the same names in the same order, as classes= or class_names=, or combine "
    "them before that stage. If its numbers have other names now, give those to with_meta()."
)


@dataclass(frozen=True, eq=False)
class Renumbered(SamePositions):
    field: str
    #: The numbers that change, ascending, and what each becomes.
    old: Indices
    new: Indices
    #: The columns that have an entry for each of the field's values.
    counting: tuple[str, ...]

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        batch = self.parent.read(positions, request)
        for name in batch.keys() & {self.field, *self.counting}:
            batch[name] = self._changed(name, decoded(batch[name], Codecs()))
        return batch

    def column(self, name: str, positions: Indices | None = None) -> Column:
        column = self.parent.column(name, positions)
        return self._changed(name, column) if name in (self.field, *self.counting) else column

    def _changed(self, name: str, column: Any) -> Column:
        changed: Column = map_leaves(self._numbers if name == self.field else self._counts, column)
        return changed

    def _numbers(self, value: Any) -> Any:
        if value is None or not np.size(value):
            return value
        values = np.asarray(value)
        if values.dtype.kind not in "iu" or self.new.max() > np.iinfo(values.dtype).max:
            raise ChainError(
                f"field {self.field!r} is {values.dtype}, which cannot hold the numbers that its "
                f"classes have in the other parts. {_REMEDY}"
            )
        places = np.searchsorted(self.old, values) % len(self.old)
        found = np.where(self.old[places] == values, self.new[places].astype(values.dtype), values)
        return found.item() if isinstance(value, int) else found[()]

    def _counts(self, rows: Array) -> Array:
        width = rows.shape[-1]
        old, new = self.old[self.old < width], self.new[self.old < width]
        found = np.zeros((*rows.shape[:-1], max(width, self.new.max() + 1)), rows.dtype)
        found[..., :width] = rows
        found[..., old] = 0
        found[..., new] = rows[..., old]
        return found


def numbered_alike(
    method: str, parts: Sequence[Built[Node]], only: Collection[str] | None = None
) -> list[Built[Node]]:
    """The parts, with one numbering for each field's classes and one list for each look-up."""
    try:
        found = aligned([part.facts for part in parts], only)
        return [renumbered(part, each) for part, each in zip(parts, found, strict=True)]
    except UsageError as error:
        raise UsageError(f"{method}() cannot give its parts one numbering: {error}") from None


def renumbered(part: Built[Node], shared: Aligned) -> Built[Node]:
    node, records = part.node, part.facts.records
    present = field_names(node) if shared.moves else []
    for field, moves in shared.moves.items():
        record = records[field]
        counting = tuple((record.legend or {}).get("columns", ()))
        if field in present:
            _check_values(part.node, field, record)
        elif not (counting or record.lookup or _speaks_for_another(field, shared.moves)):
            _refuse_if_held_elsewhere(part, field)
        old = np.array(sorted(moves))
        node = Renumbered(node, field, old, np.array([moves[n] for n in old.tolist()]), counting)
    return Built(node, part.lineage, shared.facts)


def _speaks_for_another(field: str, moves: Mapping[str, Moves]) -> bool:
    """``class_to_idx`` also names the classes of a mask, or of a table's only column of them."""
    return any(each == moves[field] for name, each in moves.items() if name != field)


def _check_values(node: Node, field: str, record: Field) -> None:
    """By some samples, that its values still are the numbers that its record names."""
    for each in walk(node) if record.writers else ():
        for name in (own.field for own in record.writers or () if own.stage is each.traits.stage):
            rows = probed_positions(each)
            old, new = (read_field(n, name, rows)[0].get(name) for n in (each.parents[0], each))
            if old is None or new is None or not all(map(_has_numbers_of, old, new)):
                stage = each.traits.stage
                raise UsageError(f"{stage and stage.name} has changed field {name!r}. {_REMEDY}")
    values = promoted(read_field(node, field, probed_positions(node))[0][field])
    if isinstance(values, np.ndarray) and record.numbering:
        has_entry_a_class = values.shape[1:2] == (max(record.numbering.values()) + 1,)
        if values.dtype.kind not in "iu" or (has_entry_a_class and np.isin(values, (0, 1)).all()):
            raise UsageError(f"field {field!r} holds no class numbers. {_REMEDY}")


def _has_numbers_of(old: Any, new: Any) -> bool:
    """A mask may have been cropped or turned."""
    if np.ndim(old) > 1 and np.ndim(new) == np.ndim(old):
        return bool(np.isin(new, old).all())
    return np.array_equal(old, new)


def _refuse_if_held_elsewhere(part: Built[Node], field: str) -> None:
    """The field may have been dropped, and then its names are of no account."""
    node, numbers = part.node, [*part.facts.records[field].numbering.values()]
    batch = node.read(np.unique([0, min(1, node.size - 1), node.size - 1]))
    for name, column in batch.items():
        inner = column[0].keys() if isinstance(column[0], dict) else [None]
        for key in inner if not part.facts.records[name].numbering else ():
            values = [np.asarray(v) for row in column for v in leaves(row[key] if key else row)]
            filled = [each for each in values if each.size]
            if filled and all(v.dtype.kind in "iu" and np.isin(v, numbers).all() for v in filled):
                raise UsageError(
                    f"their class_to_idx differ, and they have no field {field!r} to renumber. If "
                    f"{name!r} holds those classes, rename it, or give the sources the same "
                    "classes=. If not, say with_meta(class_to_idx=None)."
                )
