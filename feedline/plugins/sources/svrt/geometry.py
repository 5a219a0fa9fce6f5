"""How two shapes relate, in pixels. The anchor of ``a`` lies at (dx, dy) from that of ``b``."""

from typing import Any

from feedline.kernels.jit import allocation_free, i64, inlined
from feedline.plugins.sources.svrt.outlines import GRID

_MIDDLE = GRID // 2
# A cell of a shape's grid: enclosed or ink; ink or one of its eight neighbours; ink.
# As int64, since numba compiles a function anew for each Python integer that it is given.
_NONE, _FILLED, _NEAR_INK, _INK = i64(0), i64(1), i64(2), i64(4)
_ONE = i64(1)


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
