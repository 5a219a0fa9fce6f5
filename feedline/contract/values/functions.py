"""The adapters from users' functions to stages."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from feedline.contract.argument_types import as_optional_names
from feedline.contract.bases import Stage
from feedline.contract.signatures import takes
from feedline.contract.values import transforms as torchvision_v2
from feedline.contract.values.copies import own_sample
from feedline.contract.values.global_seeds import GlobalSeeds
from feedline.core.batch import Batch, Keys, Sample, as_in_an_array, collate, row_by_row, samples_of
from feedline.core.errors import UsageError, unknown, warn

Names = str | Iterable[str] | None


def for_each_sample(
    function: Callable[..., Any],
    batch: Batch,
    keys: Keys | None,
    finish: Callable[[Any], Any],
    before: Callable[[int], None] | None = None,
) -> list[Any]:
    """Call ``function(sample)``, or with keys ``function(sample, rng=...)``, on each row."""
    lists = [name for name, column in batch.items() if isinstance(column, list)]

    def call(numbered: tuple[int, Sample]) -> Any:
        row, sample = numbered
        # Beside a None, a number is in a list, and must still act as it does when read alone.
        sample |= {name: as_in_an_array(sample[name]) for name in lists}
        if before:
            before(row)
        extra = {} if keys is None else {"rng": np.random.default_rng(int(keys[row]))}
        return finish(function(sample, **extra))

    return row_by_row(call, enumerate(samples_of(batch)))


class _FunctionStage(Stage):
    """The traits that a user declares for a function."""

    feedline_function: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], reads: Names, writes: Names, thread_safe: bool
    ) -> None:
        self.feedline_function = function
        self._reads = as_optional_names(reads)
        self.writes = as_optional_names(writes)
        # It may pass on a field in writes without looking at it, or make it only if it is missing.
        self.feedline_reads = self._reads and (*self._reads, *(self.writes or ()))
        self.thread_safe = thread_safe
        if self._reads == ():
            raise UsageError("reads= must name a field. Leave it out to be given all of them.")

    def _check_reads(self, batch: Batch) -> None:
        for name in self._reads or ():
            if name not in batch:
                raise unknown("field", name, batch, "reads=")


class PerSample(_FunctionStage):
    returns_copies = True
    feedline_row_wise = True

    def __init__(
        self,
        function: Callable[..., Sample],
        reads: Names,
        writes: Names,
        thread_safe: bool,
        seed_globals: bool,
    ) -> None:
        super().__init__(function, reads, writes, thread_safe)
        self._takes_rng = takes(function, "rng")
        self._transform = torchvision_v2.wrapping(function)
        self._seeds = GlobalSeeds(function)
        self.random = self._takes_rng or seed_globals
        self.feedline_seeds_globals = seed_globals
        if not seed_globals and (step := torchvision_v2.random_step(function)):
            warn(
                f"{step} draws from torch's global generator, so its samples would differ from run "
                "to run and between layouts. Give map() seed_globals=True."
            )

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        self._check_reads(batch)
        keyed = keys if self._takes_rng else None
        each = functools.partial(for_each_sample, self._call, batch, keyed, own_sample)
        if not self.feedline_seeds_globals:
            return collate(each())
        with self._seeds.borrowed() as seed:
            return collate(each(lambda row: seed(int(keys[row]))))

    def _call(self, sample: Sample, **rng: Any) -> Any:
        if self._transform:
            return self._transform(sample)
        if self.writes is not None or not torchvision_v2.annotations_in(sample):
            return self.feedline_function(sample, **rng)
        result = self.feedline_function(dict(sample), **rng)
        if isinstance(result, dict):
            torchvision_v2.warn_if_left_behind(sample, result)
        return result


class PerBatch(_FunctionStage):
    def __init__(
        self, function: Callable[..., Batch], reads: Names, writes: Names, thread_safe: bool
    ) -> None:
        super().__init__(function, reads, writes, thread_safe)
        self.random = takes(function, "keys")

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        self._check_reads(batch)
        function = self.feedline_function
        return function(batch, keys=keys) if self.random else function(batch)


def per_sample(
    fn: Callable[..., Sample],
    *,
    reads: Names = None,
    writes: Names = None,
    thread_safe: bool = False,
    seed_globals: bool = False,
) -> Stage:
    """Make a stage of a function of one sample, for a plugin's factory to return.

    Args:
        fn: ``fn(sample)``, or ``fn(sample, rng)`` if it names that parameter, which returns the
            new sample. ``rng`` is a NumPy generator seeded by the row's key.
        reads: The only fields that it needs. It is then given just these and those in
            ``writes``, and the others pass by.
        writes: The only fields that it changes or adds. This is checked.
        thread_safe: Whether it may be called from several threads at once.
        seed_globals: Whether to seed the global generators by the row's key as well.

    Returns:
        A stage, on which further traits may be set as attributes.

    Raises:
        UsageError: If ``fn`` cannot be called.

    Example:
        >>> def shift(by: int = 1):
        ...     return fl.per_sample(lambda s: {**s, "label": s["label"] + by}, writes="label")
        >>> shift().writes
        ('label',)
    """
    return PerSample(fn, reads, writes, thread_safe, bool(seed_globals))
