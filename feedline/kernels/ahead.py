"""Compiling on spare cores what a pipeline is about to need. This does not load numba.

numba compiles one kernel at a time in a process. So when a kernel is not in the cache, helper
processes run small jobs for the sources and stages that have been asked for, and fill the cache.
Nothing depends on them: what they have not begun, this process compiles itself.
"""

import atexit
import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from feedline.core.runtime.machine import default_threads

SWITCH = "FEEDLINE_COMPILE_AHEAD"
_MOST_HELPERS = 4
# Nothing is written to its input, which ends with the last process that holds it open.
_REMOVE_AFTER_INPUT = 'read nothing; rm -rf -- "$0"'


class _Helpers:
    def __init__(self) -> None:
        #: Where they and the process that they help take turns.
        self.folder: Path | None = None
        #: Whether each name has been handed to them, or need not be.
        self._names: dict[str, bool] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._remover: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()

    def expect(self, name: str) -> None:
        """Note a source, stage or method whose kernels may soon run."""
        # The first is needed at once, so this process would only wait for it.
        self._names.setdefault(name, not self._names)

    def start(self) -> None:
        """A kernel is missing, so those of the names that are new will be too."""
        names = [name for name, is_handed in self._names.copy().items() if not is_handed]
        if not names or os.getpid() != self._owner or os.environ.get(SWITCH) == "0":
            return
        busy = sum(each.poll() is None for each in self._processes)
        spare = min(default_threads() - 1, _MOST_HELPERS) - busy
        # The helpers must import this very copy, since its sources name the cached files.
        path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        with contextlib.suppress(OSError):
            for _ in range(min(spare, len(names))):
                self._names |= dict.fromkeys(names, True)
                self._remover = self._remover or self._make_folder()
                job = "compile", f"--beside={self.folder}", *(f"--for={name}" for name in names)
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "feedline", *job],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {SWITCH: "0", "PYTHONPATH": path},
                    pass_fds=[cast(IO[bytes], self._remover.stdin).fileno()],
                )
                self._processes.append(process)

    def _make_folder(self) -> subprocess.Popen[bytes]:
        """Gives a shell that removes it once this process and all its helpers are gone.

        A process that is killed cannot tidy up, and its helpers may have ended or still be writing.
        """
        self.folder = Path(tempfile.mkdtemp(prefix="feedline-compiling-"))
        atexit.register(self._stop, self.folder)
        return subprocess.Popen(
            ["sh", "-c", _REMOVE_AFTER_INPUT, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Launchers kill a rank's whole process group.
        )

    @contextlib.contextmanager
    def turn_at(self, name: str) -> Iterator[None]:
        """Wait while another process compiles this, and keep the others waiting meanwhile."""
        with contextlib.ExitStack() as stack:
            if self.folder:
                with contextlib.suppress(OSError):
                    fcntl.flock(stack.enter_context((self.folder / name).open("w")), fcntl.LOCK_EX)
            yield

    def _stop(self, folder: Path) -> None:
        if os.getpid() == self._owner:
            for process in filter(None, [*self._processes, self._remover]):
                with process:
                    process.kill()
            shutil.rmtree(folder, ignore_errors=True)


helpers = _Helpers()
