"""Stages that choose and name fields."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.contract.argument_types import Fields, as_names
from feedline.contract.encoded import Encoded
from feedline.core.batch import Batch, Column, Keys, column_of, row_by_row, stack
from feedline.core.errors import RowError, UsageError
from feedline.plugins.codecs.picture_reading import open_jpeg
from feedline.plugins.stages.base import BuiltinStage


class Select(BuiltinStage):
    """Keep only some fields.

    A source that can read fields separately, as shards can, then skips those that nothing needs.

    Args:
        fields: The field to keep, or a list of them. Each must exist.
    """

    def __init__(self, fields: Fields) -> None:
        self._fields = self.feedline_keeps = as_names(fields)
        if not self._fields:
            raise UsageError("select needs at least one field")

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return {name: column_of(batch, name) for name in self._fields}


class Rename(BuiltinStage):
    """Give fields new names, as old="new" or fields={"old": "new"}.

    Each old name must exist. Fields that are given the same new name become one, as with
    ``jpg="image", png="image"``, if no sample has a value in two of them.

    Args:
        fields: ``{old: new}``, for old names that cannot be keywords here, such as ``"seg.png"``,
            ``"seed"`` or ``"fields"``.
        **pairs: Further names, as in ``jpg="image"``.
    """

    feedline_renames: dict[str, str]

    def __init__(self, fields: Mapping[str, str] | None = None, **pairs: str) -> None:
        self.feedline_renames = {**(fields or {}), **pairs}
        if not self.feedline_renames:
            raise UsageError("rename needs at least one pair, as in apply('rename', jpg='image')")

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        for name in self.feedline_renames:
            column_of(batch, name)
        renamed: Batch = {}
        for name, column in batch.items():
            new = self.feedline_renames.get(name, name)
            if list(self.feedline_renames.values()).count(new) > 1:
                column = _without_modes(column)
            if new not in renamed:
                renamed[new] = column
            elif new in batch and new not in self.feedline_renames:
                raise _clash(new)
            else:
                renamed[new] = _merged(new, renamed[new], column)
        return renamed


def _without_modes(column: Any) -> Column:
    """Clear each file's ``mode``, decoding it if need be: a merged field can have only one."""

    def plain(value: Any) -> Any:
        if not (isinstance(value, Encoded) and value.mode):
            return value
        is_colour = (file := open_jpeg(value.data)) and file.channels == 3
        return dataclasses.replace(value, mode=None) if is_colour else value.decode()

    return column if isinstance(column, np.ndarray) else stack(row_by_row(plain, column))


def _merged(name: str, first: Column, second: Column) -> Column:
    pairs = list(zip(first, second, strict=True))
    for row, pair in enumerate(pairs):
        if all(value is not None for value in pair):
            raise RowError(row) from _clash(name)
    return stack([one if other is None else other for one, other in pairs])


def _clash(name: str) -> UsageError:
    return UsageError(f"two fields would be named {name!r}. Rename or drop the other.")
