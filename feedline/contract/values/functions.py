"""The adapters from users' functions to stages."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from feedline.contract.argument_types import as_optional_names
from feedline.contract.bases import Stage, Upstream
from feedline.contract.facts import BY_FIELD
from feedline.contract.fields import Records
from feedline.contract.signatures import takes
from feedline.contract.values import transforms
from feedline.contract.values.collecting import collected
from feedline.contract.values.copies import own_sample
from feedline.contract.values.global_seeds import Draws, Look, Seed, until_settled
from feedline.contract.values.mapped import Mapped
from feedline.core.batch import Batch, Keys, Sample, as_in_an_array, row_by_row
from feedline.core.errors import UsageError, unknown
from feedline.core.runtime.locks import cached_property

Names = str | Iterable[str] | None
#: On its way to ``PerPart``, the number of each part among those of its row.
PART = "__part__"


def _samples_in(batch: Batch) -> Iterator[Sample]:
    """Beside a None, a number is in a list, and must still act as it does when read alone."""
    columns = [
        [*map(_as_alone, each)] if isinstance(each, list) else each for each in batch.values()
    ]
    samples: list[Sample] = [{} for _ in range(len(columns[0]) if columns else 0)]
    for name, column in zip(batch, columns, strict=True):
        for sample, value in zip(samples, column, strict=True):
            sample[name] = value
    # Each is let go once it has been used, since a function may put large values into it.
    return map(samples[::-1].pop, itertools.repeat(-1, len(samples)))


def _as_alone(value: Any) -> Any:
    return np.asarray(value) if type(value) is Mapped else as_in_an_array(value)


def _results(function: Callable[..., Any], batch: Batch, keys: Keys | None) -> Iterator[Any]:
    """Of ``function(sample)``, or with keys of ``function(sample, rng=...)``, one at a time."""
    if keys is None:
        return map(function, _samples_in(batch))
    pairs = zip(_samples_in(batch), keys.tolist(), strict=True)
    return (function(sample, rng=np.random.default_rng(key)) for sample, key in pairs)


def verdicts(predicate: Callable[..., Any], batch: Batch, keys: Keys, draws: Draws) -> list[bool]:
    def judged(seed: Seed | None) -> list[bool]:
        results = _results(predicate, batch, keys if takes(predicate, "rng") else None)

        def judge(key: int) -> bool:
            if seed:
                seed(key)
            return bool(next(results))

        return row_by_row(judge, keys.tolist())

    return until_settled(draws.by_sample, judged)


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
    feedline_takes_mapped = True

    def __init__(
        self,
        function: Callable[..., Sample],
        reads: Names,
        writes: Names,
        thread_safe: bool,
        seed_globals: bool,
    ) -> None:
        super().__init__(function, reads, writes, thread_safe)
        self._takes_rng, self._called = takes(function, "rng"), function
        self.random = self._takes_rng or seed_globals
        self.feedline_seeds_globals = seed_globals
        #: What the function gives in each field.
        self.types: dict[str, type] = {}

    @cached_property
    def _look(self) -> Look:
        """A transform that was given as it is needs no watching."""
        return Look.at(self._called if self._called is self.feedline_function else None)

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        self._check_reads(batch)
        results, look = _results(self._called, batch, keys if self._takes_rng else None), self._look
        with transforms.taking_arrays() if look.has_torchvision_v2 else contextlib.nullcontext():
            made = collected(results, len(keys), own_sample, self.types)
        if look.has_to_tensor:
            transforms.refuse_turned_axes(batch, made)
        return made


class PerSampleTransform(PerSample):
    """For one of torchvision's transforms, which is given each field as its kind."""

    def __init__(self, transform: Any, *settings: Any) -> None:
        super().__init__(transform, *settings)
        self._called = self._transform = transforms.Transform(transform, Records())

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        self._called = self._transform = transforms.Transform(
            self.feedline_function, upstream.records
        )
        return (
            {BY_FIELD: {self._transform.image: {"is_moved": True}}} if self._transform.moves else {}
        )

    def feedline_inspect(self, samples: list[Sample]) -> bool:
        return self._transform.refuse_what_stays(samples)


class PerPart(PerSample):
    """For the function of ``expand``. The parts of a row share its arrays, which are read-only."""

    feedline_pure = True

    def __init__(self, function: Callable[..., Sample], *settings: Any) -> None:
        super().__init__(function, *settings)
        self._called = self._with_part
        self.feedline_reads = self.feedline_reads and (*self.feedline_reads, PART)

    @cached_property
    def _look(self) -> Look:
        return Look.at(self.feedline_function)

    def _with_part(self, sample: Sample, **rng: Any) -> Any:
        part = int(sample.pop(PART))
        return self.feedline_function(sample, part, **rng)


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
        seed_globals: Whether it is known to draw from the global generators, as for ``map``.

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
    if type(fn).__module__.startswith("albumentations"):
        raise UsageError(
            "albumentations takes H×W×C arrays by name. Call it in a function, as in "
            "lambda s: s | transform(image=s['image'].transpose(1, 2, 0))."
        )
    kind = PerSampleTransform if transforms.is_transform(fn) else PerSample
    return kind(fn, reads, writes, thread_safe, bool(seed_globals))
