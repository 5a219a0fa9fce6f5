"""The members of classes, each class in an order of its own that cycles."""

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.kernels.intrinsics import quotient
from feedline.kernels.jit import U64, brief_kernel, inlined, kernel, u64
from feedline.kernels.random import draw
from feedline.pipelines.ordering.permutation import QUICK, permute, permute_each

# Positions wrap far beyond any real run, so that they never overflow.
_LAST_POSITION = 2**62


@inlined
def _in_lap(
    part: int, counter: int, starts: Indices, last_epoch: int, overlapping: bool, key: U64
) -> tuple[int, int, U64, int]:
    """A draw's place in its lap, the size of its class, the lap's key, and the parent's epoch."""
    count = starts[u64(part + 1)] - starts[u64(part)]
    lap = quotient(counter, count)
    turn = lap * (len(starts) - 1) + part
    # A sample in two classes must not get the same augmentation in both.
    epoch = turn if overlapping else lap
    epoch = epoch if epoch < last_epoch else epoch % last_epoch
    return counter - lap * count, count, draw(key, turn), epoch


@brief_kernel
def class_members(
    parts: Indices,
    counters: Indices,
    starts: Indices,
    members: Array,
    parent_size: int,
    overlapping: bool,
    key: U64,
) -> Indices:
    """The parent's position for each draw. Each lap of a class has its own order and epoch."""
    slots, out, last = np.empty_like(parts), np.empty_like(parts), _LAST_POSITION // parent_size
    for row in range(len(parts)):
        slot, size, lap_key, epoch = _in_lap(
            parts[row], counters[row], starts, last, overlapping, key
        )
        slots[row] = starts[u64(parts[row])] + permute(slot, size, lap_key)
        out[row] = epoch * parent_size
    # A loop of its own, so that many of these cache misses are in flight at once.
    for row in range(len(parts)):
        out[row] += members[u64(slots[row])]
    return out


@brief_kernel
def members_in_tiers(
    parts: Indices,
    counters: Indices,
    starts: Indices,
    members: Array,
    parent_size: int,
    overlapping: bool,
    key: U64,
) -> Indices:
    """Likewise, in other orders. It is quicker on small classes, but takes seconds to compile."""
    slots, sizes, out = np.empty_like(parts), np.empty_like(parts), np.empty_like(parts)
    keys, last = np.empty(len(parts), np.uint64), _LAST_POSITION // parent_size
    for row in range(len(parts)):
        slots[row], sizes[row], keys[row], out[row] = _in_lap(
            parts[row], counters[row], starts, last, overlapping, key
        )
    permute_each(slots, sizes, keys, QUICK)
    for row in range(len(parts)):
        out[row] = out[row] * parent_size + members[u64(starts[u64(parts[row])] + slots[row])]
    return out


@kernel
def group_by_class(codes: Array, class_count: int) -> tuple[Indices, Array]:
    """Where each class starts among the members, and the members: a counting sort."""
    starts = np.zeros(class_count + 1, np.int64)
    for code in codes:
        starts[code + 1] += 1
    filled, members = np.empty(class_count, np.int64), np.empty(len(codes), np.int32)
    for code in range(class_count):
        filled[code] = starts[code]
        starts[code + 1] += starts[code]
    for index in range(len(codes)):
        members[filled[codes[index]]] = index
        filled[codes[index]] += 1
    return starts, members
