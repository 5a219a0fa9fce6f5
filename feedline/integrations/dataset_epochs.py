"""Which epoch a pipeline is in when a ``DataLoader`` reads it, and noticing that it is stuck."""

import contextlib
import sys
from typing import Any

import numpy as np
import torch

from feedline.core.batch import Indices
from feedline.core.errors import UsageError, warn
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.tree import reordered_by

_WATCHED_INDICES = 2**16
_SERVED, _HAS_REPEATED, _HAS_WARNED, _COUNTERS = range(4)


def is_random(node: Node) -> bool:
    return node.varies(None) or reordered_by(node) is not None


def accelerate_pass(dataset: Any) -> int | None:
    """The number of the pass in which a loader that Accelerate has prepared is reading this.

    It tells a dataset that number only in some setups, and never on several processes.
    """
    module = sys.modules.get("accelerate.state")
    # Looking must not be what sets Accelerate's state up.
    if module is None or not module.GradientState._shared_state:
        return None
    loader = module.GradientState().active_dataloader
    if getattr(loader, "dataset", None) is not dataset:
        return None
    is_stale = torch.utils.data.get_worker_info() is not None and loader.persistent_workers
    return None if is_stale else getattr(loader, "iteration", None)


def epoch_of_bare(pipeline: Any, node: Node) -> int:
    """For a pipeline that was given to a ``DataLoader`` as it is, and so has no ``set_epoch``."""
    if (passes := accelerate_pass(pipeline)) is not None:
        return passes
    if is_random(node):
        warn(
            "A DataLoader reads epoch 0 of a pipeline in every pass, so its random draws never "
            "change. Use pipeline.loader(), fl.make_trainer(), or pipeline.dataset() and its "
            "set_epoch()."
        )
    return 0


class RepeatWatch:
    """Warns once if an epoch is served again. Worker processes share its memory."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._counters = torch.zeros(_COUNTERS, dtype=torch.int64, device="cpu").share_memory_()
        watched = min(size, _WATCHED_INDICES)
        self._seen = torch.zeros(watched, dtype=torch.bool, device="cpu").share_memory_()

    def begin_epoch(self) -> None:
        self._counters.numpy()[[_SERVED, _HAS_REPEATED]] = 0
        self._seen.numpy()[:] = False

    def note(self, indices: Indices, epoch: int) -> None:
        counters, seen = self._counters.numpy(), self._seen.numpy()
        watched = indices[indices < len(seen)]
        counters[_SERVED] += len(indices)
        counters[_HAS_REPEATED] |= np.any(seen[watched])
        seen[watched] = True
        # A sampler that draws with replacement repeats within an epoch, and a loop that looks at
        # one batch first repeats that. Neither goes far beyond this rank's share.
        if counters[_HAS_REPEATED] and not counters[_HAS_WARNED] and self._is_far_beyond_share():
            counters[_HAS_WARNED] = True
            warn(
                f"Epoch {epoch} of this pipeline is being served again, with the same random "
                "draws. Call set_epoch() on the dataset before each epoch, with the same number if "
                "that is what you mean. Pipeline.loader and fl.make_trainer need no such call."
            )

    def _is_far_beyond_share(self) -> bool:
        ranks = 1
        with contextlib.suppress(UsageError):
            ranks = Placement().count()
        return int(self._counters[_SERVED]) > 1.5 * self._size / ranks
