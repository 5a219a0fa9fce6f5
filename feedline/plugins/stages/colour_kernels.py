"""The compiled part of the colour stages. Pictures are N×bands×pixels."""

from typing import Any

import numpy as np

from feedline.core.batch import Array, Indices, Keys
from feedline.kernels.jit import f32, helper, i32, i64, inlined, kernel, u64
from feedline.kernels.pixels import reflected, store
from feedline.kernels.random import below, draw, fill_normal, subkey
from feedline.plugins.stages.policy_operations import Operation

_RED, _GREEN, _BLUE = f32(0.2989), f32(0.587), f32(0.114)
_SUMMED_AT_ONCE = 16
#: A smaller weight is lost in float32 beside the middle one.
_LEAST_WEIGHT = 1e-8
_BRIGHTNESS, _COLOR = int(Operation.BRIGHTNESS), int(Operation.COLOR)
_CONTRAST, _SHARPNESS = int(Operation.CONTRAST), int(Operation.SHARPNESS)
_POSTERIZE, _SOLARIZE = int(Operation.POSTERIZE), int(Operation.SOLARIZE)
_AUTO_CONTRAST, _EQUALIZE = int(Operation.AUTO_CONTRAST), int(Operation.EQUALIZE)


@inlined
def _clipped(value: Any, highest: Any) -> Any:
    return min(max(value, f32(0)), highest) if highest else value


@inlined
def _mean(values: Array, sums: Array) -> float:
    """Of the finite values. Several running sums vectorise where one would not."""
    sums[:] = 0
    whole, finite = len(values) - len(values) % len(sums), 0
    for start in range(0, whole, len(sums)):
        for lane in range(len(sums)):
            sums[lane] += values[start + lane]
    total = sums.sum()
    for at in range(whole, len(values)):
        total += values[at]
    if np.isfinite(total):
        return total / len(values)
    total = 0.0
    for value in values:
        total, finite = (total + value, finite + 1) if np.isfinite(value) else (total, finite)
    return total / max(finite, 1)


@inlined
def _hue_channel(sextant: Any, offset: Any, top: Any, chroma: Any) -> Any:
    angle = sextant + offset
    angle -= f32(6) * np.floor(angle * f32(1 / 6))
    return top - chroma * max(min(min(angle, f32(4) - angle), f32(1)), f32(0))


@inlined
def _turn_hue(reds: Array, greens: Array, blues: Array, turn: Any) -> None:
    for at in range(len(reds)):
        red, green, blue = reds[at], greens[at], blues[at]
        top = max(red, max(green, blue))
        chroma = top - min(red, min(green, blue))
        rise = green - blue if top == red else blue - red if top == green else red - green
        start = f32(0) if top == red else f32(2) if top == green else f32(4)
        sextant = start + rise / max(chroma, f32(1e-30)) + f32(6) * turn
        reds[at] = _hue_channel(sextant, f32(5), top, chroma)
        greens[at] = _hue_channel(sextant, f32(3), top, chroma)
        blues[at] = _hue_channel(sextant, f32(1), top, chroma)


@kernel
def jitter(pictures: Array, settings: Array, highest: Any, out: Array) -> None:
    """The first three bands, where there are three, are taken as red, green and blue."""
    count, depth, pixels = pictures.shape
    work = np.empty((depth, pixels), np.float32)
    sums = np.empty(_SUMMED_AT_ONCE)
    target = out.reshape(-1)
    for row in range(count):
        brightness, contrast, saturation, hue = settings[row]
        for band in range(depth):
            for at in range(pixels):
                work[band, at] = _clipped(f32(pictures[row, band, at]) * brightness, highest)
        if contrast != 1:
            grey = _mean(work[0], sums)
            if depth >= 3:
                grey = _RED * grey + _GREEN * _mean(work[1], sums) + _BLUE * _mean(work[2], sums)
            shift = f32(grey * (1 - contrast))
            for band in range(depth):
                for at in range(pixels):
                    work[band, at] = _clipped(work[band, at] * contrast + shift, highest)
        if depth >= 3 and saturation != 1:
            for at in range(pixels):
                luma = _RED * work[0, at] + _GREEN * work[1, at] + _BLUE * work[2, at]
                for band in range(3):
                    value = work[band, at] * saturation + luma * (f32(1) - saturation)
                    work[band, at] = _clipped(value, highest)
        if depth >= 3 and hue != 0:
            _turn_hue(work[0], work[1], work[2], hue)
        for band in range(depth):
            for at in range(pixels):
                store(target, (row * depth + band) * pixels + at, work[band, at], highest)


@kernel
def blur(planes: Array, weights: Array, highest: Any, out: Array) -> None:
    """Of N×planes×H×W. A row of ``weights`` has the middle one, and then those to either side."""
    count, depth, height, width = planes.shape
    padded = np.empty(width + 2 * weights.shape[1], np.float32)
    sums = np.empty(width, np.float32)
    for row in range(count):
        own, reach = weights[row], weights.shape[1] - 1
        while own[reach] < _LEAST_WEIGHT:
            reach -= 1
        line = padded[reach:]
        for number in range(depth * height):
            plane, y = planes[row, number // height], number % height
            middle, weight = plane[y], own[0]
            for x in range(width):
                line[x] = weight * f32(middle[x])
            for away in range(1, reach + 1):
                above, under = (
                    plane[reflected(y - away, height)],
                    plane[reflected(y + away, height)],
                )
                weight = own[away]
                for x in range(width):
                    line[x] += weight * (f32(above[x]) + f32(under[x]))
            for away in range(1, reach + 1):
                padded[reach - away] = line[reflected(-away, width)]
                line[width - 1 + away] = line[reflected(width - 1 + away, width)]
            weight = own[0]
            for x in range(width):
                sums[x] = weight * line[x]
            for away in range(1, reach + 1):
                left, right, weight = padded[reach - away :], padded[reach + away :], own[away]
                for x in range(width):
                    sums[x] += weight * (left[x] + right[x])
            target = out[row, number // height, y]
            for x in range(width):
                store(target, x, sums[x], highest)


@kernel
def make_grey(pictures: Array) -> None:
    """In place. Integers are truncated, as torchvision's are."""
    for row in range(len(pictures)):
        red, green, blue = pictures[row, 0], pictures[row, 1], pictures[row, 2]
        for at in range(len(red)):
            grey = _RED * f32(red[at]) + _GREEN * f32(green[at]) + _BLUE * f32(blue[at])
            red[at] = green[at] = blue[at] = grey


@kernel
def solarize(values: Array, threshold: Any, top: Any, out: Array) -> None:
    for at in range(len(values)):
        value = f32(values[at])
        out[at] = top - value if value >= threshold else value


@kernel
def jitter_bands(pictures: Array, contrast: Array, brightness: Array, out: Array) -> None:
    sums = np.empty(_SUMMED_AT_ONCE)
    for row in range(pictures.shape[0]):
        for band in range(pictures.shape[1]):
            factor = f32(contrast[row, band])
            shift = f32(_mean(pictures[row, band], sums) * (brightness[row, band] - factor))
            for at in range(pictures.shape[2]):
                out[row, band, at] = f32(pictures[row, band, at]) * factor + shift


@kernel
def add_noise(values: Array, keys: Keys, std: Any, highest: Any, out: Array) -> None:
    noise = np.empty(values.shape[1], np.float32)
    for row in range(len(values)):
        fill_normal(keys[row], noise)
        target = out[row]
        for at in range(len(noise)):
            store(target, at, f32(values[row, at]) + std * noise[at], highest)


@kernel
def fill_with_noise(planes: Array, rows: Array, boxes: Array, keys: Keys, highest: Any) -> None:
    """A box of some rows of N×bands×H×W."""
    for row in rows:
        top, left, high, wide = boxes[row]
        # The box came from the key's own draws.
        key, noise = subkey(keys[row], 0), np.empty(planes.shape[1] * high * wide, np.float32)
        if highest:
            for at in range(len(noise)):
                noise[at] = below(draw(key, at), i64(highest) + 1)
        else:
            fill_normal(key, noise)
        for line in range(planes.shape[1] * high):
            target, own = planes[row, line // high, top + line % high, left:], noise[line * wide :]
            for at in range(wide):
                target[at] = own[at]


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
