"""Reading batches from a shard set by index."""

import contextlib
import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core.batch import Array, Batch, Column, Indices, join, stack
from feedline.core.errors import RowError, ShardError, UsageError
from feedline.core.pixels import as_rgb
from feedline.core.protocols import CodecFinder, Encoded
from feedline.shards import gather
from feedline.shards.index import Index
from feedline.shards.open_shards import MOST_OPEN_SHARDS, REPAIR, Generation, OpenShards
from feedline.shards.schema import Field
from feedline.shards.tar import key_width

_PICTURE_FILES = {"jpg", "png"}


class ShardReader:
    """Safe to call from several threads. Shards open when first read."""

    def __init__(self, folder: Path, index: Index, find_codec: CodecFinder, verify: bool) -> None:
        self._folder = folder
        self._index = index
        self._find_codec = find_codec
        self._verify = verify
        self._places = {name: place for place, name in enumerate(index.schema)}
        self._layouts = {name: _layout(field) for name, field in index.schema.items()}
        self._starts = np.cumsum([0, *(entry.nsamples for entry in index.shards)])
        self._open = OpenShards(folder, index)

    def __reduce__(self) -> tuple[Any, ...]:
        # A finder carries the codecs that it has made, to where they may not be registered.
        for extension in {each for field in self._index.schema.values() for each in field.codecs}:
            with contextlib.suppress(UsageError):
                self._find_codec(extension)
        return ShardReader, (self._folder, self._index, self._find_codec, self._verify)

    def read(self, indices: Indices, names: Sequence[str], keep_files: bool = False) -> Batch:
        """Some fields of some samples. With ``keep_files``, pictures stay ``Encoded``."""
        rows = len(indices)
        if rows and not 0 <= indices.min() <= indices.max() < self._starts[-1]:
            raise IndexError(f"{self._folder} has samples 0 to {self._starts[-1] - 1}")
        if min(rows, len(self._index.shards)) > MOST_OPEN_SHARDS:
            return self._read_in_halves(indices, names, keep_files)

        batch: Batch = {}
        jobs = np.zeros((len(names), 4), np.int64)
        for job, name in enumerate(names):
            action, shape, dtype = self._layouts[name]
            batch[name] = out = np.empty((rows, *shape), dtype)
            jobs[job] = self._places[name], action, out.ctypes.data, out.nbytes // max(rows, 1)

        members = np.empty((rows, len(names), 4), np.int64)
        generation, width = self._open.current, len(self._places)
        while not gather.locate(indices, self._starts, generation.addresses, width, jobs, members):
            generation = self._open.including(np.unique(self._shards_of(indices)).tolist())
        damaged = gather.gather(members, jobs, self._verify)
        if damaged >= 0:
            row, job = divmod(damaged, len(names))
            member = self.name_sample(int(indices[row]))
            raise RowError(row) from ShardError(
                f"field {names[job]!r} of {member} is damaged: its checksum does not match. "
                + REPAIR
            )

        for job, name in enumerate(names):
            action = self._layouts[name][0]
            if action == gather.PARSE_DECIMAL:
                batch[name] = batch[name].astype(self._index.schema[name].dtype, copy=False)
            elif action == gather.CHECK_ONLY:
                batch[name] = self._decode(name, indices, members[:, job], generation, keep_files)
        return batch

    def stored_column(self, name: str) -> Array | None:
        """A column of the whole set from the sidecars, if they all hold it."""
        column = None
        for number, (start, stop) in enumerate(zip(self._starts, self._starts[1:], strict=False)):
            part = self._open.sidecar(number).columns.get(name)
            if part is None:
                return None
            if column is None:
                column = np.empty((self._starts[-1], *part.shape[1:]), part.dtype)
            if (part.dtype, part.shape[1:]) != (column.dtype, column.shape[1:]):
                return None
            column[start:stop] = part
        return column

    def name_sample(self, index: int) -> str:
        shard = self._index.shards[int(self._shards_of(np.array([index]))[0])]
        return f"{index:0{key_width(int(self._starts[-1]))}d} in {self._folder / shard.url}"

    def _shards_of(self, indices: Indices) -> Indices:
        return np.searchsorted(self._starts, indices, side="right") - 1

    def _read_in_halves(self, indices: Indices, names: Sequence[str], keep_files: bool) -> Batch:
        middle = len(indices) // 2
        first = self.read(indices[:middle], names, keep_files)
        try:
            second = self.read(indices[middle:], names, keep_files)
        except RowError as failure:
            failure.row += middle
            raise
        return {name: join([first[name], second[name]], name) for name in names}

    def _decode(
        self, name: str, indices: Indices, members: Array, generation: Generation, keep_files: bool
    ) -> Column:
        values: list[Any] = []
        shards = self._shards_of(indices).tolist()
        for row, (address, size, _, codec) in enumerate(members.tolist()):
            field = generation.shards[shards[row]].sidecar.schema[name]
            extension, data = field.codecs[codec], ctypes.string_at(address, size)
            if keep_files and extension in _PICTURE_FILES and field.shape is None:
                values.append(Encoded(extension, data, field.mode))
                continue
            decoder = self._find_codec(extension)
            try:
                values.append(_restore(decoder.decode(data), field))
            except Exception as error:
                raise RowError(row) from error
        return stack(values)


def _layout(field: Field) -> tuple[int, tuple[int, ...], Any]:
    """What the kernel does with a field, and the shape and dtype of one row of its output."""
    shape = field.fixed_shape
    if shape is not None and field.codecs == ("npy",):
        return gather.COPY_TAIL, shape, np.dtype(field.dtype)
    if shape == () and field.codecs == ("cls",):
        return gather.PARSE_DECIMAL, (), np.int64
    return gather.CHECK_ONLY, (0,), np.uint8


def _restore(value: Any, field: Field) -> Any:
    """Give a value the dtype and axes it was written with, where its file format forgets them."""
    if field.mode == "RGB":
        return as_rgb(value)
    if field.dtype is not None and field.shape is not None:
        value = np.asarray(value, field.dtype)
        if value.ndim == len(field.shape) + 1 and len(value) == 1:
            value = value[0]
    return value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value
