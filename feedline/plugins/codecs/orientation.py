"""Turning a picture upright by its EXIF tag."""

from typing import Any, TypeAlias

import numpy as np

from feedline.core.batch import Array

#: Whether to swap the axes, and then the steps along rows and columns.
Turn: TypeAlias = tuple[bool, int, int]

AS_STORED: Turn = False, 1, 1
_TAG = 0x0112
_TURNS: dict[int, Turn] = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def orientation_of(image: Any) -> Turn:
    """Of a Pillow image."""
    try:
        return _TURNS.get(int(image.getexif().get(_TAG, 1)), AS_STORED)
    except Exception:  # Cameras write broken tags, and viewers show such pictures as stored.
        return AS_STORED


def turned(planes: Array, turn: Turn) -> Array:
    swap, row_step, column_step = turn
    view = (planes.swapaxes(1, 2) if swap else planes)[:, ::row_step, ::column_step]
    return np.ascontiguousarray(view)
