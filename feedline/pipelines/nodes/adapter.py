"""One batch interface over the many forms that a source may take."""

import copy
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from feedline.core.batch import (
    Batch,
    Column,
    Indices,
    Keys,
    Sample,
    collate,
    own_column,
    own_sample,
)
from feedline.core.errors import PluginError, RowError, UsageError, listing
from feedline.core.global_seeds import GlobalSeeds
from feedline.core.pixels import from_pil, is_pil


class SourceAdapter:
    def __init__(self, source: Any, fields: tuple[str, ...] | None) -> None:
        self.source = source
        self.thread_safe = getattr(source, "thread_safe", False) is True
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
        return callable(getattr(self.source, method, None))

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
        read = source.read_encoded if encoded and self.offers("read_encoded") else source.read
        return checked_batch(read(indices), len(indices), {}, self._returns_copies)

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
        samples: list[Sample] = []
        try:
            for number in numbers:
                samples.append(as_sample(get(number), self._fields))
        except Exception as error:
            raise RowError(len(samples)) from error
        return collate(samples)


def as_sample(item: Any, fields: tuple[str, ...] | None) -> Sample:
    """What a source gave, as a sample of our own."""
    sample = own_sample(_named(item, fields))
    return {name: from_pil(value) if is_pil(value) else value for name, value in sample.items()}


def _named(sample: Any, fields: tuple[str, ...] | None) -> Any:
    if isinstance(sample, Mapping) or sample is None:
        return sample
    fields = fields or getattr(sample, "_fields", None)
    is_parts = isinstance(sample, tuple) or (isinstance(sample, list) and len(fields or ()) != 1)
    parts = sample if is_parts else (sample,)
    if fields is None:
        example = ["image", "label"] if len(parts) == 2 else [*"xyz", "..."][: len(parts)]
        raise UsageError(
            f"its samples are of type {type(sample).__name__}, not dicts. "
            f"Name their parts, as in fields={example}."
        )
    if len(fields) != len(parts):
        raise UsageError(f"fields= names {listing(fields)}, but a sample has {len(parts)} parts")
    return dict(zip(fields, parts, strict=True))


def checked_batch(batch: Any, rows: int, given: Batch, is_copy: bool) -> Batch:
    """What plugin code returned, as a batch of our own. Columns that it was ``given`` are."""
    if not isinstance(batch, Mapping) or not batch:
        raise PluginError(f"it must return a dict of columns, not {batch!r:.40}")
    unclaimed = {id(column) for column in given.values()}
    checked = {}
    for name, column in batch.items():
        # A list may have been filled in place, with anything.
        if id(column) in unclaimed and not isinstance(column, list):
            unclaimed.remove(id(column))
        elif not is_copy:
            try:
                column = own_column(column)
            except UsageError as error:
                raise PluginError(f"field {name!r}: {error}") from None
        if len(column) != rows:
            raise PluginError(
                f"field {name!r} has {len(column)} rows for {rows} samples. Keep the row count; "
                "to leave samples out, use where() or redraw()."
            )
        checked[name] = column
    return checked
