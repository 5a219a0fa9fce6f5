"""Sound files as C×T floats."""

import contextlib
import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from annotated_types import Gt, Le

from feedline.contract.argument_types import Fields, Side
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

#: Decoders and the resampler need to hear what comes just before and after.
_LEAD_SECONDS, _MARGIN_SECONDS = 0.5, 0.02
_LONGEST_SECONDS, _HIGHEST_RATE = 24 * 3600, 10**6


class DecodeAudio(Decoder):
    """Decode sound files to float32 of C×T, from -1 to 1. It needs the ``media`` extra.

    Args:
        rate: The samples a second. A file of another rate is resampled.
        seconds: The length of a window, which is all that is decoded. A shorter file comes whole,
            so follow with ``pad``. By default, the whole file.
        at: Where the window lies: ``"random"``, ``"center"`` or ``"start"``.
        channels: 1 takes the mean of all, and more repeat a single one. By default, the file's.
        field: The field that holds each file's bytes, and gets the result. By default ``audio``.
            Fields named by extensions, such as ``flac`` and ``mp3``, become one called ``audio``.
            Other fields in a list each get the same window, if their files are equally long.
    """

    kind = "audio"

    def __init__(
        self,
        rate: Annotated[Side, Le(_HIGHEST_RATE)],
        seconds: Annotated[float, Gt(0), Le(_LONGEST_SECONDS)] | None = None,
        at: Place = "random",
        channels: Annotated[Side, Le(64)] | None = None,
        field: Fields | None = None,
    ) -> None:
        super().__init__(field, None if seconds is None else at)
        self._rate, self._channels = rate, channels
        self._length = None if seconds is None else max(round(seconds * rate), 1)

    def _decoded(self, data: bytes, share: float) -> Array:
        if self._length is None:
            return self._whole(data)
        if (sound := self._window(data, share, self._length)) is None:
            whole = self._whole(data)
            sound = whole[:, start_among(share, whole.shape[1] - self._length) :][:, : self._length]
        return np.ascontiguousarray(sound)

    def _whole(self, data: bytes) -> Array:
        with self._opened(data) as stream:
            if not (pieces := [piece for _, piece in _pieces(stream)]):
                raise UsageError("its file holds no sound. Fix it, or leave that sample out.")
            return self._converted(np.hstack(pieces), stream.rate)

    def _window(self, data: bytes, share: float, length: int) -> Array | None:
        """None if the file is short, or its times do not hold."""
        import av

        with self._opened(data) as stream, contextlib.suppress(av.FFmpegError):
            slack = round(self._seconds(data) * self._rate) - length
            if slack <= 0 or not (rate := stream.rate):
                return None
            start, margin = start_among(share, slack), int(_MARGIN_SECONDS * self._rate)
            # From an instant that both rates have, so that it is resampled as the whole would be.
            period = self._rate // math.gcd(rate, self._rate)
            early = max(start - margin, 0) // period * period
            first, stop = (each * rate // self._rate for each in (early, start + length + margin))
            if (sound := _span(stream, first, stop)) is not None:
                sound = self._converted(sound, rate)[:, start - early :][:, :length]
                return sound if sound.shape[1] == length else None
        return None

    def _converted(self, sound: Array, rate: int) -> Array:
        if self._channels == 1:
            sound = sound.mean(axis=0, keepdims=True)
        elif self._channels and len(sound) not in (1, self._channels):
            raise UsageError(
                f"its file has {len(sound)} channels, which cannot be made {self._channels}. Give "
                "channels=1, or leave that out."
            )
        if rate != self._rate:
            sound = np.stack([_resampled(channel, rate, self._rate) for channel in sound])
        return np.ascontiguousarray(sound.repeat((self._channels or len(sound)) // len(sound), 0))


def _pieces(stream: Any) -> Iterator[tuple[float | None, Array]]:
    """The time of each, and its floats of C×T."""
    import av

    to_floats, rate = av.AudioResampler("flt"), None
    for frame in frames_of(stream):
        if frame.rate != (rate := rate or frame.rate):
            raise UsageError("its file changes its rate on the way. Encode it again.")
        for floats in to_floats.resample(frame):
            values = floats.to_ndarray()
            channels = floats.layout.nb_channels
            yield frame.time, values.reshape(-1, channels).T


def _span(stream: Any, first: int, stop: int) -> Array | None:
    """The file's own samples between two. None if seeking has gone too far."""
    rate, at = stream.rate, None
    pieces: list[Array] = []
    if first > _LEAD_SECONDS * rate:
        seek(stream, first / rate - _LEAD_SECONDS)
    else:
        at = 0
    for time, piece in _pieces(stream):
        if at is None and time is not None:
            at = round((time - first_time(stream)) * rate)
        if at is None or (at > first and not pieces):
            return None
        if at + piece.shape[1] > first:
            pieces.append(piece[:, max(first - at, 0) :])
        if (at := at + piece.shape[1]) >= stop:
            break
    return np.hstack(pieces) if pieces else None


def _resampled(channel: Array, rate: int, new_rate: int) -> Array:
    import av

    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channel)[None], "flt", "mono")
    frame.rate, resampler = rate, av.AudioResampler("flt", "mono", new_rate)
    frames = [*resampler.resample(frame), *resampler.resample(None)]
    return np.concatenate([np.empty(0, np.float32), *(each.to_ndarray()[0] for each in frames)])
