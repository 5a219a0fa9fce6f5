"""The adapters from users' functions to stages."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from feedline.contract import torchvision_v2
from feedline.contract.argument_types import as_optional_names
from feedline.contract.global_seeds import GlobalSeeds
from feedline.contract.protocols import Stage
from feedline.contract.signatures import takes
from feedline.contract.traits import StageHints
from feedline.contract.values import own_sample
from feedline.core.batch import Batch, Keys, Sample, collate, row_by_row, samples_of


def for_each_sample(
    function: Callable[..., Any],
    batch: Batch,
    keys: Keys | None,
    finish: Callable[[Any], Any],
    before: Callable[[int], None] | None = None,
) -> list[Any]:
    """Call ``function(sample)``, or with keys ``function(sample, rng=...)``, on each row."""

    def call(numbered: tuple[int, Sample]) -> Any:
        row, sample = numbered
        if before:
            before(row)
        extra = {} if keys is None else {"rng": np.random.default_rng(int(keys[row]))}
        return finish(function(sample, **extra))

    return row_by_row(call, enumerate(samples_of(batch)))


class PerSample(StageHints):
    function: Callable[..., Sample]
    returns_copies = True

    def __init__(
        self,
        function: Callable[..., Sample],
        writes: tuple[str, ...] | None,
        thread_safe: bool,
        seed_globals: bool,
    ) -> None:
        self._takes_rng = takes(function, "rng")
        self._is_transform = torchvision_v2.is_transform(function)
        self._seeds = GlobalSeeds(function)
        self.random = self._takes_rng or seed_globals
        self.function = function
        self.writes = writes
        self.thread_safe = thread_safe
        self.seeds_globals = seed_globals

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        keyed = keys if self._takes_rng else None
        each = functools.partial(for_each_sample, self._call, batch, keyed, own_sample)
        if not self.seeds_globals:
            return collate(each())
        with self._seeds.borrowed() as seed:
            return collate(each(lambda row: seed(int(keys[row]))))

    def _call(self, sample: Sample, **rng: Any) -> Any:
        if self._is_transform:
            return self.function(torchvision_v2.for_transform(sample))
        if self.writes is not None or not torchvision_v2.annotations_in(sample):
            return self.function(sample, **rng)
        result = self.function(dict(sample), **rng)
        if isinstance(result, dict):
            torchvision_v2.warn_if_left_behind(sample, result)
        return result


class PerBatch(StageHints):
    function: Callable[..., Batch]
    # Nothing vouches that the function treats rows alone, so it never gets merged batches.
    row_wise = False

    def __init__(
        self, function: Callable[..., Batch], writes: tuple[str, ...] | None, thread_safe: bool
    ) -> None:
        self.random = takes(function, "keys")
        self.function = function
        self.writes = writes
        self.thread_safe = thread_safe

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return self.function(batch, keys=keys) if self.random else self.function(batch)


def per_sample(
    fn: Callable[..., Sample],
    *,
    writes: str | Iterable[str] | None = None,
    thread_safe: bool = False,
    seed_globals: bool = False,
) -> Stage:
    """Make a stage of ``fn(sample)`` or ``fn(sample, rng)``.

    ``rng`` is a NumPy generator seeded by the row's key. ``writes`` names the only fields that
    the function changes. ``seed_globals`` seeds the global generators by that key as well.
    """
    return PerSample(fn, as_optional_names(writes), thread_safe, bool(seed_globals))
