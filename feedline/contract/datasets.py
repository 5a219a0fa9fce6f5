"""Short cuts through torch's Datasets, each of which gives what ``__getitem__`` would."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline.contract.values.copies import own_column
from feedline.core.batch import Array, Column, Indices, same_values, take
from feedline.core.errors import UsageError
from feedline.core.loaded import is_instance

_SPREAD_PROBES, _MOST_PROBED_CLASSES = 8, 32


def _torchs(name: str) -> Any:
    return getattr(sys.modules.get("torch.utils.data"), name, None)


def is_torch_dataset(source: Any) -> bool:
    return is_instance(source, "torch.utils.data", "Dataset")


def _has_items_of(source: Any, name: str) -> bool:
    """Whether it is torch's class of that name, or a subclass that makes its items alike."""
    kind = _torchs(name)
    return bool(kind) and isinstance(source, kind) and type(source).__getitem__ is kind.__getitem__


def beneath_subsets(source: Any, indices: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    while _has_items_of(source, "Subset"):
        source, indices = source.dataset, [source.indices[index] for index in indices]
    return source, indices


def tensors_of(source: Any) -> list[Array] | None:
    """Those of a ``TensorDataset``, as arrays."""
    if not _has_items_of(source, "TensorDataset"):
        return None
    try:
        return [tensor.detach().numpy() for tensor in source.tensors]
    except (AttributeError, TypeError, RuntimeError):
        return None


def has_getitems(source: Any) -> bool:
    """A subclass with a ``__getitem__`` of its own would be passed over by an inherited one."""
    for kind in type(source).__mro__:
        if {"__getitems__", "__getitem__"} & vars(kind).keys():
            return callable(vars(kind).get("__getitems__"))
    return False


def targets_as(source: Any, read: Callable[[Indices], Column | None]) -> Column | None:
    """Its ``targets``, if they are what ``read`` finds in samples of each class and all over."""
    inner, indices = beneath_subsets(source, range(len(source)))
    try:
        targets = own_column(getattr(inner, "targets", None))
    except UsageError:
        return None
    if not isinstance(targets, np.ndarray) or targets.ndim != 1 or len(targets) != len(inner):
        return None
    targets = targets if inner is source else targets[np.array([*map(int, indices)])]
    firsts = np.unique(targets, return_index=True)[1]
    if len(firsts) > _MOST_PROBED_CLASSES and getattr(inner, "target_transform", None):
        return None
    spread = np.linspace(0, len(targets) - 1, _SPREAD_PROBES).astype(np.int64)
    rows = np.union1d(firsts[:: -(-len(firsts) // _MOST_PROBED_CLASSES)], spread)
    # One sample first, since most fields are something else.
    for some in (rows[:1], rows):
        found = read(some)
        if not (isinstance(found, np.ndarray) and same_values(found, take(targets, some))):
            return None
    return targets.astype(np.asarray(found).dtype)
