"""Finding each sample's file among its fields, and opening it."""

import contextlib
import importlib.util
import io
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, TypeAlias

from feedline.contract.argument_types import Fields, as_optional_names
from feedline.contract.encoded import Encoded
from feedline.core.batch import Batch, Keys, Sample, collate, row_by_row
from feedline.core.errors import ChainError, UsageError, listing
from feedline.plugins.stages.base import BuiltinStage, chances

Place: TypeAlias = Literal["random", "center", "start"]


class Decoder(BuiltinStage):
    """Replaces the fields that hold a sample's file with one, of its decoded values."""

    #: The kind of stream, and the usual name of the field.
    kind: ClassVar[str]
    #: The fields that other tools' tars have such files in.
    extensions: ClassVar[tuple[str, ...]]

    def __init__(self, field: Fields | None, at: Place | None) -> None:
        """``at`` is None if files are decoded whole."""
        if importlib.util.find_spec("av") is None:
            raise UsageError(f"decode_{self.kind} needs PyAV. Install Feedline's media extra.")
        named = as_optional_names(field)
        self._given = named or (self.kind, *self.extensions)
        self._are_named = bool(named)
        self.field = field if isinstance(field, str) and field not in self.extensions else self.kind
        self._at, self.random = at, at == "random"
        self.feedline_reads = self.feedline_takes_encoded = self._given
        self.writes = tuple(dict.fromkeys([self.field, *self._given]))

    def _decoded(self, data: bytes, share: float) -> Sample:
        """``share``, from 0 to below 1, says where a window lies among those that fit."""
        raise NotImplementedError

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        import av

        found = [name for name in self._given if name in batch]
        if not found or (self._are_named and len(found) < len(self._given)):
            missing = [name for name in self._given if name not in batch]
            raise ChainError(
                f"the samples have no field {listing(missing)}. Give field= the one that holds "
                "the files."
            )
        if self.field in batch and self.field not in found:
            raise ChainError(f"there is a field {self.field!r} already. Rename or drop it first.")
        shares = (
            chances(keys, 1)[:, 0] if self.random else [0.5 * (self._at == "center")] * len(keys)
        )

        def decode(row: int) -> Sample:
            values = {name: self._content(batch[name][row]) for name in found}
            files = {name: value for name, value in values.items() if value is not None}
            try:
                return self._decoded(self._only_file(files), shares[row])
            except av.FFmpegError as error:
                raise UsageError(
                    f"its {self.kind} cannot be decoded: {error.strerror}. Mend the file, or give "
                    "the loader on_error='skip'."
                ) from None

        others = {name: column for name, column in batch.items() if name not in found}
        return others | collate(row_by_row(decode, range(len(keys))))

    def _content(self, value: Any) -> Any:
        if isinstance(value, Encoded):
            value = value.data if value.extension in self.extensions else value.decode()
        # Hugging Face's datasets store a dict.
        return value.get("bytes") or value.get("path") if isinstance(value, Mapping) else value

    def _only_file(self, files: Mapping[str, Any]) -> bytes:
        if len(files) != 1:
            held = f"files in {listing(files)}. Name one with field=" if files else "no file"
            raise UsageError(f"this sample has {held}.")
        ((name, value),) = files.items()
        if not isinstance(value, bytes):
            raise UsageError(
                f"field {name!r} must hold the bytes of a file, not {value!r:.60}. For paths in a "
                "table, give it files=. In your own source, use path.read_bytes()."
            )
        return value

    @contextlib.contextmanager
    def _opened(self, data: bytes) -> Iterator[Any]:
        """The file's main stream of this kind."""
        import av

        # A playlist would otherwise make FFmpeg open other files, and URLs.
        settings = {"protocol_whitelist": "none"}
        with av.open(io.BytesIO(data), "r", options=settings, metadata_errors="replace") as file:
            if not (streams := getattr(file.streams, self.kind)) or not streams[0].codec_context:
                raise UsageError(f"its file has no {self.kind}. Mend it, or leave that sample out.")
            streams[0].codec_context.thread_count = 1  # The loader has a thread for each core.
            yield streams[0]


def first_time(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def stated_seconds(stream: Any) -> float | None:
    """What the header says, which may be an estimate, or that of another stream."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return stream.container.duration / 1e6 if stream.container.duration else None


def seek(stream: Any, seconds: float) -> None:
    """To a key frame at or before that time, as far as the format can tell."""
    stamp = int((first_time(stream) + seconds) / stream.time_base)
    stream.container.seek(stamp, stream=stream)


def start_among(share: float, slack: int) -> int:
    """Each of the starts from 0 to ``slack`` is equally likely."""
    return int(share * (max(slack, 0) + 1))
