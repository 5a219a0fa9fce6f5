"""The one kernel that carries out the steps of every problem."""

from typing import Any

import numpy as np

from feedline.core.batch import Array, Keys
from feedline.kernels.jit import allocation_free, i64, inlined, kernel
from feedline.plugins.sources.svrt import outlines
from feedline.plugins.sources.svrt.outlines import chance
from feedline.plugins.sources.svrt.scene import SIDE, Op, Scene

#: New outlines are drawn when this many layouts of the old ones have been rejected.
_LAYOUTS = 200
_OUTLINE_SETS = 500
_CONTACT_TRIES = 100
# The outermost rows and columns stay blank.
_FIRST, _LAST = 1, SIDE - 2
_SHAPE, _X, _Y = range(3)


class Programs:
    """Scenes as arrays, with a row for each."""

    def __init__(self, scenes: list[Scene]) -> None:
        #: The number of outline steps, and of all steps.
        self._lengths = np.cumsum([[len(s.outline_steps), len(s.steps)] for s in scenes], axis=1)
        self._steps = np.zeros((len(scenes), self._lengths.max(), 5), np.int64)
        self._registers = np.zeros((len(scenes), max(len(s.registers) for s in scenes)), complex)
        for row, scene in enumerate(scenes):
            self._steps[row, : self._lengths[row, 1]] = scene.outline_steps + scene.steps
            self._registers[row, : len(scene.registers)] = scene.registers
        self._most_shapes = max(len(s.shapes) for s in scenes)
        self._most_pieces = max(len(s.pieces) for s in scenes)

    def draw(self, scenes: Array, keys: Keys, images: Array) -> int:
        """Fill the images. Returns the first row for which no layout was found, or -1."""
        shapes = np.empty(self._most_shapes, outlines.SHAPE)
        pieces = np.empty((self._most_pieces, 3), np.int64)
        rng_state = np.empty(1, np.uint64)
        program = self._steps, self._lengths, self._registers.copy()
        return _draw(*program, shapes, pieces, rng_state, scenes, keys, images)


@inlined
def _below(rng_state: Array, bound: int) -> int:
    return i64(chance(rng_state) * bound)


@inlined
def _compute(op: int, a: complex, b: complex, rng_state: Array) -> complex:
    if op == Op.ADD:
        return a + b
    if op == Op.SUBTRACT:
        return a - b
    if op == Op.MULTIPLY:
        return a * b
    if op == Op.DIVIDE:
        return a * complex(b.real, -b.imag) * (1 / outlines.norm(b))
    if op == Op.CONJUGATE:
        return complex(a.real, -a.imag)
    if op == Op.LENGTH:
        return complex(np.sqrt(outlines.norm(a)), 0.0)
    if op == Op.REAL:
        return complex(a.real, 0.0)
    return complex(chance(rng_state), 0.0) if op == Op.CHANCE else outlines.direction(rng_state)


@allocation_free
def _touching(shape: Any, other: Any, most_shared: int, rng_state: Array) -> tuple[int, int]:
    """An offset that brings a shape into contact with another, or one far off the canvas."""
    for _ in range(_CONTACT_TRIES):
        own, theirs = _below(rng_state, shape.pixels), _below(rng_state, other.pixels)
        dx, dy = other.x[theirs] - shape.x[own], other.y[theirs] - shape.y[own]
        if outlines.in_contact(shape, other, dx, dy, most_shared):
            return dx, dy
    return 2 * SIDE, 0


@allocation_free
def _holds(op: int, a: Any, b: Any, dx: int, dy: int) -> bool:
    if op == Op.INSIDE and not outlines.enclosed(a, b, dx, dy):
        return False
    if op == Op.OUTSIDE and (outlines.enclosed(a, b, dx, dy) or outlines.enclosed(b, a, -dx, -dy)):
        return False
    return outlines.apart(a, b, dx, dy)


@allocation_free
def _run(
    steps: Array,
    start: int,
    stop: int,
    values: Array,
    shapes: Array,
    pieces: Array,
    rng_state: Array,
) -> int:
    """Carry out some steps. Returns the number of pieces placed, or -1 for a rejection."""
    placed = 0
    for at in range(start, stop):
        op, target, a, b, c = steps[at, 0], steps[at, 1], steps[at, 2], steps[at, 3], steps[at, 4]
        if op <= Op.DIRECTION:
            values[target] = _compute(op, values[a], values[b], rng_state)
        elif op >= Op.APART or op == Op.STEPS:
            one, other = shapes[pieces[a, _SHAPE]], shapes[pieces[b, _SHAPE]]
            dx, dy = pieces[a, _X] - pieces[b, _X], pieces[a, _Y] - pieces[b, _Y]
            if op == Op.STEPS:
                values[target] = outlines.steps_between(one, other, dx, dy, c)
            elif not _holds(op, one, other, dx, dy):
                return -1
        elif op == Op.AT_LEAST:
            if not values[a].real >= values[b].real:
                return -1
        elif op == Op.SPREAD:
            gap = values[a] - values[b]
            if max(abs(gap.real), abs(gap.imag)) < c:
                return -1
        elif op == Op.COPY:
            outlines.trace(shapes[target], shapes[a], values[b], c)
        elif op == Op.OUTLINE:
            if not outlines.draw_curve(shapes[target], rng_state, values[a].real, values[b].real):
                return -1
            outlines.trace(shapes[target], shapes[target], 1 + 0j, c)
        else:
            shape = shapes[a]
            left, top = _FIRST - shape.left, _FIRST - shape.top
            right, bottom = _LAST - shape.right, _LAST - shape.bottom
            if op == Op.PLACE:
                x, y = i64(np.rint(values[b].real)), i64(np.rint(values[b].imag))
            elif op == Op.PLACE_ANYWHERE:
                x = left + _below(rng_state, right - left + 1)
                y = top + _below(rng_state, bottom - top + 1)
            else:
                dx, dy = _touching(shape, shapes[pieces[b, _SHAPE]], c, rng_state)
                x, y = pieces[b, _X] + dx, pieces[b, _Y] + dy
            if not (left <= x <= right and top <= y <= bottom):
                return -1
            pieces[placed, _SHAPE], pieces[placed, _X], pieces[placed, _Y] = a, x, y
            values[target] = complex(x, y)
            placed += 1
    return placed


@kernel
def _draw(
    steps: Array,
    lengths: Array,
    registers: Array,
    shapes: Array,
    pieces: Array,
    rng_state: Array,
    scenes: Array,
    keys: Keys,
    images: Array,
) -> int:
    for row in range(len(scenes)):
        scene, rng_state[0], placed = scenes[row], keys[row], -1
        # One loop over outlines and layouts alike, so that the steps are compiled only once.
        has_outlines = False
        for attempt in range(_OUTLINE_SETS * _LAYOUTS):
            has_outlines = has_outlines and attempt % _LAYOUTS != 0
            start = lengths[scene, 0] if has_outlines else 0
            stop = lengths[scene, 1] if has_outlines else lengths[scene, 0]
            placed = _run(steps[scene], start, stop, registers[scene], shapes, pieces, rng_state)
            if placed > 0:
                break
            has_outlines = has_outlines or placed == 0
        if placed <= 0:
            return row
        image = images[row]
        for pixel in range(SIDE * SIDE):
            image[pixel] = 255
        for piece in range(placed):
            shape = shapes[pieces[piece, _SHAPE]]
            anchor = pieces[piece, _Y] * SIDE + pieces[piece, _X]
            for pixel in range(shape.pixels):
                image[anchor + shape.y[pixel] * SIDE + shape.x[pixel]] = 0
    return -1
