"""Resampling through an affine map.

Each takes some ``rows`` of N×planes×H×W, the 2×3 map of each from output to input, and the crop of
that output which is wanted. A pixel is worked out from its place in the whole output, so a crop
changes no value.
"""

import math
from typing import Any

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.kernels.jit import f32, helper, i32, i64, inlined, kernel, u64
from feedline.kernels.pixels import cubic
from feedline.kernels.vectors import scaled_for

# So far out that no tap reaches the picture, and near enough for an integer.
_FAR = 1e9


@inlined
def _sources(inverses: Array, crops: Array, row: int, line: int, xs: Array, ys: Array) -> None:
    """Where the centres of one line of the result lie in the input."""
    top, left, row_step, column_step = crops[row, 0], crops[row, 1], crops[row, 2], crops[row, 3]
    first_x, x_step = (left + column_step * line, 0) if crops[row, 4] else (left, column_step)
    first_y, y_step = (top, row_step) if crops[row, 4] else (top + row_step * line, 0)
    a, b, c = inverses[row, 0, 0], inverses[row, 0, 1], inverses[row, 0, 2]
    d, e, f = inverses[row, 1, 0], inverses[row, 1, 1], inverses[row, 1, 2]
    for at in range(len(xs)):
        # Halves of whole numbers, so exact however they were reached.
        steps = float(i32(at))
        x, y = first_x + 0.5 + x_step * steps, first_y + 0.5 + y_step * steps
        xs[at], ys[at] = a * x + b * y + c, d * x + e * y + f


@kernel
def nearest(
    planes: Array, rows: Indices, inverses: Array, crops: Array, fill: Any, out: Array
) -> None:
    _, depth, height, width = planes.shape
    out_height, out_width = out.shape[2:]
    source, target = planes.reshape(-1), out.reshape(-1)
    xs, ys, places = np.empty(out_width), np.empty(out_width), np.empty(out_width, np.int64)
    for row in rows:
        for line in range(out_height):
            _sources(inverses, crops, row, line, xs, ys)
            for at in range(out_width):
                x, y = xs[at], ys[at]
                is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
                place = i64(i32(y if is_inside else 0.0)) * width + i32(x if is_inside else 0.0)
                places[at] = place if is_inside else -1
            for plane in range(depth):
                origin = (row * depth + plane) * height * width
                to = ((row * depth + plane) * out_height + line) * out_width
                for at in range(out_width):
                    place = places[at]
                    target[u64(to + at)] = source[u64(origin + place)] if place >= 0 else fill


@helper
def _taps(place: float, weights: Array) -> int:
    """Gives the first pixel, and fills in the weights from it on."""
    place = min(max(place, -_FAR), _FAR)
    below = math.floor(place - 0.5)
    part = place - 0.5 - below
    if len(weights) == 2:
        weights[0], weights[1] = 1 - part, part
        return i64(below)
    for tap in range(4):
        weights[tap] = cubic(abs(tap - 1 - part), -0.75)
    return i64(below) - 1


@kernel
def interpolate(
    planes: Array,
    rows: Indices,
    inverses: Array,
    crops: Array,
    taps: int,
    fill: Any,
    highest: Any,
    factors: Array,
    offsets: Array,
    out: Array,
) -> None:
    """Between 2 or 4 pixels each way. Rounded unless ``highest`` is 0, then scaled if float32."""
    _, depth, height, width = planes.shape
    out_height, out_width = out.shape[2:]
    xs, ys = np.empty(out_width), np.empty(out_width)
    across, down = np.empty(taps, np.float32), np.empty(taps, np.float32)
    for row in rows:
        for line in range(out_height):
            _sources(inverses, crops, row, line, xs, ys)
            for at in range(out_width):
                left, top = _taps(xs[at], across), _taps(ys[at], down)
                for plane in range(depth):
                    value = f32(0)
                    for i in range(taps):
                        for j in range(taps):
                            y, x, weight = top + i, left + j, down[i] * across[j]
                            is_inside = 0 <= y < height and 0 <= x < width
                            pixel = f32(planes[row, plane, u64(y), u64(x)]) if is_inside else fill
                            # Or a NaN would spread to pixels that it has no part in.
                            value += weight * pixel if weight else f32(0)
                    if highest:
                        value = f32(i32(min(max(value, f32(0)), highest) + f32(0.5)))
                    out[row, plane, line, at] = scaled_for(
                        out, value, factors[plane], offsets[plane]
                    )
