"""``flock`` on the disk cache's files, which the system releases when a process dies."""

import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from feedline.core.stopping import pause

_FIRST_WAIT, _LONGEST_WAIT = 0.001, 0.1


def open_or_create(path: Path) -> BinaryIO:
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    return open(path, "r+b", opener=lambda name, _: os.open(name, flags, 0o666))


def try_lock(file: BinaryIO, how: int) -> bool:
    try:
        fcntl.flock(file, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock(file: BinaryIO, how: int) -> None:
    """Its holder may be stuck in a download, so this wait can be stopped."""
    wait = _FIRST_WAIT
    while not try_lock(file, how):
        pause(wait)
        wait = min(2 * wait, _LONGEST_WAIT)


def is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def remove_unless_locked(path: Path) -> bool:
    try:
        # On NFS an exclusive lock needs a file that is open for writing.
        with path.open("r+b" if os.access(path, os.W_OK) else "rb", buffering=0) as file:
            if not try_lock(file, fcntl.LOCK_EX):
                return False
            if is_at(file, path):
                path.unlink()
    except FileNotFoundError:
        pass
    except OSError:
        return False
    return True
