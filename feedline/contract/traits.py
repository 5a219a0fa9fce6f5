"""What Feedline's own sources and stages tell a pipeline beyond the public contract.

Hints are read only from subclasses of these, so that no attribute of a user's object is taken
for one, and so that they can change between releases.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from feedline.core.batch import Batch, Indices, Keys

#: Several stages as one function, which takes the keys of each.
FusedPass: TypeAlias = Callable[[Batch, Sequence[Keys]], Batch]


@dataclass(eq=False)
class BlockStore:
    """Where a source's blocks are held while they are read: a disk cache, or else memory."""

    block_bytes: Sequence[int]
    capacity: int
    is_disk_cache: bool = True
    is_remote: bool = False


class FetchingStore(BlockStore):
    """A store that can get blocks ahead of need."""

    def has_everything(self) -> bool:
        """Whether all its blocks are known to be at hand, so that nobody need look ahead."""
        raise NotImplementedError

    def foresee(self, blocks: list[int], all_fit: bool) -> list[int]:
        """Of the blocks that are needed soon and fit, those that are not at hand yet."""
        raise NotImplementedError

    def fetch(self, block: int, stopping: threading.Event) -> None:
        raise NotImplementedError


class SourceHints:
    #: Names that ``column`` knows, though no sample holds them.
    extra_columns: Collection[str] = ()
    #: What to say when the source is too long for a table with an entry a sample.
    too_large_remedy: str | None = None
    #: Whether each block is one original, so that ``split`` needs no table.
    blocks_are_groups = False
    block_store: BlockStore | None = None
    #: The folders of shards that it reads, which no write may replace.
    folder_urls: Collection[str] = ()

    def read_encoded(self, indices: Indices) -> Batch | None:
        """The batch with its picture files left ``Encoded``, if it has any."""
        return None

    def sample_origins(self, indices: Indices) -> Keys | None:
        """Equal for samples made from one original, if the source knows that."""
        return None


class StageHints:
    #: False if it may tell how rows were divided into batches, which then are never merged.
    row_wise = True
    #: Whether its output is meant to depend on the batch, as padding to the longest does.
    follows_batch = False
    #: Whether its output is usually much smaller than its input.
    shrinks = False
    seeds_globals = False
    #: ``{old: new}``, for a stage that only drops and renames fields.
    renames: dict[str, str] | None = None
    #: The user's function that it calls.
    function: Callable[..., Any] | None = None

    def fused_with(self, earlier: Sequence[Any]) -> FusedPass | None:
        """One pass that does the stages just before this one and then this one, if there is one."""
        return None


@dataclass(frozen=True)
class CodeTraits:
    """How some plugin code may be run. The defaults are those of no code at all."""

    thread_safe: bool = True
    #: Whether it surely cannot tell how rows were divided into batches.
    row_wise: bool = True
    #: Whether it borrows the global generators, and so must not run beside the model.
    seeds_globals: bool = False
    #: Whether its output is meant to depend on the batch.
    follows_batch: bool = False
    #: The users' own objects and functions.
    objects: tuple[Any, ...] = ()

    @classmethod
    def together(cls, parts: Iterable["CodeTraits"]) -> "CodeTraits":
        parts = list(parts)
        return cls(
            thread_safe=all(part.thread_safe for part in parts),
            row_wise=all(part.row_wise for part in parts),
            seeds_globals=any(part.seeds_globals for part in parts),
            follows_batch=any(part.follows_batch for part in parts),
            objects=tuple(each for part in parts for each in part.objects),
        )
