"""Memory for large batches, used again once nothing refers to it.

The system allocator gives such blocks back to the kernel, which then has to clear each page
anew: that costs more than filling it, and freeing stalls the training loop.
"""

import collections
import math
import os
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST, _LARGEST = 2**18, 2**27
# Enough for all the reads of a pass, which come back together at its end.
_MOST_IDLE_BYTES = 2**28
_LINE = 64

# Only atomic operations touch this, since memory comes back from within any thread's collector.
_idle: collections.deque[NDArray[Any]] = collections.deque(maxlen=64)
# After a fork, each of their pages would have to be copied before it could be written to.
os.register_at_fork(before=_idle.clear)


def empty(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """As ``np.empty``."""
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    if not _SMALLEST <= size <= _LARGEST or np.dtype(dtype).kind not in "biufc":
        return np.empty(shape, dtype)
    block = _take(size)
    # Every view and tensor of the result keeps this one array alive.
    lease = np.frombuffer(block.data, dtype, count)
    weakref.finalize(lease, _give_back, block).atexit = False
    return lease.reshape(shape)


def _take(size: int) -> NDArray[Any]:
    """The latest idle block that fits, which is the likeliest to be in the processor's cache."""
    unfit = []
    try:
        while not size <= len(block := _idle.pop()) <= 2 * size:
            unfit.append(block)
    except IndexError:
        block = np.empty(size + _LINE, np.uint8)
        block = block[-block.ctypes.data % _LINE :]
    _idle.extend(reversed(unfit))
    return block


def _give_back(block: NDArray[Any]) -> None:
    _idle.append(block)
    try:
        while sum(map(len, _idle.copy())) > _MOST_IDLE_BYTES:
            _idle.popleft()
    except IndexError:
        pass
