"""The language that problems are stated in. A rule runs once, and records steps for the machine.

Points, offsets and factors are complex numbers: the real part is the column, the imaginary part
the row, and multiplying scales and turns.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import TypeAlias

SIDE = 128
_SPREAD = 21


class Op(IntEnum):
    """A step is ``(op, target, a, b, c)``. The machine relies on the order of the groups."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    CONJUGATE = auto()
    LENGTH = auto()
    REAL = auto()
    CHANCE = auto()
    DIRECTION = auto()
    STEPS = auto()
    COPY = auto()
    AT_LEAST = auto()
    OUTLINE = auto()
    PLACE = auto()
    PLACE_ANYWHERE = auto()
    PLACE_TOUCHING = auto()
    SPREAD = auto()
    APART = auto()
    INSIDE = auto()
    OUTSIDE = auto()


@dataclass(frozen=True)
class Value:
    """A number that each attempt works out anew."""

    scene: "Scene"
    register: int

    def __add__(self, other: "Number") -> "Value":
        return self.scene.compute(Op.ADD, self, other)

    def __sub__(self, other: "Number") -> "Value":
        return self.scene.compute(Op.SUBTRACT, self, other)

    def __rsub__(self, other: "Number") -> "Value":
        return self.scene.compute(Op.SUBTRACT, other, self)

    def __mul__(self, other: "Number") -> "Value":
        return self.scene.compute(Op.MULTIPLY, self, other)

    def __truediv__(self, other: "Number") -> "Value":
        return self.scene.compute(Op.DIVIDE, self, other)

    def __abs__(self) -> "Value":
        return self.scene.compute(Op.LENGTH, self)

    def conjugate(self) -> "Value":
        return self.scene.compute(Op.CONJUGATE, self)

    def real(self) -> "Value":
        return self.scene.compute(Op.REAL, self)


Number: TypeAlias = Value | complex


@dataclass(frozen=True)
class Shape:
    slot: int


@dataclass(frozen=True)
class Piece:
    """A shape on the canvas."""

    slot: int
    at: Value


class Scene:
    """Outlines are drawn first. The steps after them are repeated until nothing rejects them."""

    def __init__(self) -> None:
        self.outline_steps: list[tuple[int, ...]] = []
        self.steps: list[tuple[int, ...]] = []
        self.registers: list[complex] = []
        self.shapes: list[Shape] = []
        self.pieces: list[Piece] = []

    def outline(self, ring: tuple[float, float]) -> Shape:
        """A new random shape that stays between an outer and an inner radius."""
        outer, inner = map(self._register, ring)
        self.outline_steps.append((Op.OUTLINE, len(self.shapes), outer, inner, 0))
        return self._new_shape()

    def copy(self, shape: Shape, factor: Number = 1, flipped: bool = False) -> Shape:
        """The same curve, flipped left to right if asked, then multiplied by ``factor``."""
        steps = self.steps if isinstance(factor, Value) else self.outline_steps
        steps.append((Op.COPY, len(self.shapes), shape.slot, self._register(factor), flipped))
        return self._new_shape()

    def place(self, shape: Shape, at: Value | None = None, inside: Piece | None = None) -> Piece:
        """At a point or anywhere; clear of all other pieces, and outside all but ``inside``."""
        return self._relate(self._put(shape, at), Op.OUTSIDE, inside, Op.INSIDE)

    def place_apart(self, shape: Shape, at: Value | None = None) -> Piece:
        """Clear of all other pieces, whether inside or outside them."""
        return self._relate(self._put(shape, at), Op.APART)

    def place_touching(self, shape: Shape, other: Piece, most_shared: int) -> Piece:
        """In contact: counted with their interiors, the two share 1 to ``most_shared`` pixels."""
        at = self._result(Op.PLACE_TOUCHING, shape.slot, other.slot, most_shared)
        return self._relate(at, Op.OUTSIDE, other)

    def place_all(self, shapes: Sequence[Shape], points: Sequence[Value] = ()) -> list[Piece]:
        return [self.place(*pair) for pair in itertools.zip_longest(shapes, points)]

    def spread(self) -> None:
        """Any two anchors differ by at least 21 pixels in row or in column."""
        for a, b in itertools.combinations(self.pieces, 2):
            self.steps.append((Op.SPREAD, 0, a.at.register, b.at.register, _SPREAD))

    def at_least(self, larger: Number, smaller: Number) -> None:
        self.steps.append((Op.AT_LEAST, 0, self._register(larger), self._register(smaller), 0))

    def steps_at_least(self, a: Piece, b: Piece, count: int) -> None:
        """Steps are the row plus the column difference between the nearest ink pixels."""
        self.at_least(self._result(Op.STEPS, a.slot, b.slot, count), count)

    def steps_at_most(self, a: Piece, b: Piece, count: int) -> None:
        self.at_least(count, self._result(Op.STEPS, a.slot, b.slot, count + 1))

    def between(self, low: float, high: float) -> Value:
        return self.compute(Op.CHANCE) * (high - low) + low

    def direction(self) -> Value:
        """A number of length 1, at any angle."""
        return self.compute(Op.DIRECTION)

    def offset(self, reach: float) -> Value:
        return self.between(-reach, reach) + self.between(-reach, reach) * 1j

    def point(self) -> Value:
        return self.offset(SIDE / 2) + complex(SIDE - 1, SIDE - 1) / 2

    def compute(self, op: Op, *operands: Number) -> Value:
        return self._result(op, *map(self._register, operands))

    def _result(self, op: Op, a: int = 0, b: int = 0, c: int = 0) -> Value:
        result = Value(self, self._register(0))
        self.steps.append((op, result.register, a, b, c))
        return result

    def _register(self, number: Number) -> int:
        if isinstance(number, Value):
            return number.register
        self.registers.append(number)
        return len(self.registers) - 1

    def _new_shape(self) -> Shape:
        self.shapes.append(Shape(len(self.shapes)))
        return self.shapes[-1]

    def _put(self, shape: Shape, at: Value | None) -> Value:
        if at is None:
            return self._result(Op.PLACE_ANYWHERE, shape.slot)
        return self._result(Op.PLACE, shape.slot, at.register)

    def _relate(
        self, at: Value, to_all: Op, exception: Piece | None = None, to_it: Op | None = None
    ) -> Piece:
        piece = Piece(len(self.pieces), at)
        if exception and to_it:
            self.steps.append((to_it, 0, piece.slot, exception.slot, 0))
        others = [other for other in self.pieces if other != exception]
        self.steps += [(to_all, 0, piece.slot, other.slot, 0) for other in others]
        self.pieces.append(piece)
        return piece
