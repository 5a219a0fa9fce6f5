"""Stages that change samples and leave their order alone."""

import functools
from dataclasses import dataclass
from typing import Any

from feedline.core.batch import ORIGIN, Array, Batch, Column, Indices, same_values, stack
from feedline.core.columns import scan
from feedline.core.errors import PluginError, RowError, listing
from feedline.core.pixels import as_rgb
from feedline.core.protocols import Encoded, Stage
from feedline.core.random import row_keys
from feedline.pipelines.nodes.adapter import checked_batch
from feedline.pipelines.nodes.foreign import located, run_foreign
from feedline.pipelines.nodes.node import PLAIN, Node, Request, Wrapper, every_position
from feedline.pipelines.nodes.subset import restricted
from feedline.plugins.codecs.images import decode_image
from feedline.plugins.functions import field_names


@dataclass(frozen=True, eq=False)
class SamePositions(Wrapper):
    """A node whose position p is its parent's position p."""

    @property
    def blocks(self) -> Indices:
        return self.parent.blocks

    def fixed_index(self, positions: Indices) -> Indices:
        return self.parent.fixed_index(positions)

    def restrict(self, keep: Array) -> Node:
        return self.with_parents((restricted(self.parent, keep),))


@dataclass(frozen=True, eq=False)
class Transform(SamePositions):
    stage: Stage
    name: str
    key: int

    @functools.cached_property
    def writes(self) -> tuple[str, ...] | None:
        return field_names(getattr(self.stage, "writes", None))

    @property
    def thread_safe(self) -> bool:
        return getattr(self.stage, "thread_safe", False) is True

    @property
    def row_wise(self) -> bool:
        return bool(getattr(self.stage, "row_wise", True))

    def may_write(self, name: str | None) -> bool:
        return name is None or self.writes is None or name in self.writes

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        batch = self.parent.read(positions, request)
        try:
            return self._transform(batch, positions, request)
        except Exception as error:

            def retry(rows: Indices) -> Batch:
                return self._transform(self.parent.read(rows, request), rows, request)

            failure = located(error, self.name, positions, self.name_sample, retry)
            raise failure from failure.__cause__

    def _transform(self, batch: Batch, positions: Indices, request: Request) -> Batch:
        if not request.for_storage:
            return self._call(batch, positions, request)
        result = self._call(decoded(batch), positions, request)
        untouched = {name: batch[name] for name in result if not self.may_write(name)}
        return {**result, **untouched, ORIGIN: batch[ORIGIN]}

    def _call(self, batch: Batch, positions: Indices, request: Request) -> Batch:
        call = functools.partial(self.stage, dict(batch), row_keys(self.key, positions))
        owner = getattr(self.stage, "function", self.stage)
        result = run_foreign(owner, self.thread_safe, request, call)
        is_copy = getattr(self.stage, "returns_copies", False) is True
        result = checked_batch(result, len(positions), batch, is_copy)
        for name, column in result.items():
            if not self.may_write(name) and not same_values(column, batch.get(name)):
                raise PluginError(
                    f"it changed the field {name!r}, but declares that it writes only "
                    f"[{listing(self.writes or ())}]. Add the field to writes."
                )
        return result

    def values(self, name: str, positions: Indices | None = None) -> Column:
        if self.may_write(name):
            first = every_position(self, positions)[:1]
            fields = self.read(first)
            # What is a field neither before nor after can only be a source's extra column.
            if name in fields or name in self.parent.read(first) or not self._offered(name, first):
                return scan(self.read, name, every_position(self, positions))
        return self.parent.values(name, positions)

    def _offered(self, name: str, positions: Indices) -> bool:
        try:
            self.parent.values(name, positions)
        except ValueError:
            return False
        return True

    def varies(self, name: str | None) -> bool:
        if not self.may_write(name):
            return self.parent.varies(name)
        return bool(getattr(self.stage, "random", True)) or self.parent.varies(None)

    @property
    def preferred_codecs(self) -> dict[str, str]:
        codecs = self.parent.preferred_codecs
        return {name: codec for name, codec in codecs.items() if not self.may_write(name)}


def decoded(batch: Batch) -> Batch:
    """A batch that was read for storage, as stages expect to see it."""
    return {
        name: _decoded_column(column) if isinstance(column, list) else column
        for name, column in batch.items()
        if name != ORIGIN
    }


def _decoded_column(column: list[Any]) -> Column:
    values = list(column)
    for row, value in enumerate(column):
        if isinstance(value, Encoded):
            try:
                image = decode_image(value.data)
                values[row] = as_rgb(image) if value.mode == "RGB" else image
            except Exception as error:
                raise RowError(row) from error
    return stack(values)
