"""Handing batches to the training loop: as tensors, on its device, in its memory format."""

import itertools
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch

from feedline.contract.values.copies import is_plain_array
from feedline.contract.values.pictures import from_pil, is_pil
from feedline.core.batch import COLLATED, Array, Batch, promoted, row_count, stack
from feedline.core.errors import SampleError, UsageError, explain, warn
from feedline.core.nested import leaf_types, map_leaves
from feedline.pipelines.loader.device_stages import DeviceStage

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_INTEGERS_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NARROWER_FOR_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}
# NumPy's inner loop follows the output, where it would run over only this many values.
_FEW_CHANNELS = 8
_TENSOR_TYPES = set("?bBhHiIlLqQefdFD")
_READY_TYPES = _TENSOR_TYPES - set("qQ")
# Columns that hold nothing else are spared a visit to each value.
_NUMBERS = {bool, int, float}
_PLAIN_TYPES = {*_NUMBERS, str, bytes, type(None)}
_NO_PICTURES = {*_PLAIN_TYPES, np.ndarray, torch.Tensor}
#: A batch, those of its tensors that were copied, and the event of their arrival.
_Sent = tuple[Batch, list[torch.Tensor], Any]


class Handover:
    """``ahead`` is the part of the work that a worker thread can do; ``deliver`` does the rest."""

    def __init__(self, device: Any, channels_last: bool, final: Container[str] = ()) -> None:
        """The Pillow images of the ``final`` fields stay as they are."""
        self._asked = None if device is None else _checked(device)
        self._device = self._asked or torch.device("cpu")
        self._channels_last, self._final = channels_last, final
        self._side: Any = None
        self._maker = threading.get_ident()
        if self._on_cuda and self._device.index is None and torch.cuda.is_initialized():
            self._device = torch.device("cuda", torch.cuda.current_device())
        #: Those that are left for the device.
        self.stages: list[DeviceStage] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_side": None, "_device": self._asked or self._device}

    @property
    def _on_cuda(self) -> bool:
        return self._device.type == "cuda"

    @property
    def reads_ahead(self) -> bool:
        return self._on_cuda

    def default_to(self, device: Any) -> None:
        if self._asked is None and device is not None:
            self._device = self._asked = _checked(device)

    def begin_pass(self) -> None:
        """Find out which GPU ``"cuda"`` means, since a rank may choose it after making a loader."""
        if self._asked is None or not self._on_cuda:
            return
        # Each thread has a current device of its own, and a helper thread's is always the first.
        is_helper = threading.get_ident() not in (self._maker, threading.main_thread().ident)
        if self._asked.index is None and not (is_helper and self._device.index is not None):
            self._device = torch.device("cuda", torch.cuda.current_device())
        # One for good: the allocator keeps a stream's memory for that stream alone.
        if self._side is None or self._side.device != self._device:
            with torch.cuda.device(self._device):
                self._side = torch.cuda.Stream(self._device)

    def ahead(self, columns: Batch, batch_size: int | None) -> list[Batch]:
        """The batches of tensors in the columns of several steps or, with no size, of one."""
        batches = [columns]
        if COLLATED not in columns:
            batches = tensor_batches(columns, batch_size or row_count(columns), self._final)
        if self._on_cuda:
            # Pinning on a fresh thread would otherwise open a context on device 0.
            with torch.cuda.device(self._device):
                return [each_tensor(batch, _pinned) for batch in batches]
        if self._channels_last:
            return [each_tensor(batch, _channels_last_on_host) for batch in batches]
        return batches

    def deliver(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        if any(stage.check for stage in self.stages):
            batches = map(self._checked, batches)
        if self._on_cuda:
            return itertools.starmap(self._received, self._sent_one_ahead(batches))
        if self._device.type != "cpu":
            batches = (each_tensor(batch, self._moved) for batch in batches)
        return map(self._finished, batches) if self.stages else batches

    def collated(self, batch: Batch) -> Any:
        """What ``collate_fn`` made. Objects such as graphs move their own tensors."""

        def moved(value: Any) -> Any:
            is_own = not isinstance(value, torch.Tensor) and callable(getattr(value, "to", None))
            return value.to(self._device) if is_own else value

        return batch[COLLATED] if self._device.type == "cpu" else map_leaves(moved, batch[COLLATED])

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device.type == "mps" and (narrower := _NARROWER_FOR_MPS.get(tensor.dtype)):
            warn(
                f"MPS has no {tensor.dtype}, so such fields arrive as {narrower}. Cast them in the "
                "pipeline to choose for yourself."
            )
            tensor = tensor.to(narrower)
        return tensor.to(self._device, non_blocking=self._on_cuda)

    def _checked(self, batch: Batch) -> Batch:
        for stage in self.stages:
            if stage.check:
                _run(stage.name, stage.check, batch)
        return batch

    def _finished(self, batch: Batch) -> Batch:
        for stage in self.stages:
            batch = _run(stage.name, stage.run, batch)
        return each_tensor(batch, _channels_last) if self._channels_last else batch

    def _sent_one_ahead(self, batches: Iterator[Batch]) -> Iterator[_Sent]:
        """The next batch crosses the bus on a side stream while this one trains."""
        on_their_way: list[_Sent] = []
        try:
            for batch in batches:
                on_their_way.append(self._sent(batch))
                if len(on_their_way) > 1:
                    yield on_their_way.pop(0)
        except Exception:
            yield from on_their_way  # An error comes in its turn, after the batch before it.
            raise
        yield from on_their_way

    def _sent(self, batch: Batch) -> _Sent:
        copies = []

        def send(tensor: torch.Tensor) -> torch.Tensor:
            """torch cannot record a sparse tensor's use on another stream, so that goes later."""
            if tensor.layout == torch.strided and not tensor.is_quantized:
                copies.append(tensor := self._moved(tensor))
            return tensor

        # Leaving a stream returns to the current device's, which opens a context there.
        with torch.cuda.device(self._device), torch.cuda.stream(self._side):
            return each_tensor(batch, send), copies, self._side.record_event()

    def _received(self, batch: Batch, copies: list[torch.Tensor], arrived: Any) -> Batch:
        """Stages run on the training stream, since they may use what training writes."""
        with torch.cuda.device(self._device):
            training = torch.cuda.current_stream(self._device)
            training.wait_event(arrived)
            # Or the side stream could reuse this memory while training still reads it.
            for copy in copies:
                copy.record_stream(training)
            sent = set(map(id, copies))
            return self._finished(
                each_tensor(batch, lambda t: t if id(t) in sent else self._moved(t))
            )


def _run(name: str, work: Callable[[Batch], Any], batch: Batch) -> Any:
    try:
        return work(batch)
    except Exception as error:
        raise SampleError(name, explain(error), None) from error


def _checked(given: Any) -> torch.device:
    """A GPU is counted and not tried, since that would open a context on it."""
    try:
        device = torch.device(given)
        if device.type != "cuda":
            torch.empty(0, device=device)
        elif (device.index or 0) >= (count := torch.cuda.device_count()):
            raise RuntimeError(f"torch finds {count} CUDA devices")
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise UsageError(f"device={given!r} cannot be used here: {error}") from None
    return device


def _is_plain_on_host(tensor: torch.Tensor) -> bool:
    """A copy of torchvision's boxes, for one, would lose their format."""
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return type(tensor) is torch.Tensor and tensor.is_cpu and is_dense


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_plain_on_host(tensor):
        return tensor
    out = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    np.copyto(_as_array(out), _as_array(tensor))
    return out


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    layout = _CHANNELS_LAST.get(tensor.ndim) if type(tensor) is torch.Tensor else None
    return tensor if layout is None else tensor.contiguous(memory_format=layout)


def _channels_last_on_host(tensor: torch.Tensor) -> torch.Tensor:
    layout = _CHANNELS_LAST.get(tensor.ndim)
    if layout is None or not _is_plain_on_host(tensor):
        return tensor
    out = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", memory_format=layout)
    source, target = _as_array(tensor), _as_array(out)
    channels = tensor.shape[1]
    for part in range(channels) if channels <= _FEW_CHANNELS else [slice(None)]:
        target[:, part] = source[:, part]
    return out


def _as_array(tensor: torch.Tensor) -> Any:
    """For NumPy to copy, since torch would start an OpenMP team in every worker thread."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    # As integers, because NumPy lacks some of torch's types, such as bfloat16.
    return plain.view(_INTEGERS_OF_SIZE.get(plain.itemsize, plain.dtype)).numpy()


def tensor_batches(columns: Batch, batch_size: int, final: Container[str]) -> list[Batch]:
    """The batches in the columns of one step or several. ``final`` fields keep Pillow images."""
    parts = [_split(column, batch_size, name in final) for name, column in columns.items()]
    return [dict(zip(columns, each, strict=True)) for each in zip(*parts, strict=True)]


def each_tensor(batch: Batch, change: Callable[..., Any]) -> Batch:
    def visit(value: Any) -> Any:
        return change(value) if isinstance(value, torch.Tensor) else value

    return map_leaves(visit, batch)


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
