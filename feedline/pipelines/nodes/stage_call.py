"""Calling a stage on a batch and holding it to its contract, for pipelines and streams alike."""

import functools
from typing import Any

from feedline.core.batch import Batch, Indices, same_values
from feedline.core.errors import PluginError, listing
from feedline.core.protocols import Stage
from feedline.core.random import row_keys
from feedline.pipelines.nodes.adapter import checked_batch
from feedline.pipelines.nodes.foreign import run_foreign
from feedline.pipelines.nodes.node import Request
from feedline.plugins.functions import field_names


class StageCall:
    def __init__(self, stage: Stage, name: str, key: int) -> None:
        self.stage, self.name, self.key = stage, name, key
        self.writes = field_names(getattr(stage, "writes", None))
        self.seeds_globals = _says(stage, "seeds_globals")
        self.thread_safe = _says(stage, "thread_safe") and not self.seeds_globals
        self.row_wise = bool(getattr(stage, "row_wise", True))
        #: None if the stage does not say.
        self.random: bool | None = getattr(stage, "random", None)
        #: ``{old: new}``, for a stage that only drops and renames fields.
        self.renames: dict[str, str] | None = getattr(stage, "renames", None)

    def may_write(self, name: str | None) -> bool:
        if self.renames is not None:
            return False
        return name is None or self.writes is None or name in self.writes

    def earlier_name(self, name: str) -> str:
        return next((old for old, new in (self.renames or {}).items() if new == name), name)

    def __call__(self, batch: Batch, positions: Indices, request: Request) -> Batch:
        call = functools.partial(self.stage, dict(batch), row_keys(self.key, positions))
        owner = getattr(self.stage, "function", self.stage)
        result = run_foreign(owner, self.thread_safe, request, call)
        result = checked_batch(result, len(positions), batch, _says(self.stage, "returns_copies"))
        for name, column in result.items():
            if not (
                self.may_write(name) or same_values(column, batch.get(self.earlier_name(name)))
            ):
                raise PluginError(
                    f"it changed the field {name!r}, but declares that it writes only "
                    f"[{listing(self.writes or ())}]. Add the field to writes."
                )
        return result


def _says(stage: Any, attribute: str) -> bool:
    return getattr(stage, attribute, False) is True
