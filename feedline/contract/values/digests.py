"""Digests of users' data, which are the same on any machine and wherever the data is copied."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Sized
from typing import Any

import numpy as np

from feedline.contract.values.pictures import is_pil
from feedline.core.batch import Array
from feedline.core.digest import digest
from feedline.core.loaded import is_instance

#: Every rank pays for these digests at each start, so of more, parts from all over stand for it.
MOST_BYTES, _MOST_ROWS = 2**30, 2**17
_ATOMS = (type(None), bool, int, float, complex, range, type(...))
_FEW, _ROWS_AT_ONCE, _BYTES_AT_ONCE = 32, 4096, 2**24
_DEEPEST_TABLE = 4
_PLACE = re.compile(r'"(?:/|\w+://)(?:[^"?]*/)?([^"/?]*)(?:\?[^"]*)?"')


class Digests:
    most_bytes: float = MOST_BYTES
    #: These are read from disk as the source is opened.
    most_mapped_bytes: float = 2**26
    most_rows: float = _MOST_ROWS

    def __init__(self) -> None:
        #: By id, with the value itself so that no other takes that id.
        self._known: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any) -> str:
        if type(value) in _ATOMS:
            return hex(value) if type(value) is int else repr(value)
        if type(value) is str:
            return self._as_json(value)
        if type(value) in (bytes, bytearray):
            return digest(bytes(value))
        if isinstance(value, np.ndarray | np.generic):
            return self._of_array(np.asanyarray(value))
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            self._known[id(value)] = value, digest(type(value).__name__, *self._parts(value))
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[str]:
        if type(value) in (list, tuple):
            return self._of_rows(value)
        if type(value) is dict:
            return [*self._of_rows(list(value)), *self._of_rows(list(value.values()))]
        if type(value) in (set, frozenset):
            return sorted(map(self.of, value))
        if isinstance(value, os.PathLike):
            return [self.of(os.fsdecode(value))]
        if is_instance(value, "torch", "Tensor") and str(value.layout) == "torch.strided":
            return self._of_tensor(value)
        if is_instance(value, "pandas", "DataFrame", "Series"):
            frame = value if value.ndim == 2 else value.to_frame()
            columns = [frame.index, *(column for _, column in frame.items())]
            return [
                self.of(list(map(str, frame.columns))),
                *(self.of(c.to_numpy()) for c in columns),
            ]
        return self._of_object(value)

    def _of_object(self, value: Any) -> list[str]:
        if is_pil(value):
            return [
                value.mode,
                str(value.size),
                str(os.path.basename(getattr(value, "filename", "")) or self.of(value.tobytes())),
            ]
        if isinstance(value, list | tuple | dict):
            return [self.of(dict(value) if isinstance(value, dict) else list(value))]
        if type(value).__module__ in ("datetime", "decimal", "uuid") or isinstance(value, str):
            return [str(value)]
        return [] if callable(value) else [self.of(getattr(value, "__dict__", None))]

    def _as_json(self, value: Any) -> str:
        """Of a full path or a URL only the file's name counts: the rest follows the machine."""
        return _PLACE.sub(r'"\1"', json.dumps(value, default=self.of))

    def _of_rows(self, rows: Any) -> list[str]:
        rows = rows[:: 1 + int(len(rows) // self.most_rows)]
        if len(rows) > _FEW:  # JSON's encoder is many times quicker than a call for each value.
            with contextlib.suppress(TypeError, ValueError):
                starts = range(0, len(rows), _ROWS_AT_ONCE)
                return [digest(self._as_json(rows[at : at + _ROWS_AT_ONCE])) for at in starts]
        return list(map(self.of, rows))

    def _of_array(self, array: Array) -> str:
        if isinstance(array, np.ma.MaskedArray):
            return digest(self.of(array.data), self.of(np.ma.getmaskarray(array)))
        if array.dtype.hasobject or array.dtype.kind in "UT":
            return digest(str(array.shape), *self._of_rows(array.ravel().tolist()))
        if array.nbytes <= _BYTES_AT_ONCE:
            return digest(array)
        rows = max(1, _BYTES_AT_ONCE // array[:1].nbytes)
        most = self.most_mapped_bytes if isinstance(array, np.memmap) else self.most_bytes
        starts = range(0, len(array), rows * (1 + int(array.nbytes // most)))
        return digest(str(array.shape), *(digest(array[at : at + rows]) for at in starts))

    def _of_tensor(self, tensor: Any) -> list[str]:
        torch, facts = sys.modules["torch"], [str(tensor.dtype), str(tuple(tensor.shape))]
        if tensor.is_meta:
            return facts
        tensor = tensor.detach().as_subclass(torch.Tensor).cpu()
        if tensor.is_quantized or tensor.dtype == torch.bfloat16:
            tensor = tensor.dequantize() if tensor.is_quantized else tensor.float()
        return [*facts, self.of(tensor.numpy(force=True))]


def tables_of(source: Any) -> dict[str, str]:
    """A digest of each table in an object that has a row for every sample, by where it lies."""
    found: dict[str, str] = {}
    # Nothing may fail for the sake of a digest that only adds a check.
    with contextlib.suppress(Exception):
        _find_tables(source, len(source), "", found, _DEEPEST_TABLE)
    return found


def _find_tables(value: Any, size: int, place: str, found: dict[str, str], depth: int) -> None:
    is_array = isinstance(value, np.ndarray) or is_instance(value, "torch", "Tensor")
    is_listed = isinstance(value, list | tuple)
    if is_array or is_listed or is_instance(value, "pandas", "DataFrame", "Series"):
        if (not is_array or value.ndim) and len(value) == size:
            if not (place and _is_blank(value)):
                found[place] = Digests().of(value)
            return
        parts = dict(enumerate(value)) if is_listed and len(value) <= _FEW else {}
    elif isinstance(value, dict):
        parts = value if len(value) <= _FEW else {}
    elif isinstance(value, Sized) and hasattr(value, "__getitem__"):
        parts, size = getattr(value, "__dict__", {}), len(value)
    else:
        return
    for name, part in parts.items() if depth else ():
        _find_tables(part, size, f"{place}.{name}", found, depth - 1)


def _is_blank(table: Any) -> bool:
    """As one is that the object fills while it is read."""
    if isinstance(table, list | tuple):
        return all(row is table[0] for row in table)
    is_numbers = type(table) is np.ndarray and table.dtype.kind in "biuf"
    return is_numbers and not table.flat[:_MOST_ROWS].any()


def settings_of(source: Any) -> str:
    """For an object with no table: the numbers, text and paths that say which data it has."""
    given = getattr(source, "__dict__", {}).items()
    plain = (
        pair for pair in given if type(pair[1]) in (int, str) or isinstance(pair[1], os.PathLike)
    )
    return digest(*(f"{name} {value}" for name, value in plain))
