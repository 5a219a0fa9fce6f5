"""The decorators for compiled kernels. Import this lazily: it loads numba."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from feedline.core.digest import digest
from feedline.kernels.kernel_files import KernelFiles, watch_compilation

Function = TypeVar("Function", bound=Callable[..., Any])

# Casts for use inside kernels, where values are machine numbers that the type checker cannot
# follow. Hashes must stay in u64: numba turns a mix of signed and unsigned into a float.
U64: TypeAlias = Any
u64: Any = np.uint64
u32: Any = np.uint32
i64: Any = np.int64
i32: Any = np.int32
f32: Any = np.float32

_OPTIONS = {"nogil": True, "error_model": "numpy"}
# Nothing takes a kernel's address, and each wrapper takes time to compile.
_ENTRY_OPTIONS = {**_OPTIONS, "no_cfunc_wrapper": True}

watch_compilation()
# A fork waits for any compilation, whose lock the child would otherwise inherit held.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def kernel(function: Function) -> Function:
    """Compile an entry point on first use, without the GIL, and cache it on disk."""
    return _cached(function, _ENTRY_OPTIONS)


def brief_kernel(function: Function) -> Function:
    """A kernel that spends nanoseconds on a row, and so keeps the GIL.

    A worker that lets go of it waits for the training loop to give it back, and is late to start
    its long kernels. NumPy lets go for any operation on more than a few hundred elements.
    """
    return _cached(function, {**_ENTRY_OPTIONS, "nogil": False})


def _cached(function: Function, options: dict[str, Any]) -> Function:
    # A kernel holds code from other modules, so the name of its files follows their sources too.
    function.__qualname__ += f"_{_source_stamp(function.__module__)}"
    try:
        dispatcher = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        return cast(Function, numba.njit(**options)(function))
    name = f"{function.__module__}.{function.__qualname__}"
    dispatcher.files = dispatcher._cache._cache_file = KernelFiles(name)
    return cast(Function, dispatcher)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.extending.register_jitable(**_OPTIONS)(function))


def allocation_free(function: Function) -> Function:
    """A helper that allocates nothing, so that its arrays need no reference counts."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


def inlined(function: Function) -> Function:
    """A helper for hot loops, which is always merged into its caller."""
    return cast(Function, numba.extending.register_jitable(forceinline=True, **_OPTIONS)(function))


@functools.cache
def _source_stamp(module_name: str) -> str:
    """A digest of a module's source and of the Feedline modules that it takes names from."""
    module = __import__(module_name, fromlist=["__file__"])
    homes = {
        value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
        for value in vars(module).values()
    }
    imported = sorted(home for home in homes - {module_name} if home.startswith("feedline."))
    source = Path(module.__file__ or "")
    text = source.read_bytes() if source.is_file() else b""
    return digest(text, *map(_source_stamp, imported))[:8]
