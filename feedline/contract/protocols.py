"""What plugins provide. None of them needs a base class; ``docs/plugins.md`` has the extras."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from feedline.core.batch import Batch, Keys


class Source(Protocol):
    """Samples by index. ``read(indices)`` may stand in for ``__getitem__``."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Codec(Protocol):
    """The bytes of one tar member."""

    def encode(self, value: Any, /) -> bytes: ...

    def decode(self, data: bytes, /) -> Any: ...


class Upstream(Protocol):
    """What comes before a stage, as its ``prepare`` sees it."""

    @property
    def meta(self) -> dict[str, Any]: ...

    def batches(self, most_samples: int, /) -> Iterator[Batch]:
        """A fair sample of the data, the same on every rank."""


Stage: TypeAlias = Callable[[Batch, Keys], Batch]
#: Finds the codec for an extension such as ``npy`` or ``json.gz``.
CodecFinder: TypeAlias = Callable[[str], Codec]


@dataclass(frozen=True, slots=True)
class Encoded:
    """A value that is a file already, on its way into a shard untouched."""

    extension: str
    data: bytes
    #: ``"RGB"`` if its source delivers the picture in three 8-bit channels, whatever it holds.
    mode: str | None = None


class Incidental:
    """In ``Annotated[T, Incidental]``, marks a source argument that is no part of its identity."""
