"""Padding samples of unequal length to one."""

from collections.abc import Sequence

import numpy as np

from feedline.contract.argument_types import Fields, Side, as_names
from feedline.contract.values import as_array
from feedline.core.batch import Array, Batch, Keys, column_of
from feedline.core.errors import RowError, UsageError
from feedline.plugins.stages.base import BuiltinStage, as_pixel


class Pad(BuiltinStage):
    """Pad the end of an axis to length, or to the batch's longest, and add <field>_length.

    ``<field>_length`` is each sample's length without its padding.

    Args:
        field: The field to pad, or a list of them.
        length: The length to pad to. Without it a sample's padding depends on its batch, and
            ``cache`` cannot follow this stage.
        value: What to pad with. The field's dtype must hold it.
        axis: The axis of a sample to pad, or a list of them, which gives a length for each. Samples
            must agree along all other axes.
        truncate: Whether to cut a sample that is longer than ``length``. If not, it is an error.
    """

    # Even with a fixed length, an empty row takes its dtype from the others.
    feedline_row_wise = False

    def __init__(
        self,
        field: Fields,
        length: Side | None = None,
        value: float = 0,
        axis: int | Sequence[int] = 0,
        truncate: bool = False,
    ) -> None:
        self._fields = as_names(field)
        self._length, self._value, self._axis, self._truncate = length, value, axis, truncate
        self.writes = (*self._fields, *(f"{name}_length" for name in self._fields))
        self.feedline_reads = self._fields
        self.feedline_follows_batch = length is None

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        batch = dict(batch)
        for name in self._fields:
            values = [np.asarray(as_array(value)) for value in column_of(batch, name)]
            batch[name], batch[f"{name}_length"] = self._pad(values, name)
        return batch

    def _pad(self, values: list[Array], name: str) -> tuple[Array, Array]:
        axes, rank = np.atleast_1d(self._axis), values[0].ndim
        alike = all(value.ndim == rank and value.dtype.kind in "biufc" for value in values)
        if not (alike and -rank <= axes.min() <= axes.max() < rank):
            raise UsageError(f"field {name!r} must hold arrays that all have the axis {self._axis}")
        shapes = np.array([value.shape for value in values])
        shape = shapes.max(axis=0)
        if (np.delete(shapes != shape, axes, axis=1)).any():
            raise UsageError(
                f"the samples of field {name!r} differ along other axes than {self._axis}. "
                "List all that differ in axis=, or resize first."
            )
        if self._length is not None:
            shape[axes] = self._length
        if (too_long := (shapes > shape).any(axis=1)).any() and not self._truncate:
            raise RowError(int(too_long.argmax())) from UsageError(
                f"field {name!r} is longer than {self._length}. Raise length, or add truncate=True."
            )
        # An empty list has no dtype of its own.
        dtype = np.result_type(*{v.dtype for v in values if v.size} or {values[0].dtype})
        out = np.full((len(values), *shape), as_pixel(self._value, dtype, name)[0], dtype)
        kept = np.minimum(shapes, shape)
        for row, value in enumerate(values):
            part = tuple(map(slice, kept[row]))
            out[row][part] = value[part]
        return out, kept[:, self._axis if isinstance(self._axis, int) else axes].copy()
