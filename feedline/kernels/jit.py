"""Compiling kernels, keeping them on disk, and saying so. Import this lazily: it loads numba."""

import contextlib
import functools
import inspect
import os
import pickle
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps

from feedline.core.digest import digest
from feedline.core.errors import UsageError
from feedline.core.seals import seal_for, unsealed
from feedline.kernels.ahead import helpers

if numba.config.DISABLE_JIT:
    raise UsageError(
        "NUMBA_DISABLE_JIT is set, but Feedline's kernels work on raw memory and only run "
        "compiled. Unset it, or set it to 0."
    )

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
_QUIET_SECONDS = 1.0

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
    if not hasattr(getattr(dispatcher, "_cache", None), "_cache_file"):
        # Its own cache would serve files that nothing has checked.
        return cast(Function, numba.njit(**options)(function))
    name = f"{function.__module__}.{function.__qualname__}"
    dispatcher.files = dispatcher._cache._cache_file = _KernelFiles(name)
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


def _kernel_folders() -> list[Path]:
    """All are read, and the first that can be is written."""
    import platformdirs

    chosen = [Path(numba.config.CACHE_DIR) / "feedline"] if numba.config.CACHE_DIR else []
    beside = Path(__file__).parent / "__pycache__" / "compiled"
    return chosen or [beside, Path(platformdirs.user_cache_dir("feedline")) / "kernels"]


class _KernelFiles:
    """Stands in for numba's cache of a function: a sealed file for each signature and processor.

    numba's own files have no checksum, so a damaged one crashes every later run. Its index can also
    be mixed up by two processes that compile at once, and it passes over a read-only folder.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        #: Where its latest signature was found or put; None if no folder could be written.
        self.folder: Path | None = None
        #: From finding that a signature is missing until it is saved.
        self._turn = contextlib.ExitStack()

    def _file_name(self, key: Any) -> str:
        versions = numba.__version__, np.__version__, sys.implementation.cache_tag
        options = numba.config.BOUNDSCHECK, numba.config.OPT
        return f"{self._name}-{digest(repr((key, versions, options)))}.nbc"

    def load(self, key: Any) -> Any:
        self._turn.close()
        if (found := self._found(name := self._file_name(key))) is None:
            helpers.start()
            self._turn.enter_context(helpers.turn_at(name))
            if (found := self._found(name)) is not None:
                self._turn.close()
        return found

    def _found(self, name: str) -> Any:
        for folder in _kernel_folders():
            with contextlib.suppress(OSError):
                if (content := unsealed(np.fromfile(folder / name, np.uint8), name)) is not None:
                    self.folder = folder
                    return pickle.loads(content.data)
        return None

    def save(self, key: Any, compiled: Any) -> None:
        with self._turn:
            self._store(self._file_name(key), dumps(compiled))

    def _store(self, name: str, content: bytes) -> None:
        """A full or read-only disk only means that the next run compiles again."""
        for folder in _kernel_folders():
            part = folder / f".{secrets.token_hex(8)}.part"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                part.write_bytes(content + seal_for(content, name))
                os.replace(part, folder / name)
            except OSError:
                with contextlib.suppress(OSError):
                    part.unlink()
            else:
                self.folder = folder
                return

    def flush(self) -> None:
        """Files are named by all that they follow from, so none is ever out of date."""


class _Announcer(event.Listener):  # type: ignore[misc]
    """Says why nothing seems to happen while kernels are compiled.

    It hears of each compilation and of each of its passes. numba's lock lets one run at a time.
    """

    def __init__(self) -> None:
        self.is_wanted = True
        self._depth = 0
        #: While one of our kernels compiles, when it began.
        self._began: float | None = None
        self._earlier_seconds = 0.0

    def on_start(self, news: Any) -> None:
        if news.kind != "numba:compile":
            return
        home = news.data["dispatcher"].py_func.__module__ or ""
        if not self._depth and home.startswith("feedline."):
            self._began = time.perf_counter()
        self._depth += 1

    def on_end(self, news: Any) -> None:
        if news.kind == "numba:compile":
            self._depth = max(self._depth - 1, 0)
        if self._began is None:
            return
        seconds = self._earlier_seconds + time.perf_counter() - self._began
        if not self._depth:
            self._began, self._earlier_seconds = None, seconds
        if self.is_wanted and seconds > _QUIET_SECONDS:
            self.is_wanted = False
            print(
                "Feedline is compiling kernels, which later runs load. `feedline compile` does "
                "this ahead of time.",
                file=sys.stderr,
            )


_announcer = _Announcer()
event.register("numba:compile", _announcer)
event.register("numba:run_pass", _announcer)


def keep_quiet() -> None:
    _announcer.is_wanted = False
