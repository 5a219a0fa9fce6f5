"""Whether a model's output is the one that is stored, although its bytes differ."""

from collections.abc import Callable

import numpy as np

from feedline.core.batch import Array
from feedline.shards.format import npy
from feedline.shards.format.sidecar import BLOCK

# As a share of the largest value. Half precision may differ this much between two kinds of GPU.
OTHER_MACHINE = 0.01
# In units of the last place: a model's sums run in another order in a batch of another size.
_OTHER_BATCH = 100


def are_close(
    data: Array, ours: Array, read: Callable[[int, int], bytes], theirs: Array, share: float | None
) -> bool:
    """Whether two members are arrays of floats that differ only as a model's output may.

    ``ours`` is a record in ``data``, and ``theirs`` one in the tar that ``read`` gives parts of.
    Without a ``share``, they may differ in their last bits.
    """
    try:
        new = npy.loads(data[slice(*_bytes_of(ours))].tobytes())
        if new.dtype.kind != "f" or ours["size"] != theirs["size"]:
            return False
        old = npy.loads(read(*_bytes_of(theirs)))
    except ValueError:
        return False
    share = share or min(_OTHER_BATCH * float(np.finfo(new.dtype).eps), OTHER_MACHINE)
    largest = np.abs(new[np.isfinite(new)]).max(initial=0)
    is_alike = (new.dtype, new.shape) == (old.dtype, old.shape)
    return is_alike and np.allclose(new, old, 0, share * largest, equal_nan=True)


def _bytes_of(record: Array) -> tuple[int, int]:
    start = int(record["block"]) * BLOCK
    return start, start + int(record["size"])
