"""The compiled part of ``pixels``."""

import numpy as np

from feedline.core.batch import Array
from feedline.core.jit import kernel, u64


@kernel
def split_rgb(interleaved: Array) -> Array:
    """Unlike NumPy's transposing copy, this vectorises."""
    count = len(interleaved) // 3
    planes = np.empty((3, count), np.uint8)
    for at in range(count):
        planes[0, at] = interleaved[u64(3 * at)]
        planes[1, at] = interleaved[u64(3 * at + 1)]
        planes[2, at] = interleaved[u64(3 * at + 2)]
    return planes
