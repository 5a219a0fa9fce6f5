"""Copying crops of pixels, and scaling them on the way."""

from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.core.runtime import buffers
from feedline.kernels.intrinsics import finish_streaming, stream_line
from feedline.kernels.jit import brief_kernel, f32, i64, inlined, kernel, u64
from feedline.kernels.pixels import reflected, transpose
from feedline.kernels.vectors import LANES, copy_lanes, fill_lanes, scaled_for

_TOP, _LEFT, _ROW_STEP, _COLUMN_STEP, _SWAPPED = range(5)
_BAND, _LINE = 32, 64
_CACHE_BYTES, _PLANE_BYTES = 2**21, 2**18
_SCALED_DIRECTLY = (np.uint8, np.uint16, np.float32)


def move(
    planes: Array,
    maps: Array,
    size: tuple[int, int],
    fill: Array,
    reflect: bool,
    scaling: tuple[Array, Array] | None,
) -> Array:
    shape = (*planes.shape[:2], *size)
    if scaling is not None:
        out = buffers.empty(shape, np.float32)
        _move(_scalable(planes), maps, _scalable(fill)[0], reflect, *scaling, out)
        return out
    # Copied as bits, so that one compiled kernel serves every dtype of a width.
    bits = np.dtype(f"u{planes.itemsize}")
    out = buffers.empty(shape, planes.dtype)
    unused = np.empty(planes.shape[1], np.float32)
    _move(planes.view(bits), maps, fill.view(bits)[0], reflect, unused, unused, out.view(bits))
    return out


def scale(values: Array, factors: Array, offsets: Array, clears_nan: bool) -> Array:
    """``values * factor + offset`` in float32, for values of shape outer×channels×inner."""
    out = buffers.empty(values.shape, np.float32)
    values = np.require(_scalable(values), requirements=["C", "A", "W"])
    _scale(values, factors, offsets, clears_nan, out)
    return out


def _scalable(values: Array) -> Array:
    return values if values.dtype in _SCALED_DIRECTLY else values.astype(np.float32)


@kernel
def _scale(values: Array, factors: Array, offsets: Array, clears_nan: bool, out: Array) -> None:
    for outer in range(values.shape[0]):
        for channel in range(values.shape[1]):
            factor, offset = factors[channel], offsets[channel]
            for inner in range(values.shape[2]):
                value = f32(values[outer, channel, inner]) * factor + offset
                out[outer, channel, inner] = f32(0) if clears_nan and value != value else value


@brief_kernel
def compose(maps: Array, later: Array) -> None:
    """Make ``maps`` do what it did and then what ``later`` does."""
    for row in range(len(maps)):
        swapped = maps[row, _SWAPPED]
        for axis in range(2):
            step = maps[row, _ROW_STEP + axis]
            maps[row, _TOP + axis] += step * later[row, _TOP + (axis ^ swapped)]
            maps[row, _ROW_STEP + axis] = step * later[row, _ROW_STEP + (axis ^ swapped)]
        maps[row, _SWAPPED] = swapped ^ later[row, _SWAPPED]


@inlined
def _within(start: int, step: int, length: int, out_length: int) -> tuple[int, int]:
    """The span of an output axis that lies within the input."""
    first = min(max(-start if step > 0 else start - length + 1, 0), out_length)
    return first, max(min(length - start if step > 0 else start + 1, out_length), first)


@inlined
def _clear_nan(values: Array) -> None:
    """Looking runs in vector instructions, and replacing does not."""
    has_nan = False
    for at in range(len(values)):
        has_nan |= values[u64(at)] != values[u64(at)]
    for at in range(len(values) if has_nan else 0):
        if values[at] != values[at]:
            values[at] = 0


@kernel
def _move(
    planes: Array, maps: Array, fill: Any, reflect: bool, factors: Any, offsets: Any, out: Array
) -> None:
    count, depth, height, width = planes.shape
    out_height, out_width = out.shape[2:]
    # A batch that outgrows the caches is made a small plane at a time, and streamed past them.
    address = i64(out.ctypes.data)
    plane_bytes = out_height * out_width * out.itemsize
    streams = (
        out.nbytes > _CACHE_BYTES
        and plane_bytes <= _PLANE_BYTES
        and (address | plane_bytes) % _LINE == 0
    )
    pixels = planes.reshape(-1)
    target = np.empty(out_height * out_width, out.dtype) if streams else out.reshape(-1)
    turned = np.empty(height * width, planes.dtype)
    for row in range(count):
        # With swapped axes a plane is transposed first, so that lines always run across.
        swapped = maps[row, _SWAPPED]
        source = turned if swapped else pixels
        length, line_count = (height, width) if swapped else (width, height)
        start, step = maps[row, _LEFT - swapped], maps[row, _COLUMN_STEP - swapped]
        first_line, line_step = maps[row, _TOP + swapped], maps[row, _ROW_STEP + swapped]
        first, last = _within(start, step, length, out_width)
        top, bottom = _within(first_line, line_step, line_count, out_height)
        if last - first < LANES:
            top = bottom = 0
        has_edges = (last - first) * (bottom - top) < out_width * out_height
        for plane in range(depth):
            factor, offset = factors[plane], offsets[plane]
            origin = (row * depth + plane) * height * width
            to = 0 if streams else (row * depth + plane) * out_height * out_width
            if swapped:
                transpose(pixels, origin, height, width, turned, 0)
                origin = 0
            if reflect or top == bottom:
                for y in range(out_height):
                    line, lanes_follow = first_line + line_step * y, top <= y < bottom
                    base = origin + reflected(line, line_count) * length
                    for edge in range(out_width - (last - first) * lanes_follow):
                        x = edge if edge < first else edge + (last - first) * lanes_follow
                        shown = reflect or (0 <= line < line_count and first <= x < last)
                        value = (
                            source[base + reflected(start + step * x, length)] if shown else fill
                        )
                        target[to + y * out_width + x] = scaled_for(target, value, factor, offset)
            elif has_edges:
                blank = scaled_for(target, fill, factor, offset)
                size = out_height * out_width
                for at in range(0, size, LANES):
                    fill_lanes(target, to + min(at, size - LANES), blank)
            # Down a band of columns at a time, since a line alone is too short a loop.
            at = origin + first_line * length + start - (LANES - 1) * (step < 0)
            for band in range(top, bottom, _BAND):
                for lane in range(first, last, LANES):
                    x = min(lane, last - LANES)
                    for y in range(band, min(band + _BAND, bottom)):
                        line = at + line_step * length * y + step * x
                        copy_lanes(
                            target, to + y * out_width + x, source, line, step < 0, factor, offset
                        )
            if planes.itemsize == 4:  # Scaled floats, while their plane is still in the cache.
                _clear_nan(target[to : to + out_height * out_width])
            for at in range(0, plane_bytes if streams else 0, _LINE):
                stream_line(
                    address + (row * depth + plane) * plane_bytes + at, i64(target.ctypes.data) + at
                )
    finish_streaming(address)
