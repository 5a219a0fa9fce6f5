"""Finding out which rank this is, without any communication."""

import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core import limits
from feedline.core.checking import whole_number
from feedline.core.errors import UsageError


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
        """Rank and world size: the arguments, else the group, the default group, or torchrun."""
        rank, world_size = self.rank, self.world_size
        if rank is None and world_size == 1:
            rank = 0
        if rank is None or world_size is None:
            found = self._from_torch() or _from_environment()
            if found is None and rank is None and world_size is not None:
                raise UsageError(f"world_size={world_size} needs rank= too: none could be found")
            found = found or (0, 1)
            rank = found[0] if rank is None else rank
            world_size = found[1] if world_size is None else world_size
        if not 0 <= rank < world_size:
            raise UsageError(
                f"rank {rank} is outside a world of size {world_size}: it must be from 0 to "
                f"{world_size - 1}. Check rank= and world_size=, or RANK and WORLD_SIZE."
            )
        return int(rank), int(world_size)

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


def _from_environment() -> tuple[int, int] | None:
    rank = os.environ.get("RANK")
    world_size = os.environ.get("WORLD_SIZE")
    if world_size in (None, "") or (rank is None and world_size == "1"):
        return None
    try:
        return int(rank or ""), int(world_size or "")
    except ValueError:
        raise UsageError(
            f"the variables RANK={rank!r} and WORLD_SIZE={world_size!r} must both be numbers. "
            "Mend them, initialise the process group first, or pass rank= and world_size=."
        ) from None
