"""What this process may use of the machine."""

import os

_MOST_DEFAULT_THREADS = 8


def default_threads() -> int:
    """This rank's share of the cores it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = (cores or 1) // max(1, int(ranks) if ranks.isdecimal() else 1)
    return max(1, min(share, _MOST_DEFAULT_THREADS))
