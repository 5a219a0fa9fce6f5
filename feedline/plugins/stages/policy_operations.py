"""The fourteen operations of RandAugment and TrivialAugment, and how strong each gets."""

import enum
from typing import NamedTuple

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.plugins.stages.geometry.warping import affine_maps

HIGHEST_LEVEL = 30


class Operation(enum.IntEnum):
    IDENTITY = 0
    SHEAR_X = enum.auto()
    SHEAR_Y = enum.auto()
    TRANSLATE_X = enum.auto()
    TRANSLATE_Y = enum.auto()
    ROTATE = enum.auto()
    BRIGHTNESS = enum.auto()
    COLOR = enum.auto()
    CONTRAST = enum.auto()
    SHARPNESS = enum.auto()
    POSTERIZE = enum.auto()
    SOLARIZE = enum.auto()
    AUTO_CONTRAST = enum.auto()
    EQUALIZE = enum.auto()


def moves_pixels(operations: Indices) -> Array:
    return (operations >= Operation.SHEAR_X) & (operations <= Operation.ROTATE)


class Limits(NamedTuple):
    """Each operation's strength at the highest level."""

    slope: float
    shift_x: float
    shift_y: float
    degrees: float
    change: float
    bits_lost: int

    def strengths(self, operations: Indices, levels: Array, signs: Array) -> Array:
        """A slope, pixels, degrees, a factor less 1, the bits kept, or a threshold."""
        signed = [
            0,
            *[self.slope] * 2,
            self.shift_x,
            self.shift_y,
            self.degrees,
            *[self.change] * 4,
        ]
        share = levels / HIGHEST_LEVEL
        strengths = np.take([*signed, 0, 0, 0, 0], operations) * share * signs
        is_shift = np.isin(operations, (Operation.TRANSLATE_X, Operation.TRANSLATE_Y))
        return np.select(
            [is_shift, operations == Operation.POSTERIZE, operations == Operation.SOLARIZE],
            [
                np.trunc(strengths),
                8 - np.rint(self.bits_lost * share),
                255 - levels * 255 / HIGHEST_LEVEL,
            ],
            strengths,
        )


def maps_of(operations: Indices, strengths: Array, height: int, width: int) -> Array:
    """Shears pivot on the top left corner, and a positive turn is anticlockwise."""
    moving = range(Operation.SHEAR_X, Operation.ROTATE + 1)
    slope_x, slope_y, right, down, degrees = (strengths * (operations == each) for each in moving)
    pivot = np.outer((width / 2, height / 2), operations == Operation.ROTATE)
    return affine_maps(-degrees, slope_x, slope_y, 1, pivot, np.array([right, down]))
