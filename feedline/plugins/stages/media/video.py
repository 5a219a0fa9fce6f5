"""Video files as T×C×H×W frames."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from annotated_types import Gt, Le

from feedline.contract.argument_types import Fields, Side, Size
from feedline.contract.bases import Upstream
from feedline.contract.facts import BY_FIELD
from feedline.core.batch import Array, Sample
from feedline.core.errors import UsageError
from feedline.plugins.stages.media.base import (
    Decoder,
    Place,
    first_time,
    seek,
    start_among,
    stated_seconds,
)

#: Of a frame's duration. Containers round times, some to whole milliseconds.
_EARLY = 0.25
_MOST_FRAMES, _HIGHEST_FPS = 10**6, 1000


class DecodeVideo(Decoder):
    """Decode video files to upright RGB frames, as uint8 of T×3×H×W. It needs the ``media`` extra.

    Args:
        frames: The length of a clip, which is decoded from the key frame before it. A shorter video
            repeats its last frame, and ``<field>_length`` counts its own. By default, all frames.
        fps: The frames a second, each being the one that is on show at its time. By default, the
            file's own.
        at: Where the clip lies: ``"random"``, ``"center"`` or ``"start"``.
        size: The frames' (height, width), or the length of their shorter side. This is quicker
            than a later ``resize``.
        field: The field that holds each file's bytes, and gets the result. By default ``video``.
            Fields named by extensions, such as ``mp4`` and ``webm``, become one called ``video``,
            as do those of a list.
    """

    kind = "video"
    extensions = ("mp4", "webm", "mkv", "avi", "mov", "m4v", "mpg", "mpeg", "ts", "flv", "wmv")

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
        if frames:
            self.writes = (*self.writes, f"{self.field}_length")

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        return {BY_FIELD: {self.field: {"has_views": True}}}

    def _decoded(self, data: bytes, share: float) -> Sample:
        if self._count is None:
            with self._opened(data) as stream:
                return {self.field: self._stacked(self._shown(stream, 0))}
        frames = self._clip(data, share, self._count)
        filled = frames[np.minimum(np.arange(self._count), len(frames) - 1)]
        return {self.field: filled, f"{self.field}_length": len(frames)}

    def _clip(self, data: bytes, share: float, count: int) -> Array:
        import av

        with self._opened(data) as stream, contextlib.suppress(av.FFmpegError):
            if start := self._start(stream, stated_seconds(stream) or 0, share, count):
                seek(stream, start / _own_fps(stream))
                frames = [*itertools.islice(self._shown(stream, start, has_sought=True), count)]
                if len(frames) == count:
                    return self._stacked(iter(frames))
        # The header may say nothing or too much, and seeking may go too far.
        with self._opened(data) as stream:
            packets = sum(1 for packet in stream.container.demux(stream) if packet.size)
            start = self._start(stream, packets / _own_fps(stream), share, count)
        with self._opened(data) as stream:
            return self._stacked(itertools.islice(self._shown(stream, start), count))

    def _start(self, stream: Any, seconds: float, share: float, count: int) -> int:
        """As the number of one of the file's own frames."""
        own = _own_fps(stream)
        spanned = math.floor((count - 1) * own / (self._fps or own) + _EARLY) + 1
        return start_among(share, round(seconds * own) - spanned)

    def _shown(self, stream: Any, start: int, has_sought: bool = False) -> Iterator[Any]:
        """The frame that is on show at each instant from a frame's time on."""
        own, decoded = _own_fps(stream), stream.container.decode(stream)
        times = ((start + _EARLY) / own + n / (self._fps or own) for n in itertools.count())
        due, shown, began = next(times), None, 0.0
        for number, frame in enumerate(decoded):
            if frame.time is None and has_sought:
                return
            began = number / own if frame.time is None else frame.time - first_time(stream)
            if shown is None and began > due and has_sought:
                return
            while began > due:
                yield frame if shown is None else shown
                due = next(times)
            shown = frame
        while shown is not None and due < began + 1 / own:
            yield shown
            due = next(times)

    def _stacked(self, frames: Iterator[Any]) -> Array:
        from av.video.reformatter import VideoReformatter

        if (first := next(frames, None)) is None:
            raise UsageError("its file holds no frames. Mend it, or leave that sample out.")
        turns = round(first.rotation / 90) % 4
        height, width = first.height, first.width
        if isinstance(self._size, int):
            shorter = min(height, width)
            height, width = self._size * height // shorter, self._size * width // shorter
        elif self._size:
            height, width = self._size[:: -1 if turns % 2 else 1]
        reformat = VideoReformatter().reformat  # Setting one up costs more than a frame.
        pictures = [
            reformat(frame, width, height, "rgb24").to_ndarray()
            for frame in itertools.chain([first], frames)
        ]
        return np.array([np.rot90(each, turns).transpose(2, 0, 1) for each in pictures], order="C")


def _own_fps(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or 25)
