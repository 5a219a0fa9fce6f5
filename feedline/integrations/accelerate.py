"""Our loaders in Accelerate's ``prepare``, ``accumulate`` and ``gather_for_metrics``.

Its own loaders pad the last step, and give each rank a run of samples. Ours deal them in turn and
may end unevenly, so they need a gathering of their own.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from feedline.core.errors import UsageError
from feedline.core.nested import leaves
from feedline.integrations.wrapping import wrap_method

_Method = Callable[..., Any]


def is_running_on(world_size: int) -> bool:
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return False
    return bool(state.PartialState().num_processes == world_size)


def take_part(loader_class: type) -> None:
    if kind := getattr(sys.modules.get("accelerate"), "Accelerator", None):
        wrap_method(kind, "prepare", functools.partial(_prepare, loader_class))
        # In prepare(data.loader()), the method was looked up before the first loader was made.
        wrap_method(kind, "_prepare_one", functools.partial(_prepare_one, loader_class))
        wrap_method(kind, "skip_first_batches", _skip_first_batches)
        wrap_method(kind, "gather_for_metrics", _gather_for_metrics)
        wrap_method(kind, "pad_across_processes", _pad_across_processes)


def _prepare(ours: type, original: _Method, accelerator: Any, *objects: Any, **options: Any) -> Any:
    placings = options.get("device_placement") or [None] * len(objects)
    for each, placing in zip(objects, placings, strict=False):
        if isinstance(each, ours):
            _adopt(accelerator, each, placing)
    return original(accelerator, *objects, **options)


def _prepare_one(
    ours: type, original: _Method, accelerator: Any, one: Any, *more: Any, **options: Any
) -> Any:
    if isinstance(one, ours):
        _adopt(accelerator, one, options.get("device_placement"))
    return original(accelerator, one, *more, **options)


def _adopt(accelerator: Any, loader: Any, placing: bool | None) -> None:
    layout = getattr(accelerator, "parallelism_config", None)
    shares_batches = layout and layout.non_data_parallel_size > 1
    if accelerator.split_batches or (shares_batches and loader._placement.is_found):
        raise UsageError(
            "a loader gives each rank batches of its own. Leave out split_batches. For tensor or "
            "context parallelism, give the loader the group= whose ranks divide the data."
        )
    is_placed = accelerator.device_placement and placing is not False
    loader._deliver_to(accelerator.device if is_placed else None, is_prepared=True)


def _skip_first_batches(
    original: _Method, accelerator: Any, dataloader: Any, num_batches: int = 0
) -> Any:
    if not hasattr(dataloader, "_skip_to"):
        return original(accelerator, dataloader, num_batches)
    dataloader._skip_to(num_batches)
    return dataloader


class _Pass:
    """What Accelerate asks of the loader that is being read."""

    remainder = -1

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    @property
    def end_of_dataloader(self) -> bool:
        return bool(self.loader._latest_step().is_last)


@contextlib.contextmanager
def following(loader: Any) -> Iterator[None]:
    from accelerate.state import GradientState

    state, own = GradientState(), _Pass(loader)
    state.dataloader_references = [*state.dataloader_references, own]
    try:
        yield
    finally:
        state.dataloader_references = [e for e in state.dataloader_references if e is not own]


def _active_loader(accelerator: Any) -> Any:
    active = accelerator.gradient_state.active_dataloader
    return active.loader if isinstance(active, _Pass) else None


def _each(value: Any, of_tensor: _Method, of_objects: _Method) -> Any:
    """A list of dicts or of plain values has an item for each sample, and is taken whole."""
    import torch

    if isinstance(value, torch.Tensor):
        return of_tensor(value)
    if isinstance(value, Mapping):
        kind: Any = type(value)
        return kind({name: _each(each, of_tensor, of_objects) for name, each in value.items()})
    if not isinstance(value, list | tuple):
        return of_objects(value)
    has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves(value))
    if isinstance(value, list) and (not has_tensors or isinstance(value[0], Mapping)):
        return of_objects(value)
    return getattr(value, "_make", type(value))(_each(e, of_tensor, of_objects) for e in value)


def _pad_across_processes(
    original: _Method, accelerator: Any, tensor: Any, *more: Any, **options: Any
) -> Any:
    def padded(value: Any) -> Any:
        return original(accelerator, value, *more, **options)

    if _active_loader(accelerator) is None:
        return padded(tensor)
    return _each(tensor, padded, lambda objects: objects)


def _gather_for_metrics(
    original: _Method, accelerator: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    """A row for each sample of the step, in the pipeline's order. Other values are just joined."""
    import torch
    from accelerate.utils import gather_object

    loader, ranks = _active_loader(accelerator), accelerator.num_processes
    if loader is None or loader._placement.count() != ranks:
        return original(accelerator, input_data, use_gather_object)
    step = loader._latest_step()
    held, counted = zip(*(step.rows_of(rank, ranks) for rank in range(ranks)), strict=True)
    #: The rank and the row of each sample.
    places = [(rank, row) for rank, rows in enumerate(counted) for row in range(rows)]
    places = places if step.whole else sorted(places, key=lambda place: place[::-1])

    def in_order(lengths: list[int]) -> list[tuple[int, int]]:
        """A loss comes repeated for a full batch."""
        if lengths in ([*held], [loader._loss_repeats] * ranks):
            return [(rank, min(row, lengths[rank] - 1)) for rank, row in places]
        return [(rank, row) for rank, rows in enumerate(lengths) for row in range(rows)]

    def of_tensor(own: Any) -> Any:
        if not own.ndim:
            return accelerator.gather(own)
        lengths = accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
        full = torch.cat([own, own.new_zeros(max(lengths) - len(own), *own.shape[1:])])
        longest = max(lengths)
        return accelerator.gather(full)[[rank * longest + row for rank, row in in_order(lengths)]]

    def of_objects(own: Any) -> Any:
        if not hasattr(own, "__len__") or isinstance(own, str):
            return gather_object([own])
        parts = [list(part) for part in gather_object([own])]
        return [parts[rank][row] for rank, row in in_order([*map(len, parts)])]

    return of_objects(input_data) if use_gather_object else _each(input_data, of_tensor, of_objects)
