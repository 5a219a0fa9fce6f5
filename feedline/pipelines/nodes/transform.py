"""Stages that change samples and leave their order alone."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

from feedline.contract.calling import located
from feedline.contract.notes import FieldNotes
from feedline.contract.request import ALL_FIELDS, NO_FIELDS, PLAIN, Request
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.traits import RunTraits
from feedline.core.batch import Batch, Column, Indices, byte_count, join, same_values
from feedline.core.errors import RowError, UnknownNameError, UsageError, in_rows
from feedline.core.runtime.chunks import ChunkSizer
from feedline.core.runtime.locks import cached_property
from feedline.kernels.random import row_keys
from feedline.pipelines.nodes.same_positions import SamePositions
from feedline.pipelines.plan.derived import check_derived_column
from feedline.pipelines.plan.node import Node, every_position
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
    added_meta: dict[str, Any]
    fusion: Fusion | None = None

    @property
    def code(self) -> RunTraits:
        return self.stage.code

    @property
    def meta(self) -> dict[str, Any]:
        return self.parent.meta | self.added_meta

    @property
    def notes(self) -> FieldNotes:
        return self.parent.notes.after(self.stage.traits)

    @cached_property
    def fused_run(self) -> list["Transform"]:
        """The stages that a read of this one does in one pass, ending with itself."""
        run: list[Any] = [self]
        while self.fusion and len(run) < self.fusion.stage_count:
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
        if request.scan and not self._affects(request):
            return self.parent.read(positions, request)
        if self._slices is None:
            return self._read_at_once(positions, request)
        parts: list[Batch] = []
        for span in self._slices.spans(0, len(positions)):
            with in_rows(range(span.start, span.stop)):
                parts.append(self._read_at_once(positions[span], request))
        return {name: join([part[name] for part in parts], name) for name in parts[0]}

    def _affects(self, request: Request) -> bool:
        traits = self.stage.traits
        if traits.only_names_fields or request.fields is ALL_FIELDS:
            return True
        return any(map(traits.may_write, request.fields.names))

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
        return self.apply(self.parent.read(positions, whole), positions, whole)

    def column(self, name: str, positions: Indices | None = None) -> Column:
        traits = self.stage.traits
        earlier, *merged = traits.earlier_names(name)
        if merged:
            return scanned(self, name, positions)
        derivation = self.parent.notes.derivations.get(earlier)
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
        if traits.random is not False:
            return True
        if name is None or traits.reads is None:
            return self.parent.varies(None)
        return any(map(self.parent.varies, {name, *traits.reads, *(traits.writes or ())}))


def is_stage_without_partners(node: Node) -> TypeGuard[Transform]:
    """Whether it is a stage that needs only its own rows of its parent, unlike ``Partnered``.

    Only such a stage can be fused, or be handed a batch that was read for it.
    """
    return type(node) is Transform


def stages_among(nodes: Iterable[Node]) -> list[StageAdapter]:
    return [node.stage for node in nodes if isinstance(node, Transform)]
