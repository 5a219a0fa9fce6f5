"""The ``.npy`` format, with headers cached: making or parsing one costs more than a small array."""

import functools
import io
import math
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from feedline.core.batch import Array

_VERSION_1 = b"\x93NUMPY\x01\x00"


@functools.lru_cache(maxsize=4096)
def header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    if dtype.hasobject:
        raise ValueError("an array of Python objects cannot be stored without pickling")
    described = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    buffer = io.BytesIO()
    npy_format.write_array_header_1_0(buffer, described)
    return buffer.getvalue()


def dumps(array: Array) -> bytes:
    return header(array.dtype, array.shape) + array.tobytes()


def loads(data: bytes) -> Array:
    if not data.startswith(_VERSION_1):
        return npy_format.read_array(io.BytesIO(data), allow_pickle=False)
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran_order, dtype = _parse(data[8:start])
    flat = np.frombuffer(data, dtype, math.prod(shape), start)
    return flat.reshape(shape, order="F" if fortran_order else "C").copy()


def plain_layout(start: bytes) -> tuple[np.dtype[Any], int] | None:
    """From a member's first bytes, its dtype and number of axes, if it holds native numbers."""
    end = 10 + int.from_bytes(start[8:10], "little")
    if not start.startswith(_VERSION_1) or end > len(start):
        return None
    shape, _, dtype = _parse(start[8:end])
    return (dtype, len(shape)) if dtype.kind in "biufc" and dtype.isnative else None


@functools.lru_cache(maxsize=4096)
def _parse(text: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return npy_format.read_array_header_1_0(io.BytesIO(text))
