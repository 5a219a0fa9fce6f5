"""Resampling a box of each sample to the size of the output."""

from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.jit import f32, helper, i64, inlined, kernel, u64
from feedline.kernels.pixels import store, transpose
from feedline.kernels.vectors import WIDE_LANES, weigh_lanes

# Output rows that are filtered across together, so that this pass vectorises as well.
_BAND = WIDE_LANES


@helper
def _triangle_filter(length: int, out_length: int) -> tuple[Array, Array, Array]:
    """For each output pixel: its first input pixel, their number, and their weights."""
    scale = length / out_length
    reach = max(scale, 1.0)
    firsts = np.empty(out_length, np.int64)
    counts = np.empty(out_length, np.int64)
    weights = np.empty((out_length, i64(2 * reach) + 2), np.float32)
    for at in range(out_length):
        centre = (at + 0.5) * scale
        first = max(i64(centre - reach + 0.5), 0)
        count, total = min(i64(centre + reach + 0.5), length) - first, 0.0
        for tap in range(count):
            weights[at, tap] = max(1 - abs(first + tap + 0.5 - centre) / reach, 0.0)
            total += weights[at, tap]
        for tap in range(count):
            weights[at, tap] /= total
        firsts[at], counts[at] = first, count
    return firsts, counts, weights


@inlined
def _weighted_sum(
    source: Array,
    at: int,
    stride: int,
    weights: Array,
    row: int,
    taps: int,
    out: Array,
    to: int,
    length: int,
) -> None:
    """Of ``taps`` lines that lie ``stride`` apart."""
    if length < WIDE_LANES:
        for x in range(length):
            out[to + x] = 0
            for tap in range(taps):
                out[to + x] += f32(source[at + tap * stride + x]) * weights[row, tap]
        return
    for lane in range(0, length, WIDE_LANES):
        x = min(lane, length - WIDE_LANES)
        weigh_lanes(out, to + x, source, at + x, stride, weights, row * weights.shape[1], taps)


@kernel
def bilinear(planes: Array, boxes: Array, highest: Any, out: Array) -> None:
    count, depth, height, width = planes.shape
    out_height, out_width = out.shape[2:]
    source, target = planes.reshape(-1), out.reshape(-1)
    room = max(width, out_width) * _BAND
    lines = np.zeros(room, np.float32)
    columns = np.empty(room, np.float32)
    done = np.empty(out_width * _BAND, np.float32)
    for row in range(count):
        top, left, wide = boxes[row, 0], boxes[row, 1], boxes[row, 3]
        first_ys, y_counts, y_weights = _triangle_filter(boxes[row, 2], out_height)
        first_xs, x_counts, x_weights = _triangle_filter(wide, out_width)
        for plane in range(row * depth, (row + 1) * depth):
            for band_top in range(0, out_height, _BAND):
                lanes = min(_BAND, out_height - band_top)
                for lane in range(lanes):
                    y = band_top + lane
                    at = (plane * height + top + first_ys[y]) * width + left
                    _weighted_sum(
                        source, at, width, y_weights, y, y_counts[y], lines, lane * wide, wide
                    )
                transpose(lines, 0, _BAND, wide, columns)
                for x in range(out_width):
                    at = first_xs[x] * _BAND
                    _weighted_sum(
                        columns, at, _BAND, x_weights, x, x_counts[x], done, x * _BAND, _BAND
                    )
                transpose(done, 0, out_width, _BAND, lines)
                to = (plane * out_height + band_top) * out_width
                for at in range(lanes * out_width):
                    store(target, to + at, lines[at], highest)


@kernel
def nearest(planes: Array, boxes: Array, out: Array) -> None:
    """Each output pixel takes the input pixel under its centre."""
    out_height, out_width = out.shape[2:]
    columns = np.empty(out_width, np.uint64)
    for row in range(len(planes)):
        for x in range(out_width):
            columns[x] = boxes[row, 1] + (2 * x + 1) * boxes[row, 3] // (2 * out_width)
        for plane in range(planes.shape[1]):
            for y in range(out_height):
                line = boxes[row, 0] + (2 * y + 1) * boxes[row, 2] // (2 * out_height)
                for x in range(out_width):
                    out[row, plane, y, x] = planes[row, plane, u64(line), columns[x]]
