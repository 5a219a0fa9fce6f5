"""Random closed curves, and their pixels.

Only arithmetic and square roots are used, which round the same way on every machine.
"""

from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.jit import allocation_free, i64, inlined, u64
from feedline.kernels.random import GOLDEN, scramble

_MOST_POINTS, _MOST_PIXELS = 256, 1024
GRID = 128
#: Coordinates are relative to the anchor, which lies at the middle of ``grid``.
SHAPE = np.dtype(
    [
        ("curve", np.complex128, _MOST_POINTS + 1),
        ("points", np.int64),
        ("x", np.int16, _MOST_PIXELS),
        ("y", np.int16, _MOST_PIXELS),
        ("pixels", np.int64),
        *[(edge, np.int64) for edge in ("left", "right", "top", "bottom")],
        ("has_grid", np.int64),
        ("grid", np.int8, (GRID, GRID)),
    ],
    align=True,
)

_TRIES = 1000
# Along and across a chord, as a share of its length.
_WOBBLE = 0.175
# A side that is cut this finely is pressed into the ring; a coarser one is drawn again.
_COARSE_POINTS = 16
# Fitted, so that wide rings give the original's rounder, larger shapes.
_CORNER_OVER_INNER = 1.5
_KEPT_ELBOWS = 4


@inlined
def chance(rng_state: Array) -> float:
    """The next number in [0, 1) of a stream whose state is ``rng_state[0]``."""
    rng_state[0] += GOLDEN
    return i64(scramble(rng_state[0]) >> u64(11)) * 2.0**-53


@inlined
def norm(z: complex) -> float:
    return z.real * z.real + z.imag * z.imag


@inlined
def _in_square(rng_state: Array) -> complex:
    """Both parts uniform between -1 and 1."""
    rng_state[0] += GOLDEN
    bits = i64(scramble(rng_state[0]))
    return complex((bits >> 32) * 2.0**-31, ((bits << 32) >> 32) * 2.0**-31)


@inlined
def direction(rng_state: Array) -> complex:
    """A quarter of a uniform angle, by the series of its sine, taken four times."""
    angle = (chance(rng_state) - 0.5) * (np.pi / 2)
    square = angle * angle
    sine = angle * (1 + square * (-1 / 6 + square * (1 / 120 - square * (1 / 5040))))
    z = complex(np.sqrt(1 - sine * sine), sine)
    return (z * z) * (z * z)


@allocation_free
def draw_curve(shape: Any, rng_state: Array, outer: float, inner: float) -> bool:
    """A corner in each quarter turn, then sides whose middles stray at every scale."""
    curve, points = shape.curve, 32
    while points < min(4 * outer, _MOST_POINTS):
        points *= 2
    shape.points = points
    nearest = min(inner * _CORNER_OVER_INNER, 0.9 * outer) ** 2
    for _ in range(_TRIES):
        turn = direction(rng_state)
        for corner in range(0, points, points // 4):
            z = direction(rng_state)
            radius = np.sqrt(nearest + chance(rng_state) * (outer * outer - nearest))
            curve[corner] = complex(abs(z.real) * radius, abs(z.imag) * radius) * turn
            turn *= 1j
        curve[points] = curve[0]
        span, fits = points // 4, True
        while span > 1 and fits:
            for start in range(0, points, span):
                chord = curve[start + span] - curve[start]
                middle = curve[start] + chord * (0.5 + _WOBBLE * _in_square(rng_state))
                squared = norm(middle)
                if not inner * inner <= squared <= outer * outer:
                    fits = fits and points // span >= _COARSE_POINTS
                    middle *= (inner if squared < inner * inner else outer) / np.sqrt(squared)
                curve[start + span // 2] = middle
            span //= 2
        if fits:
            return True
    return False


@allocation_free
def trace(shape: Any, original: Any, factor: complex, flipped: int) -> None:
    """Give a shape the pixels of a curve: a closed chain, 8-connected and one pixel thick.

    Every rounding is symmetric about zero, so a flipped copy is an exact mirror image.
    """
    xs, ys, count, elbows = shape.x, shape.y, 0, 0
    x = y = 0
    # Detail finer than a pixel would only thicken a shrunken copy.
    stride = 4 if norm(factor) <= 1 / 8 else 2 if norm(factor) <= 1 / 2 else 1
    for point in range(0, original.points + 1, stride):
        z = original.curve[point]
        z = complex(-z.real if flipped else z.real, z.imag) * factor
        to_x, to_y = i64(np.rint(z.real)), i64(np.rint(z.imag))
        if point == 0:
            xs[0], ys[0], x, y, count = to_x, to_y, to_x, to_y, 1
        while (x != to_x or y != to_y) and count < _MOST_PIXELS:
            across, down = abs(to_x - x), abs(to_y - y)
            x += np.sign(to_x - x) * (2 * across > down)
            y += np.sign(to_y - y) * (2 * down > across)
            # A pixel between two that touch is not needed; a few are left, as thickenings.
            before = u64(max(count - 2, 0))
            elbow = (count > 1) & (abs((x - xs[before]) * (y - ys[before])) == 1)
            elbows += elbow
            count -= elbow & (elbows % _KEPT_ELBOWS != 0)
            xs[u64(count)], ys[u64(count)] = x, y
            count += 1
    shape.pixels, shape.has_grid = count - 1, 0
    left = right = top = bottom = 0
    for pixel in range(count):
        left, right = min(left, xs[pixel]), max(right, xs[pixel])
        top, bottom = min(top, ys[pixel]), max(bottom, ys[pixel])
    shape.left, shape.right, shape.top, shape.bottom = left, right, top, bottom
