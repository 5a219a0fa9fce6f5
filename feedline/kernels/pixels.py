"""Rearranging and storing pixels, in compiled code."""

from typing import Any

from feedline.core.batch import Array
from feedline.kernels.jit import f32, helper, i32, inlined, kernel, u64
from feedline.kernels.vectors import LANES, transpose_lanes


@kernel
def split_rgb(interleaved: Array, planes: Array) -> None:
    """Unlike NumPy's transposing copy, this vectorises."""
    for at in range(planes.shape[1]):
        planes[0, at] = interleaved[u64(3 * at)]
        planes[1, at] = interleaved[u64(3 * at + 1)]
        planes[2, at] = interleaved[u64(3 * at + 2)]


@helper
def transpose(source: Array, at: int, height: int, width: int, target: Array, to: int) -> None:
    """The flat height×width matrix at ``source[at]``, transposed to ``target[to]``."""
    if min(height, width) < LANES:
        for y in range(height):
            for x in range(width):
                target[to + x * height + y] = source[at + y * width + x]
        return
    # The last square of each direction overlaps the one before it.
    for top in range(0, height, LANES):
        y = min(top, height - LANES)
        for left in range(0, width, LANES):
            x = min(left, width - LANES)
            transpose_lanes(target, to + x * height + y, height, source, at + y * width + x, width)


@inlined
def store(out: Array, at: int, value: Any, highest: Any) -> None:
    """Rounded and clipped to [0, highest], unless that is 0, as it is for floats."""
    if highest:
        out[u64(at)] = i32(min(max(value, f32(0)), highest) + f32(0.5))
    else:
        out[u64(at)] = value


@helper
def cubic(away: float, slope: float) -> float:
    """Keys's weight for a pixel so far away. ``slope`` is that of the curve at 1."""
    if away < 1:
        return ((slope + 2) * away - (slope + 3)) * away * away + 1
    return (((away - 5) * away + 8) * away - 4) * slope if away < 2 else 0.0


@inlined
def reflected(index: int, size: int) -> int:
    index = abs(index) % max(2 * size - 2, 1)
    return min(index, max(2 * size - 2, 1) - index)
