"""Tables that are in memory already: Hugging Face's, pandas' and Arrow's."""

import contextlib
import os
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from pyarrow import types

from feedline.core.batch import Array
from feedline.core.digest import digest, literal
from feedline.core.errors import UsageError, listing
from feedline.core.nested import leaf_types
from feedline.plugins.sources.table.columnar import features_of
from feedline.plugins.sources.table.columns import (
    ArrowColumn,
    ObjectColumn,
    TableColumn,
    is_list,
    is_number,
)
from feedline.plugins.sources.table.options import is_of
from feedline.plugins.sources.table.stored import Rows, repeated
from feedline.storage.folder import Folder, LocalFolder

_HASHED_BYTES, _HASHED_RUNS, _HASHED_ROWS = 64 * 2**20, 64, 2**14
_AS_STORED = re.compile(r"'_type': '(Audio|Video|Json)'")


class HeldRows(Rows):
    def __init__(self, shown: str, columns: dict[str, Any], count: int) -> None:
        """Each column is one of Arrow's, or a list."""
        self._shown, self._columns, self._folder = shown, columns, LocalFolder(os.getcwd())
        self.names, self.counts, self.features = list(columns), [count], {}

    def __str__(self) -> str:
        return self._shown

    def content(self) -> str:
        return digest(*(f"{name} {_stamp(column)}" for name, column in self._columns.items()))

    def stamp(self) -> Any:
        columns = self._columns.values()
        return self.content(), [c if isinstance(c, list) else _stamp(c, np.inf) for c in columns]

    def column(self, name: str) -> TableColumn:
        column = self._columns[name]
        if isinstance(column, list):
            return ObjectColumn(lambda rows: [column[row] for row in rows])
        return ArrowColumn(column.chunks)

    def name_row(self, index: int) -> str:
        return f"row {index} of {self}"

    def folder_of(self, index: int) -> Folder:
        return self._folder


class DatasetRows(HeldRows):
    """Values are those that the Dataset itself gives, so its numbers have 64 bits."""

    def __init__(self, dataset: Any) -> None:
        table = dataset.data.table
        super().__init__(
            "the Dataset", dict(zip(table.column_names, table.columns, strict=True)), len(dataset)
        )
        self._dataset, self.features = dataset, dataset.features.to_dict()
        # After shuffle(), select() or filter(). It has no public name.
        mapping = dataset._indices
        self._order: Array | None = None if mapping is None else mapping.column(0).to_numpy()

    def content(self) -> str:
        """Not its own fingerprint, which is random after a function that it cannot hash."""
        return digest(super().content(), "" if self._order is None else self._order)

    def column(self, name: str) -> TableColumn:
        column, feature = self._columns[name], self.features[name]
        kind = column.type.value_type if is_list(column.type) else column.type
        is_plain = is_number(kind) or types.is_string(kind) or types.is_large_string(kind)
        # These are read as they are from a file, and not decoded by the Dataset.
        is_as_stored = feature.get("_type") == "Image" or _AS_STORED.search(str(feature))
        if is_plain or is_as_stored:
            return ArrowColumn(column.chunks, self._order, is_wide=True)
        alone = self._dataset.select_columns([name])
        return ObjectColumn(lambda rows: alone[rows][name])


def is_formatted(dataset: Any) -> bool:
    return dataset.format["type"] is not None or dataset.format["columns"] != dataset.column_names


def rows_of(data: Any) -> Rows:
    if is_of(data, "datasets", "DatasetDict"):
        raise UsageError(
            f"this DatasetDict has the splits {listing(data)}. Give one, as in data['train']."
        )
    if is_of(data, "datasets", "Dataset"):
        if is_formatted(data):
            raise UsageError(
                "this Dataset has a format or a transform. Give data.with_format(None)."
            )
        return DatasetRows(data)
    if isinstance(data, pa.Table):
        rows = HeldRows(
            "the Table", dict(zip(data.column_names, data.columns, strict=True)), len(data)
        )
        rows.features, rows.repeated = features_of(data.schema), repeated(data.column_names)
        return rows
    if is_of(data, "pandas", "Series"):
        data = data.to_frame("value" if data.name is None else data.name)
    if not is_of(data, "pandas", "DataFrame"):
        raise UsageError(
            f"data= takes a Dataset, a DataFrame or an Arrow table, not a {type(data).__name__}. "
            "For a dict of columns, use fl.source('arrays', data=...)."
        )
    named = [name for name in data.index.names if name is not None and name not in data.columns]
    frame = data.reset_index(named) if named else data
    columns = {str(name): _from_pandas(series) for name, series in frame.items()}
    rows = HeldRows("the DataFrame", columns, len(frame))
    rows.repeated = repeated(map(str, frame.columns))
    return rows


def _from_pandas(series: Any) -> Any:
    """A copy, since a frame may be edited in place."""
    if series.dtype == object:
        cells = series.tolist()
        if list in map(type, cells) and leaf_types(cells) <= {int, float, type(None)}:
            with contextlib.suppress(pa.ArrowException, OverflowError):
                return pa.chunked_array([pa.array(cells)])  # So that empty lists have a dtype too.
        # pandas marks missing text with NaN.
        has_text = any(isinstance(cell, str) for cell in cells)
        return [None if has_text and isinstance(c, float) and c != c else c for c in cells]
    is_numpy = isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf"
    try:
        column = pa.array(series.to_numpy(copy=True) if is_numpy else series.copy())
    except pa.ArrowException:
        return series.tolist()
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _stamp(column: Any, most_bytes: float = _HASHED_BYTES) -> str:
    """Of all of a column or, if it is large, of its size and of runs from all over it."""
    if isinstance(column, list):
        return digest(*map(literal, column))
    content, count = xxhash.xxh3_64(str(column.type).encode()), len(column)
    if column.nbytes <= most_bytes:
        length, starts = _HASHED_ROWS, np.arange(0, count, _HASHED_ROWS)
    else:
        length = max(1, count * _HASHED_BYTES // column.nbytes // _HASHED_RUNS)
        starts = np.linspace(0, count - length, _HASHED_RUNS, dtype=np.int64)
    for start in starts.tolist():
        _feed(content, pa.concat_arrays(column.slice(start, length).chunks))
    return f"{count} {content.hexdigest()}"


def _feed(content: Any, values: pa.Array) -> None:
    """By value, since Arrow's buffers have padding and slack that hold anything."""
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if types.is_dictionary(values.type):
        values = values.dictionary_decode()
    content.update(np.flatnonzero(values.is_null().to_numpy(zero_copy_only=False)))
    if types.is_struct(values.type):
        for part in values.flatten():
            _feed(content, part)
        return
    values = values.drop_null()
    if is_list(values.type):
        content.update(pc.list_value_length(values).to_numpy())
        _feed(content, values.flatten())
    elif is_number(values.type):
        content.update(values.to_numpy())
    elif values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        _, offsets, data = (values := values.cast(pa.large_binary())).buffers()
        ends = np.frombuffer(offsets, np.int64)[values.offset :][: len(values) + 1]
        content.update(np.diff(ends))
        content.update(memoryview(data or b"")[ends[0] : ends[-1]] if len(values) else b"")
    else:
        content.update(repr(values.to_pylist()).encode())
