"""The limits that a container or a batch system has put on this process."""

import functools
import math
import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Limits(NamedTuple):
    cores: float
    memory: float


@functools.cache
def cgroup_limits() -> Limits:
    """The tightest of this process's groups and all those above them, under version 1 or 2."""
    cores, memory = [math.inf], [math.inf]
    for folder in _folders():
        memory += _numbers(folder / "memory.max", folder / "memory.limit_in_bytes")
        files = (folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        # A quota of "max" or -1 is none, and leaves only the period.
        if len(quota_and_period := _numbers(*files)) == 2:
            cores.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
    return Limits(min(cores), min(memory))


def _folders() -> set[Path]:
    """In a container, a group's own folder may be missing, with its files at the mount's root."""
    folders = set()
    for line in _text(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        folders |= {_MOUNT / controllers / each for each in (group, *group.parents)}
    return folders


def _numbers(*files: Path) -> list[int]:
    return [int(word) for file in files for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    return file.read_text() if os.access(file, os.R_OK) else ""
