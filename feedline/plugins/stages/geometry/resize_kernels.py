"""Resampling a box of each sample, and keeping a window of the result."""

import math
from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.jit import f32, helper, i32, i64, inlined, kernel, u64
from feedline.kernels.pixels import cubic, transpose
from feedline.kernels.vectors import WIDE_LANES, scaled_for, weigh_lanes

# A plan has these for each sample and axis: its box in the input, the length that the box is
# resized to, and where in that the output starts and which way it runs.
START, LENGTH, RESIZED, FIRST, STEP = range(5)

# Output rows that are filtered across together, so that this pass vectorises as well.
_BAND = WIDE_LANES
# So many columns of a band stay in the nearest cache until they are transposed.
_TILE = 128


@helper
def _filter(
    plan: Array, reduction: int, is_cubic: bool, outputs: int
) -> tuple[Array, Array, Array]:
    """For each output pixel: its first input pixel, their number, and their weights."""
    origin, shift = plan[START] // reduction, plan[START] % reduction / reduction
    length = math.ceil(shift + plan[LENGTH] / reduction)
    scale = plan[LENGTH] / reduction / plan[RESIZED]
    spread = max(scale, 1.0)
    reach = spread * (1 + is_cubic)
    firsts, counts = np.empty(outputs, np.int64), np.empty(outputs, np.int64)
    most = i64(2 * reach) + 2
    weights = np.empty(outputs * most, np.float32)
    for at in range(outputs):
        centre = (plan[FIRST] + at * plan[STEP] + 0.5) * scale + shift
        first = max(i64(centre - reach + 0.5), 0)
        count, total = min(i64(centre + reach + 0.5), length) - first, 0.0
        for tap in range(count):
            away = abs(first + tap + 0.5 - centre) / spread
            weights[at * most + tap] = cubic(away, -0.5) if is_cubic else max(1 - away, 0.0)
            total += weights[at * most + tap]
        for tap in range(count):
            weights[at * most + tap] /= total
        firsts[at], counts[at] = origin + first, count
    return firsts, counts, weights


@inlined
def _weighted_sum(
    source: Array,
    at: int,
    stride: int,
    weights: Array,
    first: int,
    taps: int,
    out: Array,
    to: int,
    length: int,
) -> None:
    """Of ``taps`` lines that lie ``stride`` apart."""
    if length < WIDE_LANES:
        for x in range(length):
            total = f32(0)
            for tap in range(taps):
                total += f32(source[at + tap * stride + x]) * weights[first + tap]
            out[to + x] = total
        return
    for lane in range(0, length, WIDE_LANES):
        x = min(lane, length - WIDE_LANES)
        weigh_lanes(out, to + x, source, at + x, stride, weights, first, taps)


@kernel
def resample(
    source: Array,
    layout: tuple[int, ...],
    plans: Array,
    reduction: int,
    is_cubic: bool,
    highest: Any,
    factors: Array,
    offsets: Array,
    target: Array,
    size: tuple[int, ...],
) -> None:
    """From flat planes×H×W×channels to flat (planes·channels)×height×width, for each sample.

    Values are rounded unless ``highest`` is 0, and then scaled if the target is float32.
    """
    planes, height, width, channels = layout
    out_height, out_width = size
    stride = width * channels
    tile = np.empty(2 * _TILE * _BAND, np.float32)
    columns = np.empty(stride * _BAND, np.float32)
    across, lines = np.empty(out_width * _BAND, np.float32), np.empty(out_width * _BAND, np.float32)
    for row in range(len(plans)):
        first_ys, y_counts, y_weights = _filter(plans[row, 0], reduction, is_cubic, out_height)
        first_xs, x_counts, x_weights = _filter(plans[row, 1], reduction, is_cubic, out_width)
        y_taps, x_taps = len(y_weights) // out_height, len(x_weights) // out_width
        left = min(first_xs[0], first_xs[-1])
        wide = (max(first_xs[0] + x_counts[0], first_xs[-1] + x_counts[-1]) - left) * channels
        for plane in range(planes):
            corner = (row * planes + plane) * height * stride + left * channels
            for top in range(0, out_height, _BAND):
                lanes, start = min(_BAND, out_height - top), 0
                while start < wide:
                    length = _TILE if start + 2 * _TILE <= wide else wide - start
                    for lane in range(_BAND):
                        y = min(top + lane, out_height - 1)
                        at, taps = (
                            corner + first_ys[y] * stride + start,
                            y_counts[y] * (lane < lanes),
                        )
                        _weighted_sum(
                            source,
                            at,
                            stride,
                            y_weights,
                            y * y_taps,
                            taps,
                            tile,
                            lane * length,
                            length,
                        )
                    transpose(tile, 0, _BAND, length, columns, start * _BAND)
                    start += length
                for channel in range(channels):
                    for x in range(out_width):
                        at = ((first_xs[x] - left) * channels + channel) * _BAND
                        weigh_lanes(
                            across,
                            x * _BAND,
                            columns,
                            at,
                            channels * _BAND,
                            x_weights,
                            x * x_taps,
                            x_counts[x],
                        )
                    transpose(across, 0, out_width, _BAND, lines, 0)
                    place = plane * channels + channel
                    to = ((row * planes * channels + place) * out_height + top) * out_width
                    factor, offset = factors[place], offsets[place]
                    for at in range(lanes * out_width):
                        value = lines[u64(at)]
                        if highest:
                            value = f32(i32(min(max(value, f32(0)), highest) + f32(0.5)))
                        target[u64(to + at)] = scaled_for(target, value, factor, offset)


@inlined
def _under_centre(plan: Array, at: int) -> int:
    place = plan[FIRST] + at * plan[STEP]
    return plan[START] + (2 * place + 1) * plan[LENGTH] // (2 * plan[RESIZED])


@kernel
def nearest(planes: Array, plans: Array, out: Array) -> None:
    """Each output pixel takes the input pixel under its centre."""
    out_height, out_width = out.shape[2:]
    columns = np.empty(out_width, np.uint64)
    for row in range(len(planes)):
        for x in range(out_width):
            columns[x] = _under_centre(plans[row, 1], x)
        for plane in range(planes.shape[1]):
            for y in range(out_height):
                line = _under_centre(plans[row, 0], y)
                for x in range(out_width):
                    out[row, plane, y, x] = planes[row, plane, u64(line), columns[x]]
