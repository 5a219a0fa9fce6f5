"""Running torch models over batches: for features to store, and over several views."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feedline.contract.argument_types import as_names
from feedline.core.batch import Batch, column_of
from feedline.core.checking import whole_number
from feedline.core.errors import UsageError, unknown


def average_views(model: Callable[[torch.Tensor], torch.Tensor], views: Any) -> torch.Tensor:
    """The mean output of a model over the views that the ``multiview`` stage made."""
    if not isinstance(views, torch.Tensor) or views.ndim < 4:
        raise UsageError("average_views() takes one tensor of N×views×C×H×W. Apply 'multiview'.")
    outputs = model(views.flatten(0, 1))
    return outputs.reshape(*views.shape[:2], *outputs.shape[1:]).mean(dim=1)


def features(
    model: torch.nn.Module,
    layers: str | Sequence[str] | Mapping[str, str] = "",
    *,
    field: str = "image",
    batch_size: int = 64,
) -> Callable[[Batch], Batch]:
    """A function for ``map_batch`` that replaces ``field`` with the outputs of some layers.

    ``layers`` are names from ``model.named_modules()``, or ``{new field: layer}``; ``""`` is the
    model's own output. The model runs where its parameters are, in evaluation mode.
    """
    if not isinstance(layers, Mapping):
        layers = {layer.replace(".", "_") or "output": layer for layer in as_names(layers)}
    modules = dict(model.named_modules())
    for layer in layers.values():
        if layer not in modules:
            raise unknown("layer", layer, filter(None, modules))
    chosen = {name: modules[layer] for name, layer in layers.items()}
    return _Features(model, chosen, field, whole_number("batch_size", batch_size))


class _Features:
    def __init__(
        self, model: torch.nn.Module, layers: dict[str, torch.nn.Module], field: str, rows: int
    ) -> None:
        self._model, self._layers, self._field, self._rows = model, layers, field, rows
        self.__name__ = f"features of {', '.join(layers)}"

    def __call__(self, batch: Batch) -> Batch:
        column = column_of(batch, self._field)
        if not isinstance(column, np.ndarray):
            raise UsageError(f"the samples of {self._field!r} differ in shape. Resize them first.")
        others = {name: values for name, values in batch.items() if name != self._field}
        if taken := others.keys() & self._layers.keys():
            raise UsageError(f"the field {taken.pop()!r} exists. Give layers={{name: layer}}.")
        parameter = next(self._model.parameters(), torch.empty(0))
        outputs: dict[str, list[torch.Tensor]] = {name: [] for name in self._layers}
        with self._recording(outputs), torch.no_grad():
            for runs, inputs in enumerate(torch.from_numpy(column).split(self._rows), 1):
                dtype = parameter.dtype if inputs.is_floating_point() else None
                self._model(inputs.to(parameter.device, dtype))
                if odd := [name for name, parts in outputs.items() if len(parts) != runs]:
                    raise UsageError(f"layer {odd[0]!r} does not run once a pass. Choose another.")
        return others | {name: torch.cat(parts).numpy() for name, parts in outputs.items()}

    @contextlib.contextmanager
    def _recording(self, outputs: dict[str, list[torch.Tensor]]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module in self._model.modules():
                undo.callback(setattr, module, "training", module.training)
            self._model.eval()
            for name, layer in self._layers.items():
                hook = functools.partial(_record, name, outputs[name])
                undo.callback(layer.register_forward_hook(hook).remove)
            yield


def _record(name: str, parts: list[torch.Tensor], layer: Any, inputs: Any, output: Any) -> None:
    if not isinstance(output, torch.Tensor):
        raise UsageError(f"layer {name!r} gives a {type(output).__name__}. Choose one within it.")
    # A copy, since the next layer may work in place. NumPy has no bfloat16.
    dtype = torch.float32 if output.dtype == torch.bfloat16 else output.dtype
    parts.append(output.to("cpu", dtype, copy=True))
