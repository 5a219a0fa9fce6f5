"""What torchrun, Lightning, srun, mpirun and Slurm's arrays tell a process in its environment."""

import os
import re
import sys
from typing import NamedTuple

from feedline.core.errors import UsageError

# The variables with a task's number and the count of tasks. MPI comes first, since inside a Slurm
# job it starts its daemons with srun. SLURM_NTASKS will not do: the batch script has that too.
_TASK_LAUNCHERS = (
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpirun", "PMI_RANK", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_TASKS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")


class Launch(NamedTuple):
    launcher: str
    #: None if the launcher does not say.
    rank: int | None
    world_size: int


class Neighbours(NamedTuple):
    """The processes of this job on this machine."""

    #: Started by srun or mpirun, which may have bound each to cores of its own.
    tasks: int
    #: Started inside one task, whose cores they all inherit.
    ranks_in_task: int


def number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def training_launch() -> Launch | None:
    """From a launcher whose processes always train together."""
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not world_size or (rank is None and world_size == "1"):
        return None
    if _is_lightning():
        # Other nodes would have to know how many ranks come before theirs.
        is_first_node = not number_in("NODE_RANK")
        local_rank = number_in("LOCAL_RANK") if is_first_node else None
        return Launch("Lightning", local_rank, int(world_size))
    try:
        return Launch("torchrun", int(rank or ""), int(world_size))
    except ValueError:
        raise UsageError(
            f"the variables RANK={rank!r} and WORLD_SIZE={world_size!r} must both be numbers. "
            "Fix them, initialise the process group first, or pass rank= and world_size=."
        ) from None


def _is_lightning() -> bool:
    numbers = number_in("LOCAL_RANK"), number_in("WORLD_SIZE")
    return "RANK" not in os.environ and None not in numbers


def task_launch() -> Launch | None:
    """From a launcher whose tasks may train together, or each run an experiment of its own."""
    for launcher, rank_variable, size_variable in _TASK_LAUNCHERS:
        rank, world_size = number_in(rank_variable), number_in(size_variable)
        if rank is not None and world_size:
            return Launch(launcher, rank, world_size)
    return None


def array_launch() -> Launch | None:
    """This job's place in a Slurm array, counted from 0."""
    task, lowest, highest, step, count = (
        number_in(f"SLURM_ARRAY_TASK_{name}") for name in ("ID", "MIN", "MAX", "STEP", "COUNT")
    )
    if task is None:
        return None
    lowest, step, count = lowest or 0, step or 1, count or 0
    if highest is not None and len(range(lowest, highest + 1, step)) != count:
        raise UsageError(
            f"this Slurm array has {count} tasks between {lowest} and {highest} that are not "
            "evenly spaced, so a task cannot tell its place. Use --array=FIRST-LAST, or give "
            "part=(i, n)."
        )
    return Launch("a Slurm array", (task - lowest) // step, count)


def neighbours() -> Neighbours:
    tasks = _local_tasks()
    # Scripts often copy a task's numbers into torchrun's variables, and are not to count twice.
    if tasks > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        return Neighbours(tasks, 1)
    return Neighbours(tasks, number_in("LOCAL_WORLD_SIZE") or _lightning_ranks_here() or 1)


def _local_tasks() -> int:
    """Slurm lists all nodes, as in ``4(x2),3``. The busiest stands for this one."""
    text = next((os.environ[name] for name in _LOCAL_TASKS if name in os.environ), "")
    return max([1, *map(int, re.findall(r"(?:^|,)(\d+)", text))])


def _lightning_ranks_here() -> int | None:
    """Lightning does not say, but starts no more ranks on a machine than that has GPUs."""
    if not _is_lightning():
        return None
    world_size, torch = int(os.environ["WORLD_SIZE"]), sys.modules.get("torch")
    gpus = torch.cuda.device_count() if torch else 0
    return min(world_size, gpus or world_size)
