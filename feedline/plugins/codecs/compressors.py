"""libdeflate and Zstandard on many members at once, with the GIL released just once.

A member that cannot be decompressed here is only marked. Its codec then decodes it alone, which
handles the rare forms, and says what is wrong with a bad one.
"""

import contextlib
import ctypes
import functools
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import deflate
import numpy as np
import zstandard

from feedline.core import limits
from feedline.core.batch import Array
from feedline.kernels.copying import copy_runs
from feedline.kernels.intrinsics import C_ARGUMENTS, call_c
from feedline.kernels.jit import i64, kernel
from feedline.storage.members import Buffer, Members, room_for, shortened

Wrapper = Literal["gzip", "zlib"]

# Room is made before a stated size is known to be true, so larger members are decoded alone.
_LARGEST = 2**26
_BEST_DEFLATE_RATIO = 1032
_SHORTEST_GZIP = 18
# Near the end of its input libdeflate copies byte by byte, and in a sparse picture those few bytes
# stand for a third of the pixels. So members are copied to where more input seems to follow.
_SLACK = 64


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


def _libdeflate() -> CLibrary | None:
    return library_in("deflate._deflate", "libdeflate_gzip_decompress_ex")


def _zstd() -> CLibrary | None:
    return library_in("zstandard._cffi", "ZSTD_decompressDCtx")


def _within_limits(sizes: Array) -> Array:
    return (sizes >= 0) & (sizes <= min(_LARGEST, limits.DECOMPRESSED_MEMBER_BYTES))


def gzip_sizes(members: Members) -> Array:
    """What the last four bytes of each say that it holds."""
    stated = np.zeros(len(members), "<u4")
    lengths = (members.sizes >= _SHORTEST_GZIP) * stated.itemsize
    targets = stated.ctypes.data + stated.itemsize * np.arange(len(members))
    copy_runs(targets, members.addresses + members.sizes - lengths, lengths)
    return stated.astype(np.int64)


def inflated(members: Members, sizes: Array, wrapper: Wrapper) -> tuple[Members, Array]:
    """Their contents, and whether each was one sound stream of just that size."""
    done = _within_limits(sizes) & (sizes <= _BEST_DEFLATE_RATIO * members.sizes)
    out = room_for(sizes * done)
    if (library := _libdeflate()) is None:
        return out, np.zeros_like(done)
    staged = room_for(np.append(members.sizes * done, _SLACK))[:-1]
    copy_runs(staged.addresses, members.addresses, staged.sizes)
    used = np.zeros(len(members), np.int64)
    with library.state("libdeflate_alloc_decompressor", "libdeflate_free_decompressor") as state:
        statuses = library.call_each(
            f"libdeflate_{wrapper}_decompress_ex",
            *(state, staged.addresses, (staged.sizes + _SLACK) * done, out.addresses, out.sizes),
            used.ctypes.data + used.itemsize * np.arange(len(used)),
        )
    return out, done & (statuses.astype(np.int32) == 0) & (used == members.sizes)


def deflated(members: Members, level: int, wrapper: Wrapper) -> Sequence[Buffer]:
    if (library := _libdeflate()) is None:
        return [getattr(deflate, f"{wrapper}_compress")(member, level) for member in members]
    compress = f"libdeflate_{wrapper}_compress"
    with library.state("libdeflate_alloc_compressor", "libdeflate_free_compressor", level) as state:
        out = room_for(library.call_each(f"{compress}_bound", state, members.sizes))
        sizes = library.call_each(
            compress, state, members.addresses, members.sizes, out.addresses, out.sizes
        )
    return shortened(out, sizes)


def zstd_decompressed(members: Members) -> tuple[Members, Array]:
    """Their contents, and whether each was one sound frame that states its size."""
    if (library := _zstd()) is None:
        return members, np.zeros(len(members), bool)
    given = members.addresses, members.sizes
    sizes = library.call_each("ZSTD_getFrameContentSize", *given)
    done = library.call_each("ZSTD_findFrameCompressedSize", *given) == members.sizes
    done &= _within_limits(sizes) & (sizes > 0)
    out = room_for(sizes * done)
    with library.state("ZSTD_createDCtx", "ZSTD_freeDCtx") as state:
        made = library.call_each(
            "ZSTD_decompressDCtx", state, out.addresses, out.sizes, given[0], given[1] * done
        )
    return out, done & (made == sizes)


def zstd_compressed(members: Members, level: int) -> Sequence[Buffer]:
    if (library := _zstd()) is None:
        return [zstandard.compress(member, level) for member in members]
    out = room_for(library.call_each("ZSTD_compressBound", members.sizes))
    with library.state("ZSTD_createCCtx", "ZSTD_freeCCtx") as state:
        sizes = library.call_each(
            "ZSTD_compressCCtx",
            *(state, out.addresses, out.sizes, members.addresses, members.sizes, level),
        )
    if (sizes < 0).any():  # With room for the worst case, nothing else can fail.
        raise MemoryError("Zstandard could not compress")
    return shortened(out, sizes)
