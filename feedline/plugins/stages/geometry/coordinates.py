"""Moving one sample's boxes and keypoints."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.contract.values.copies import as_array
from feedline.core.batch import Array
from feedline.core.errors import UsageError, warn


def as_coordinates(value: Any, name: str, kind: str) -> Array:
    """A copy, in float32 unless it is an array of float64."""
    value = as_array(value)
    is_double = isinstance(value, np.ndarray) and value.dtype == np.float64
    try:
        array = np.array(value, np.float64 if is_double else np.float32)
    except (TypeError, ValueError):
        array = np.zeros(())
    if array.shape == (0,):
        return array.reshape((0, 0, 3) if kind == "keypoints" else (0, 4))
    if kind == "keypoints" and not (array.ndim in (1, 2, 3) and array.shape[-1] in (2, 3)):
        wanted = "K×2 or N×K×2, or with visibility as a third number"
    elif kind != "keypoints" and not (array.ndim in (1, 2) and array.shape[-1] >= 4):
        wanted = "N×4, or one box of 4"
    else:
        return array
    raise UsageError(
        f"field {name!r} is declared as {kind}, which are numbers of {wanted}, but it is a "
        f"{type(value).__name__} of shape {array.shape}. Reshape it with map()."
    )


def check_boxes(boxes: Array, name: str, is_xywh: bool) -> None:
    """Moving would make boxes of another format look sound."""
    sides = boxes[..., 2:4] - (0 if is_xywh else boxes[..., :2])
    # Rows of -1 are padding.
    if (reversed_ := (sides < 0).any(axis=-1) & (boxes[..., :4] >= 0).any(axis=-1)).any():
        raise UsageError(
            f"the box {boxes[reversed_][0, :4].tolist()} of field {name!r} ends before it begins. "
            "'boxes' are x1, y1, x2, y2, and 'boxes_xywh' are x, y, width, height, as in COCO."
        )
    if boxes[..., :4].max(initial=0) <= 1 and ((sides > 0) & (sides < 1)).all(axis=-1).any():
        warn(
            f"The boxes of field {name!r} lie between 0 and 1, but geometric stages take pixels. "
            "Multiply them by the picture's size with map()."
        )


def move_boxes(boxes: Array, is_xywh: bool, by: Array, size: Sequence[int]) -> Array:
    """In place, to the upright hull of the moved corners, clipped. Gives which were emptied."""
    lows = boxes[..., :2].astype(np.float64)
    highs = boxes[..., 2:4] + (lows if is_xywh else 0.0)
    was_empty = (highs <= lows).any(axis=-1)
    # Each of x and y adds its least to the low corner, and its greatest to the high one.
    parts = np.stack([lows, highs])[..., None, :] * by[:, :2]
    hull = np.stack([parts.min(axis=0), parts.max(axis=0)]).sum(axis=-1) + by[:, 2]
    lows, highs = hull.clip(0, size[::-1]).astype(boxes.dtype)
    boxes[..., :2], boxes[..., 2:4] = lows, highs - lows if is_xywh else highs
    return (highs <= lows).any(axis=-1) & ~was_empty


def move_keypoints(points: Array, by: Array, size: Sequence[int], pairs: Array | None) -> None:
    """In place. They count pixels, so (0, 0) is the middle of the first."""
    moved = ((points[..., None, :2].astype(np.float64) + 0.5) * by[:, :2]).sum(axis=-1) + by[:, 2]
    if points.shape[-1] == 3:
        is_placed = points[..., 2:] > 0
        points[..., 2] *= ((moved >= 0) & (moved <= size[::-1])).all(axis=-1)
        moved = np.where(is_placed, moved, points[..., :2] + 0.5)
    points[..., :2] = moved - 0.5
    if not (points.size and by[0, 0] * by[1, 1] < by[0, 1] * by[1, 0]):
        return
    if pairs is None and points.ndim > 1 and points.shape[-2] > 1:
        warn(
            "Keypoints are mirrored, and left and right ones not exchanged. List those, as in "
            "with_meta(keypoint_pairs=[[1, 2], [3, 4]]), or give [] if there are none."
        )
    if pairs is not None and len(pairs):
        if points.ndim < 2 or pairs.max() >= points.shape[-2]:
            raise UsageError(
                f"meta['keypoint_pairs'] names point {pairs.max()}, counted from 0, but the "
                f"keypoints have the shape {points.shape}."
            )
        points[..., pairs.ravel(), :] = points[..., pairs[:, ::-1].ravel(), :]


def checked_pairs(given: Any) -> Array:
    try:
        pairs = np.array(given, np.int64).reshape(len(given), 2)
    except (TypeError, ValueError):
        pairs = np.array([-1])
    if (pairs < 0).any() or len(np.unique(pairs)) < pairs.size:
        raise UsageError(
            "meta['keypoint_pairs'] must list pairs of point numbers, each point once, as in "
            f"[[1, 2], [3, 4]]. It is {given!r}."
        )
    return pairs
