"""Copying windows of pixels, and scaling them on the way."""

from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.core.jit import f32, inlined, kernel, u64

_TOP, _LEFT, _ROW_STEP, _COLUMN_STEP, _SWAPPED = range(5)
_SCALED_DIRECTLY = ("uint8", "uint16", "float32")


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
        out = np.empty(shape, np.float32)
        _move(_scalable(planes), maps, _scalable(fill)[0], reflect, *scaling, out)
        return out
    # Copied as bits, so that one compiled kernel serves every dtype of a width.
    bits, out = np.dtype(f"u{planes.itemsize}"), np.empty(shape, planes.dtype)
    _move(planes.view(bits), maps, fill.view(bits)[0], reflect, None, None, out.view(bits))
    return out


def scale(values: Array, factors: Array, offsets: Array) -> Array:
    """``values * factor + offset`` in float32, for values of shape outer×channels×inner."""
    out = np.empty(values.shape, np.float32)
    _scale(np.require(_scalable(values), requirements=["C", "A", "W"]), factors, offsets, out)
    return out


def _scalable(values: Array) -> Array:
    return values if values.dtype.name in _SCALED_DIRECTLY else values.astype(np.float32)


@kernel
def _scale(values: Array, factors: Array, offsets: Array, out: Array) -> None:
    for outer in range(values.shape[0]):
        for channel in range(values.shape[1]):
            factor, offset = factors[channel], offsets[channel]
            for inner in range(values.shape[2]):
                out[outer, channel, inner] = f32(values[outer, channel, inner]) * factor + offset


@kernel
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
def _reflected(index: int, size: int) -> int:
    index = abs(index) % max(2 * size - 2, 1)
    return min(index, max(2 * size - 2, 1) - index)


@inlined
def _scaled(value: Any, factor: Any, offset: Any) -> Any:
    return value if factor is None else f32(value) * factor + offset


@inlined
def _entry(table: Any, index: int) -> Any:
    return None if table is None else table[index]


@kernel
def _move(
    planes: Array, maps: Array, fill: Any, reflect: bool, factors: Any, offsets: Any, out: Array
) -> None:
    count, depth, height, width = planes.shape
    out_height, out_width = out.shape[2:]
    source, target = planes.reshape(-1), out.reshape(-1)
    for row in range(count):
        # Lines of the output run across the input, or down it when the axes are swapped.
        along, lines = (_TOP, _LEFT) if maps[row, _SWAPPED] else (_LEFT, _TOP)
        length, line_count = (height, width) if along == _TOP else (width, height)
        stride, line_stride = (width, 1) if along == _TOP else (1, width)
        start, step = maps[row, along], maps[row, _ROW_STEP + along]
        # The part of each line that lies within the input.
        first = min(max(-start if step > 0 else start - length + 1, 0), out_width)
        last = max(min(length - start if step > 0 else start + 1, out_width), first)
        for plane in range(depth):
            factor, offset = _entry(factors, plane), _entry(offsets, plane)
            blank = _scaled(fill, factor, offset)
            for y in range(out_height):
                to = ((row * depth + plane) * out_height + y) * out_width
                line = maps[row, lines] + maps[row, _ROW_STEP + lines] * y
                if not 0 <= line < line_count:
                    if not reflect:
                        for x in range(out_width):
                            target[u64(to + x)] = blank
                        continue
                    line = _reflected(line, line_count)
                base = (row * depth + plane) * height * width + line * line_stride
                at, begin = base + (start + step * first) * stride, to + first
                # Three loops, since the first two vectorise.
                if step * stride == 1:
                    for x in range(last - first):
                        target[u64(begin + x)] = _scaled(source[u64(at + x)], factor, offset)
                elif step * stride == -1:
                    for x in range(last - first):
                        target[u64(begin + x)] = _scaled(source[u64(at - x)], factor, offset)
                else:
                    for x in range(last - first):
                        value = source[u64(at + x * step * stride)]
                        target[u64(begin + x)] = _scaled(value, factor, offset)
                for edge in range(out_width - (last - first)):
                    x = edge if edge < first else edge + last - first
                    if reflect:
                        value = source[u64(base + _reflected(start + step * x, length) * stride)]
                        target[u64(to + x)] = _scaled(value, factor, offset)
                    else:
                        target[u64(to + x)] = blank
