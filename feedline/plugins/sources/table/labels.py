"""A column of class names or numbers as int64 labels, numbered as in the other splits."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from feedline.contract.numbering import following, lookalikes
from feedline.core.batch import Array, Indices
from feedline.core.errors import UsageError
from feedline.plugins.sources.table.columnar import class_names
from feedline.plugins.sources.table.columns import TableColumn
from feedline.plugins.sources.table.options import spelling_of
from feedline.plugins.sources.table.stored import Rows, repeated

_NO_LABEL = -1


class Beside(NamedTuple):
    """The tables that lie beside one. Each is opened only if it is needed."""

    #: The other splits of its folder, whose classes get numbers too.
    others: Iterable[Rows]
    #: That of training, if it lies there under a path of its own.
    trained: Iterable[Rows]
    #: Opens that of training, wherever it lies. None if there is none, or this is it.
    reference: Callable[[], Rows] | None


class Labels:
    def __init__(
        self,
        rows: Rows,
        name: str,
        classes: Sequence[Any] | None,
        beside: Beside,
        placeholders: Collection[str],
    ) -> None:
        self._rows, self._name, self._column = rows, name, rows.column(name)
        self._declared = class_names(rows.features.get(name))
        found = {
            self._cell(value): self._class_of(value) for value in self._distinct(rows, self._column)
        }
        #: What marks samples without a label, here or in another split.
        self.gaps: set[str] = set()
        if classes is not None:
            self.class_to_idx = _listed([_named(each) for each in classes], "classes=")
        elif self._declared:
            self.class_to_idx = _listed(list(map(_named, self._declared)), f"column {name!r}")
        else:
            every = {*found.values(), *self._classes_in(beside.others)} - {None}
            if marks := {*map(str, every)}.intersection(placeholders):
                known = (
                    self._classes_in([beside.reference()]) if beside.reference else found.values()
                )
                self.gaps = marks - {*map(str, known)}
                every = _without(self.gaps, every) or {*known} - {None}
            self.class_to_idx = _numbered(every)
            _refuse_lookalikes(self.class_to_idx, name, str(rows))
            trained = _numbered(self._classes_in(beside.trained) - {None})
            if any(str(n) != each for each, n in [*trained.items(), *self.class_to_idx.items()]):
                self.class_to_idx = following(trained, self.class_to_idx)
        numbers = self.class_to_idx | dict.fromkeys(self.gaps, _NO_LABEL)
        self._numbers = {
            cell: numbers.get(str(each)) if each is not None else None
            for cell, each in found.items()
        }
        if self._declared and beside.reference and _NO_LABEL in self._numbers:
            self._numbers[_NO_LABEL] = _NO_LABEL
        if None in self._numbers.values():
            self._refuse_first_without_number()

    def _classes_in(self, tables: Iterable[Rows]) -> set[str | int | None]:
        named = ((t, spelling_of(self._name, t.names)) for t in tables if any(t.counts))
        try:
            return {
                self._class_of(v) for t, n in named if n for v in self._distinct(t, t.column(n))
            }
        except UsageError as error:
            raise UsageError(
                f"{error} That table is read only for its classes, which classes= can list instead."
            ) from error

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
        for index, cell in enumerate(self._column.all_cells(sum(self._rows.counts))):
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


def _without(gaps: set[str], classes: set[Any]) -> set[Any]:
    """Beside a ``?``, a file's numbers were read as text."""
    kept = {each for each in classes if str(each) not in gaps}
    are_numbers = gaps and all(
        str(each).isdecimal() and str(int(each)) == str(each) for each in kept
    )
    return {*map(int, kept)} if are_numbers else kept


def _named(value: Any) -> str:
    return normalize("NFC", str(value).strip())


def _listed(names: list[str], owner: str) -> dict[str, int]:
    if twice := repeated(names):
        raise UsageError(f"{owner} names the class {twice[0]!r} twice. Rename one.")
    return {name: number for number, name in enumerate(names)}


def _numbered(classes: set[Any]) -> dict[str, int]:
    """Whole numbers from 0 up stay as they are, so that they need not all occur."""
    are_numbers = all(isinstance(each, int) for each in classes)
    if are_numbers and all(0 <= each < 2**63 for each in classes):
        return {str(each): each for each in sorted(classes)}
    names = map(str, sorted(classes)) if are_numbers else sorted(set(map(str, classes)))
    return {name: number for number, name in enumerate(names)}


def _refuse_lookalikes(classes: Iterable[str], column: str, shown: str) -> None:
    if pair := lookalikes(classes):
        raise UsageError(
            f"column {column!r} of {shown} has both {pair[0]!r} and {pair[1]!r}. Spell them alike. "
            "If they are two classes, list all the classes in classes=."
        )
