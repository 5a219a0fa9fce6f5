"""Large memory-mapped arrays, which reach a function without being copied."""

import contextlib
import mmap
import os
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from feedline.core.batch import Array

_LEAST_BYTES = 2**19
_COMPARED_BYTES = 16


class Mapped:
    """Keeps an array from being stacked with its neighbours. ``np.asarray`` gives it."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)


def with_mapped(sample: Mapping[str, Any], names: Container[str], since: int) -> dict[str, Any]:
    """``since`` is a time in ns, before which their files must have been written."""
    found = {name: _remapped(sample[name], since) for name in sample if name in names}
    return {name: found.get(name) or value for name, value in sample.items()}


def may_be_mapped(value: Any) -> bool:
    return _file_of(value) is not None


def offset_in_file(array: Array) -> int:
    """Of the first element of a memory-mapped array, or of a view of one."""
    whole: Any = _whole_of(array)
    return int(whole.offset + array.ctypes.data - whole.ctypes.data)


def _whole_of(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _file_of(value: Any) -> np.memmap[Any, Any] | None:
    if not (isinstance(value, np.ndarray) and value.nbytes >= _LEAST_BYTES):
        return None
    whole = _whole_of(value)
    is_plain = type(value) in (np.ndarray, np.memmap) and value.dtype.isnative
    is_file = isinstance(whole, np.memmap) and whole.filename and whole.mode == "r"
    return whole if isinstance(whole, np.memmap) and is_plain and is_file else None


def _remapped(value: Any, since: int) -> Mapped | None:
    """Copy-on-write, since a function may change its sample in place.

    The file is opened again by its name, so it must not have been replaced meanwhile.
    """
    if (whole := _file_of(value)) is None or not isinstance(old := whole.base, mmap.mmap):
        return None
    start = whole.offset - whole.offset % mmap.ALLOCATIONGRANULARITY
    with contextlib.suppress(OSError, ValueError), open(str(whole.filename), "rb") as file:
        if os.fstat(file.fileno()).st_ctime_ns > since:
            return None
        new = mmap.mmap(file.fileno(), len(old), access=mmap.ACCESS_COPY, offset=start)
        step = len(old) // _COMPARED_BYTES
        if new.size() == old.size() and new[::step] == old[::step]:
            at = offset_in_file(value) - start
            return Mapped(np.ndarray(value.shape, value.dtype, new, at, value.strides))
    return None
