"""What label super-resolution needs beside images and labels."""

from pathlib import Path

import numpy as np

from feedline.contract.argument_types import Amount, Count
from feedline.contract.bases import Upstream
from feedline.core.batch import Array, Batch, Keys
from feedline.core.errors import UsageError
from feedline.plugins.number_tables import read_table
from feedline.plugins.sources.landcover.codes import NLCD_CODES
from feedline.plugins.stages.base import BuiltinStage, on_arrays

_WATER, _IMPERVIOUS = 1, 4
_DEVELOPED = slice(NLCD_CODES.index(21), NLCD_CODES.index(24) + 1)
_TUNING = 0.25
_LEAST_CENTRE, _LEAST_RADIUS = 1e-6, 1e-4


class WeightMap(BuiltinStage):
    """Add weight, 1×H×W: 0 where the mask has no data, edge_weight near the edge, else 1.

    The weights are float32, for multiplying a loss pixel by pixel. Later crops and flips move them
    with the image.

    Args:
        field: The field that holds the mask, as H×W.
        nodata: The mask's value for no data. By default that in ``meta["nodata"]``, else 0.
        edge: The width of the border, in pixels.
        edge_weight: The weight of the border's pixels.
    """

    writes = ("weight",)

    def __init__(
        self,
        field: str = "mask",
        nodata: int | None = None,
        edge: Count = 0,
        edge_weight: Amount = 0,
    ) -> None:
        self._field, self._edge, self._edge_weight = field, edge, edge_weight
        self._nodata: float | None = nodata
        self.feedline_reads = (field,)

    def prepare(self, upstream: Upstream) -> None:
        if self._nodata is None:
            self._nodata = upstream.records[self._field].label_nodata

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return on_arrays(self._weigh, batch, [self._field])

    def _weigh(self, arrays: Batch, rows: slice) -> Batch:
        masks = arrays[self._field]
        if masks.ndim != 3:
            raise UsageError(f"field {self._field!r} must be H×W. Put weight_map before one_hot.")
        weights = np.full(masks.shape[1:], self._edge_weight, np.float32)
        inner = slice(self._edge, -self._edge or None)
        weights[inner, inner] = 1
        return {"weight": (weights * (masks != (self._nodata or 0)))[:, None]}


class LabelIntervals(BuiltinStage):
    """Add centres and radii: the share of each fine class that each NLCD class may hold.

    These are the intervals of label super-resolution. Every sample gets the same two float32 tables
    of 22×5, whose first column is for no data.

    Args:
        means: A table file of the mean shares, with a row for each of the 22 NLCD classes and a
            column for each of the 4 fine classes.
        deviations: A table file of their standard deviations, laid out alike.
        tune: Whether to adjust the centres as the published method does. Developed classes get 0.25
            more of impervious, and classes other than open water up to 0.25 less of water. Rows are
            then scaled to add up to 1, and the two rows for no data become 0.
    """

    writes = ("centres", "radii")
    feedline_reads = ()

    def __init__(self, means: Path, deviations: Path, tune: bool = False) -> None:
        centres, radii = _read(means), _read(deviations)
        centres[:, 1:] = np.maximum(centres[:, 1:], _LEAST_CENTRE)
        if tune:
            centres[_DEVELOPED, _IMPERVIOUS] += _TUNING
            centres[2:, _WATER] = np.maximum(centres[2:, _WATER] - _TUNING, 0)
            centres /= centres.sum(axis=1, keepdims=True)
            centres[[0, -1]] = 0
        self._tables = {"centres": centres, "radii": np.maximum(radii, _LEAST_RADIUS)}

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        copies = len(keys), 1, 1
        return batch | {n: np.tile(t.astype(np.float32), copies) for n, t in self._tables.items()}


def _read(path: Path) -> Array:
    """With a first column of zeros, for no data."""
    table = read_table(path.expanduser())
    if table.shape != (len(NLCD_CODES), _IMPERVIOUS) or table.min() < 0:
        raise UsageError(
            f"{path} must have a row for each of {len(NLCD_CODES)} NLCD classes, a column for each "
            f"of {_IMPERVIOUS} fine classes, and no negative value. It is {table.shape}."
        )
    return np.pad(table, [(0, 0), (1, 0)])
