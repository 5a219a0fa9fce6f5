"""A user's ``collate_fn``, and the samples that it gets."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from feedline.contract.calling import run_user_code
from feedline.contract.request import PLAIN
from feedline.contract.source_adapter import SourceAdapter
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.values.global_seeds import Draws
from feedline.contract.values.pictures import as_pil
from feedline.core.batch import COLLATED, VALID, Batch, Column, column_of
from feedline.core.digest import derive_key
from feedline.core.errors import SampleError, UsageError, explain


class Collation:
    """It was written for what a Dataset gives, so each value goes back to the type that it had."""

    def __init__(
        self,
        function: Callable[[list[Any]], Any],
        as_tuple: str | Sequence[str] | None,
        seed: int,
        stages: Sequence[StageAdapter],
        sources: Sequence[SourceAdapter],
    ) -> None:
        """The last of the ``stages`` comes first."""
        if not callable(function):
            raise UsageError(f"collate_fn takes a function of a list of samples, not {function!r}")
        self.function, self._as_tuple, self._seed = function, as_tuple, seed
        self._stages, self._sources, self.draws = stages, sources, Draws(function)

    def __call__(self, batch: Batch, position: int) -> Batch:
        """``position`` is the first of the step on this rank."""
        key = derive_key(self._seed, "collate", position)
        try:
            work = functools.partial(self.function, self._samples(batch))
            call = functools.partial(self.draws.once, key, work)
            return {COLLATED: run_user_code(self.function, False, PLAIN, call)}
        except Exception as error:
            failure = SampleError("collate_fn", explain(error), None)
            failure.position = position
            raise failure from error

    def _samples(self, batch: Batch) -> list[Any]:
        given = self._as_tuple
        names = [given] if isinstance(given, str) else given or [n for n in batch if n != VALID]
        columns = [_values(column_of(batch, name), self._type_of(name)) for name in names]
        if takes_lists(self.function):
            columns = [map(tokens_as_list, column) for column in columns]
        if isinstance(given, str):
            return [*columns[0]]
        rows = zip(*columns, strict=True)
        return [*rows] if given else [dict(zip(names, row, strict=True)) for row in rows]

    def _type_of(self, name: str) -> type | None:
        """A function that gives NumPy's values may only be passing on what it got."""
        for stage in self._stages:
            kind: type | None = getattr(stage.stage, "types", {}).get(name)
            if kind and not issubclass(kind, np.ndarray | np.generic):
                return kind
            name = stage.traits.earlier_names(name)[0]
        return next((each.types[name] for each in self._sources if name in each.types), None)


def takes_lists(collator: Any) -> bool:
    """Hugging Face's were written for lists, and would keep a dtype that no model takes."""
    return str(getattr(collator, "__module__", "")).startswith(("transformers.", "trl."))


def tokens_as_list(value: Any) -> Any:
    import torch

    is_flat = isinstance(value, torch.Tensor) and value.ndim <= 1
    return value.tolist() if is_flat and not (value.ndim and value.is_floating_point()) else value


def _values(column: Column, kind: type | None) -> Iterable[Any]:
    return map(functools.partial(_as_type, kind), column)


def _as_type(kind: type | None, value: Any) -> Any:
    """By default, arrays become tensors and single numbers Python's own."""
    import torch

    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biufc":
        return value
    if kind and issubclass(kind, np.ndarray | np.generic):
        return value
    is_picture = kind and issubclass(kind, getattr(sys.modules.get("PIL.Image"), "Image", ()))
    if is_picture and (image := as_pil(np.asarray(value))) is not None:
        return image
    is_tensor = kind and issubclass(kind, torch.Tensor)
    if kind in (list, tuple) or not (value.ndim or is_tensor):
        return tuple(value.tolist()) if kind is tuple and value.ndim else value.tolist()
    return torch.from_numpy(np.require(value, requirements=["C", "W"]))
