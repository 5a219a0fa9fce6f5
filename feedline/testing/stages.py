"""The checks of a stage."""

import copy
import functools
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.contract.arguments import bind
from feedline.contract.registry import registry
from feedline.contract.stage_adapter import StageAdapter, adapted
from feedline.core.batch import Batch, Indices, Sample, collate, promoted_batch, samples_of
from feedline.core.errors import SampleError
from feedline.kernels.random import row_keys
from feedline.pipelines import entry
from feedline.pipelines.nodes.transform import transformed, unfused
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.reading import fair_sample, read_at
from feedline.testing import findings
from feedline.testing.findings import Outcome, Skipped, difference

_ROWS = 24
_BY_KEY = "draw from each row's own key alone, as fl.per_sample does with its rng"


def check_stage(stage: Any, data: Pipeline | Batch | None = None, /, **arguments: Any) -> None:
    """Check that each row of a stage's result follows from that row and its key alone.

    It looks for draws from the global generators, dependence on order or batch size, fields or
    dtypes that change, changes to its input, randomness in a stage that declares none, and failure
    on threads or after pickling. A fused pass is tried with the stages that ``data`` ends in,
    or else with the stage itself. It uses 24 samples, so it can miss a rare fault.

    Args:
        stage: A registered stage's name, or a stage's factory.
        data: A pipeline, or a dict of columns, to try it on. By default the samples have a uint8
            ``image`` of 3×32×32, a ``mask`` and a ``label``.
        **arguments: The arguments of the factory.

    Raises:
        AssertionError: If any check fails. It lists each fault and how to fix it.
        UsageError: If the name is unknown, or an argument is invalid.

    Example:
        >>> from feedline.testing import check_stage
        >>> def shift(by: int = 1):
        ...     return fl.per_sample(lambda sample: {**sample, "x": sample["x"] + by})
        >>> check_stage(shift, {"x": np.arange(4)}, by=2)
    """
    name = findings.name_of(stage)
    factory = registry().find("stage", stage).factory if isinstance(stage, str) else stage
    made = factory(**bind(f"stage {name!r}", factory, arguments).values)
    if not isinstance(data, Pipeline):
        data = entry.source("arrays", data=data or _default_batch())
    batches = functools.partial(fair_sample, data._node)
    trial = _Trial(adapted(made, f"stage {name!r}", data._built.facts, batches)[0], data._built)
    checks: findings.Checks = {
        "calling": (trial.calling, "return a dict of columns with a row for each key"),
        "schema": (
            lambda: findings.schema_change(trial.alone),
            "return the same fields and dtypes for every row",
        ),
        "global randomness": (lambda: findings.uses_globals(trial.together), _BY_KEY),
        "order": (trial.order, f"keep no state between calls; {_BY_KEY}"),
        "batch size": (trial.batch_size, f"use nothing of a row's neighbours; {_BY_KEY}"),
        "randomness": (trial.randomness, "set random = True"),
        "mutation": (trial.mutation, "return new arrays, and leave the given ones as they are"),
        "fusion": (trial.fusion, "make the pass give just what the separate stages give"),
        "steps": (trial.steps, "give just what the stage writes when it is called on each step"),
        "threads": (trial.threads, "share no buffers between calls, or do not set thread_safe"),
        "pickling": (trial.pickling, "hold no open files, locks or connections"),
    }
    findings.conclude(f"Stage {name}", findings.run(checks))


def _default_batch() -> Batch:
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (_ROWS, 3, 32, 32), np.uint8)
    mask = rng.integers(0, 5, (_ROWS, 32, 32), np.uint8)
    return {"image": image, "mask": mask, "label": rng.integers(0, 3, _ROWS)}


class _Trial:
    def __init__(self, stage: StageAdapter, data: Built[Node]) -> None:
        self._stage, self._data = stage, data
        self._rows = np.arange(_ROWS)
        self._inputs = list(samples_of(promoted_batch(read_at(data.node, self._rows))))
        self.alone: list[Sample] = []

    def _batch(self, rows: Indices) -> Batch:
        return collate(copy.deepcopy([self._inputs[row] for row in rows]))

    def _run(
        self, rows: Indices, stage: StageAdapter | None = None, shift: int = 0
    ) -> list[Sample]:
        return list(samples_of(self._call(stage or self._stage, self._batch(rows), rows, shift)))

    def _call(self, stage: StageAdapter, batch: Batch, rows: Indices, shift: int = 0) -> Batch:
        partners = [self._batch((rows + 1 + n) % _ROWS) for n in range(stage.traits.partners)]
        return stage(batch, row_keys(1, rows + shift), len(rows), partners=partners)

    def _one(self, row: Any, stage: StageAdapter | None = None) -> Sample:
        return self._run(np.array([row]), stage)[0]

    def together(self) -> list[Sample]:
        return self._run(self._rows)

    def calling(self) -> None:
        self.alone = [self._one(row) for row in self._rows]
        self.together()

    def order(self) -> str | None:
        backwards = [self._one(row) for row in self._rows[::-1]]
        return difference(self.alone, backwards[::-1], "when rows come again, in reverse")

    def batch_size(self) -> Outcome:
        if self._stage.code.follows_batch:
            return Skipped("It is meant to follow the batch.")
        return difference(self.alone, self.together(), "when rows come together")

    def randomness(self) -> Outcome:
        if self._stage.traits.random is not False:
            return Skipped("It does not set random = False.")
        return difference(self.together(), self._run(self._rows, shift=1000), "with other keys")

    def mutation(self) -> str | None:
        batch = self._batch(self._rows)
        self._call(self._stage, batch, self._rows)
        before = list(samples_of(self._batch(self._rows)))
        return difference(before, list(samples_of(batch)), "in its input afterwards")

    def fusion(self) -> Outcome:
        """With the stages that the data ends in, and with itself."""
        node = self._data.node
        for key in (1, 2):
            node = transformed(replace(self._data, node=node), self._stage, key)
            if node.traits.fused == 1:
                continue
            try:
                apart = list(samples_of(read_at(unfused(node), self._rows)))
            except SampleError:
                break  # It does not take its own output.
            together = list(samples_of(read_at(node, self._rows)))
            return difference(apart, together, "when it runs in one pass with earlier stages")
        return Skipped("It fuses neither with the data's stages nor with itself.")

    def steps(self) -> Outcome:
        rows, step_rows = self._rows, 3
        written = self._stage.for_steps(self._batch(rows), row_keys(1, rows), step_rows)
        if written is None:
            return Skipped("It does not work on several steps at once.")
        steps = np.split(rows, rows[step_rows::step_rows])
        apart = [sample for step in steps for sample in self._run(step)]
        merged = (self._batch(step) | new for step, new in zip(steps, written, strict=True))
        found = [sample for batch in merged for sample in samples_of(batch)]
        return difference(apart, found, "when it works on several steps at once")

    def threads(self) -> Outcome:
        if not self._stage.code.thread_safe:
            return findings.NOT_THREAD_SAFE
        found = findings.on_threads(self._one, len(self._rows))
        return difference(self.alone * 2, found, "on several threads")

    def pickling(self) -> str | None:
        unpickled = findings.pickled(self._stage)
        found = [self._one(row, unpickled) for row in self._rows]
        return difference(self.alone, found, "after pickling")
