"""Boxes and keypoints, drawn over a sample's picture."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from feedline.core.batch import Sample
from feedline.core.kinds import BOXES, Path, entries, shown
from feedline.plugins.stages.geometry.coordinates import as_coordinates

BOX_COLOUR, POINT_COLOUR = (255, 230, 0), (0, 255, 255)


def draw_marks(picture: Image.Image, width: int, sample: Sample, kinds: Mapping[Path, str]) -> None:
    """``width`` is that of the image which the picture shows."""
    draw, scale = ImageDraw.Draw(picture), picture.width / width
    for path, value in entries(sample):
        if (kind := kinds.get(path)) not in (*BOXES, "keypoints") or value is None:
            continue
        found = as_coordinates(value, shown(path), kind or "")
        rows = found.reshape(-1, found.shape[-1])
        if kind == "keypoints":
            for x, y in ((rows[(rows[:, 2:] > 0).all(axis=1), :2] + 0.5) * scale).tolist():
                draw.ellipse((x - 1.5, y - 1.5, x + 1.5, y + 1.5), POINT_COLOUR)
            continue
        highs = rows[:, 2:4] + (rows[:, :2] if kind == "boxes_xywh" else 0)
        for left, top, right, bottom in (np.hstack([rows[:, :2], highs]) * scale).tolist():
            if left < right and top < bottom:
                draw.rectangle(
                    (left, top, max(right - 1, left), max(bottom - 1, top)), None, BOX_COLOUR
                )
