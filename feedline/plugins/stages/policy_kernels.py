"""The policies' operations on the values of uint8 pictures, which truncate as torchvision's do."""

from typing import Any

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.kernels.jit import f32, helper, i32, inlined, kernel, u64
from feedline.plugins.stages.policy_operations import Operation

_BRIGHTNESS, _COLOR = int(Operation.BRIGHTNESS), int(Operation.COLOR)
_CONTRAST, _SHARPNESS = int(Operation.CONTRAST), int(Operation.SHARPNESS)
_POSTERIZE, _SOLARIZE = int(Operation.POSTERIZE), int(Operation.SOLARIZE)
_AUTO_CONTRAST, _EQUALIZE = int(Operation.AUTO_CONTRAST), int(Operation.EQUALIZE)


@inlined
def _byte(value: Any) -> Any:
    return i32(min(max(value, f32(0)), f32(255)))


@helper
def _fill_grey(picture: Array, grey: Array) -> None:
    if len(picture) < 3:
        for at in range(len(grey)):
            grey[at] = picture[0, at]
        return
    red, green, blue = picture[0], picture[1], picture[2]
    for at in range(len(grey)):
        value = f32(0.2989) * f32(red[at]) + f32(0.587) * f32(green[at])
        grey[at] = i32(value + f32(0.114) * f32(blue[at]))


@helper
def _blend(band: Array, other: Array, factor: Any, rest: Any, out: Array) -> None:
    for at in range(len(band)):
        out[at] = _byte(factor * f32(band[at]) + rest * f32(other[at]))


@helper
def _line(band: Array, low: Any, factor: Any, shift: Any, out: Array) -> None:
    for at in range(len(band)):
        out[at] = _byte((f32(band[at]) - low) * factor + shift)


@helper
def _sharpen(band: Array, width: int, factor: Any, rest: Any, out: Array) -> None:
    for at in range(len(band)):
        out[at] = band[at]
    for start in range(width, len(band) - width, width):
        above, own, below = band[start - width :], band[start:], band[start + width :]
        target = out[start + 1 :]
        for x in range(width - 2):
            total = i32(above[x] + above[x + 1] + above[x + 2] + own[x] + own[x + 2])
            total = i32(total + i32(below[x] + below[x + 1] + below[x + 2]) + 5 * i32(own[x + 1]))
            blur = f32(i32(f32(total) * f32(1 / 13) + f32(0.5)))
            target[x] = _byte(factor * f32(own[x + 1]) + rest * blur)


@helper
def _equalize(band: Array, out: Array) -> None:
    # Neighbours are often equal, and would wait for each other on one counter.
    counts = np.zeros((4, 256), np.int32)
    for at in range(len(band)):
        counts[at & 3, band[at]] += 1
    table, below, brightest = np.empty(256, np.uint8), 0, 0
    for value in range(256):
        counts[0, value] += counts[1, value] + counts[2, value] + counts[3, value]
        brightest = counts[0, value] or brightest
    step = (len(band) - brightest) // 255
    for value in range(256):
        table[value] = min((below + step // 2) // step, 255) if step else value
        below += counts[0, value]
    for at in range(len(band)):
        out[at] = table[u64(band[at])]


@helper
def _stretch(band: Array, out: Array) -> None:
    least, most = band[0], band[0]
    for at in range(len(band)):
        least, most = min(least, band[at]), max(most, band[at])
    low, span = (f32(least), f32(most - least)) if least < most else (f32(0), f32(255))
    # The small shift keeps a whole result from being truncated to the number below.
    _line(band, low, f32(255) / span, f32(1e-3), out)


@kernel
def change_values(
    pictures: Array, width: int, rows: Indices, operations: Indices, strengths: Array, out: Array
) -> None:
    """Of some rows of N×bands×pixels. Any other operation copies."""
    _, depth, pixels = pictures.shape
    grey = np.empty(pixels, np.uint8)
    for row in rows:
        operation, strength = operations[row], strengths[row]
        factor, rest, mean = f32(1 + strength), f32(-strength), 0.0
        if operation in (_COLOR, _CONTRAST):
            _fill_grey(pictures[row], grey)
        if operation == _CONTRAST:
            total = 0
            for at in range(pixels):
                total += grey[at]
            mean = total / pixels
        for number in range(depth):
            band, target = pictures[row, number], out[row, number]
            if operation in (_BRIGHTNESS, _CONTRAST):
                _line(band, f32(0), factor, rest * f32(mean), target)
            elif operation == _COLOR and number < 3 <= depth:
                _blend(band, grey, factor, rest, target)
            elif operation == _SHARPNESS:
                _sharpen(band, width, factor, rest, target)
            elif operation == _AUTO_CONTRAST:
                _stretch(band, target)
            elif operation == _EQUALIZE:
                _equalize(band, target)
            elif operation == _SOLARIZE:
                threshold = i32(np.ceil(strength))
                for at in range(pixels):
                    target[at] = 255 - band[at] if band[at] >= threshold else band[at]
            else:
                kept = i32(255 << (8 - i32(strength)) if operation == _POSTERIZE else 255)
                for at in range(pixels):
                    target[at] = band[at] & kept
