"""Copying samples from users' code straight into columns.

Each is copied before the next is asked for, since that may be made in the same memory.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from feedline.core.batch import Array, Batch, Column, Sample, other_fields, stack
from feedline.core.errors import RowError
from feedline.core.runtime import buffers

# A record is a view of its array.
_SCALARS = {*np.sctypeDict.values()} - {np.void}
_KEPT_AS_THEY_ARE = frozenset({bool, int, float, str, bytes, type(None), *_SCALARS})


class _Cell:
    """The column of one field: an array while its values are alike, and a list from then on."""

    __slots__ = ("dtype", "name", "out", "shape", "values")

    def __init__(self, name: str, first: Any, given: Any, count: int) -> None:
        self.name, self.values = name, [first]
        self.out: Any = None
        self.shape = self.dtype = None
        is_array = isinstance(first, np.ndarray) or (
            isinstance(first, np.generic) and not isinstance(given, np.generic)
        )
        if is_array and first.dtype.kind in "biufc":
            self.shape, self.dtype = first.shape, first.dtype
            self.out = buffers.empty((count, *first.shape), first.dtype)
            self.out[0] = first

    def put(self, row: int, own: Any) -> None:
        is_array = isinstance(own, np.ndarray | np.generic)
        if self.out is not None and is_array and (own.shape, own.dtype) == (self.shape, self.dtype):
            self.out[row] = own
            return
        if self.out is not None:
            self.values = [each.copy() for each in self.out[:row]]
            self.out = self.shape = None
        self.values.append(own)

    def column(self) -> Column:
        out: Array | None = self.out
        return stack(self.values) if out is None else out


def collected(
    items: Iterable[Any], count: int, own: Callable[[Any], Sample], types: dict[str, type]
) -> Batch:
    """As ``collate`` of each item's ``own`` sample, which only unusual items and values go through.

    ``types`` is told what the first item held in each field. A failure is raised as a RowError.
    """
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", None)
    array, row, items = np.ndarray, 0, iter(items)
    try:
        first = own(item := next(items))
        names, width = [*first], len(first)
        given = _as_given(item, names)
        types.update(zip(names, map(type, given), strict=True))
        cells = [_Cell(n, first[n], each, count) for n, each in zip(names, given, strict=True)]
        by_name = [(cell.name, cell) for cell in cells]
        usual = type(item) if type(item) in (dict, tuple) else None
        usual_places: list[tuple[Any, _Cell]] = by_name if usual is dict else [*enumerate(cells)]
        # A loop over the items would take a StopIteration from the user's code for their end.
        for row in range(1, count):
            item, sample, places = next(items), None, usual_places
            if type(item) is not usual or len(item) != width:
                item = sample = _like(own(item), first)
                places = by_name
            for place, cell in places:
                try:
                    of_type = type(value := item[place])
                    if of_type is tensor:
                        value, of_type = value.numpy(), array
                except (KeyError, TypeError, RuntimeError):
                    of_type = None
                if of_type is array and value.shape == cell.shape and value.dtype == cell.dtype:
                    cell.out[row] = value
                elif cell.out is None and of_type in _KEPT_AS_THEY_ARE:
                    cell.values.append(value)
                else:
                    sample = sample or _like(own(item), first)
                    cell.put(row, sample[cell.name])
    except Exception as error:
        raise RowError(row) from error
    return {cell.name: cell.column() for cell in cells}


def _like(sample: Sample, first: Sample) -> Sample:
    if sample.keys() != first.keys():
        raise other_fields(sample, first)
    return sample


def _as_given(item: Any, names: list[str]) -> list[Any]:
    if isinstance(item, Mapping):
        return [item[name] for name in names]
    is_parts = isinstance(item, tuple) or (isinstance(item, list) and len(names) > 1)
    return [*item] if is_parts else [item]
