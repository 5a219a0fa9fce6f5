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
    """Run a model on the views that the ``multiview`` stage made, and average its outputs.

    The model is called once, on all the views of all the samples. Evaluation mode and
    ``torch.no_grad`` are left to the caller.

    Args:
        model: A module or function that takes a batch of images and returns one tensor.
        views: A tensor of N×views×C×H×W, as a loader delivers it.

    Returns:
        The mean output for each of the N samples.

    Raises:
        UsageError: If ``views`` is not one tensor with at least four axes.

    Example:
        >>> import torch
        >>> images = fl.source("gaussian", size=4, as_image=True).apply("multiview", size=8)
        >>> views = next(iter(images.loader(4)))["image"].float()
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 5))
        >>> views.shape, fl.average_views(model, views).shape
        (torch.Size([4, 10, 3, 8, 8]), torch.Size([4, 5]))
    """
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
    """Make a function for ``map_batch`` that replaces a field with the outputs of a model's layers.

    The model runs where its parameters are, in evaluation mode and without gradients, and its mode
    is restored afterwards. It runs on every read, so ``write`` the result to compute it once.

    Args:
        model: A torch module that takes one tensor.
        layers: A name from ``model.named_modules()``, a list of them, or ``{new field: name}``.
            ``""`` is the whole model. Without a dict, a field is named after its layer, with ``_``
            for each dot, and the whole model's is ``output``. Each layer must run once in a forward
            pass and return a tensor.
        field: The field that the model takes. Its values must have one shape. Floats are converted
            to the model's dtype, and integers are passed as they are.
        batch_size: The most samples to give the model at once.

    Returns:
        A function of a batch. It drops ``field``, keeps the other fields, and adds a NumPy array
        for each layer.

    Raises:
        UsageError: If the model has no such layer.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Linear(8, 2))
        >>> hidden = fl.features(model, {"hidden": "0"}, field="x")
        >>> sample = fl.source("gaussian", size=4).map_batch(hidden)[0]
        >>> sorted(sample), sample["hidden"].shape
        (['hidden', 'label'], (8,))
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
        parameter = next(self._model.parameters(), torch.empty(0, device="cpu"))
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
