"""Calling a stage on a batch and holding it to its contract, for pipelines and streams alike."""

import functools
from typing import Any

from feedline.contract.argument_types import as_optional_names
from feedline.contract.calling import run_user_code
from feedline.contract.protocols import Stage
from feedline.contract.request import Request
from feedline.contract.returned import checked_batch
from feedline.contract.traits import CodeTraits, StageHints
from feedline.core.batch import Batch, Indices, promoted_batch, same_values
from feedline.core.errors import PluginError, listing
from feedline.kernels.random import row_keys


class StageCall:
    def __init__(self, stage: Stage, name: str, key: int) -> None:
        self.stage, self.name, self.key = stage, name, key
        self.writes = as_optional_names(getattr(stage, "writes", None))
        self.hints = stage if isinstance(stage, StageHints) else StageHints()
        self.thread_safe = _says(stage, "thread_safe") and not self.hints.seeds_globals
        hints, objects = self.hints, (stage, self.hints.function)
        self.code = CodeTraits(
            self.thread_safe, hints.row_wise, hints.seeds_globals, hints.follows_batch, objects
        )
        #: None if the stage does not say.
        self.random: bool | None = getattr(stage, "random", None)

    def may_write(self, name: str | None) -> bool:
        if self.hints.renames is not None:
            return False
        return name is None or self.writes is None or name in self.writes

    def earlier_name(self, name: str) -> str:
        renames = self.hints.renames or {}
        return next((old for old, new in renames.items() if new == name), name)

    def __call__(self, batch: Batch, positions: Indices, request: Request) -> Batch:
        batch = batch if self.hints.row_wise else promoted_batch(batch)
        call = functools.partial(self.stage, dict(batch), row_keys(self.key, positions))
        owner = self.stage if self.hints.function is None else self.hints.function
        result = run_user_code(owner, self.thread_safe, request, call)
        result = checked_batch(result, len(positions), batch, _says(self.stage, "returns_copies"))
        for name, column in result.items():
            if self.may_write(name):
                continue
            if not same_values(column, batch.get(self.earlier_name(name))):
                raise PluginError(
                    f"it changed the field {name!r}, but declares that it writes only "
                    f"[{listing(self.writes or ())}]. Add the field to writes."
                )
        return result


def _says(stage: Any, attribute: str) -> bool:
    return getattr(stage, attribute, False) is True
