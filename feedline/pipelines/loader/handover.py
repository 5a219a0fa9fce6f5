"""Columns as tensors, on the device that they are wanted on."""

import contextlib
from collections.abc import Callable, Container, Generator, Iterator
from typing import Any

import numpy as np
import torch

from feedline.contract.pictures import from_pil, is_pil
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.values import is_plain_array
from feedline.core.batch import Array, Batch, promoted, stack
from feedline.core.errors import SampleError, UsageError, explain
from feedline.core.nested import leaf_types, map_leaves

_TENSOR_TYPES = set("?bBhHiIlLqQefdFD")
_READY_TYPES = _TENSOR_TYPES - set("qQ")
# Columns that hold nothing else are spared a visit to each value.
_NUMBERS = {bool, int, float}
_PLAIN_TYPES = {*_NUMBERS, str, bytes, type(None)}
_NO_PICTURES = {*_PLAIN_TYPES, np.ndarray, torch.Tensor}


class Handover:
    """``ahead`` is the part of the work that a worker thread can do; ``deliver`` does the rest."""

    def __init__(self, device: Any, channels_last: bool, final: Container[str] = ()) -> None:
        """The Pillow images of the ``final`` fields stay as they are."""
        self._final = final
        try:
            self._device = None if device is None else torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError) as error:
            raise UsageError(f"device={device!r} cannot be used here: {error}") from None
        self._on_cuda = self._device is not None and self._device.type == "cuda"
        self._channels_last = channels_last
        #: Those that are left for the device.
        self.stages: list[StageAdapter] = []

    def ahead(self, columns: Batch, batch_size: int) -> list[Batch]:
        """The batches of tensors in the columns of one step or several."""
        parts = [
            _split(column, batch_size, name in self._final) for name, column in columns.items()
        ]
        batches = [dict(zip(columns, each, strict=True)) for each in zip(*parts, strict=True)]
        if not (self._on_cuda or self._channels_last):
            return batches
        # Pinning on a fresh thread would otherwise open a context on device 0.
        with torch.cuda.device(self._device) if self._on_cuda else contextlib.nullcontext():
            return [_each_tensor(batch, self._lay_out) for batch in batches]

    def deliver(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        if self._on_cuda:
            return self._copied_one_ahead(batches)
        if self._device is not None and self._device.type != "cpu":
            batches = (_each_tensor(batch, lambda t: t.to(self._device)) for batch in batches)
        return map(self._finished, batches) if self.stages else batches

    def _finished(self, batch: Batch) -> Batch:
        for stage in self.stages:
            assert stage.traits.on_device
            try:
                batch = batch | stage.traits.on_device(dict(batch))
            except Exception as error:
                raise SampleError(stage.name, explain(error), None) from error
        return _each_tensor(batch, _channels_last) if self.stages and self._channels_last else batch

    def _lay_out(self, tensor: torch.Tensor) -> torch.Tensor:
        rearranged = self._channels_last and tensor.ndim == 4
        # A copy of torchvision's boxes would lose their format.
        if not (rearranged or self._on_cuda) or type(tensor) is not torch.Tensor:
            return tensor
        layout = torch.channels_last if rearranged else torch.contiguous_format
        out = torch.empty(
            tensor.shape, dtype=tensor.dtype, memory_format=layout, pin_memory=self._on_cuda
        )
        return out.copy_(tensor)

    def _copied_one_ahead(self, batches: Iterator[Batch]) -> Generator[Batch, None, None]:
        """The next batch crosses the bus on a side stream while this one trains."""
        side = torch.cuda.Stream(self._device)

        def send() -> tuple[Batch, Any] | Exception:
            try:
                batch = next(batches)
                with torch.cuda.stream(side):
                    sent = _each_tensor(batch, lambda t: t.to(self._device, non_blocking=True))
                    sent = self._finished(sent)
                return sent, side.record_event()
            except Exception as error:  # Raised in its turn, after the batch before it.
                return error

        upcoming = send()
        while not isinstance(upcoming, Exception):
            (batch, arrived), upcoming = upcoming, send()
            training = torch.cuda.current_stream(self._device)
            training.wait_event(arrived)
            # Or the side stream could reuse this memory while training still reads it.
            _each_tensor(batch, lambda tensor, stream=training: tensor.record_stream(stream))
            yield batch
        if not isinstance(upcoming, StopIteration):
            raise upcoming


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    is_plain = tensor.ndim == 4 and type(tensor) is torch.Tensor
    return tensor.contiguous(memory_format=torch.channels_last) if is_plain else tensor


def _split(column: Any, size: int, is_final: bool) -> list[Any]:
    """Arrays, nested ones too, become tensors without a copy. All else stays in lists."""
    full, parts = len(column) // size, []
    if isinstance(column, np.ndarray) and _is_ready(column):
        if len(column) == size:
            return [torch.from_numpy(column)]
        # Not Tensor.split: each batch has a storage of its own, so saving one saves no others.
        steps = column[: full * size].reshape(full, size, *column.shape[1:])
        parts = list(map(torch.from_numpy, steps))
    elif isinstance(column, list):
        kinds = leaf_types(column)
        if kinds <= _PLAIN_TYPES and _NUMBERS.isdisjoint(map(type, column)):
            return [column[start : start + size] for start in range(0, len(column), size)]
        if not (is_final or kinds <= _NO_PICTURES):
            column = map_leaves(_pixels, column)
    starts = range(len(parts) * size, len(column), size)
    return parts + [_column(column[start : start + size]) for start in starts]


def _is_ready(array: Array) -> bool:
    dtype = array.dtype
    return dtype.char in _READY_TYPES and dtype.isnative and array.flags.carray


def _pixels(value: Any) -> Any:
    return from_pil(value) if is_pil(value) else value


def _column(column: Any) -> Any:
    if isinstance(column, list):
        # Part of an uneven read may be even, and must come out as if it had been read alone.
        column = promoted(stack(column))
    if not isinstance(column, list):
        return _tensor(column)
    if set(map(type, column)) == {np.ndarray}:
        return list(map(_tensor, column))
    return column if leaf_types(column) <= _PLAIN_TYPES else map_leaves(_tensor, column)


def _tensor(value: Any) -> Any:
    if type(value) is np.ndarray and _is_ready(value):
        return torch.from_numpy(value)
    if not is_plain_array(value) or value.dtype.char not in _TENSOR_TYPES:
        return value
    # By its spelling: NumPy has two types for uint64, and torch takes only one of them.
    native = np.dtype(f"{value.dtype.kind}{value.itemsize}")
    return torch.from_numpy(np.require(value, native, ["C", "A", "W"]).view(native))


def _each_tensor(batch: Batch, change: Callable[..., Any]) -> Batch:
    def visit(value: Any) -> Any:
        return change(value) if isinstance(value, torch.Tensor) else value

    return map_leaves(visit, batch)
