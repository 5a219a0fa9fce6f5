"""Random closed curves, their pixels, and how two of them relate.

Only arithmetic and square roots are used, which round the same way on every machine. Where
two shapes are compared, the anchor of ``a`` lies at (dx, dy) from that of ``b``.
"""

from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.jit import allocation_free, i64, inlined, u64
from feedline.kernels.random import GOLDEN, scramble

_MOST_POINTS, _MOST_PIXELS = 256, 1024
_GRID = 128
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
        ("grid", np.int8, (_GRID, _GRID)),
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
_MIDDLE = _GRID // 2
# A cell of a shape's grid: enclosed or ink; ink or one of its eight neighbours; ink.
# As int64, since numba compiles a function anew for each Python integer that it is given.
_NONE, _FILLED, _NEAR_INK, _INK = i64(0), i64(1), i64(2), i64(4)
_ONE = i64(1)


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


@allocation_free
def _make_grid(shape: Any) -> None:
    grid, xs, ys = shape.grid, shape.x, shape.y
    rows = range(_MIDDLE + shape.top - 1, _MIDDLE + shape.bottom + 2)
    columns = range(_MIDDLE + shape.left - 1, _MIDDLE + shape.right + 2)
    for row in rows:
        for column in columns:
            grid[row, column] = 0
    # Where the chain crosses between two rows, the winding number changes along the upper one.
    for pixel in range(shape.pixels):
        rise = ys[pixel + 1] - ys[pixel]
        upper = pixel + (rise < 0)
        grid[_MIDDLE + ys[upper], _MIDDLE + xs[upper]] += rise
    for row in rows:
        winding = 0
        for column in columns:
            winding += grid[row, column]
            grid[row, column] = winding != 0
    for pixel in range(shape.pixels):
        row, column = _MIDDLE + ys[pixel], _MIDDLE + xs[pixel]
        grid[row, column] |= _FILLED | _INK
        for near in range(9):
            grid[row - 1 + near // 3, column - 1 + near % 3] |= _NEAR_INK
    shape.has_grid = 1


@inlined
def _cell(shape: Any, x: int, y: int) -> int:
    if not (shape.left - 1 <= x <= shape.right + 1 and shape.top - 1 <= y <= shape.bottom + 1):
        return 0
    return i64(shape.grid[_MIDDLE + y, _MIDDLE + x])


@allocation_free
def _pixels_on(a: Any, b: Any, dx: int, dy: int, having: int, lacking: int, limit: int) -> int:
    """How many pixels of ``a``, up to ``limit``, lie on some kind of cell of ``b``."""
    if not b.has_grid:
        _make_grid(b)
    count = 0
    for pixel in range(a.pixels):
        count += _cell(b, a.x[pixel] + dx, a.y[pixel] + dy) & (having | lacking) == having
        if count >= limit:
            break
    return count


@inlined
def _box_gap(a: Any, b: Any, dx: int, dy: int) -> int:
    """Above 1 if a blank row or column lies between the bounding boxes."""
    across = max(a.left + dx - b.right, b.left - a.right - dx)
    return max(across, a.top + dy - b.bottom, b.top - a.bottom - dy)


@allocation_free
def steps_between(a: Any, b: Any, dx: int, dy: int, limit: int) -> int:
    """The row plus the column difference between the nearest ink pixels, or else ``limit``."""
    if _box_gap(a, b, dx, dy) >= limit:
        return limit
    for other in range(b.pixels):
        x, y = b.x[other] - dx, b.y[other] - dy
        if max(a.left - x, x - a.right, 0) + max(a.top - y, y - a.bottom, 0) < limit:
            for pixel in range(a.pixels):
                limit = min(limit, abs(a.x[pixel] - x) + abs(a.y[pixel] - y))
    return limit


@allocation_free
def apart(a: Any, b: Any, dx: int, dy: int) -> bool:
    """The outlines do not touch, even diagonally."""
    return _box_gap(a, b, dx, dy) > 1 or not _pixels_on(a, b, dx, dy, _NEAR_INK, _NONE, _ONE)


@allocation_free
def enclosed(a: Any, b: Any, dx: int, dy: int) -> bool:
    """Whether ``a`` is inside ``b``, given that they are apart."""
    if not (b.left < a.left + dx and a.right + dx < b.right):
        return False
    if not (b.top < a.top + dy and a.bottom + dy < b.bottom):
        return False
    if not b.has_grid:
        _make_grid(b)
    return _cell(b, a.x[0] + dx, a.y[0] + dy) & _FILLED != 0


@allocation_free
def in_contact(a: Any, b: Any, dx: int, dy: int, most_shared: int) -> bool:
    shared = _pixels_on(a, b, dx, dy, _FILLED, _NONE, most_shared + 1)
    if 0 < shared <= most_shared:
        shared += _pixels_on(b, a, -dx, -dy, _FILLED, _INK, most_shared + 1)
    return 0 < shared <= most_shared
