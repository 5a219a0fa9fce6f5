"""Finding out which rank this is, without any communication."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core import limits
from feedline.core.checking import whole_number
from feedline.core.errors import UsageError
from feedline.core.runtime.launchers import task_launch, training_launch


@dataclass(frozen=True)
class Placement:
    rank: int | None = None
    world_size: int | None = None
    group: Any = None

    def __post_init__(self) -> None:
        if self.rank is not None:
            whole_number("rank", self.rank, least=None)
        if self.world_size is not None:
            whole_number("world_size", self.world_size, most=limits.COUNT)
        if self.rank is not None and (self.world_size is not None or self.rank < 0):
            self.resolve()

    def resolve(self) -> tuple[int, int]:
        """Rank and world size: the arguments, else the group, the default group or a launcher."""
        rank, world_size = self._find()
        if rank is None:
            raise UsageError(
                f"world_size={world_size} needs rank= too: none could be found. Give it, or "
                "initialise the process group first."
            )
        if not 0 <= rank < world_size:
            raise UsageError(
                f"rank {rank} is outside a world of size {world_size}: it must be from 0 to "
                f"{world_size - 1}. Check rank= and world_size=, or RANK and WORLD_SIZE."
            )
        return int(rank), int(world_size)

    @property
    def is_found(self) -> bool:
        """Whether the user has said nothing of it."""
        return self.world_size is None and self.group is None

    def count(self) -> int:
        """The world size alone, which may be known before the rank is."""
        rank, world_size = self._find()
        return int(world_size) if rank is None else self.resolve()[1]

    def refuse_tasks_in_doubt(self) -> None:
        """They are not divided unasked, since each may be an experiment that needs all the data."""
        tasks = task_launch()
        if not tasks or tasks.world_size == 1 or self.world_size is not None or self._launched():
            return
        raise UsageError(
            f"{tasks.launcher} has started {tasks.world_size} tasks with no process group, so each "
            "would get the same samples. To divide the data, initialise the group first or give "
            f"the loader world_size={tasks.world_size}. If each task needs all the data, give "
            "world_size=1."
        )

    def _find(self) -> tuple[int | None, int]:
        rank, world_size = self.rank, self.world_size
        if rank is None and world_size == 1:
            rank = 0
        if rank is not None and world_size is not None:
            return rank, world_size
        if found := self._launched():
            return found[0] if rank is None else rank, world_size or found[1]
        if world_size is None:
            return rank or 0, 1
        tasks = task_launch()
        return tasks.rank if tasks and tasks.world_size == world_size else None, world_size

    def _launched(self) -> tuple[int | None, int] | None:
        if found := self._from_torch():
            return found
        launch = training_launch()
        return launch and (launch.rank, launch.world_size)

    def _from_torch(self) -> tuple[int, int] | None:
        distributed = sys.modules.get("torch.distributed")
        if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
            if self.group is not None:
                raise UsageError("group= was given, but torch.distributed is not initialised")
            return None
        if hasattr(self.group, "get_coordinate"):
            return _place_in_mesh(self.group)
        rank = distributed.get_rank(self.group)
        if rank < 0:
            raise UsageError("this process is not a member of the given group=")
        return rank, distributed.get_world_size(self.group)


def _place_in_mesh(mesh: Any) -> tuple[int, int]:
    """Every dimension of a ``DeviceMesh`` divides the data; slice it to those that should."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise UsageError("this process is not a member of the given group=")
    return int(np.ravel_multi_index(coordinate, mesh.shape)), mesh.size()
