"""What the built-in sources share."""

import glob
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from feedline.contract.bases import Source
from feedline.contract.encoded import expanded
from feedline.core.batch import Array, Batch, Column, Indices, byte_count
from feedline.core.columns import scan
from feedline.storage.paths import matched_stray

if TYPE_CHECKING:
    from feedline.storage.remote.stores import Stores

#: The fields that a read wants, some of which the source may lack; None for all.
Wanted: TypeAlias = Collection[str] | None
#: In order of preference. ``dev`` is validation only where nothing else is.
SPLIT_SPELLINGS = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation", "dev"),
    "test": ("test", "testing"),
}


class BuiltinSource(Source):
    """A source that is written in terms of ``read``, whose batches are newly made."""

    thread_safe = True
    returns_copies = True
    #: The training data beside its own files, whose classes or words it has taken over.
    trained: Sequence[Any] = ()

    def _follow_training(self, trained: Sequence[Any]) -> None:
        """A method, so that a replay of a release that did not follow can override it."""
        self.trained = trained

    def feedline_inputs(self, portable: bool) -> Iterable[Any]:
        return ()


class GeneratedSource(BuiltinSource):
    """Without a seed each size has its own samples, or a test set would begin its training set."""

    def __init__(self, size: int, seed: int | None) -> None:
        self._size, self._seed = size, f"size {size}" if seed is None else seed
        self.fingerprint = "no seed" if seed is None else None

    def __len__(self) -> int:
        return self._size


def is_wanted(name: str, fields: Wanted) -> bool:
    return fields is None or name in fields


def those_wanted(names: Iterable[str], fields: Wanted) -> list[str]:
    return [name for name in names if is_wanted(name, fields)]


def scanned_column(read: Callable[[Indices, list[str]], Batch], name: str, size: int) -> Column:
    """One field of all ``size`` samples, from ``read(indices, [name])`` a chunk at a time."""

    def read_chunk(indices: Indices) -> tuple[Column, int]:
        batch = read(indices, [name])
        return expanded(batch[name]), byte_count(batch)

    return scan(read_chunk, name, np.arange(size))


def value_shares(labels: Array) -> tuple[Array, Array]:
    """The distinct values of an array, and the share of its entries that holds each."""
    values, counts = np.unique(labels, return_counts=True)
    return values, counts / labels.size


def remote_files_below(folder: str, stores: "Stores") -> list[str]:
    """The folder's own name is no glob, whatever it holds."""
    return remote_matches(f"{glob.escape(folder.rstrip('/'))}/**", stores)


def remote_matches(pattern: str, stores: "Stores") -> list[str]:
    """The URLs that match a glob in a remote store, without hidden and other stray files."""
    found = stores.remote_folder(pattern).matches()
    return [url for url in found if not matched_stray(pattern, url)]
