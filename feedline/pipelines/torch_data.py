"""Pipelines as torch datasets and as torchdata nodes."""

from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from torchdata.nodes import BaseNode

from feedline.core.batch import Sample, samples_of
from feedline.core.checking import whole_number
from feedline.pipelines.loader.loader import Loader
from feedline.pipelines.nodes.node import Node
from feedline.pipelines.nodes.reading import read_at


class PipelineDataset(torch.utils.data.Dataset[Sample]):
    """Map-style, so that samplers and frameworks divide it exactly once, as they do any other."""

    def __init__(self, node: Node) -> None:
        self._node = node
        # Shared, so that workers that persist between epochs see it change.
        self._epoch = torch.zeros(1, dtype=torch.int64).share_memory_()

    def __getstate__(self) -> dict[str, Any]:
        # Unlike pickle, cloudpickle carries lambdas and a script's own classes.
        return vars(self) | {"_node": cloudpickle.dumps(self._node)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _node=cloudpickle.loads(state["_node"]))

    def set_epoch(self, epoch: int) -> None:
        """Order and augmentation are those of epoch 0 until this is called."""
        self._epoch[0] = whole_number("epoch", epoch, least=0)

    def __len__(self) -> int:
        return self._node.size

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Sample]:
        node = self._node
        within = np.array([range(node.size)[index] for index in indices], np.int64)
        return list(samples_of(read_at(node, within + int(self._epoch) * node.size)))


class LoaderNode(BaseNode):  # type: ignore[misc]
    """Yields a loader's batches. Each reset after some use begins the next epoch."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.loader = loader
        self._batches: Iterator[dict[str, Any]] = iter(())
        self._is_used = False

    def reset(self, initial_state: Mapping[str, Any] | None = None) -> None:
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
        self._is_used = True
        return next(self._batches)

    def get_state(self) -> dict[str, Any]:
        return self.loader.state_dict()
