"""The fields of several pipelines side by side."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from feedline.contract.facts import Facts
from feedline.contract.request import PLAIN, Request
from feedline.core.batch import Batch, Column, Indices, promoted, same_values
from feedline.core.checking import field_name
from feedline.core.columns import id_text
from feedline.core.errors import UnknownNameError, UsageError, listing, unknown
from feedline.core.relatives import is_among
from feedline.kernels.ids import id_numbers, places_among
from feedline.kernels.origins import LOT, MARKS, NAME
from feedline.pipelines.nodes.combine.renumbering import numbered_alike
from feedline.pipelines.nodes.select.listed import Listed
from feedline.pipelines.plan.calls import Built, Lineage
from feedline.pipelines.plan.node import Node, NodeTraits, Order, Route
from feedline.pipelines.plan.origins import origins
from feedline.pipelines.plan.scanning import field_names, probed_positions, read_field
from feedline.pipelines.plan.tree import key_of, reordered_by

_COMPARED_ORIGINS, _PROBED_DRAWS = 2**20, 32


@dataclass(frozen=True, eq=False)
class Join(Node):
    """The parts line up, and the first stands for the sample: it has its origin and its blocks."""

    parts: tuple[Node, ...]
    #: The fields that each part gives. The field ``on`` counts as the first part's alone.
    fields: tuple[tuple[str, ...], ...]
    on: str | None

    traits = NodeTraits(Order.KEPT)

    @property
    def size(self) -> int:
        return self.parts[0].size

    @property
    def parents(self) -> tuple[Node, ...]:
        return self.parts

    def with_parents(self, parents: tuple[Node, ...]) -> Self:
        return dataclasses.replace(self, parts=parents)

    def route(self, positions: Indices) -> list[Route]:
        return [Route(part, np.arange(len(positions)), positions) for part in self.parts]

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        of_others = dataclasses.replace(request, origins=False)
        batch: Batch = {}
        for number, (part, fields) in enumerate(zip(self.parts, self.fields, strict=True)):
            asked = of_others if number else request
            if asked.origins or any(name in asked.fields for name in fields):
                more = part.read(positions, asked)
                if number and self.on is not None:
                    more.pop(self.on, None)
                _refuse_shared(batch.keys() & more.keys(), self.on)
                batch |= more
        return batch

    def _holders(self, name: str | None) -> Sequence[Node]:
        """The parts that give a field; all parts if it is none, as for a source's extra column."""
        pairs = zip(self.parts, self.fields, strict=True)
        return [part for part, fields in pairs if name in fields] or self.parts

    def column(self, name: str, positions: Indices | None = None) -> Column:
        for part in self._holders(name):
            try:
                return part.column(name, positions)
            except UnknownNameError:
                continue
        raise unknown("field", name, [each for fields in self.fields for each in fields])

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        return self._holders(name)[0].lengths(name, positions)

    def varies(self, name: str | None) -> bool:
        return any(part.varies(name) for part in self._holders(name))

    @property
    def blocks(self) -> Indices:
        return self.parts[0].blocks


def joined(*parts: Built[Node], on: str | None) -> Built[Node]:
    on = None if on is None else field_name("on", on)
    for each in parts:
        if cause := reordered_by(each.node):
            raise UsageError(
                f"a part of join() follows {cause}, so its rows do not stay in line with the "
                "others. Join first, then do that to the result."
            )
    parts = _numbered_as_first(parts)
    first, *others = (each.node for each in parts)
    if on is None:
        for number, other in enumerate(others, 1):
            _check_rows(first, other, number)
    else:
        ids = _ids(first, 0, on)
        others = [_lined_up(other, n, on, ids) for n, other in enumerate(others, 1)]
    fields: list[tuple[str, ...]] = []
    for part in (first, *others):
        fields.append(tuple(name for name in field_names(part) if name != on or not fields))
        _refuse_shared({name for earlier in fields[:-1] for name in earlier} & set(fields[-1]), on)
    _refuse_same_draws([first, *others], fields)
    facts = Facts.side_by_side([each.facts for each in parts], fields)
    lineage = Lineage.of_joined([p.lineage for p in parts], "" if on is None else f", on={on!r}")
    return Built(Join((first, *others), tuple(fields), on), lineage, facts)


def _numbered_as_first(parts: Sequence[Built[Node]]) -> tuple[Built[Node], ...]:
    """Corrected labels keep the numbers of those that they replace. All new classes do not."""
    first, *others = (part.facts.records.current for part in parts)
    corrected = [
        name
        for name, record in first.items()
        if any(each[name].numbering.keys() & (record.classes or ()) for each in others)
    ]
    return tuple(numbered_alike("join", parts, corrected))


def _refuse_shared(names: set[str], on: str | None) -> None:
    if not names:
        return
    by_key = ""
    if on is None:
        by_key = "If that holds ids, give it as on=, so that rows are matched by it. "
    raise UsageError(
        f"join() found {listing(sorted(names))} in two parts. {by_key}To replace a field, leave "
        "the old one out with fields= or apply('select'). To keep both, use apply('rename')."
    )


def _refuse_same_draws(parts: Sequence[Node], fields: Sequence[Sequence[str]]) -> None:
    """An image and its mask may come from two parts, and must then be moved alike."""
    seen: dict[tuple[int, str], str] = {}
    for part, names in zip(parts, fields, strict=True):
        own = {(k, f): (name, node) for name in names for k, f, node in _draws_behind(part, name)}
        for draw in sorted(own.keys() & seen.keys()):
            name, node = own[draw]
            probed = probed_positions(node)[:_PROBED_DRAWS]
            first, second = (read_field(node, draw[1], at + probed)[0] for at in (0, node.size))
            if not same_values(first, second):
                raise UsageError(
                    f"join() found that {seen[draw]!r} and {name!r} are made from field "
                    f"{draw[1]!r} with the same random numbers, so they would be alike. For "
                    "several views of a sample use views(), which also reads it only once. Or give "
                    "each part's random stages a seed= of their own."
                )
        seen |= {draw: name for draw, (name, _) in own.items()}


def _draws_behind(node: Node, name: str) -> Iterator[tuple[int, str, Node]]:
    """The key of each node that may draw a field's values, and the field's name there."""
    stage, key = node.traits.stage, key_of(node)
    is_drawn = stage.is_random and stage.traits.may_write(name) if stage else node.varies(name)
    if key is not None and is_drawn:
        yield key, name, node
    for parent in node.parents:
        for earlier in stage.traits.earlier_names(name) if stage else [name]:
            yield from _draws_behind(parent, earlier)


def _check_rows(first: Node, other: Node, number: int) -> None:
    if other.size != first.size:
        raise UsageError(
            f"join() goes row by row, but part 0 has {first.size:,} samples and part {number} has "
            f"{other.size:,}. Give the parts the same samples, or name a key field with on=."
        )
    # Parts that were made from the same samples show whether they still have the same order.
    rows = np.arange(min(first.size, _COMPARED_ORIGINS))
    ours, theirs = (
        o[:, NAME] ^ o[:, LOT] & ~MARKS for o in (origins(n, rows) for n in (first, other))
    )
    if not (is_moved := ours != theirs).any():
        return
    # Shards know a copy of a file by its original, so one row that differs is no sign.
    is_moved &= is_among(theirs, ours) & is_among(ours, theirs)
    if is_moved.any():
        raise UsageError(
            f"join() goes row by row, but part {number} was made from the samples of part 0 in "
            f"another order: row {is_moved.argmax():,} is the first that differs. Name a key field "
            "with on=, or make that part again without shuffling."
        )


def _ids(node: Node, number: int, on: str) -> Column:
    try:
        return promoted(node.column(on))
    except UnknownNameError as error:
        raise UsageError(
            f"join() needs on={on!r} in every part, and part {number} has an {error}"
        ) from None


def _lined_up(other: Node, number: int, on: str, ids: Column) -> Node:
    """An id may come several times in the first part, as for the augmented copies of a sample."""
    own_ids = _ids(other, number, on)
    indices, row = places_among(id_numbers(ids, on), id_numbers(own_ids, on))
    if row >= 0:
        twice = _id_at(own_ids, row)
        raise UsageError(
            f"join() found {on} {twice!r} in several rows of part {number}, so it cannot tell "
            "which is meant. Keep one of them."
        )
    is_wanted = np.zeros(other.size + 1, bool)
    is_wanted[indices] = True
    for lacking, having, column, rows in (
        (number, 0, ids, np.flatnonzero(indices < 0)),
        (0, number, own_ids, np.flatnonzero(~is_wanted[:-1])),
    ):
        if missing := {_id_at(column, row) for row in rows.tolist()}:
            raise UsageError(
                f"join() found {len(missing):,} values of {on} in part {having} that part "
                f"{lacking} lacks, such as {min(missing)!r}. Add them there, or keep the common "
                f"ones with where({on!r}, lambda ids: np.isin(ids, common))."
            )
    is_in_line = len(indices) == other.size and (indices[1:] > indices[:-1]).all()
    return other if is_in_line else Listed(other, indices)


def _id_at(ids: Column, row: int) -> str:
    return id_text(ids[row] if isinstance(ids, list) else ids[row].item())
