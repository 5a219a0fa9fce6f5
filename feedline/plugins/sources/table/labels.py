"""A column of class names or numbers as int64 labels."""

import collections
import warnings
from collections.abc import Iterable, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from feedline.core.batch import Array, Indices
from feedline.core.errors import UsageError
from feedline.plugins.sources.table.columnar import class_names
from feedline.plugins.sources.table.columns import TableColumn
from feedline.plugins.sources.table.options import folded, spelling_of
from feedline.plugins.sources.table.stored import Rows

_SEARCHED_ROWS = 2**16


class Labels:
    def __init__(
        self, rows: Rows, name: str, classes: Sequence[Any] | None, others: Iterable[Rows]
    ) -> None:
        """``others`` are the other splits, whose classes get numbers too."""
        self._rows, self._name, self._column = rows, name, rows.column(name)
        self._declared = class_names(rows.features.get(name))
        found = {
            self._cell(value): self._class_of(value) for value in self._distinct(rows, self._column)
        }
        if classes is not None:
            self.class_to_idx = _listed([_named(each) for each in classes], "classes=")
        elif self._declared:
            self.class_to_idx = _listed(list(map(_named, self._declared)), f"column {name!r}")
        else:
            named = ((other, spelling_of(name, other.names)) for other in others)
            elsewhere = (v for o, n in named if n for v in self._distinct(o, o.column(n)))
            self.class_to_idx = _numbered(
                {*found.values(), *map(self._class_of, elsewhere)} - {None}
            )
            _warn_of_lookalikes(self.class_to_idx, name, str(rows))
        self._numbers = {
            cell: self.class_to_idx.get(str(each), None) if each is not None else None
            for cell, each in found.items()
        }
        if None in self._numbers.values():
            self._refuse_first_without_number()

    def _distinct(self, rows: Rows, column: TableColumn) -> Iterable[Any]:
        for value in column.distinct(sum(rows.counts)):
            is_whole = isinstance(value, float | np.floating) and (value != value or value % 1 == 0)
            if not (is_whole or isinstance(value, str | int | np.integer | np.bool_ | None)):
                raise UsageError(
                    f"column {self._name!r} of {rows} holds {value!r:.40}, which is no class. "
                    "Leave out label=, and rename the column or map() it to a label."
                )
            yield value

    @staticmethod
    def _cell(value: Any) -> Any:
        return None if value != value else value

    def _class_of(self, value: Any) -> str | int | None:
        if self._cell(value) is None:
            return None
        if self._declared:
            return _named(self._declared[value]) if 0 <= value < len(self._declared) else None
        if isinstance(value, str | bool | np.bool_):
            return _named(value) or None
        return int(value)

    def _refuse_first_without_number(self) -> None:
        size = sum(self._rows.counts)
        for start in range(0, size, _SEARCHED_ROWS):
            cells = self._column.cells(np.arange(start, min(start + _SEARCHED_ROWS, size)))
            for index, cell in enumerate(cells, start):
                if self._numbers[self._cell(cell)] is not None:
                    continue
                place = f"{self._rows.name_row(index)}, column {self._name!r},"
                if self._class_of(cell) is None:
                    raise UsageError(
                        f"{place} has an empty label. Fill it in, drop the row, or omit label=."
                    )
                raise UsageError(f"{place} holds {cell!r}, which is not in classes=. Add it there.")

    def read(self, indices: Indices) -> Array:
        return np.array([self._numbers[cell] for cell in self._column.cells(indices)], np.int64)


def _named(value: Any) -> str:
    return normalize("NFC", str(value).strip())


def _listed(names: list[str], owner: str) -> dict[str, int]:
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UsageError(f"{owner} names the class {twice[0]!r} twice. Rename one.")
    return {name: number for number, name in enumerate(names)}


def _numbered(classes: set[Any]) -> dict[str, int]:
    """Whole numbers from 0 up stay as they are, so that they need not all occur."""
    are_numbers = all(isinstance(each, int) for each in classes)
    if are_numbers and all(0 <= each < 2**63 for each in classes):
        return {str(each): each for each in sorted(classes)}
    names = map(str, sorted(classes)) if are_numbers else sorted(set(map(str, classes)))
    return {name: number for number, name in enumerate(names)}


def _warn_of_lookalikes(classes: Iterable[str], column: str, shown: str) -> None:
    firsts: dict[str, str] = {}
    for name in classes:
        if (first := firsts.setdefault(folded(name).rstrip("."), name)) != name:
            warnings.warn(
                f"Column {column!r} of {shown} has both {first!r} and {name!r}, which are read as "
                "two classes. Spell them alike, or list the classes in classes=.",
                stacklevel=2,
            )
            return
