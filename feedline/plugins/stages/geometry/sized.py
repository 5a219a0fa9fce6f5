"""A crop or resizing whose size each sample gives in a field."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.contract.bases import Upstream
from feedline.contract.fields import Records
from feedline.core.batch import Array, Batch, Keys, Sample, column_of, interleave, take_rows
from feedline.core.errors import RowError, UsageError, in_rows
from feedline.plugins.stages.base import BuiltinStage
from feedline.plugins.stages.geometry.targets import SpatialStage, alike


class SizedByField(BuiltinStage):
    """Runs a stage of each size on the rows that ask for it."""

    feedline_keeps_meaning = feedline_augments = True

    def __init__(self, sizes: str, of_size: Callable[[tuple[int, int]], SpatialStage]) -> None:
        self._sizes, self._of_size, self._records = sizes, of_size, Records()
        #: What it reads and writes does not follow the size.
        self._example = of_size((1, 1))
        self._stages: dict[tuple[int, int], SpatialStage] = {}
        self._take_traits()

    def _take_traits(self) -> None:
        example = self._example
        self.random, self.writes = example.random, example.writes
        self.feedline_reads = (*(example.feedline_reads or ()), self._sizes)
        self.feedline_takes_encoded = example.feedline_takes_encoded

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        meta, self._records = self._example.prepare(upstream), upstream.records
        self._take_traits()
        return meta

    def feedline_inspect(self, samples: list[Sample]) -> bool:
        others = [{n: v for n, v in sample.items() if n != self._sizes} for sample in samples]
        return self._example.feedline_inspect(others)

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        groups = alike(self._checked(column_of(batch, self._sizes)))
        if len(groups) == 1:
            return self._stage(*groups[0][0])(batch, keys)
        parts = []
        for size, rows in groups:
            with in_rows(rows):
                parts.append(self._stage(*size)(take_rows(batch, rows), keys[rows]))
        places, moved = [rows for _, rows in groups], filter(batch.__contains__, self.writes)
        return batch | {n: interleave([part[n] for part in parts], places, n) for n in moved}

    def _stage(self, height: int, width: int) -> SpatialStage:
        if (stage := self._stages.get((height, width))) is None:
            stage = self._of_size((height, width))
            stage.declare(self._records)
            self._stages[height, width] = stage
        return stage

    def _checked(self, column: Any) -> Array:
        for row, value in enumerate(column):
            size = np.asarray(value)
            if size.shape != (2,) or size.dtype.kind not in "iu" or size.min() < 1:
                raise RowError(row) from UsageError(
                    f"field {self._sizes!r} must hold (height, width) as whole numbers, not "
                    f"{value!r:.60}. Make it with map()."
                )
        return np.array(column, np.int64)
