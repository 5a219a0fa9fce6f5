"""Stages that change samples and leave their order alone."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from feedline.contract.calling import located, reading_rows
from feedline.contract.encoded import decoded
from feedline.contract.protocols import Stage
from feedline.contract.request import PLAIN, Request
from feedline.contract.stage_adapter import StageCall
from feedline.contract.traits import CodeTraits, FusedPass
from feedline.core.batch import ORIGIN, Batch, Column, Indices, byte_count, join
from feedline.core.chunks import ChunkSizer
from feedline.core.columns import scan
from feedline.core.errors import RowError, UnknownNameError, UsageError
from feedline.core.locks import cached_property
from feedline.kernels.random import row_keys
from feedline.pipelines.nodes.node import Node, every_position
from feedline.pipelines.nodes.same_positions import SamePositions
from feedline.pipelines.nodes.tree import (
    code_of,
    name_sample,
)

_FIRST_SLICE = 16
_SLICE_BYTES = 6 * 2**20


@dataclass(frozen=True, eq=False)
class Transform(SamePositions):
    stage: Stage
    name: str
    key: int
    added_meta: dict[str, Any]

    @cached_property
    def call(self) -> StageCall:
        return StageCall(self.stage, self.name, self.key)

    @property
    def code(self) -> CodeTraits:
        return self.call.code

    @property
    def meta(self) -> dict[str, Any]:
        return self.parent.meta | self.added_meta

    @cached_property
    def _fusion(self) -> tuple[list["Transform"], FusedPass] | None:
        """The longest run of stages up to this one that can be done in one pass, and that pass."""
        run, best = [self], None
        while isinstance(run[0].parent, Transform):
            run = [run[0].parent, *run]
            one_pass = self.call.hints.fused_with([each.stage for each in run[:-1]])
            if one_pass is None:
                break
            best = run, one_pass
        return best

    @property
    def fused_run(self) -> list[Node]:
        return [*self._fusion[0]] if self._fusion else [self]

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        if self.call.hints.shrinks and code_of(self).row_wise:
            return self._read_in_slices(positions, request)
        if self._fusion is None or request.for_storage:
            return self._after(self.parent.read(positions, request), positions, request)
        run, one_pass = self._fusion
        batch = run[0].parent.read(positions, request)
        # If the pass refuses the batch, the separate stages say which of them does, and where.
        with contextlib.suppress(UsageError, RowError):
            return one_pass(batch, [row_keys(each.key, positions) for each in run])
        for each in run:
            batch = each._after(batch, positions, request)
        return batch

    @cached_property
    def _slices(self) -> ChunkSizer:
        return ChunkSizer(_FIRST_SLICE, most_bytes=_SLICE_BYTES, least_rows=2)

    def _read_in_slices(self, positions: Indices, request: Request) -> Batch:
        """Large inputs are shrunk while they are still in the processor's cache."""
        parts: list[Batch] = []
        for span in self._slices.spans(0, len(positions)):
            rows = positions[span]
            with reading_rows(range(span.start, span.stop)):
                batch = self.parent.read(rows, request)
                self._slices.learn(len(rows), byte_count(batch))
                parts.append(self._after(batch, rows, request))
        return {name: join([part[name] for part in parts], name) for name in parts[0]}

    def _after(self, batch: Batch, positions: Indices, request: Request) -> Batch:
        try:
            return self._transform(batch, positions, request)
        except Exception as error:

            def retry(rows: Indices) -> Batch:
                return self._transform(self.parent.read(rows, request), rows, request)

            failure = located(
                error, self.name, positions, functools.partial(name_sample, self), retry
            )
            raise failure from failure.__cause__

    def _transform(self, batch: Batch, positions: Indices, request: Request) -> Batch:
        if not request.for_storage:
            return self.call(batch, positions, request)
        if self.call.hints.renames is not None:
            origins = batch.pop(ORIGIN)
            return {**self.call(batch, positions, request), ORIGIN: origins}
        result = self.call(decoded(batch), positions, request)
        untouched = {name: batch[name] for name in result if not self.call.may_write(name)}
        return {**result, **untouched, ORIGIN: batch[ORIGIN]}

    def column(self, name: str, positions: Indices | None = None) -> Column:
        if self.call.may_write(name):
            first = every_position(self, positions)[:1]
            fields = self.read(first)
            # What is a field neither before nor after can only be a source's extra column.
            if name in fields or name in self.parent.read(first) or not self._offered(name, first):
                return scan(self.read, name, every_position(self, positions))
        return self.parent.column(self.call.earlier_name(name), positions)

    def _offered(self, name: str, positions: Indices) -> bool:
        try:
            self.parent.column(name, positions)
        except UnknownNameError:
            return False
        return True

    def varies(self, name: str | None) -> bool:
        if not self.call.may_write(name):
            return self.parent.varies(name and self.call.earlier_name(name))
        return self.call.random is not False or self.parent.varies(None)

    @property
    def preferred_codecs(self) -> dict[str, str]:
        codecs, renames = self.parent.preferred_codecs, self.call.hints.renames or {}
        kept = {name: codec for name, codec in codecs.items() if not self.call.may_write(name)}
        return {renames.get(name, name): codec for name, codec in kept.items()}
