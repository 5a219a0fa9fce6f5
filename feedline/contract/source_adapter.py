"""One batch interface over the many forms that a source may take."""

import copy
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from feedline.contract.global_seeds import GlobalSeeds
from feedline.contract.returned import as_sample, checked_batch
from feedline.contract.signatures import needs_arguments, takes
from feedline.contract.traits import SourceHints
from feedline.contract.values import own_column
from feedline.core.batch import Batch, Column, Indices, Keys, collate, row_by_row


def is_torch_dataset(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("torch.utils.data"), "Dataset", ()))


class SourceAdapter:
    def __init__(self, source: Any, fields: tuple[str, ...] | None) -> None:
        self.source = source
        self.thread_safe = getattr(source, "thread_safe", False) is True
        self.hints = source if isinstance(source, SourceHints) else SourceHints()
        self._fields = fields
        self._returns_copies = getattr(source, "returns_copies", False) is True
        self._has_read = self.offers("read")
        self._has_open = self.offers("open")
        self._local = threading.local()
        self._seeds = GlobalSeeds(source)
        #: Whole columns, once something has paid for them.
        self.columns: dict[str, Column] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceAdapter, (self.source, self._fields)

    def offers(self, method: str) -> bool:
        """A class that was not written for Feedline may have helpers named like our members."""
        function = getattr(self.source, method, None)
        if not callable(function):
            return False
        if method == "open":
            return not needs_arguments(function)
        if method == "read" and is_torch_dataset(self.source):
            has_items = type(self.source).__getitem__.__qualname__ != "Dataset.__getitem__"
            return takes(function, "indices") or not has_items
        return True

    def read_seeded(self, indices: Indices, keys: Keys) -> Batch:
        """Each sample alone, with the global generators seeded by its key."""
        source = self._opened()
        with self._seeds.borrowed() as seed:

            def sample_at(row: int) -> Any:
                seed(int(keys[row]))
                return source[int(indices[row])]

            return self._collect(sample_at, range(len(indices)))

    def read_one_by_one(self, indices: Indices) -> Batch:
        return self._collect(self._opened().__getitem__, indices.tolist())

    def read(self, indices: Indices, encoded: bool = False) -> Batch:
        source = self._opened()
        if not self._has_read:
            return self.read_one_by_one(indices)
        if not self._returns_copies:
            indices = indices.copy()
        batch = (encoded and self.hints.read_encoded(indices)) or source.read(indices)
        return checked_batch(batch, len(indices), {}, self._returns_copies)

    def column(self, name: str) -> Column | None:
        """What the source's own ``column`` gives, if it has one for this field."""
        try:
            column = self._opened().column(name) if self.offers("column") else None
        except (KeyError, NotImplementedError):
            return None
        return column if column is None or self._returns_copies else own_column(column)

    def _opened(self) -> Any:
        """Each thread opens a shallow copy, so handles are never shared, forked or pickled."""
        if not self._has_open:
            return self.source
        if getattr(self._local, "process", None) != os.getpid():
            source = copy.copy(self.source)
            source.open()
            self._local.source, self._local.process = source, os.getpid()
        return self._local.source

    def _collect(self, get: Callable[[int], Any], numbers: Iterable[int]) -> Batch:
        return collate(row_by_row(lambda number: as_sample(get(number), self._fields), numbers))
