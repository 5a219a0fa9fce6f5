"""What this process may use of the machine."""

import functools
import math
import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from feedline.core.runtime.launchers import neighbours, number_in

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_threads(most: int = 8) -> int:
    """This rank's share of the cores that its job has here."""
    everything = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else everything
    of_job = min(number_in("SLURM_CPUS_ON_NODE") or everything, cgroup_limits().cores)
    tasks, ranks_in_task = neighbours()
    # If the launcher has bound this task to some cores, those are its share already.
    of_task = min(allowed, int(of_job) // tasks)
    return max(1, min(of_task // ranks_in_task, most))


def job_memory() -> int:
    """The bytes that all the ranks on this machine may use together."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    by_core = (number_in("SLURM_MEM_PER_CPU") or 0) * (number_in("SLURM_CPUS_ON_NODE") or 0)
    asked_of_slurm = (number_in("SLURM_MEM_PER_NODE") or by_core or math.inf) * 2**20
    return int(min(installed, asked_of_slurm, cgroup_limits().memory))


def memory_share() -> int:
    return job_memory() // math.prod(neighbours())


class Limits(NamedTuple):
    """Those that a container or a batch system has put on this process."""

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
