"""What a reader needs of a set, whoever wrote it and wherever it lies."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from feedline.core.batch import Array
from feedline.core.errors import ShardError, StoreError
from feedline.core.runtime.parallel import for_each
from feedline.shards.format.index import Index
from feedline.shards.format.sidecar import Sidecar
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.folder import Folder

_REMOTE_THREADS = 8


def overwritten(shown: str) -> StoreError:
    return StoreError(
        f"{shown} has been overwritten or cut short since it was opened. Open the set again, and "
        "replace files only by renaming them."
    )


class ShardFiles:
    index: Index
    cache: DiskCache
    #: Whether its tars are entries of the cache, which must be free to evict them.
    are_cached: bool
    is_remote: bool
    is_foreign = False
    #: The remedy for a damaged file.
    repair: str

    def show(self, number: int) -> str:
        raise NotImplementedError

    def key(self, number: int, row: int) -> str:
        """A sample's WebDataset key."""
        raise NotImplementedError

    def name_sample(self, number: int, row: int) -> str:
        return f"{self.key(number, row)} in {self.show(number)}"

    def sidecar(self, number: int) -> Sidecar:
        raise NotImplementedError

    def column(self, number: int, name: str) -> Array | None:
        """A small field of one shard, if it can be had without the tar."""
        raise NotImplementedError

    def tar(self, number: int) -> Array:
        raise NotImplementedError

    def cache_key(self, number: int) -> str | None:
        """None for a tar that is mapped where it lies."""
        raise NotImplementedError

    def discard_copies(self, number: int) -> None:
        """Forget what the cache holds of a shard that has a ``cache_key``."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Raise if a file that is mapped has been written to."""

    def folders(self) -> list[Folder]:
        raise NotImplementedError

    def for_each_shard(self, title: str, work: Callable[[int], Any]) -> list[Any]:
        threads = _REMOTE_THREADS if self.is_remote else 1
        return for_each(title, work, range(len(self.index.shards)), threads)

    @contextlib.contextmanager
    def reading(self, shown: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise ShardError(f"{shown} is missing. {self.repair}") from None
        except OSError as error:  # Such as a denial, or a file server that has gone away.
            raise StoreError(f"{shown} cannot be read: {error.strerror}.") from error
