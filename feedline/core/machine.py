"""What this process may use of the machine."""

import os
from pathlib import Path

_MOST_DEFAULT_THREADS = 8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_threads() -> int:
    """This rank's share of the cores it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min((cores or 1) // local_ranks(), _MOST_DEFAULT_THREADS))


def memory_share() -> int:
    """This rank's share of the machine's memory, or of its container's."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in map(Path, _CONTAINER_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits) // local_ranks()


def local_ranks() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(ranks) if ranks.isdecimal() else 1)
