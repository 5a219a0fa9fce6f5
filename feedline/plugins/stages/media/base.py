"""Finding each sample's file among its fields, and opening it."""

import contextlib
import importlib.util
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from feedline.contract.argument_types import Fields, as_optional_names
from feedline.contract.encoded import Encoded
from feedline.core.batch import Array, Batch, Keys, Sample, row_by_row, samples_of, stack
from feedline.core.errors import ChainError, UsageError, listing
from feedline.plugins.stages.base import BuiltinStage, chances

Place: TypeAlias = Literal["random", "center", "start"]

#: The fields that other tools' tars have such files in.
_EXTENSIONS = {
    "audio": ("wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "aiff", "wma", "mka", "sph"),
    "video": ("mp4", "webm", "mkv", "avi", "mov", "m4v", "mpg", "mpeg", "ts", "flv", "wmv"),
}
_EVERY_EXTENSION = {each for names in _EXTENSIONS.values() for each in names}
#: Other formats' headers may state an estimate, or the length of another stream.
_EXACT_FORMATS = {"wav", "flac", "mov"}


class Decoder(BuiltinStage):
    """Replaces the bytes of files with their decoded values."""

    #: The kind of stream, and the usual name of the field.
    kind: ClassVar[str]

    def __init__(self, field: Fields | None, at: Place | None) -> None:
        """``at`` is None if files are decoded whole."""
        if importlib.util.find_spec("av") is None:
            raise UsageError(f"decode_{self.kind} needs PyAV. Install Feedline's media extra.")
        self._named = as_optional_names(field) or ()
        usual = self.kind, *_EXTENSIONS[self.kind]
        #: For each field that it makes, those of which one holds a sample's file.
        self.targets: dict[str, list[str]] = {}
        for name in self._named or usual:
            is_merged = name in _EVERY_EXTENSION or name in _EXTENSIONS
            self.targets.setdefault(self.kind if is_merged else name, []).append(name)
        self._at, self.random = at, at == "random"
        self.feedline_reads = self.feedline_takes_encoded = self._named or usual
        # A video whose sound is decoded stays, for its frames.
        self.writes = (*self.targets, *(name for name in self.feedline_reads if name in usual))

    def _decoded(self, data: bytes, share: float) -> Array:
        """``share``, from 0 to below 1, says where a window lies among those that fit."""
        raise NotImplementedError

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        shares = np.full(len(keys), 0.5 * (self._at == "center"))
        shares = chances(keys, 1)[:, 0] if self.random else shares
        made = {name: column for name, column in batch.items() if name not in self.writes}
        for target, names in self.targets.items():
            found = {name: batch[name] for name in names if name in batch}
            if not found or (self._named and len(found) < len(names)):
                raise ChainError(
                    f"the samples have no field {listing(n for n in names if n not in batch)}. "
                    "Give field= the one that holds the files."
                )
            if target in batch and target not in found:
                raise ChainError(f"there is a field {target!r} already. Rename or drop it first.")
            made[target] = stack(
                row_by_row(self._of_row, zip(samples_of(found), shares, strict=True))
            )
        return made

    def _of_row(self, row: tuple[Sample, float]) -> Array:
        import av

        try:
            return self._decoded(_only_file(row[0]), row[1])
        except av.FFmpegError as error:
            raise UsageError(
                f"its {self.kind} cannot be decoded: {error.strerror}. Fix the file, or give the "
                "loader on_error='skip'."
            ) from None

    def _seconds(self, data: bytes) -> float:
        """The length of a file, without decoding it. 0 if its times cannot be relied on."""
        with self._opened(data) as stream:
            if stream.duration and stream.container.format.name.split(",")[0] in _EXACT_FORMATS:
                return float(stream.duration * stream.time_base)
            packets = [(e.pts, e.duration) for e in stream.container.demux(stream) if e.size]
            times = [time for time, _ in packets]
            # Sound whose time begins anew is several files in a chain.
            if not times or None in times or (self.kind == "audio" and times != sorted(times)):
                return 0
            end = max(time + (duration or 0) for time, duration in packets)
            return float(end * stream.time_base) - first_time(stream)

    @contextlib.contextmanager
    def _opened(self, data: bytes) -> Iterator[Any]:
        """The file's main stream of this kind."""
        import av

        # A playlist would otherwise make FFmpeg open other files, and URLs.
        settings = {"protocol_whitelist": "none"}
        with av.open(io.BytesIO(data), "r", options=settings, metadata_errors="replace") as file:
            if not (streams := getattr(file.streams, self.kind)) or not streams[0].codec_context:
                raise UsageError(f"its file has no {self.kind}. Fix it, or leave that sample out.")
            streams[0].codec_context.thread_count = 1  # The loader has a thread for each core.
            yield streams[0]


def first_time(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def _only_file(values: Sample) -> bytes:
    files = {name: file for name, value in values.items() if (file := _content(value)) is not None}
    if len(files) != 1:
        held = f"files in {listing(files)}" if files else f"no file in {listing(values)}"
        raise UsageError(
            f"this sample has {held}. Give field= those that hold one for each sample."
        )
    ((name, file),) = files.items()
    if not isinstance(file, bytes):
        raise UsageError(
            f"field {name!r} must hold the bytes of a file, not {file!r:.60}. For paths in a "
            "table, give it files=. In your own source, use path.read_bytes()."
        )
    return file


def _content(value: Any) -> Any:
    if isinstance(value, Encoded):
        value = value.data if value.extension in _EVERY_EXTENSION else value.decode()
    if not (isinstance(value, Mapping) and value.keys() == {"bytes", "path"}):
        return value
    # As Hugging Face's datasets store them.
    return value["bytes"] or Path(value["path"]).read_bytes()


def frames_of(stream: Any) -> Iterator[Any]:
    """A last packet that cannot be decoded is padding or a tag, as many MP3 files end in."""
    import av

    failure, has_frames = None, False
    for packet in stream.container.demux(stream):
        if failure and packet.size:
            raise failure
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            frames, failure = [], error
        has_frames |= bool(frames)
        yield from frames
    if failure and not has_frames:
        raise failure


def seek(stream: Any, seconds: float) -> None:
    """To a key frame at or before that time, as far as the format can tell."""
    stamp = int((first_time(stream) + seconds) / stream.time_base)
    stream.container.seek(stamp, stream=stream)


def start_among(share: float, slack: int) -> int:
    """Each of the starts from 0 to ``slack`` is equally likely."""
    return int(share * (max(slack, 0) + 1))
