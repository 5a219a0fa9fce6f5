"""Columns that hold no Python object for each row.

They travel only from a source to a stage that has asked for them. All others get ``expanded()``.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline.core.errors import UsageError
from feedline.core.runtime import buffers

_RAGGED_TAKES = "Ragged() takes a flat array of numbers, and an N×axes array of shapes"


class CompactColumn(Sequence[Any]):
    """A slice of one is compact too."""

    #: Roughly the memory that it holds.
    nbytes: int

    @abstractmethod
    def expanded(self) -> Any:
        """The same values as an ordinary column."""


class Ragged(CompactColumn):
    """Arrays of one dtype and number of axes but of any shapes, held in one flat array.

    A codec's ``decode_batch`` or a source's ``read`` may give one as a column. It reaches a stage
    that lists the field in ``feedline_takes_ragged`` as it is, and everyone else as arrays.

    Args:
        values: A flat array of numbers, with the elements of each row in C order.
        shapes: The shape of each row, as an N×axes array of integers.
        starts: Where each row starts in ``values``. By default they lie end to end. Rows must not
            overlap.

    Raises:
        UsageError: If the rows do not fit ``values``.

    Example:
        >>> rows = fl.Ragged(np.arange(5), [[2], [3]])
        >>> rows[1], rows.starts
        (array([2, 3, 4]), array([0, 2]))
    """

    def __init__(
        self, values: ArrayLike, shapes: ArrayLike, starts: ArrayLike | None = None
    ) -> None:
        try:
            values, shapes = np.asarray(values), np.array(shapes, np.int64)
        except (TypeError, ValueError):
            raise UsageError(_RAGGED_TAKES) from None
        if (
            values.ndim != 1
            or values.dtype.kind not in "biufc"
            or shapes.ndim != 2
            or not shapes.shape[1]
        ):
            raise UsageError(_RAGGED_TAKES)
        sizes = shapes.prod(axis=1)
        places = np.cumsum(sizes) - sizes if starts is None else np.array(starts, np.int64)
        # Kernels trust these.
        fits = places.shape == sizes.shape and (shapes >= 0).all() and (places >= 0).all()
        fits = fits and (shapes.prod(axis=1, dtype=float) <= len(values) - places).all()
        if not fits or (starts is None and sizes.sum() != len(values)):
            raise UsageError(f"the shapes of Ragged() do not fit its {len(values):,} values")
        self.values = np.require(values, values.dtype.newbyteorder("="), ["C", "A", "W"])
        self.shapes, self.starts, self.sizes = shapes, places, sizes

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes that its rows take."""
        return int(self.sizes.sum()) * self.values.itemsize

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.starts)

    def __getitem__(self, rows: Any) -> Any:
        """Give a row as an array, or some rows as a ``Ragged``. Both share this one's memory.

        Args:
            rows: An index, a slice, or an array or list of indices.
        """
        if isinstance(rows, slice | np.ndarray | list):
            return self._some(rows)
        return self.values[self.starts[rows] :][: self.sizes[rows]].reshape(self.shapes[rows])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        """Yield each row as an array."""
        spans = map(slice, self.starts.tolist(), (self.starts + self.sizes).tolist())
        rows: Iterator[Any] = map(self.values.__getitem__, spans)
        is_flat = self.shapes.shape[1] == 1
        return rows if is_flat else map(np.ndarray.reshape, rows, self.shapes.tolist())

    def expanded(self) -> Any:
        """Give the rows as one array if they have one shape, and otherwise as a list."""
        if not len(self) or (self.shapes != self.shapes[0]).any():
            return list(self)
        shape, size, first = (len(self), *self.shapes[0].tolist()), self.sizes[0], self.starts[0]
        if (np.diff(self.starts) == size).all():
            return self.values[first : first + size * len(self)].reshape(shape)
        return np.stack(list(self), out=buffers.empty(shape, self.values.dtype))

    def _some(self, rows: Any) -> Self:
        part = object.__new__(type(self))
        part.values, part.shapes = self.values, self.shapes[rows]
        part.starts, part.sizes = self.starts[rows], self.sizes[rows]
        return part


def as_ragged(column: Any) -> Ragged | None:
    """None unless the rows are arrays of numbers, of one dtype and number of axes."""
    if isinstance(column, Ragged):
        return column
    if isinstance(column, np.ndarray):
        if column.dtype.kind not in "biufc" or column.ndim < 2:
            return None
        return Ragged(column.reshape(-1), np.tile(column.shape[1:], (len(column), 1)))
    if set(map(type, column)) != {np.ndarray} or column[0].dtype.kind not in "biufc":
        return None
    if len({(row.dtype, row.ndim) for row in column}) > 1 or not column[0].ndim:
        return None
    return Ragged(np.concatenate(column, axis=None), [row.shape for row in column])


def join_ragged(columns: Sequence[Any]) -> Ragged | None:
    """End to end; None unless they are all ``Ragged``, and alike."""
    if not all(isinstance(each, Ragged) for each in columns):
        return None
    if len({(each.values.dtype, each.shapes.shape[1]) for each in columns}) > 1:
        return None
    offsets = itertools.accumulate((len(each.values) for each in columns), initial=0)
    return Ragged(
        np.concatenate([each.values for each in columns]),
        np.concatenate([each.shapes for each in columns]),
        np.concatenate([each.starts + at for each, at in zip(columns, offsets, strict=False)]),
    )
