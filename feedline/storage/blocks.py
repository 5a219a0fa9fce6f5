"""What a loader needs to know of the place where a source holds its blocks."""

import threading
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.core.batch import Array, Indices

#: A block is downloaded whole if so much of it will be used.
WORTHWHILE_SHARE = 0.6


@dataclass(eq=False)
class BlockStore:
    """Where a source's blocks are held while they are read: a disk cache, or else memory.

    A source gives one as ``feedline_store``. The loader then refuses an order that would thrash
    the cache. A subclass that overrides ``missing`` and ``fetch`` is also told which blocks a pass
    is about to need.

    Args:
        block_bytes: The size of each of the source's ``blocks``.
        capacity: How many bytes the store holds.
        is_disk_cache: False if blocks are held in memory, where reading one again is cheap.
        is_remote: Whether blocks are downloaded, so that ranks should not share them.

    Example:
        >>> fl.BlockStore([2**20, 2**20], capacity=2**30).fetches
        False
    """

    block_bytes: Sequence[int]
    capacity: int
    is_disk_cache: bool = True
    is_remote: bool = False

    @property
    def fetches(self) -> bool:
        """Whether it can get blocks ahead of need, which it can if ``fetch`` is overridden."""
        return type(self).fetch is not BlockStore.fetch

    def has_everything(self) -> bool:
        """Say whether all the blocks are known to be at hand, so that a loader need not look ahead.

        Returns:
            False, unless a subclass knows better.
        """
        return False

    def missing(self, blocks: list[int], all_fit: bool) -> list[int]:
        """Which of the blocks that are needed soon are not at hand yet.

        Args:
            blocks: Their numbers, in order of need, and no more of them than fit.
            all_fit: False if more are needed soon than the store can hold.

        Returns:
            Those to call ``fetch`` for. By default, all of them.
        """
        return blocks

    def fetch(self, block: int, stopping: threading.Event) -> None:
        """Get a block, on a background thread. A failure is left for the read to meet again.

        Args:
            block: Its number.
            stopping: Set once the pass has ended, and the block is no longer wanted.
        """


class SampleStore(BlockStore):
    """One that can also get at single samples and small columns, without their blocks."""

    #: As the ``fetch`` of ``fl.open``.
    fetch_by: str

    def takes_ranges(self, may_index: bool = False) -> bool:
        """Whether ``fetch_samples`` works. With ``may_index``, it may download all to that end."""
        raise NotImplementedError

    def wanted_share(self, fields: Container[str]) -> float:
        """How much of a block's bytes these fields are."""
        raise NotImplementedError

    def fetch_samples(self, indices: Indices, fields: Container[str]) -> Any:
        """Gives something for ``hold``, which can be pickled, or None if they are at hand."""
        raise NotImplementedError

    def hold(self, samples: Any) -> None:
        """Reads use them for as long as the caller keeps them."""
        raise NotImplementedError

    def has_column(self, name: str) -> bool:
        raise NotImplementedError

    def column_at(self, name: str, indices: Indices) -> Array | None:
        raise NotImplementedError


def needs_whole_blocks(store: BlockStore | None) -> bool:
    """Whether reading one sample may download or unpack its block."""
    if store is None or not store.is_disk_cache:
        return False
    return not (isinstance(store, SampleStore) and store.takes_ranges())
