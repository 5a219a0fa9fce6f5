"""Video files as T×C×H×W frames."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, cast

import numpy as np
from annotated_types import Gt, Le

from feedline.contract.argument_types import Fields, Side, Size
from feedline.contract.bases import Upstream
from feedline.contract.facts import BY_FIELD
from feedline.core.batch import Array
from feedline.core.errors import UsageError
from feedline.plugins.stages.media.base import (
    Decoder,
    Place,
    first_time,
    frames_of,
    seek,
    start_among,
)

#: Of a frame's duration. Containers round times, some to whole milliseconds.
_EARLY = 0.25
_MOST_FRAMES, _HIGHEST_FPS = 10**6, 1000


class DecodeVideo(Decoder):
    """Decode video files to upright RGB frames, as uint8 of T×3×H×W. It needs the ``media`` extra.

    Args:
        frames: The length of a clip, which is decoded from the key frame before it. A shorter video
            repeats its last frame. By default, all frames.
        fps: The frames a second, each being the one that is on show at its time. By default, the
            file's own frames, however they are spaced.
        at: Where the clip lies: ``"random"``, ``"center"`` or ``"start"``.
        size: The frames' (height, width), or the length of their shorter side. This is quicker
            than a later ``resize``.
        field: The field that holds each file's bytes, and gets the result. By default ``video``.
            Fields named by extensions, such as ``mp4`` and ``webm``, become one called ``video``.
            Other fields in a list each get the same clip, if their files are equally long.
    """

    kind = "video"

    def __init__(
        self,
        frames: Annotated[Side, Le(_MOST_FRAMES)] | None = None,
        fps: Annotated[float, Gt(0), Le(_HIGHEST_FPS)] | None = None,
        at: Place = "random",
        size: Size | None = None,
        field: Fields | None = None,
    ) -> None:
        super().__init__(field, None if frames is None else at)
        self._count, self._fps, self._size = frames, fps, size

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        return {BY_FIELD: {name: {"has_views": True} for name in self.targets}}

    def _decoded(self, data: bytes, share: float) -> Array:
        if self._count is None:
            with self._opened(data) as stream:
                return self._stacked(self._paced(frames_of(stream), _own_fps(stream)))
        frames = self._clip(data, share, self._count)
        return frames[np.minimum(np.arange(self._count), len(frames) - 1)]

    def _clip(self, data: bytes, share: float, count: int) -> Array:
        import av

        with self._opened(data) as stream, contextlib.suppress(av.FFmpegError):
            own = _own_fps(stream)
            if start := self._start(round(self._seconds(data) * own), own, share, count):
                frames = [*itertools.islice(self._paced(_sought(stream, start), own), count)]
                if len(frames) == count:
                    return self._stacked(iter(frames))
        # Its times may be missing or uneven, and seeking may go too far. So frames are counted.
        with self._opened(data) as stream:
            packets = (packet for packet in stream.container.demux(stream) if packet.size)
            start = self._start(sum(not each.is_discard for each in packets), own, share, count)
        with self._opened(data) as stream:
            later = itertools.islice(frames_of(stream), start, None)
            return self._stacked(itertools.islice(self._paced(later, own), count))

    def _start(self, total: int, own: float, share: float, count: int) -> int:
        """As the number of one of the file's ``total`` frames."""
        spanned = math.floor((count - 1) * own / (self._fps or own) + _EARLY) + 1
        return start_among(share, total - spanned)

    def _paced(self, frames: Iterator[Any], own: float) -> Iterator[Any]:
        """With ``fps``, the frame that is on show at each instant from the first one's on."""
        if self._fps is None:
            yield from frames
            return
        dues = (_EARLY / own + number / self._fps for number in itertools.count())
        due, shown, first, began = next(dues), None, None, 0.0
        for number, frame in enumerate(frames):
            time = number / own if frame.time is None else frame.time
            began = time - (first := time if first is None else first)
            while began > due:
                yield shown
                due = next(dues)
            shown = frame
        while shown is not None and due < began + 1 / own:
            yield shown
            due = next(dues)

    def _stacked(self, frames: Iterator[Any]) -> Array:
        from av.video.reformatter import VideoReformatter

        if (first := next(frames, None)) is None:
            raise UsageError("its file holds no frames. Fix it, or leave that sample out.")
        axes, down, across = _display(first)
        height, width = first.height, first.width
        if isinstance(self._size, int):
            shorter = min(height, width)
            height, width = self._size * height // shorter, self._size * width // shorter
        elif self._size:
            height, width = self._size if axes == (0, 1) else self._size[::-1]
        reformat = VideoReformatter().reformat  # Setting one up costs more than a frame.
        pictures = [
            reformat(frame, width, height, "rgb24").to_ndarray()
            for frame in itertools.chain([first], frames)
        ]
        shown = [each.transpose(2, *axes)[:, ::down, ::across] for each in pictures]
        return np.array(shown, order="C")


def _display(frame: Any) -> tuple[tuple[int, int], int, int]:
    """The order of its two axes as a player shows it, and then the direction of each."""
    from av.sidedata.sidedata import SideDataContainer

    # ``rotation`` takes a mirror for a half turn, and ``side_data`` keeps the frame in a cycle.
    matrix = cast(Any, SideDataContainer)(frame).get("DISPLAYMATRIX")
    if matrix is None:
        return (0, 1), 1, 1
    x_to_x, x_to_y, _, y_to_x, y_to_y, *_ = np.frombuffer(bytes(matrix), np.int32)
    if abs(x_to_x) >= abs(x_to_y):
        return (0, 1), -1 if y_to_y < 0 else 1, -1 if x_to_x < 0 else 1
    return (1, 0), -1 if x_to_y < 0 else 1, -1 if y_to_x < 0 else 1


def _own_fps(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)


def _sought(stream: Any, start: int) -> Iterator[Any]:
    """The frames from the time of that one on. None, if seeking has gone too far."""
    own = _own_fps(stream)
    seek(stream, start / own)
    due, shown = first_time(stream) + (start + _EARLY) / own, None
    for frame in (frames := frames_of(stream)):
        if frame.time is None or (frame.time > due and shown is None):
            return
        if frame.time > due:
            yield from itertools.chain([shown, frame], frames)
            return
        shown = frame
    if shown is not None:
        yield shown
