"""The 23 problems. Each states how a picture of one label is laid out."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from feedline.plugins.sources.svrt.scene import SIDE, Scene, Shape, Value

# Outer and inner radius.
TINY, MEDIUM, LARGE = (10, 1), (21, 2), (48, 21)
VARIABLE = (42, 4)  # At its largest; a shape is a quarter to the whole of this.

SAME_DIFFERENT, SPATIAL = "same-different", "spatial"
Rule = Callable[..., None]


@dataclass(frozen=True)
class Problem:
    family: str
    #: ``rule(scene, label)``, with ``rare=True`` for the rarer of two kinds of label 0.
    rule: Rule
    rare_share: float


PROBLEMS: dict[int, Problem] = {}


def problem(number: int, family: str, rare_share: float = 0) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        PROBLEMS[number] = Problem(family, rule, rare_share)
        return rule

    return register


def copies(s: Scene, ring: tuple[float, float], *counts: int) -> list[Shape]:
    """One new outline for each count, that many times."""
    return [shape for count in counts for shape in [s.outline(ring)] * count]


def in_line(s: Scene, margin: float = 0.25) -> list[Value]:
    """One end, a point between, the other end."""
    start, end = s.point(), s.point()
    return [start, start + (end - start) * s.between(margin, 1 - margin), end]


def square(s: Scene) -> list[Value]:
    centre, corner = s.point(), s.direction() * s.between(14, 84)
    return [centre + corner, centre + corner * 1j, centre - corner, centre - corner * 1j]


def mirrored(point: Value) -> Value:
    return SIDE - 1 - point.conjugate()


@problem(1, SAME_DIFFERENT)
def identical_pair(s: Scene, label: int) -> None:
    s.place_all(copies(s, (26, 2.5), *([2] if label else [1, 1])))


@problem(2, SPATIAL)
def hugging_or_central(s: Scene, label: int) -> None:
    large = s.place(s.outline(LARGE))
    tiny = s.place(s.outline(TINY), large.at + s.offset(44 if label else 22), inside=large)
    if label:
        s.steps_at_most(tiny, large, 2)
    else:
        s.steps_at_least(tiny, large, 18)


@problem(3, SPATIAL)
def two_pairs_or_a_triple(s: Scene, label: int) -> None:
    first = [s.place(s.outline(MEDIUM))]
    second = [s.place(s.outline(MEDIUM))]
    for group in (first, second if label else first):
        group.append(s.place_touching(s.outline(MEDIUM), group[-1], most_shared=3))
    for a, b in itertools.product(first, second):
        s.steps_at_least(a, b, 18)


@problem(4, SPATIAL)
def inside_or_outside(s: Scene, label: int) -> None:
    large = s.place(s.outline(LARGE))
    s.place(s.outline(TINY), inside=large if label else None)


@problem(5, SAME_DIFFERENT)
def two_identical_pairs(s: Scene, label: int) -> None:
    s.place_all(copies(s, MEDIUM, *([2, 2] if label else [1, 1, 1, 1])))


@problem(6, SPATIAL)
def pairs_equally_far_apart(s: Scene, label: int) -> None:
    one, other = s.outline(TINY), s.outline(TINY)
    a, b, c = s.place_all([one, one, other])
    span = abs(a.at - b.at)
    d = s.place(other, c.at + s.direction() * span if label else None)
    s.spread()
    if not label:
        s.at_least(abs(abs(c.at - d.at) - span), 21)


@problem(7, SAME_DIFFERENT)
def triples_or_pairs(s: Scene, label: int) -> None:
    s.place_all(copies(s, MEDIUM, *([3, 3] if label else [2, 2, 2])))


@problem(8, SPATIAL, rare_share=0.17)
def scaled_copy_inside(s: Scene, label: int, rare: bool = False) -> None:
    outline = s.outline(LARGE)
    half = s.copy(s.outline(LARGE) if rare else outline, 0.5)
    large = s.place(outline)
    s.place(half, inside=large if label or rare else None)


@problem(9, SPATIAL)
def big_one_at_an_end(s: Scene, label: int) -> None:
    big = s.outline(MEDIUM)
    half = s.copy(big, 0.5)
    s.place_all([big, half, half] if label else [half, big, half], in_line(s))


@problem(10, SPATIAL)
def on_a_square(s: Scene, label: int) -> None:
    s.place_all(copies(s, TINY, 4), square(s) if label else ())
    s.spread()


@problem(11, SPATIAL)
def in_contact(s: Scene, label: int) -> None:
    big, small = s.place(s.outline((48, 16))), s.outline((21, 7))
    if label:
        s.place_touching(small, big, most_shared=4)
    else:
        s.steps_at_least(s.place(small), big, 11)


@problem(12, SPATIAL)
def big_one_at_the_apex(s: Scene, label: int) -> None:
    big, (one, other) = s.outline((21, 10)), copies(s, (10, 5), 1, 1)
    apex, end = s.point(), s.point()
    # The tangent of half an angle of 9 to 45 degrees, to either side.
    slope = s.between(-0.4142, 0.4142)
    s.at_least(abs(slope), 0.0787)
    turned = apex + (end - apex) * (slope * 1j + 1) / (1 - slope * 1j)
    s.place_all([big, one, other] if label else [one, big, other], [apex, end, turned])


@problem(13, SPATIAL)
def same_offsets(s: Scene, label: int) -> None:
    a, b = s.place_all(copies(s, (32, 16), 2))
    small = s.outline((10, 5))
    c = s.place_apart(small)
    d = s.place_apart(small, c.at - a.at + b.at if label else None)
    s.steps_at_most(c, a, 34)
    s.steps_at_most(d, b, 34)
    for own, other in () if label else ((c, d), (d, c)):
        s.at_least(abs((own.at - a.at) - (other.at - b.at)), 32)


@problem(14, SPATIAL)
def three_in_line(s: Scene, label: int) -> None:
    pieces = s.place_all(copies(s, TINY, 3), in_line(s, margin=0) if label else ())
    a, b, c = (piece.at for piece in pieces)
    if not label:
        twice_the_area = abs(((b - a) * (c - a).conjugate() * 1j).real())
        for side in (b - a, c - b, a - c):
            s.at_least(twice_the_area / abs(side), 6.01)


@problem(15, SAME_DIFFERENT)
def four_identical_on_a_square(s: Scene, label: int) -> None:
    s.place_all(copies(s, TINY, *([4] if label else [1, 1, 1, 1])), square(s))
    s.spread()


@problem(16, SAME_DIFFERENT)
def mirror_image(s: Scene, label: int) -> None:
    shape = s.outline(TINY)
    partner = s.copy(shape, flipped=True) if label else shape
    for _ in range(3):
        s.place(partner, mirrored(s.place(shape).at))


@problem(17, SPATIAL)
def odd_one_equally_far(s: Scene, label: int) -> None:
    odd = s.place(s.outline(TINY)).at
    centre = odd if label else odd + s.direction() * s.between(22, 40)
    radius = s.between(24, 52)
    for shape in copies(s, TINY, 3):
        s.place(shape, centre + s.direction() * radius)
    s.spread()


@problem(18, SPATIAL)
def mirrored_positions(s: Scene, label: int) -> None:
    shape, shifts = s.outline(TINY), []
    for _ in range(3):
        image = mirrored(s.place(shape).at)
        partner = s.place(shape, image if label else image - image.real() + s.between(0, SIDE - 1))
        shifts.append(abs(partner.at - image))
    if not label:
        s.at_least(shifts[0] + shifts[1] + shifts[2], 6)


@problem(19, SAME_DIFFERENT)
def same_up_to_scale(s: Scene, label: int) -> None:
    for outline in copies(s, VARIABLE, *([2] if label else [1, 1])):
        s.place(s.copy(outline, s.between(0.25, 1)), s.point())


@problem(20, SAME_DIFFERENT)
def mirrored_across_the_bisector(s: Scene, label: int) -> None:
    one, other = copies(s, (16, 2), *([2] if label else [1, 1]))
    at, partner_at = s.place(one).at, s.point()
    line = partner_at - at
    s.at_least(abs(line), 1)
    s.place(s.copy(other, line / line.conjugate(), flipped=True), partner_at)


@problem(21, SAME_DIFFERENT)
def same_up_to_scale_and_rotation(s: Scene, label: int) -> None:
    for outline in copies(s, VARIABLE, *([2] if label else [1, 1])):
        s.place(s.copy(outline, s.direction() * s.between(0.25, 1)), s.point())


@problem(22, SAME_DIFFERENT)
def three_identical_in_line(s: Scene, label: int) -> None:
    s.place_all(copies(s, TINY, *([3] if label else [1, 1, 1])), in_line(s))


@problem(23, SPATIAL, rare_share=0.28)
def one_inside_one_outside(s: Scene, label: int, rare: bool = False) -> None:
    large = s.place(s.outline(LARGE))
    s.place(s.outline(TINY), inside=large if label or rare else None)
    s.place(s.outline(TINY), inside=large if rare else None)
