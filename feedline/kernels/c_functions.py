"""Calling a C library for every row of a batch, with the GIL released just once."""

import contextlib
import ctypes
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.core.batch import Array
from feedline.kernels.intrinsics import C_ARGUMENTS, call_c
from feedline.kernels.jit import i64, kernel


class CLibrary:
    """Its functions must take and give nothing but integers and pointers."""

    def __init__(self, library: ctypes.PyDLL) -> None:
        self._library = library

    def call_each(self, name: str, *arguments: Any) -> Array:
        """One call for each element of the arguments that are arrays, and its result as int64.

        A result that is a C ``int`` has only its lower 32 bits set.
        """
        table = np.zeros((np.broadcast(*arguments).size, C_ARGUMENTS), np.int64)
        for place, argument in enumerate(arguments):
            table[:, place] = argument
        results = np.empty(len(table), np.int64)
        address = ctypes.cast(getattr(self._library, name), ctypes.c_void_p).value
        _call_each(address or 0, table, results)
        return results

    @contextlib.contextmanager
    def state(self, make: str, free: str, *arguments: int) -> Iterator[int]:
        """A pointer from one function, which another frees."""
        maker = getattr(self._library, make)
        maker.restype = ctypes.c_void_p
        if not (pointer := maker(*arguments)):
            raise MemoryError(f"{make} failed")
        try:
            yield pointer
        finally:
            getattr(self._library, free)(ctypes.c_void_p(pointer))


@functools.cache
def library_in(module: str, function: str) -> CLibrary | None:
    """The library that an extension module was built with, if that build shows its functions."""
    spec = importlib.util.find_spec(module)
    library = ctypes.PyDLL(spec.origin) if spec and spec.origin else None
    return CLibrary(library) if library and hasattr(library, function) else None


@kernel
def _call_each(function: int, table: Array, results: Array) -> None:
    first = i64(table.ctypes.data)
    for row in range(len(results)):
        results[row] = call_c(function, first + row * table.strides[0])
