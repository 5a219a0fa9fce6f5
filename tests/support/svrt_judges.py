"""Labels from pixels alone. A judge returns 1, 0, or None when the picture fits neither rule."""

import itertools
from collections import Counter

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree, distance

EIGHT = np.ones((3, 3))


class Piece:
    def __init__(self, ink):
        self.ink = ink
        self.points = np.argwhere(ink)
        self.centre = complex(*self.points.mean(axis=0)[::-1])
        self.form = (self.points - self.points.min(axis=0)).tobytes()

    def inside(self, other):
        return bool(ndimage.binary_fill_holes(other.ink)[self.ink].all())

    def steps(self, other):
        return distance.cdist(self.points, other.points, "cityblock").min()

    def outline(self):
        """Its points about the centroid of its area, that centroid, and its radius."""
        area = np.argwhere(ndimage.binary_fill_holes(self.ink)) @ [1j, 1]
        points = self.points @ [1j, 1] - area.mean()
        return points, area.mean(), np.sqrt(np.mean(np.abs(area - area.mean()) ** 2)) - 0.3


def pieces_of(image):
    """From the least ink to the most."""
    numbers, count = ndimage.label(image == 0, EIGHT)
    return sorted((Piece(numbers == n + 1) for n in range(count)), key=lambda p: len(p.points))


def verdict(one, zero):
    return None if bool(one) == bool(zero) else int(bool(one))


def kinds(pieces):
    """Groups of identical pieces, the largest group first."""
    counts = Counter(piece.form for piece in pieces).most_common()
    return [[piece for piece in pieces if piece.form == form] for form, _ in counts]


def by_copies(one, zero):
    def judge(pieces):
        counts = [len(group) for group in kinds(pieces)]
        return verdict(counts == one, counts == zero)

    return judge


def mismatch(a, b):
    """The mean distance from each of two outlines to the other, in pixels."""
    a, b = (np.stack([z.real, z.imag], axis=1) for z in (a, b))
    return (cKDTree(a).query(b)[0].mean() + cKDTree(b).query(a)[0].mean()) / 2


def similar(small, big, turns=(1,)):
    (a, _, a_radius), (b, _, b_radius) = small.outline(), big.outline()
    return min(mismatch(a, b * turn * a_radius / b_radius) for turn in turns) < 0.6


def lowest_height(a, b, c):
    return abs(((b - a) * np.conj(c - a)).imag) / max(abs(a - b), abs(b - c), abs(c - a))


def off_square(pieces):
    corners = np.array([piece.centre for piece in pieces])
    corners -= corners.mean()
    return max(np.abs(corners - corner * 1j).min() for corner in corners)


def problem_2(pieces):
    tiny, large = pieces
    return verdict(tiny.steps(large) == 2, tiny.steps(large) >= 18) if tiny.inside(large) else None


def problem_3(pieces):
    lesser, greater = pieces
    return (
        int(len(lesser.points) > 0.57 * len(greater.points))
        if lesser.steps(greater) >= 18
        else None
    )


def problem_6(pieces):
    first, second = (abs(a.centre - b.centre) for a, b in kinds(pieces))
    return verdict(abs(first - second) <= 2, abs(first - second) >= 21 - 1e-9)


def problem_8(pieces):
    inside, same = pieces[0].inside(pieces[1]), similar(*pieces)
    return verdict(inside and same, inside != same)


def problem_9(pieces):
    (a, b), (big,) = kinds(pieces)
    return int(((a.centre - big.centre) * np.conj(b.centre - big.centre)).real > 0)


def problem_11(pieces):
    return verdict(len(pieces) == 1, len(pieces) == 2 and pieces[0].steps(pieces[1]) >= 11)


def problem_12(pieces):
    a, b, big = (piece.centre for piece in pieces)
    return int(abs(a - b) < min(abs(a - big), abs(b - big)))


def problem_13(pieces):
    small, big = pieces[0].centre - pieces[1].centre, pieces[2].centre - pieces[3].centre
    gap = min(abs(small - big), abs(small + big))
    return verdict(gap < 1e-9, gap >= 32 - 1e-9) if len(kinds(pieces)) == 2 else None


def problem_14(pieces):
    (group,) = kinds(pieces)
    height = lowest_height(*(piece.centre for piece in group))
    return verdict(height <= 1.5, height > 6)


def problem_16(pieces):
    ink = sum(piece.ink for piece in pieces)
    return verdict((ink == ink[:, ::-1]).all(), len(kinds(pieces)) == 1)


def problem_17(pieces):
    three, (odd,) = kinds(pieces)
    a, b, c = (piece.centre for piece in three)
    ratio = (c - a) / (b - a)
    centre = a + (b - a) * (ratio - abs(ratio) ** 2) / (2j * ratio.imag)
    return int(abs(odd.centre - centre) < 12)


def problem_18(pieces):
    (group,) = kinds(pieces)
    centres = np.array([piece.centre for piece in group])
    midline = centres.real.mean()
    mirrored = all(np.abs(centres - (2 * midline - np.conj(z))).min() < 1e-6 for z in centres)
    return int(mirrored and abs(midline - 63.5) < 8)


def problem_20(pieces):
    (a, here, _), (b, there, _) = (piece.outline() for piece in pieces)
    line = (there - here) / abs(there - here)
    return int(mismatch(-np.conj(a) * line**2, b) < 0.6)


def problem_22(pieces):
    in_line = lowest_height(*(piece.centre for piece in pieces)) < 9
    return by_copies([3], [1, 1, 1])(pieces) if in_line else None


def spread(pieces):
    gaps = (a.centre - b.centre for a, b in itertools.combinations(pieces, 2))
    return all(max(abs(gap.real), abs(gap.imag)) >= 21 - 1e-9 for gap in gaps)


EVERY_THIRD_DEGREE = np.exp(1j * np.radians(np.arange(0, 360, 3)))

#: Each judge, and the share of pictures that it must get right. Below 1, it has to guess anchors
#: from centroids, count shapes by their ink, or compare outlines that were rounded differently.
JUDGES = {
    1: (by_copies([2], [1, 1]), 1),
    2: (problem_2, 1),
    3: (problem_3, 0.97),
    4: (lambda pieces: int(pieces[0].inside(pieces[1])), 1),
    5: (by_copies([2, 2], [1, 1, 1, 1]), 1),
    6: (problem_6, 1),
    7: (by_copies([3, 3], [2, 2, 2]), 1),
    8: (problem_8, 0.99),
    9: (problem_9, 1),
    10: (lambda pieces: int(off_square(pieces) < 2) if spread(pieces) else None, 1),
    11: (problem_11, 1),
    12: (problem_12, 0.98),
    13: (problem_13, 1),
    14: (problem_14, 1),
    15: (lambda p: by_copies([4], [1, 1, 1, 1])(p) if off_square(p) < 11 else None, 1),
    16: (problem_16, 1),
    17: (problem_17, 0.98),
    18: (problem_18, 1),
    19: (lambda pieces: int(similar(*pieces)), 0.95),
    20: (problem_20, 0.95),
    21: (lambda pieces: int(similar(*pieces, EVERY_THIRD_DEGREE)), 0.85),
    22: (problem_22, 1),
    23: (lambda pieces: int(pieces[0].inside(pieces[2]) != pieces[1].inside(pieces[2])), 1),
}
