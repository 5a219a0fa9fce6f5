"""Epochs: orders that need a table for each, and spare ones for the repeats of a sample."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from feedline.core.batch import Indices, Keys
from feedline.core.relatives import has_repeats
from feedline.core.runtime.locks import Lock
from feedline.kernels.jit import brief_kernel, i64, u64

# Reads meet two epochs at a boundary, but a shuffle after repeat() jumps between all of them.
_KEPT_BYTES = 256 * 2**20
_MOST_KEPT, _LEAST_KEPT = 1024, 2
#: First draws keep their own epoch, and repeats take those from here on.
_FIRST_SPARE_EPOCH = 2**20


class Plan(Protocol):
    @property
    def nbytes(self) -> int: ...


class EpochOrder(Plan, Protocol):
    def __call__(self, indices: Indices, /) -> Indices: ...


Kept = TypeVar("Kept", bound=Plan)


class RecentPlans(Generic[Kept]):
    """Makes each plan when it is first needed, and keeps the latest."""

    def __init__(self, kept_bytes: int = _KEPT_BYTES) -> None:
        self._plans: dict[int, Kept] = {}
        self._kept_bytes = kept_bytes
        self._lock = Lock()

    def get(self, number: int, make: Callable[[int], Kept]) -> Kept:
        with self._lock:
            plan = self._plans.pop(number) if number in self._plans else make(number)
            self._plans[number] = plan
            most = max(_LEAST_KEPT, min(self._kept_bytes // plan.nbytes, _MOST_KEPT))
            while len(self._plans) > most:
                del self._plans[next(iter(self._plans))]
            return plan


class EpochOrders:
    """Plans each epoch when it is first read."""

    def __init__(self, size: int, kept_bytes: int = _KEPT_BYTES) -> None:
        self._size = size
        self.plans: RecentPlans[Any] = RecentPlans(kept_bytes)

    def locate(self, positions: Indices, plan: Callable[[int], EpochOrder]) -> Indices:
        epochs, indices = np.divmod(positions, self._size)
        if len(epochs) and epochs.min() == epochs.max():
            found: Indices = self.plans.get(int(epochs[0]), plan)(indices)
            return found
        out = np.empty_like(positions)
        for epoch in np.unique(epochs).tolist():
            rows = epochs == epoch
            out[rows] = self.plans.get(epoch, plan)(indices[rows])
        return out


@brief_kernel
def afresh(
    epochs: Indices, indices: Indices, repeats: Indices, parent_size: int, most_epochs: int
) -> Indices:
    """The parent's position for each index, which has come ``repeats`` times in its epoch."""
    positions = np.empty_like(indices)
    for row in range(len(indices)):
        epoch, repeat = u64(epochs[row]), u64(repeats[row])
        if repeat:
            diagonal = epoch + repeat  # Cantor's pairing, which keeps small pairs small.
            epoch = u64(_FIRST_SPARE_EPOCH) + diagonal * (diagonal + u64(1)) // u64(2) + repeat
        if epoch >= u64(most_epochs):
            epoch %= u64(most_epochs)
        positions[row] = i64(epoch) * parent_size + indices[row]
    return positions


def earlier_repeats(indices: Indices | Keys) -> Indices:
    """For each entry, how often its value has come before."""
    if not has_repeats(indices):
        return np.zeros(len(indices), np.int64)
    order = np.argsort(indices, kind="stable")
    ascending, repeats = indices[order], np.empty_like(order)
    repeats[order] = np.arange(len(order)) - np.searchsorted(ascending, ascending)
    return repeats
