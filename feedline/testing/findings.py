"""What the three kinds of check share."""

import copy
import pickle
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.contract.values.global_seeds import GlobalSeeds
from feedline.core.batch import Batch, Sample, same_values
from feedline.core.errors import RowError, explain, listing
from feedline.core.serialising import pickled_with_code


class Skipped(NamedTuple):
    """What a check returns if it has tested nothing."""

    reason: str


#: A check returns what is wrong, None if nothing is, or Skipped. Beside it stands the remedy.
Outcome: TypeAlias = str | Skipped | None
Checks: TypeAlias = Mapping[str, tuple[Callable[[], Outcome], str]]
Findings: TypeAlias = dict[str, Outcome]

NOT_THREAD_SAFE = Skipped("It does not set thread_safe, so it runs on one thread.")
GLOBAL_RANDOMNESS = "it draws from, or seeds, the global generator of random, np.random or torch"


def name_of(plugin: Any) -> str:
    """How a report names what was checked, which may be a name, a factory or an object."""
    return plugin if isinstance(plugin, str) else getattr(plugin, "__name__", type(plugin).__name__)


def run(checks: Checks) -> Findings:
    """The first check is that it works at all, without which the others would only repeat it."""
    findings: Findings = {}
    first = next(iter(checks))
    for name, (check, remedy) in checks.items():
        if isinstance(findings.get(first), str):
            findings[name] = Skipped(f"The check of {first} has failed.")
            continue
        try:
            outcome = check()
        except Exception as error:
            outcome = explain(error.__cause__ or error if isinstance(error, RowError) else error)
        if isinstance(outcome, str):
            outcome = f"{outcome[0].upper()}{outcome[1:].rstrip('.')}. Fix: {remedy}."
        findings[name] = outcome
    return findings


def conclude(subject: str, findings: Findings) -> None:
    if faults := [f"- {name}: {each}" for name, each in findings.items() if isinstance(each, str)]:
        raise AssertionError("\n".join([f"{subject} fails these checks:", *faults]))


def difference(expected: Sequence[Sample], found: Sequence[Sample], when: str) -> str | None:
    if len(expected) != len(found):
        return f"there are {len(found)} samples for {len(expected)} {when}"
    for one, other in zip(expected, found, strict=True):
        for name in one.keys() | other.keys():
            a, b = one.get(name), other.get(name)
            if not same_values(a, b) or getattr(a, "dtype", None) != getattr(b, "dtype", None):
                return f"field {name!r} differs {when}"
    return None


def schema_change(samples: Sequence[Sample]) -> str | None:
    """Sides may differ, and an optional field may be None."""
    if odd := next((each for each in samples if each.keys() != samples[0].keys()), None):
        return f"one sample has the fields {listing(samples[0])} and another {listing(odd)}"
    for name in samples[0]:
        values = [sample[name] for sample in samples if sample[name] is not None]
        kinds = {
            f"{v.ndim}-d {v.dtype}" if hasattr(v, "dtype") else type(v).__name__ for v in values
        }
        if len(kinds) > 1:
            return f"field {name!r} is {' in one sample and '.join(sorted(kinds)[:2])} in another"
    return None


def uses_globals(call: Callable[[], object]) -> str | None:
    def next_draws(work: Callable[[], object]) -> list[float]:
        with GlobalSeeds(None).borrowed() as seed:
            seed(0x5EED)
            work()
            return [
                random.random(),
                np.random.random(),
                *([torch.rand(()).item()] if torch else []),
            ]

    call()  # It may import torch.
    torch = sys.modules.get("torch")
    return GLOBAL_RANDOMNESS if next_draws(call) != next_draws(lambda: None) else None


def on_threads(work: Callable[[int], Any], count: int) -> list[Any]:
    """``work(0)`` to ``work(count - 1)``, twice, on threads that switch very often."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(work, [*range(count)] * 2))
    finally:
        sys.setswitchinterval(interval)


def pickled(value: Any) -> Any:
    return pickle.loads(pickled_with_code(value))


def scribbled(batch: Batch) -> Batch:
    """A copy, after which the original's arrays are overwritten."""
    kept = copy.deepcopy(batch)
    for column in batch.values():
        for array in column if isinstance(column, list) else [column]:
            if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
                array[...] = array == 0
    return kept
