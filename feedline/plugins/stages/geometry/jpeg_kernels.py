"""From the bytes of JPEG files to their finished crops, in one call."""

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.jit import f32, i64, inlined, kernel, u64
from feedline.plugins.codecs.libjpeg import (
    BOTTOM,
    CHANNELS,
    HEIGHT,
    JOB_LENGTH,
    LEFT,
    REDUCTION,
    RIGHT,
    SPARE_COLUMNS,
    STATE_BYTES,
    TOP,
    WIDTH,
    decode_region,
)
from feedline.plugins.stages.geometry.resize_kernels import LENGTH, START, resample

#: A row of ``files`` is a job for libjpeg, and then: its turn; the first row with the same bytes;
#: and the size of its result, and where that starts.
SWAPS, ROW_STEP, COLUMN_STEP, FIRST_ALIKE, OUT_HEIGHT, OUT_WIDTH, OUT_AT = range(
    JOB_LENGTH, JOB_LENGTH + 7
)
FILE_LENGTH = OUT_AT + 1
#: What has become of a row.
WAITING, DONE, FAILED, _SHARING = range(4)
# Below this, two of the decoder's scales may give one size.
_LEAST_SCALED_WIDTH = 16


@inlined
def _locate(file: Array, plan: Array) -> None:
    """Fill in its box in the stored, reduced picture, and make the plan count from that box."""
    most = file[REDUCTION] if file[WIDTH] >= _LEAST_SCALED_WIDTH else 1
    file[REDUCTION] = reduction = 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1
    for axis in range(2):
        stored, is_mirrored = axis ^ file[SWAPS], file[ROW_STEP + axis] < 0
        side = file[HEIGHT + stored]
        length = (side + reduction - 1) // reduction
        # A last, partial pixel comes first along an axis that is mirrored.
        start = plan[axis, START] + (length * reduction - side) * is_mirrored
        first, stop = start // reduction, (start + plan[axis, LENGTH] + reduction - 1) // reduction
        file[TOP + stored] = length - stop if is_mirrored else first
        file[BOTTOM + stored] = length - first if is_mirrored else stop
        plan[axis, START] = start - first * reduction


@inlined
def _cost(file: Array, top: int, left: int, bottom: int, right: int) -> int:
    """All rows above a box have to be read too, for about as much a pixel as the rest costs."""
    return bottom * file[WIDTH] * file[REDUCTION] + (bottom - top) * (right - left)


@inlined
def _widen(job: Array, other: Array) -> bool:
    """Take in another box of the same file, if one decoding is then quicker than two."""
    top, left = min(job[TOP], other[TOP]), min(job[LEFT], other[LEFT])
    bottom, right = max(job[BOTTOM], other[BOTTOM]), max(job[RIGHT], other[RIGHT])
    apart = _cost(job, job[TOP], job[LEFT], job[BOTTOM], job[RIGHT])
    apart += _cost(job, other[TOP], other[LEFT], other[BOTTOM], other[RIGHT])
    is_alike = job[REDUCTION] == other[REDUCTION] and job[CHANNELS] == other[CHANNELS]
    if not is_alike or _cost(job, top, left, bottom, right) > apart:
        return False
    job[TOP], job[LEFT], job[BOTTOM], job[RIGHT] = top, left, bottom, right
    return True


@inlined
def _turn(source: Array, corner: int, stride: int, file: Array, target: Array) -> tuple[int, int]:
    """Copy its box, which begins at ``corner``, upright. Gives its height and width."""
    channels, high, wide = file[CHANNELS], file[BOTTOM] - file[TOP], file[RIGHT] - file[LEFT]
    down, across = stride, channels
    if file[SWAPS]:
        high, wide, down, across = wide, high, across, down
    corner += (high - 1) * down * (file[ROW_STEP] < 0)
    corner += (wide - 1) * across * (file[COLUMN_STEP] < 0)
    down, across = down * file[ROW_STEP], across * file[COLUMN_STEP]
    for y in range(high):
        for channel in range(channels):
            at, to = corner + y * down + channel, y * wide * channels + channel
            for x in range(wide):
                target[u64(to + x * channels)] = source[u64(at + x * across)]
    return high, wide


@kernel
def crop_files(
    library: Array,
    files: Array,
    plans: Array,
    is_cubic: bool,
    factors: Array,
    offsets: Array,
    out: Array,
    outcomes: Array,
) -> None:
    """For the rows that are WAITING. It overwrites ``files`` and ``plans``.

    REDUCTION is given as the most that is allowed. ``factors`` and ``offsets`` have a row for each
    number of channels.
    """
    for row in range(len(files)):
        _locate(files[row], plans[row])
    state, pixels = np.empty(STATE_BYTES, np.uint8), np.empty(0, np.uint8)
    job = np.empty(FILE_LENGTH, np.int64)
    for first in range(len(files)):
        may_share = True
        while outcomes[first] == WAITING:
            for column in range(FILE_LENGTH):
                job[column] = files[first, column]
            last, outcomes[first] = first, _SHARING
            for row in range(first + 1, len(files) * may_share):
                is_repeat = files[row, FIRST_ALIKE] == job[FIRST_ALIKE] and outcomes[row] == WAITING
                if is_repeat and _widen(job, files[row]):
                    last, outcomes[row] = row, _SHARING
            channels, high = job[CHANNELS], job[BOTTOM] - job[TOP]
            room = (high + 1) * (job[RIGHT] - job[LEFT] + SPARE_COLUMNS) * channels
            is_turned = job[SWAPS] or job[ROW_STEP] < 0 or job[COLUMN_STEP] < 0
            if len(pixels) < room * (1 + is_turned):
                pixels = np.empty(room * (1 + is_turned), np.uint8)
            left, wide = decode_region(
                library, i64(state.ctypes.data), job, i64(pixels.ctypes.data)
            )

            # A flaw may lie outside some of the boxes, and no row may follow its neighbours.
            outcome, may_share = DONE if wide else WAITING if last > first else FAILED, False
            for row in range(first, last + 1):
                if outcomes[row] != _SHARING:
                    continue
                file, outcomes[row] = files[row], outcome
                if not wide:
                    continue
                at = ((file[TOP] - job[TOP]) * wide + file[LEFT] - left) * channels
                lines, width = file[BOTTOM] - file[TOP], wide
                if is_turned:
                    lines, width = _turn(pixels, at, wide * channels, file, pixels[room:])
                    at = room
                resample(
                    pixels[at:],
                    (i64(1), lines, width, channels),
                    plans[row : row + 1],
                    file[REDUCTION],
                    is_cubic,
                    f32(255),
                    factors[channels],
                    offsets[channels],
                    out[file[OUT_AT] :],
                    (file[OUT_HEIGHT], file[OUT_WIDTH]),
                )
