"""Reading some steps of a pass at once, on whatever thread or process."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.contract.codec_adapter import Codecs
from feedline.contract.request import ALL_FIELDS, PLAIN, Request
from feedline.contract.secrets import is_built_in
from feedline.core.batch import SKIPPED, VALID, Array, Batch, Indices, byte_count, cut
from feedline.core.errors import SampleError, store_error_behind
from feedline.core.runtime.locks import cached_property
from feedline.kernels.random import row_keys
from feedline.pipelines.loader.collating import Collation
from feedline.pipelines.loader.skipping import substitute
from feedline.pipelines.loader.steps import Rows
from feedline.pipelines.nodes.transform import Transform
from feedline.pipelines.plan.node import Flat, Node
from feedline.pipelines.plan.reading import let_go_of, read_at
from feedline.pipelines.plan.tree import code_of, running

_SUBSTITUTE_TRIES = 100


@dataclass
class Read:
    #: Each holds one step or several.
    batches: list[Batch] = field(default_factory=list)
    #: Raised once the batches before it have been delivered.
    error: BaseException | None = None
    #: What a step cost; 0 when that is not known.
    seconds: float = 0
    nbytes: float = 0
    #: The processor time of the whole read.
    busy_seconds: float = 0
    #: What was asked for.
    rows: Rows | None = None


@dataclass(frozen=True)
class StepReader:
    node: Node
    skips_errors: bool
    collation: Collation | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return StepReader, (Flat(self.node), self.skips_errors, self.collation)

    @property
    def users_code(self) -> list[Any]:
        objects = (*code_of(self.node).objects, self.collation and self.collation.function)
        return [each for each in objects if each is not None and not is_built_in(each)]

    def collated(self, read: Read, rows: Rows) -> Read:
        """With a batch for each step, if there is a ``collate_fn``."""
        if self.collation is None:
            return read
        began, given, read.batches = time.perf_counter(), read.batches, []
        firsts = (int(rows.positions[span.start]) for span in rows.spans)
        try:
            for batch in given:
                skipped, size = batch.pop(SKIPPED, ()), rows.batch_size or len(batch[VALID])
                for start in range(0, len(batch[VALID]), size):
                    made = self.collation(cut(batch, slice(start, start + size)), next(firsts))
                    read.batches.append(made | {SKIPPED: skipped})
        except SampleError as error:
            read.error = error
        if read.seconds and read.batches:
            read.seconds += (time.perf_counter() - began) / len(read.batches)
        return read

    @cached_property
    def _is_row_wise(self) -> bool:
        return code_of(self.node).row_wise

    def read(self, rows: Rows, request: Request = PLAIN) -> Read:
        began, count = time.perf_counter(), len(rows.sizes)
        try:
            if count == 1 or (self._is_row_wise and rows.batch_size):
                batches = [read_at(self.node, rows.positions, request) | {VALID: rows.valid}]
            else:
                parts = read_steps(self.node, rows.positions, spans := rows.spans, request)
                batches = [b | {VALID: rows.valid[s]} for b, s in zip(parts, spans, strict=True)]
        except Exception as error:
            return self._read_singly(rows, request, error)
        read = Read(batches)
        # A short last step would make the next pass begin with reads that are far too long.
        if rows.batch_size in (None, rows.sizes[-1]):
            read.seconds = (time.perf_counter() - began) / count
            read.nbytes = byte_count(batches[0]) * len(batches) / count
        return read

    def _read_singly(self, rows: Rows, request: Request, error: Exception) -> Read:
        """A failure must come at its own step, however many were read together."""
        if len(rows.sizes) == 1 and not self.skips_errors:
            return Read(error=error)
        let_go_of(error)
        read, is_whole = Read(), rows.batch_size is None
        try:
            for span in rows.spans:
                step = self._read_step(rows.positions[span], rows.valid[span], is_whole, request)
                read.batches.append(step)
        except Exception as own_error:
            read.error = own_error
        return read

    def _read_step(self, wanted: Indices, valid: Array, is_whole: bool, request: Request) -> Batch:
        positions, valid, tries = wanted.copy(), valid.copy(), np.zeros(len(wanted), int)
        skipped: list[str] = []
        is_bad = np.zeros(len(wanted), bool)
        while True:
            try:
                batch = {**read_at(self.node, positions, request), VALID: valid}
                return batch | {SKIPPED: skipped} if skipped else batch
            except SampleError as error:
                row = error.row
                may_skip = self.skips_errors and not store_error_behind(error)
                if not may_skip or row is None or tries[row] == _SUBSTITUTE_TRIES:
                    raise
                if valid[row]:
                    skipped.append(str(error))
                let_go_of(error)
            valid[row] = False
            tries[row] += 1
            is_bad |= wanted == positions[row]
            # Only a sample of the same batch is sure to keep to its budget, or to have its value.
            if is_whole and len(fellows := wanted[~is_bad]):
                positions[row] = fellows[row % len(fellows)]
            else:
                positions[row] = substitute(self.node, int(wanted[row]), int(tries[row]))


def may_read_ahead(node: Node) -> bool:
    """Whether every node's code may run before the step that needs its result.

    Code that is neither row-wise nor thread-safe may not. It is often a model, which training
    changes between steps.
    """
    codes = (each.traits.code for each in running(node))
    return all(code.row_wise or code.thread_safe for code in codes)


def read_steps(node: Node, positions: Indices, spans: list[slice], request: Request) -> list[Batch]:
    """A batch for each span of rows, as separate reads would give them.

    Stages that are not row-wise run once for each step. All that comes before them is read at once.

    The row of an error is not to be relied on.
    """
    if len(spans) > 1 and code_of(node).row_wise:
        batch = node.read(positions, request)
        return [cut(batch, span) for span in spans]
    if len(spans) > 1 and isinstance(node, Transform) and not node.stage.traits.partners:
        return _through_stage(node, positions, spans, request)
    if node.traits.forwards:
        (route,) = node.route(positions)
        return read_steps(route.parent, route.positions, spans, request)
    return [node.read(positions[span], request) for span in spans]


def _through_stage(
    node: Transform, positions: Indices, spans: list[slice], request: Request
) -> list[Batch]:
    (parent, needed), step_rows = node.input_for(request), [s.stop - s.start for s in spans]
    wants_all = request.fields is ALL_FIELDS and not request.forms
    takes_steps = node.stage.traits.for_steps and not node.fusion
    if takes_steps and wants_all and code_of(parent).row_wise:
        batch = parent.read(positions, needed)
        if written := node.stage.for_steps(batch, row_keys(node.key, positions), step_rows):
            others = {name: column for name, column in batch.items() if name not in written[0]}
            others, order = request.fitted(others, Codecs()), dict.fromkeys(batch)
            return [order | cut(others, s) | new for s, new in zip(spans, written, strict=True)]
        parts = [cut(batch, span) for span in spans]
    else:
        parts = read_steps(parent, positions, spans, needed)
    return [node.finish(b, positions[s], request) for b, s in zip(parts, spans, strict=True)]
