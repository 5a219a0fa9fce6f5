"""The types in plugins' signatures."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias

from feedline.core.batch import Batch, Keys


class Upstream(Protocol):
    """What comes before a stage, as its ``prepare`` sees it."""

    @property
    def meta(self) -> dict[str, Any]: ...

    def batches(self, most_samples: int, /) -> Iterator[Batch]:
        """A fair sample of the data, the same on every rank."""


Stage: TypeAlias = Callable[[Batch, Keys], Batch]


class Incidental:
    """In ``Annotated[T, Incidental]``, marks a source argument that is no part of its identity."""
