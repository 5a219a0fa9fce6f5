"""The root of every pipeline."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from feedline.contract.calling import located, run_user_code
from feedline.contract.encoded import decoded
from feedline.contract.notes import FieldNotes
from feedline.contract.request import PLAIN, Request
from feedline.contract.source_adapter import SourceAdapter
from feedline.contract.traits import RunTraits
from feedline.core.batch import ORIGIN, Batch, Column, Indices, Keys, promoted, take
from feedline.core.digest import derive_key, literal
from feedline.core.errors import PluginError
from feedline.core.runtime.locks import cached_property
from feedline.core.serialising import as_plain_json
from feedline.kernels.intrinsics import quotient
from feedline.kernels.jit import brief_kernel
from feedline.kernels.random import row_keys
from feedline.pipelines.plan.node import Node, Route, check_table_fits
from feedline.pipelines.plan.scanning import scanned, scanned_lengths

# Asking a source for a whole column is cheap up to about this length, however few rows we need.
_CHEAP_COLUMN = 2**24


@dataclass(frozen=True, eq=False)
class SourceNode(Node):
    adapter: SourceAdapter
    identity: str
    length: int
    #: For a source that draws from the global generators, as torch Datasets often do.
    key: int | None

    @property
    def name(self) -> str:
        return self.adapter.name

    @property
    def size(self) -> int:
        return self.length

    @property
    def parents(self) -> tuple[Node, ...]:
        return ()

    def with_parents(self, parents: tuple[Node, ...]) -> Self:
        return self

    def route(self, positions: Indices) -> list[Route]:
        return []

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        adapter = self.adapter

        def read_source(rows: Indices) -> Batch:
            indices = _within_epoch(rows, self.length)
            call = functools.partial(adapter.read, indices, request)
            if self.key is not None:
                call = functools.partial(adapter.read_seeded, indices, row_keys(self.key, rows))
            batch = run_user_code(adapter.source, self.code.thread_safe, request, call)
            return request.fitted(batch, adapter.codecs)

        try:
            batch = read_source(positions)
        except Exception as error:
            stage = f"source {self.name!r}"
            failure = located(error, stage, positions, self.name_sample, read_source)
            raise failure from failure.__cause__
        if request.origins:
            batch[ORIGIN] = self.origins(positions % self.length, batch)
        return batch

    def column(self, name: str, positions: Indices | None = None) -> Column:
        wants_most = positions is None or 2 * len(positions) >= self.length
        column = self.adapter.columns.get(name)
        is_extra = name in (self.adapter.traits.columns or ())
        if column is None and (wants_most or is_extra or self.length <= _CHEAP_COLUMN):
            column = self._given_column(name)
        if column is None and wants_most:
            column = self.adapter.columns[name] = scanned(self, name)
        if column is None:
            return scanned(self, name, positions)
        return column if positions is None else take(column, positions % self.length)

    def lengths(self, name: str, positions: Indices | None = None) -> Indices:
        known = self.adapter.lengths
        if name not in known:
            known[name] = self._given_lengths(name)
        wants_most = positions is None or 2 * len(positions) >= self.length
        if (lengths := known[name]) is None and wants_most:
            lengths = known[name] = scanned_lengths(self, name)
        if lengths is None:
            return scanned_lengths(self, name, positions)
        return lengths if positions is None else lengths[positions % self.length]

    def _given_lengths(self, name: str) -> Indices | None:
        given = self._in_turn(functools.partial(self.adapter.field_lengths, name))
        if given is None:
            given = self._given_column(f"{name}_length")
        if given is None:
            return None
        lengths = np.asarray(given)
        if lengths.shape != (self.length,) or lengths.dtype.kind not in "iu" or lengths.min() < 0:
            raise PluginError(
                f"source {self.name!r} gives the lengths of {name!r}, as the column "
                f"'{name}_length' or through feedline_lengths, but not as one count a sample"
            )
        return lengths.astype(np.int64, copy=False)

    def _given_column(self, name: str) -> Column | None:
        check_table_fits(self.length, self.adapter.traits.size_remedy)
        column = self._in_turn(functools.partial(self.adapter.column, name))
        if column is not None and len(column) != self.length:
            raise PluginError(
                f"source {self.name!r} has {self.length:,} samples, but its column({name!r}) has "
                f"{len(column):,} rows"
            )
        return column

    def _in_turn(self, call: Callable[[], Any]) -> Any:
        return run_user_code(self.adapter.source, self.adapter.traits.thread_safe, PLAIN, call)

    def origins(self, indices: Indices, batch: Batch | None = None) -> Keys:
        """``batch``, if it holds these samples, spares reading their group again."""
        adapter, group = self.adapter, self.adapter.traits.split_group
        if adapter.traits.origins:
            return self._in_turn(functools.partial(adapter.origins, indices))
        key = derive_key(self.identity, "origin")
        if group is None:
            return row_keys(key, indices)
        groups = batch[group] if batch and group in batch else self.column(group, indices)
        groups = promoted(decoded(groups, adapter.codecs))
        if isinstance(groups, np.ndarray) and groups.dtype.kind in "iu" and groups.ndim == 1:
            return row_keys(key, groups)
        return np.array([derive_key(key, literal(each)) for each in groups], np.uint64)

    def group_runs(self) -> Indices | None:
        return self.blocks[self.blocks > 0] if self.adapter.traits.blocks_are_originals else None

    def name_sample(self, position: int) -> str:
        index = position % self.length
        if "name_sample" in self.adapter.methods:
            return str(self.adapter.source.name_sample(index))
        return f"sample {index} of {self.name}"

    @cached_property
    def blocks(self) -> Indices:
        given = getattr(self.adapter.source, "blocks", None)
        given = given() if callable(given) else given
        blocks = np.array([self.length] if given is None else given, np.int64)
        if blocks.ndim != 1 or (blocks < 0).any() or blocks.sum() != self.length:
            raise PluginError(
                f"the blocks of source {self.name!r} must be sizes that add up to {self.length:,}"
            )
        return blocks

    @cached_property
    def meta(self) -> dict[str, Any]:
        meta = getattr(self.adapter.source, "meta", None)
        meta = meta() if callable(meta) else meta
        try:
            return dict(as_plain_json(dict(meta))) if isinstance(meta, Mapping) else {}
        except (TypeError, ValueError) as error:
            raise PluginError(f"the meta of source {self.name!r} must be JSON: {error}") from None

    @cached_property
    def notes(self) -> FieldNotes:
        return FieldNotes.of_source(self.adapter.traits)

    @cached_property
    def code(self) -> RunTraits:
        seeds = self.key is not None
        thread_safe = self.adapter.traits.thread_safe and not seeds
        return RunTraits(thread_safe, seeds_globals=seeds, objects=(self.adapter.source,))

    def varies(self, name: str | None) -> bool:
        return self.code.seeds_globals


@brief_kernel
def _within_epoch(positions: Indices, size: int) -> Indices:
    """``positions % size``, without giving up the GIL."""
    indices = np.empty(len(positions), np.int64)
    for row in range(len(positions)):
        indices[row] = positions[row] - quotient(positions[row], size) * size
    return indices
