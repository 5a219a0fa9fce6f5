"""What this process may use of the machine."""

import math
import os

from feedline.core.cgroups import cgroup_limits
from feedline.core.launchers import neighbours, number_in

_MOST_DEFAULT_THREADS = 8


def default_threads() -> int:
    """This rank's share of the cores that its job has here."""
    everything = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else everything
    of_job = min(number_in("SLURM_CPUS_ON_NODE") or everything, cgroup_limits().cores)
    tasks, ranks_in_task = neighbours()
    # If the launcher has bound this task to some cores, those are its share already.
    of_task = min(allowed, int(of_job) // tasks)
    return max(1, min(of_task // ranks_in_task, _MOST_DEFAULT_THREADS))


def job_memory() -> int:
    """The bytes that all the ranks on this machine may use together."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    by_core = (number_in("SLURM_MEM_PER_CPU") or 0) * (number_in("SLURM_CPUS_ON_NODE") or 0)
    asked_of_slurm = (number_in("SLURM_MEM_PER_NODE") or by_core or math.inf) * 2**20
    return int(min(installed, asked_of_slurm, cgroup_limits().memory))


def memory_share() -> int:
    return job_memory() // math.prod(neighbours())
