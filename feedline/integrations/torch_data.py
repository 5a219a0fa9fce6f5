"""Pipelines as torch datasets and as torchdata nodes."""

import contextlib
import pickle
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torchdata.nodes import BaseNode

from feedline.core import limits
from feedline.core.batch import Indices, Sample, samples_of
from feedline.core.checking import whole_number
from feedline.core.errors import UsageError
from feedline.core.serialising import pickled_with_code
from feedline.pipelines.loader.loader import Loader
from feedline.pipelines.loader.ranks import Placement
from feedline.pipelines.plan.calls import HOLDERS, Built
from feedline.pipelines.plan.node import Flat, Node, Order
from feedline.pipelines.plan.reading import differs_by_epoch, read_at
from feedline.pipelines.plan.tree import first_in_order, unshuffled

_WATCHED_INDICES = 2**16
_SERVED, _HAS_REPEATED, _COUNTERS = range(3)
_bare_watches: weakref.WeakKeyDictionary[Node, "_RepeatWatch"] = weakref.WeakKeyDictionary()


class PipelineDataset(torch.utils.data.Dataset[Sample]):
    """A pipeline as a map-style torch dataset. Make one with ``Pipeline.dataset``.

    It holds the whole epoch on every rank, so samplers and frameworks divide it as they do any
    other dataset. Call ``set_epoch`` before each epoch; an epoch of a random pipeline is
    not served again without that. Under Accelerate each pass is the next epoch by itself.

    Example:
        >>> dataset = fl.source("arrays", data={"word": ["a", "b"]}).dataset()
        >>> len(dataset), dataset[1]
        (2, {'word': 'b'})
    """

    def __init__(self, built: Built[Node]) -> None:
        self._rebuilt(built)
        HOLDERS.add(self)
        # Shared, so that workers that persist between epochs see it change.
        self._epoch = torch.zeros(1, dtype=torch.int64, device="cpu").share_memory_()
        #: The epoch that the user has set, until one of Accelerate's passes has begun with it.
        self._chosen: int | None = None
        self._ahead_of_accelerate = 0

    def _rebuilt(self, built: Built[Node]) -> None:
        built.facts.refuse_disputes()
        self._built, self._node = built, built.node
        self._watch = _RepeatWatch(built.node.size) if _is_random(built.node) else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_node": pickled_with_code(Flat(self._node)), "_built": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _node=pickle.loads(state["_node"]))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose order and augmentation the items have. At first it is 0.

        This also reaches a ``DataLoader``'s persistent workers. Call it between passes, since it
        takes effect at once. Under Accelerate it chooses the next pass, and later ones count on.

        Args:
            epoch: The epoch, counted from 0.

        Raises:
            UsageError: If it is negative, or not a whole number.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(100)}).shuffle()
            >>> dataset = data.dataset()
            >>> dataset.set_epoch(1)
            >>> print(dataset[0]["x"] == data.read([100])["x"][0])
            True
        """
        epoch = whole_number("epoch", epoch, least=0, most=limits.POSITION // self._node.size - 1)
        if epoch == _accelerate_pass(self):
            self._follow(epoch)
        else:
            self._chosen = epoch
            self._begin(epoch)

    def _begin(self, epoch: int) -> None:
        self._epoch[0] = epoch
        if self._watch:
            self._watch.begin_epoch()

    def _follow(self, passes: int) -> None:
        """Accelerate counts its passes from 0, even after a resume."""
        if self._chosen is not None:
            self._ahead_of_accelerate, self._chosen = self._chosen - passes, None
        if (epoch := max(passes + self._ahead_of_accelerate, 0)) != int(self._epoch):
            self._begin(epoch)

    def _look_for_accelerate(self) -> None:
        if (
            torch.utils.data.get_worker_info() is None
            and (passes := _accelerate_pass(self)) is not None
        ):
            self._follow(passes)

    def __len__(self) -> int:
        """The number of samples in an epoch, over all ranks."""
        # Samplers ask this as a pass begins, and in the main process even if there are workers.
        self._look_for_accelerate()
        return self._node.size

    def __getitem__(self, index: int) -> Sample:
        """Read one sample of the current epoch.

        Args:
            index: Its place in the epoch. A negative one counts from the end.

        Returns:
            A dict of fields. Arrays are NumPy's, which a ``DataLoader`` turns into tensors.

        Raises:
            IndexError: If the index is outside the epoch.
            SampleError: If the source or a stage fails.
        """
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Sample]:
        self._look_for_accelerate()
        node, epoch = self._node, int(self._epoch)
        within = np.array([range(node.size)[index] for index in indices], np.int64)
        if self._watch:
            self._watch.note(node, within, epoch)
        return list(samples_of(read_at(node, within + epoch * node.size)))


class LoaderNode(BaseNode):  # type: ignore[misc]
    """A loader's batches as a ``torchdata.nodes.BaseNode``. Make one with ``Pipeline.node``.

    It yields one epoch of this rank's batches, and the next epoch after each ``reset``.

    Attributes:
        loader: The ``Loader`` that it reads from.

    Example:
        >>> node = fl.source("arrays", data={"x": np.arange(3)}).node(2)
        >>> [batch["x"] for batch in node]
        [tensor([0, 1]), tensor([2])]
    """

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.loader = loader
        self._batches: Iterator[dict[str, Any]] = iter(())
        self._is_used = False

    def reset(self, initial_state: Mapping[str, Any] | None = None) -> None:
        """Begin the next epoch, or resume from a state. The graph's ``Loader`` calls this.

        Without a state, a node that has not been read since its last reset stays in its epoch.

        Args:
            initial_state: What ``state_dict`` returned. The node then yields the rest of that
                epoch, which is nothing if it was finished.

        Raises:
            CheckpointError: If the state is damaged or belongs to another pipeline.

        Example:
            >>> node = fl.source("arrays", data={"x": np.arange(3)}).node(2)
            >>> _ = next(node)
            >>> node.reset(node.state_dict())
            >>> [batch["x"] for batch in node]
            [tensor([2])]
        """
        super().reset(initial_state)
        epoch = self.loader.state_dict()["epoch"]
        if initial_state is not None:
            self.loader.load_state_dict(initial_state)
            # A finished epoch gives its empty rest: rolling on is for the graph's Loader to decide.
            self.loader.set_epoch(initial_state["epoch"])
        elif self._is_used:
            self.loader.set_epoch(epoch + 1)
        self._batches = iter(self.loader)
        self._is_used = initial_state is not None and initial_state["step"] > 0

    def next(self) -> dict[str, Any]:
        """Get the next batch. This is for torchdata to call; use ``next(node)``.

        Returns:
            A dict of tensors, as the loader delivers it.

        Raises:
            StopIteration: At the end of the epoch.
        """
        self._is_used = True
        return next(self._batches)

    def get_state(self) -> dict[str, Any]:
        """Record how far the node has come. This is for torchdata to call; use ``state_dict``.

        Returns:
            The loader's state, for ``reset``.
        """
        return self.loader.state_dict()


def _is_random(node: Node) -> bool:
    return node.varies(None) or not node.is_fixed


def _accelerate_pass(dataset: Any) -> int | None:
    """The number of the pass in which a loader that Accelerate has prepared is reading this.

    It tells a dataset that number only in some setups, and never on several processes.
    """
    if (module := sys.modules.get("accelerate.state")) is None:
        return None
    loader = module.GradientState().active_dataloader
    if getattr(loader, "dataset", None) is not dataset:
        return None
    is_stale = torch.utils.data.get_worker_info() is not None and loader.persistent_workers
    return None if is_stale else int(loader.iteration)


def epoch_of_bare(pipeline: Any, node: Node, indices: Indices) -> int:
    """For a pipeline that was given to a ``DataLoader`` as it is, and so has no ``set_epoch``."""
    if (passes := _accelerate_pass(pipeline)) is not None:
        return passes
    if _is_random(node):
        watch = _bare_watches.get(node) or _bare_watches.setdefault(node, _RepeatWatch(node.size))
        watch.note(node, indices, 0)
        # A worker cannot know what those of an earlier pass have served.
        if torch.utils.data.get_worker_info() is not None:
            watch.refuse_if_frozen(node, 0)
    return 0


class _RepeatWatch:
    """Refuses to serve an epoch again. Worker processes share its memory."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._has_draws: bool | None = None
        self._is_sampled_at_random = False
        self._counters = torch.zeros(_COUNTERS, dtype=torch.int64, device="cpu").share_memory_()
        watched = min(size, _WATCHED_INDICES)
        self._seen = torch.zeros(watched, dtype=torch.bool, device="cpu").share_memory_()

    def begin_epoch(self) -> None:
        self._counters.numpy()[[_SERVED, _HAS_REPEATED]] = 0
        self._seen.numpy()[:] = False

    def note(self, node: Node, indices: Indices, epoch: int) -> None:
        counters, seen = self._counters.numpy(), self._seen.numpy()
        watched = indices[indices < len(seen)]
        counters[_SERVED] += len(indices)
        counters[_HAS_REPEATED] |= np.any(seen[watched])
        seen[watched] = True
        self._is_sampled_at_random |= bool((np.diff(indices) < 0).any())
        # A sampler that draws with replacement repeats within an epoch, and a loop that looks at
        # one batch first repeats that. Neither goes far beyond this rank's share.
        if counters[_HAS_REPEATED] and self._is_far_beyond_share():
            self.refuse_if_frozen(node, epoch)

    def refuse_if_frozen(self, node: Node, epoch: int) -> None:
        """A shuffle loses nothing beneath a sampler that shuffles too."""
        if self._has_draws is None:
            is_drawn = first_in_order(node, Order.DRAWN) is not None
            self._has_draws = is_drawn or differs_by_epoch(unshuffled(node))
        if self._has_draws or not (node.is_fixed or self._is_sampled_at_random):
            raise UsageError(
                f"a DataLoader would serve epoch {epoch} of this pipeline again, with the same "
                "random draws. Give it pipeline.dataset(), and call set_epoch() on that before "
                "each epoch, with the same number if you mean that. Or use pipeline.loader()."
            )

    def _is_far_beyond_share(self) -> bool:
        ranks = 1
        with contextlib.suppress(UsageError):
            ranks = Placement().count()
        return int(self._counters[_SERVED]) > 1.5 * self._size / ranks
