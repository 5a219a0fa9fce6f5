"""Several chains of stages on one reading of their parent."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from feedline.contract.codec_adapter import Codecs
from feedline.contract.facts import Facts
from feedline.contract.fields import Records
from feedline.contract.request import ALL_FIELDS, PLAIN, FieldSet, Request
from feedline.contract.stage_adapter import StageAdapter, copy_if_mutable
from feedline.contract.traits import RunTraits
from feedline.core.batch import (
    ORIGIN,
    Batch,
    Column,
    Indices,
    byte_count,
    same_values,
    take,
)
from feedline.core.digest import derive_key
from feedline.core.errors import ChainError, SampleError, UsageError, store_error_behind
from feedline.core.nested import map_leaves
from feedline.core.runtime.chunks import ChunkSizer
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, NodeTraits, Order, SamePositions, walk
from feedline.pipelines.plan.reading import read_at, read_in_slices
from feedline.pipelines.plan.scanning import probed_positions
from feedline.pipelines.plan.tree import code_of, stages_among

Builder = Callable[[Built[Node]], Built[Node]]
_FIRST_SLICE, _PROBED_ROWS = 16, 32
#: Of decoded samples. Every branch is run for each slice, so they must not be very short.
_SLICE_BYTES = 24 * 2**20


@dataclass(frozen=True, eq=False)
class _Stem(SamePositions):
    """Where a branch begins. It gives what ``Views`` has read, if that is who asks."""

    #: Whether a stage above may change what it is given.
    copies: bool = True

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        if request.shared is None:
            return self.parent.read(positions, request)
        held, batch = request.shared
        batch = {name: column for name, column in batch.items() if name in request.fields}
        if positions is not held:
            order = np.argsort(held)
            rows = order[np.searchsorted(held, positions, sorter=order)]
            batch = {name: _some(column, rows) for name, column in batch.items()}
        batch = request.fitted(batch, Codecs())
        return map_leaves(copy_if_mutable, batch) if self.copies else batch


def _some(column: Any, rows: Indices) -> Any:
    """A stage that shrinks asks for a few consecutive rows at a time, which need no copy."""
    if (np.diff(rows) == 1).all():
        return column[rows[0] : rows[-1] + 1]
    return take(column, rows)


class _Branch(NamedTuple):
    name: str
    #: Its stages, from the first on. Their own parents and keys are not used.
    nodes: tuple[Any, ...]
    #: The fields that come under its name.
    written: frozenset[str]
    #: Whether some stage does not say what it writes, so that samples had to show it.
    is_probed: bool

    def named(self, field: str) -> str:
        return f"{self.name}_{field}" if field in self.written else field

    def before(self, fields: FieldSet) -> FieldSet:
        """Its own fields among those of the views."""
        return fields.before({field: self.named(field) for field in self.written})

    def built_on(self, parent: Node, key: int) -> Node:
        is_pure = all(each.stage.traits.pure for each in self.nodes)
        top: Node = _Stem(parent, copies=not is_pure)
        for each in self.nodes:
            top = replace(each, parent=top, key=derive_key(key, self.name, each.key))
        return top

    def needs(self, request: Request) -> Request:
        return functools.reduce(lambda asked, e: e.stage.needs(asked), self.nodes[::-1], request)


@dataclass(frozen=True, eq=False)
class Views(SamePositions):
    branches: tuple[_Branch, ...]
    key: int

    @cached_property
    def _tops(self) -> list[Node]:
        return [branch.built_on(self.parent, self.key) for branch in self.branches]

    @cached_property
    def traits(self) -> NodeTraits:
        stages = tuple(each.stage for branch in self.branches for each in branch.nodes)
        code = RunTraits.together(each.code for each in stages)
        return NodeTraits(
            Order.KEPT, code=code, inner_stages=stages, augments=True, remade=self._remade
        )

    def _remade(self, parent: Node) -> Node:
        """Each part of a split has keys of its own, which would give each other figures."""
        branches = (
            each._replace(nodes=tuple(replace(e, key=n) for n, e in enumerate(each.nodes)))
            for each in self.branches
        )
        return Views(parent, tuple(branches), key=0)

    @cached_property
    def _slices(self) -> ChunkSizer | None:
        is_row_wise = code_of(self).row_wise
        return ChunkSizer(_FIRST_SLICE, most_bytes=_SLICE_BYTES) if is_row_wise else None

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        return read_in_slices(self._slices, self._read_at_once, positions, request)

    def _read_at_once(self, positions: Indices, request: Request) -> Batch:
        asked = [self._asked_of(branch, request) for branch in self.branches]
        needs = [branch.needs(each) for branch, each in zip(self.branches, asked, strict=True)]
        encoded = functools.reduce(operator.and_, (each.encoded for each in needs))
        fields = ALL_FIELDS
        if all(each.fields is not ALL_FIELDS for each in needs):
            fields = FieldSet.of(name for each in needs for name in each.fields.names)
        read = self.parent.read(positions, request.asking(fields, encoded))
        if self._slices:
            self._slices.learn(len(positions), byte_count(read))
        batch = {ORIGIN: read.pop(ORIGIN)} if request.origins else {}
        # Two fields of a batch must not be one array.
        taken = {id(column) for column in read.values()}
        for branch, top, own in zip(self.branches, self._tops, asked, strict=True):
            made = top.read(positions, replace(own, shared=(positions, read)))
            if branch.is_probed and not request.scan:
                _refuse_unseen_writes(branch, made, read)
            for name, column in made.items():
                if name not in branch.written:
                    batch.setdefault(name, column)
                elif (new := branch.named(name)) in read:
                    raise _clash(new)
                else:
                    is_taken = id(column) in taken or isinstance(column, list)
                    batch[new] = map_leaves(copy_if_mutable, column) if is_taken else column
        return request.narrowed(batch)

    @staticmethod
    def _asked_of(branch: _Branch, request: Request) -> Request:
        fields = request.fields if request.fields is ALL_FIELDS else branch.before(request.fields)
        return Request(
            fields, branch.before(request.encoded), False, request.scan, request.run_serial
        )

    def _holder(self, name: str | None) -> tuple[Node, Any]:
        """The node that gives a field, and its name there."""
        for branch, top in zip(self.branches, self._tops, strict=True):
            for field in branch.written:
                if branch.named(field) == name:
                    return top, field
        return self.parent, name

    def column(self, name: str, positions: Indices | None = None) -> Column:
        node, field = self._holder(name)
        return node.column(field, positions)

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        node, field = self._holder(name)
        return node.lengths(field, positions)

    def varies(self, name: str | None) -> bool:
        node, field = self._holder(name)
        return any(each.varies(field) for each in ([node] if name else self._tops))


def _clash(name: str) -> ChainError:
    return ChainError(f"views() would give two fields named {name!r}. Name that view otherwise.")


def _refuse_unseen_writes(branch: _Branch, made: Batch, read: Batch) -> None:
    for name in made.keys() - branch.written:
        if name not in read or not same_values(made[name], read[name]):
            raise ChainError(
                f"the view {branch.name!r} changes field {name!r} in some samples, and not in "
                "those that views() looked at. Say what its function changes, as in "
                f"map(fn, writes={sorted({name, *branch.written})})."
            )


def views(base: Built[Node], branches: Mapping[str, Builder], seed: int | None) -> Built[Node]:
    lineage, key = base.lineage.keyed("views", seed)
    stem = Built[Node](_Stem(base.node), replace(lineage, text="view"), base.facts)
    built = {name: build(stem) for name, build in branches.items()}
    made = [_branch(name, each.node, stem.node) for name, each in built.items()]
    names = [each.named(field) for each in made for field in each.written]
    for name in (name for name in names if names.count(name) > 1):
        raise _clash(name)
    texts = ", ".join(f"{name!r}: {each.lineage.text}" for name, each in built.items())
    call = f"views({{{texts}}}{'' if seed is None else f', seed={lineage.seed}'})"
    facts = _facts(base.facts, made, [each.facts for each in built.values()])
    return Built(Views(base.node, tuple(made), key), lineage.then(call), facts)


def _branch(name: str, top: Node, stem: Node) -> _Branch:
    nodes = [*itertools.takewhile(lambda each: each is not stem, walk(top))][::-1]
    if not all(each.traits.stage and each.traits.order is Order.KEPT for each in nodes):
        raise UsageError(
            f"the view {name!r} must only add stages to the pipeline that it is given, as apply() "
            "and map() do. Put what orders, chooses or mixes samples before or after views()."
        )
    stages = stages_among(nodes)
    is_probed = any(each.traits.writes is None and not each.traits.projects for each in stages)
    written = _declared(stages) | (_changed(top, stem) if is_probed else set())
    return _Branch(name, tuple(nodes), frozenset(written), is_probed)


def _declared(stages: Iterable[StageAdapter]) -> set[str]:
    written: set[str] = set()
    for traits in (each.traits for each in stages):
        renames = traits.renames or {}
        written = written - renames.keys() | {*renames.values(), *(traits.writes or ())}
    return written


def _changed(top: Node, stem: Node) -> set[str]:
    """A bad sample is left for the loader to report, unless all are bad."""
    changed: set[str] = set()
    failures = []
    for position in (probed := probed_positions(top)[:_PROBED_ROWS, None]):
        try:
            before, after = (read_at(node, position) for node in (stem, top))
        except SampleError as error:
            if store_error_behind(error):
                raise
            failures.append(error)
            continue
        changed |= {n for n in after if n not in before or not same_values(after[n], before[n])}
    if len(failures) == len(probed):
        raise failures[0]
    return changed


def _facts(before: Facts, branches: list[_Branch], after: list[Facts]) -> Facts:
    """A later stage could not tell which view a mask or box goes with, so those lose their kind."""
    records = Records(before.records)
    for name in before.records:
        if all(
            name in branch.written or not own.records[name].kind
            for branch, own in zip(branches, after, strict=True)
        ):
            records[name] = replace(records[name], kind=None)
        if all(name in branch.written for branch in branches):
            del records[name]
    for branch, own in zip(branches, after, strict=True):
        for field in sorted(branch.written & own.records.current.keys()):
            unknown = dict.fromkeys(("kind", "role", "is_class_map", "derivation", "made_for"))
            records[branch.named(field)] = replace(own.records[field], **unknown)
    return replace(before, records=records)
