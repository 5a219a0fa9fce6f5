"""A column of objects that is read as it is looked at."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from feedline.core.batch import Array, Column, Indices
from feedline.core.terminal import progress

#: The rows that a loop over it holds at once.
CHUNK_ROWS = 8192


class LazyColumn(NDArrayOperatorsMixin):
    """A loop over it takes little memory. For all else it becomes the array that it stands for."""

    def __init__(
        self, read: Callable[[Indices], Column], whole: Callable[[], Array], size: int, name: str
    ) -> None:
        self._read, self._whole, self._size, self._name = read, functools.cache(whole), size, name

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        with progress(f"Reading the column {self._name!r}", self._size) as advance:
            for start in range(0, self._size, CHUNK_ROWS):
                yield from (
                    chunk := self._read(np.arange(start, min(start + CHUNK_ROWS, self._size)))
                )
                advance(len(chunk))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._whole(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = (each._whole() if isinstance(each, LazyColumn) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getitem__(self, rows: Any) -> Any:
        return self._whole()[rows]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole(), name)
