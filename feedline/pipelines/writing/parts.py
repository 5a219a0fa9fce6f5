"""Which part of a set this process writes: ``part=(i, n)``, or what its launcher says."""

import warnings
from typing import Any

from feedline.core.checking import whole_number
from feedline.core.errors import UsageError
from feedline.core.launchers import array_launch, number_in, task_launch, training_launch


def checked_part(part: Any) -> tuple[int, int]:
    if part is None:
        return 0, 1
    if part == "auto":
        part = _launched_part()
    if isinstance(part, str) or not hasattr(part, "__len__") or len(part) != 2:
        raise UsageError(f"part must be (i, n) or 'auto', not {part!r}")
    number = whole_number("the i of part", part[0], None)
    parts = whole_number("the n of part", part[1])
    if not 0 <= number < parts:
        raise UsageError(f"there is no part {number} of {parts}: they count from 0 to {parts - 1}")
    return number, parts


def _launched_part() -> tuple[int | None, int]:
    """The innermost launcher that has started several processes divides the work."""
    inner = [each for each in (training_launch(), task_launch()) if each]
    if several := [each for each in inner if each.world_size > 1]:
        if (number_in("SLURM_ARRAY_TASK_COUNT") or 0) > 1:
            warnings.warn(
                f"part='auto' divides this set between the {several[0].world_size} processes of "
                f"{several[0].launcher}, so each job of the Slurm array writes a whole set. If the "
                "jobs are to share one, give part=(job * ranks + rank, jobs * ranks).",
                stacklevel=2,
            )
        return several[0].rank, several[0].world_size
    if array := array_launch():
        return array.rank, array.world_size
    if not inner:
        raise UsageError(
            "part='auto' needs torchrun, srun, mpirun or a Slurm array. Give part=(i, n)."
        )
    return 0, 1
