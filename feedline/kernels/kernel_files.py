"""Keeping compiled kernels, and saying why nothing seems to happen while they are compiled."""

import contextlib
import os
import pickle
import secrets
import sys
import time
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event
from numba.core.serialize import dumps

from feedline.core.digest import digest
from feedline.core.seals import seal_for, unsealed

_QUIET_SECONDS = 1.0


def _kernel_folders() -> list[Path]:
    """All are read, and the first that can be is written."""
    import platformdirs

    chosen = [Path(numba.config.CACHE_DIR) / "feedline"] if numba.config.CACHE_DIR else []
    beside = Path(__file__).parent / "__pycache__" / "compiled"
    return chosen or [beside, Path(platformdirs.user_cache_dir("feedline")) / "kernels"]


class KernelFiles:
    """Stands in for numba's cache of a function: a sealed file for each signature and processor.

    numba's own files have no checksum, so a damaged one crashes every later run. Its index can also
    be mixed up by two processes that compile at once, and it passes over a read-only folder.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        #: Where its latest signature was found or put; None if no folder could be written.
        self.folder: Path | None = None

    def _file_name(self, key: Any) -> str:
        versions = numba.__version__, np.__version__, sys.implementation.cache_tag
        options = numba.config.BOUNDSCHECK, numba.config.OPT
        return f"{self._name}-{digest(repr((key, versions, options)))}.nbc"

    def load(self, key: Any) -> Any:
        name = self._file_name(key)
        for folder in _kernel_folders():
            with contextlib.suppress(OSError):
                if (content := unsealed(np.fromfile(folder / name, np.uint8), name)) is not None:
                    self.folder = folder
                    return pickle.loads(content.data)
        return None

    def save(self, key: Any, compiled: Any) -> None:
        """A full or read-only disk only means that the next run compiles again."""
        name, content = self._file_name(key), dumps(compiled)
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
    """Hears of each compilation and of each of its passes. numba's lock lets one run at a time."""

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


def watch_compilation() -> None:
    for kind in ("numba:compile", "numba:run_pass"):
        event.register(kind, _announcer)


def keep_quiet() -> None:
    _announcer.is_wanted = False
