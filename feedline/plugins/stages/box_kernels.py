"""Drawing boxes of random area and proportions."""

import math

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.jit import brief_kernel


@brief_kernel
def draw_boxes(
    draws: Array,
    least_share: float,
    most_share: float,
    least_ratio: float,
    most_ratio: float,
    boxes: Array,
    found: Array,
) -> None:
    """``boxes`` come with their pictures' sizes. The draws are of areas, ratios and a corner."""
    tries = draws.shape[1] // 2 - 1
    for row in range(len(boxes)):
        height, width, found[row] = boxes[row, 2], boxes[row, 3], False
        for attempt in range(tries):
            area = height * width * (least_share + (most_share - least_share) * draws[row, attempt])
            ratio = least_ratio * (most_ratio / least_ratio) ** draws[row, tries + attempt]
            high, wide = np.rint(math.sqrt(area / ratio)), np.rint(math.sqrt(area * ratio))
            if 1 <= high <= height and 1 <= wide <= width:
                boxes[row, 0] = draws[row, 2 * tries] * (height - high + 1)
                boxes[row, 1] = draws[row, 2 * tries + 1] * (width - wide + 1)
                boxes[row, 2], boxes[row, 3], found[row] = high, wide, True
                break
