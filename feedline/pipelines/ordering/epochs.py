"""Orders that need a table for each epoch."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from feedline.core.batch import Indices
from feedline.core.locks import Lock

# Reads meet two epochs at a boundary, but a shuffle after repeat() jumps between all of them.
_KEPT_BYTES = 256 * 2**20
_MOST_KEPT, _LEAST_KEPT = 1024, 2


class EpochOrder(Protocol):
    @property
    def nbytes(self) -> int: ...

    def __call__(self, indices: Indices, /) -> Indices: ...


class EpochOrders:
    """Plans each epoch when it is first read, and keeps the latest plans."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._plans: dict[int, EpochOrder] = {}
        self._lock = Lock()

    def locate(self, positions: Indices, plan: Callable[[int], EpochOrder]) -> Indices:
        epochs, indices = np.divmod(positions, self._size)
        out = np.empty_like(positions)
        for epoch in np.unique(epochs).tolist():
            rows = epochs == epoch
            out[rows] = self._order(epoch, plan)(indices[rows])
        return out

    def _order(self, epoch: int, plan: Callable[[int], EpochOrder]) -> EpochOrder:
        with self._lock:
            order = self._plans.pop(epoch) if epoch in self._plans else plan(epoch)
            self._plans[epoch] = order
            while len(self._plans) > max(_LEAST_KEPT, min(_KEPT_BYTES // order.nbytes, _MOST_KEPT)):
                del self._plans[next(iter(self._plans))]
            return order
