"""Stages in the tree: alone, with partners, or fused with those before them into one pass."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.contract.calling import located
from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import decoded
from feedline.contract.fields import Derivation, boxes_beside
from feedline.contract.request import ALL_FIELDS, NO_FIELDS, PLAIN, Request
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.traits import StageTraits
from feedline.contract.values.global_seeds import AgainError, until_settled
from feedline.core.batch import (
    ORIGIN,
    Batch,
    Column,
    Indices,
    byte_count,
    cut,
    same_values,
    take,
)
from feedline.core.digest import derive_key
from feedline.core.errors import ChainError, RowError, UnknownNameError, UsageError, in_rows
from feedline.core.nested import Path, entries, shown
from feedline.core.runtime import buffers
from feedline.core.runtime.chunks import ChunkSizer
from feedline.core.runtime.locks import cached_property
from feedline.kernels.origins import MIXED, Origins, with_marks
from feedline.kernels.random import row_keys
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.derived import check_derived_column
from feedline.pipelines.plan.node import (
    Node,
    NodeTraits,
    Order,
    Route,
    SamePositions,
    every_position,
)
from feedline.pipelines.plan.reading import read_in_slices
from feedline.pipelines.plan.scanning import read_field, scanned, scanned_lengths
from feedline.pipelines.plan.tree import code_of, name_sample

_FIRST_SLICE = 16
_SLICE_BYTES = 6 * 2**20


class Fusion(NamedTuple):
    """One pass that does the work of a stage and of those just before it."""

    stage_count: int
    one_pass: StageAdapter


@dataclass(frozen=True, eq=False)
class Transform(SamePositions):
    stage: StageAdapter
    key: int
    #: The columns that a source has worked out from a field, by their names before this stage.
    derivations: Mapping[str, Derivation]
    fusion: Fusion | None = None

    @cached_property
    def traits(self) -> NodeTraits:
        stage, fused = self.stage, self.fusion.stage_count if self.fusion else 1
        return NodeTraits(Order.KEPT, code=stage.code, stage=stage, fused=fused, augments=True)

    @cached_property
    def fused_run(self) -> list["Transform"]:
        """The stages that a read of this one does in one pass, ending with itself."""
        run: list[Any] = [self]
        while len(run) < self.traits.fused:
            run.insert(0, run[0].parent)
        return run

    @cached_property
    def _slices(self) -> ChunkSizer | None:
        """Large inputs are shrunk while they are still in the processor's cache."""
        if self._worker.traits.shrinks and code_of(self).row_wise:
            return ChunkSizer(_FIRST_SLICE, most_bytes=_SLICE_BYTES, least_rows=2)
        return None

    @property
    def _worker(self) -> StageAdapter:
        return self.fusion.one_pass if self.fusion else self.stage

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        if request.scan and not self.stage.affects(request.fields):
            return self.parent.read(positions, request)
        return read_in_slices(self._slices, self._read_at_once, positions, request)

    def _read_at_once(self, positions: Indices, request: Request) -> Batch:
        parent, needed = self.input_for(request)
        return self.finish(parent.read(positions, needed), positions, request)

    def input_for(self, request: Request) -> tuple[Node, Request]:
        """What to read for ``finish``."""
        return self.fused_run[0].parent, self._worker.needs(request)

    def finish(self, batch: Batch, positions: Indices, request: Request) -> Batch:
        if self._slices:
            self._slices.learn(len(positions), byte_count(batch))
        try:
            if self.fusion is None:
                return self.apply(batch, positions, request)
            keys = [row_keys(each.key, positions) for each in self.fused_run]
            with contextlib.suppress(UsageError, RowError):
                return self.fusion.one_pass(batch, keys, len(positions), request)
        except AgainError:
            return self._read_at_once(positions, request)
        except Exception as error:
            if self.stage.traits.takes_encoded and isinstance(error, RowError):
                # A bad file is its source's failure, whoever came to decode it.
                with in_rows([error.row]):
                    self.parent.read(positions[[error.row]], request.asking(ALL_FIELDS, NO_FIELDS))
            name = functools.partial(name_sample, self)
            retry = functools.partial(self._retry, request)
            is_narrowed = self.stage.needs(request).fields is not ALL_FIELDS
            failure = located(error, self.stage.name, positions, name, retry, is_narrowed)
            raise failure from failure.__cause__
        # The pass has refused the batch. The separate stages say which of them does, and where.
        return dataclasses.replace(self, fusion=None).read(positions, request)

    def apply(self, batch: Batch, positions: Indices, request: Request = PLAIN) -> Batch:
        """This stage alone, on what its parent gave."""
        return self.stage(batch, row_keys(self.key, positions), len(positions), request)

    def _retry(self, request: Request, positions: Indices) -> Batch:
        """With every field, so that an error can say which there are."""
        whole = Request(run_serial=request.run_serial)
        return until_settled(
            lambda: self.apply(self.parent.read(positions, whole), positions, whole)
        )

    def column(self, name: str, positions: Indices | None = None) -> Column:
        traits = self.stage.traits
        earlier, *merged = traits.earlier_names(name)
        if merged:
            return scanned(self, name, positions)
        derivation = self.derivations.get(earlier)
        if traits.may_write(name) and self._decides(name, positions):
            column = scanned(self, name, positions)
            if not (derivation and same_values(column, self.parent.column(name, positions))):
                return column
        else:
            column = self.parent.column(earlier, positions)
        if derivation and traits.may_replace(derivation.field):
            rows = every_position(self, positions)
            check_derived_column(name, derivation, self.stage, self.parent, self, rows)
        return column

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        earlier, *merged = self.stage.traits.earlier_names(name)
        if merged or self.stage.traits.may_write(name):
            return scanned_lengths(self, name, positions)
        return self.parent.lengths(earlier, positions)

    def _decides(self, name: str, positions: Indices | None) -> bool:
        """False for what is a field neither before nor after, but a source's extra column."""
        first = every_position(self, positions)[:1]
        if any(name in read_field(node, name, first)[0] for node in (self, self.parent)):
            return True
        try:
            self.parent.column(name, first)
        except UnknownNameError:
            return True
        return False

    def varies(self, name: str | None) -> bool:
        traits = self.stage.traits
        if not traits.may_write(name):
            return any(map(self.parent.varies, traits.earlier_names(name) if name else [None]))
        if self.stage.is_random:
            return True
        if name is None or traits.reads is None:
            return self.parent.varies(None)
        return any(map(self.parent.varies, {name, *traits.reads, *(traits.writes or ())}))


@dataclass(frozen=True, eq=False)
class Partnered(Transform):
    """Partners are other positions of the same epoch of its parent."""

    #: For each field with an entry for each box, those boxes.
    per_box: tuple[tuple[Path, Path], ...] = ()

    @cached_property
    def traits(self) -> NodeTraits:
        stage = self.stage
        return NodeTraits(
            Order.DRAWN, stage.name, code=stage.code, stage=stage, augments=True, descent=_mixed
        )

    @cached_property
    def _is_shuffled(self) -> bool:
        return not self.parent.is_fixed

    def partner_positions(self, positions: Indices) -> Indices:
        """Partners × rows."""
        count, size = self.stage.traits.partners, self.size
        indices, numbers = positions % size, np.arange(1, count + 1)[:, None]
        if not self._is_shuffled:
            # Neighbours would be alike, and the same in every epoch.
            keys = row_keys(derive_key(self.key, "partners"), positions)
            distances = (keys % np.uint64(max((size - 1) // count, 1))).astype(np.int64) + 1
            return positions - indices + (indices + numbers * distances) % size
        # A rank has every so-many-th position, so a group that far apart is in one rank's batch.
        distance = min(self.stage.traits.partner_distance, max(size // (count + 1), 1))
        group = distance * (count + 1)
        firsts = indices - indices % group
        in_group = firsts + (indices + numbers * distance) % group
        found = np.where(firsts + group <= size, in_group, (indices - numbers * distance) % size)
        return positions - indices + found

    def route(self, positions: Indices) -> list[Route]:
        rows = np.arange(len(positions))
        every = positions, *self.partner_positions(positions)
        return [Route(self.parent, rows, each) for each in every]

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        if request.scan and not self.stage.affects(request.fields):
            return self.parent.read(positions, request)
        own, partners = self._inputs(positions, request)
        if request.origins:
            own[ORIGIN] = _mixed(np.asarray(own[ORIGIN]), positions)
        try:
            return self._applied(own, partners, positions, request)
        except AgainError:
            return self.read(positions, request)
        except Exception as error:
            name = functools.partial(name_sample, self)
            failure = located(
                error, self.stage.name, positions, name, functools.partial(self._retry, request)
            )
            raise failure from failure.__cause__

    def _inputs(self, positions: Indices, request: Request) -> tuple[Batch, list[Batch]]:
        """Each sample is read once, however many rows need it."""
        count, wanted = len(positions), self.partner_positions(positions)
        every = np.append(positions, wanted)
        _, firsts, alike = np.unique(every, return_index=True, return_inverse=True)
        read = np.append(np.arange(count), np.sort(firsts[firsts >= count]))
        with in_rows(read % count):
            batch = self.parent.read(every[read], self.stage.needs(request))
        places = np.searchsorted(read, firsts[alike[count:]]).reshape(wanted.shape)
        given = [name for name in batch if name != ORIGIN and self.stage.traits.is_given(name)]
        partners = [
            {name: _take_into_buffer(batch[name], rows) for name in given} for rows in places
        ]
        return batch if len(read) == count else cut(batch, slice(count)), partners

    def _applied(
        self, own: Batch, partners: list[Batch], positions: Indices, request: Request
    ) -> Batch:
        batch = self.stage(own, row_keys(self.key, positions), len(positions), request, partners)
        for path, boxes in (pair for pair in self.per_box if {p[0] for p in pair} <= batch.keys()):
            if _lengths(batch, path) != _lengths(batch, boxes):
                raise ChainError(
                    f"it gives field {shown(path)!r} another length than {shown(boxes)!r}. Join "
                    "the partners' entries of every per_box field, as it does their boxes."
                )
        return batch

    def _retry(self, request: Request, positions: Indices) -> Batch:
        whole = Request(run_serial=request.run_serial)
        return until_settled(
            lambda: self._applied(*self._inputs(positions, whole), positions, whole)
        )

    def parent_stops(self, stop: int) -> list[int]:
        return Node.parent_stops(self, stop)

    def varies(self, name: str | None) -> bool:
        return self.stage.traits.may_write(name) or super().varies(name)


def _lengths(batch: Batch, path: Path) -> list[int]:
    values = (
        dict(entries({path[0]: value})).get(path) for value in decoded(batch[path[0]], Codecs())
    )
    return [operator.length_hint(each) for each in values]


def _mixed(origins: Origins, positions: Indices) -> Origins:
    return with_marks(origins, MIXED)


def _take_into_buffer(column: Column, rows: Indices) -> Column:
    """As ``take``, but into recycled memory: touching fresh pages costs more than the copy."""
    if not isinstance(column, np.ndarray):
        return take(column, rows)
    out = buffers.empty((len(rows), *column.shape[1:]), column.dtype)
    # With the default mode, NumPy would copy through a temporary array.
    return column.take(rows, axis=0, out=out, mode="clip")


def transformed(base: Built[Node], stage: StageAdapter, key: int) -> Transform:
    derivations = base.facts.records.derivations()
    if stage.traits.partners:
        kinds = base.facts.records.kinds()
        pairs = ((path, boxes_beside(kinds, path)) for path in kinds if kinds[path] == "per_box")
        per_box = tuple((path, boxes) for path, boxes in pairs if boxes)
        return Partnered(base.node, stage, key, derivations, per_box=per_box)
    return Transform(base.node, stage, key, derivations, _fusion(base.node, stage))


def _fusion(parent: Node, stage: StageAdapter) -> Fusion | None:
    """The longest run of stages up to a new one that it can do in one pass."""
    run, longest, fuse = [stage], None, stage.traits.fuse
    while fuse and (earlier := parent.traits.stage) and not earlier.traits.partners:
        run.insert(0, earlier)
        parts = [each.traits.part for each in run[:-1]]
        if parts[0] is None or (one_pass := fuse(parts)) is None:
            break
        name = " + ".join(each.name for each in run)
        longest = Fusion(len(run), StageAdapter(one_pass, name, _traits_of(run), [*run]))
        parent = parent.parents[0]
    return longest


def unfused(node: Node) -> Node:
    """The same pipeline, with each stage run by itself."""
    if node.traits.holds or not node.parents:
        return node
    copy: Any = node.with_parents(tuple(map(unfused, node.parents)))
    return dataclasses.replace(copy, fusion=None) if node.traits.fused > 1 else copy


def _traits_of(run: list[StageAdapter]) -> StageTraits:
    """A pass promises what all its stages do."""
    traits = [stage.traits for stage in run]
    return StageTraits(
        thread_safe=all(stage.code.thread_safe for stage in run),
        row_wise=all(stage.code.row_wise for stage in run),
        returns_copies=all(each.returns_copies for each in traits),
        pure=all(each.pure for each in traits),
        shrinks=any(each.shrinks for each in traits),
        writes=_union([each.writes for each in traits]),
        reads=_union([each.reads for each in traits]),
        takes_encoded=traits[0].takes_encoded,
        takes_ragged=traits[0].takes_ragged,
        inspect=traits[0].inspect,
    )


def _union(lists: list[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    if None in lists:
        return None
    return tuple(dict.fromkeys(name for names in lists for name in names or ()))
