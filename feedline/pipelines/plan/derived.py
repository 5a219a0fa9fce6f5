"""A source works out some columns from a field, which a later stage may have rewritten."""

import contextlib
from collections.abc import Collection

import numpy as np

from feedline.contract.fields import Derivation
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.values.copies import as_array
from feedline.core.batch import Column, Indices, same_values
from feedline.core.columns import scan
from feedline.core.errors import FeedlineError, UsageError
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.scanning import PROBED_ROWS, field_names, read_field


class _StaleColumnError(UsageError):
    pass


def refuse_stale_fields(node: Node, derivations: Collection[str]) -> None:
    """Before a write stores a derived field, since nothing could tell afterwards."""
    if not derivations:
        return
    rows = np.unique(np.linspace(0, node.size - 1, PROBED_ROWS).astype(np.int64))
    stale = None
    # Any other fault is for the write itself to report.
    with contextlib.suppress(FeedlineError):
        for name in filter(field_names(node).__contains__, derivations):
            try:
                node.column(name, rows)
            except _StaleColumnError as error:
                stale = f"field {name!r} cannot be stored: {error} Or leave it out with select."
    if stale:
        raise UsageError(stale)


def check_derived_column(
    name: str,
    derivation: Derivation,
    stage: StageAdapter,
    before: Node,
    after: Node,
    positions: Indices,
) -> None:
    """Refuse the column if it does not describe the field as the stage leaves it.

    A stage that keeps the meaning of values, as a crop does, can only make the column inexact.
    """
    field, summarise = derivation

    def checked(rows: Indices) -> tuple[Column, int]:
        (old, old_bytes), (new, new_bytes) = (read_field(n, field, rows) for n in (before, after))
        pairs = zip(old.get(field, ()), new.get(field, ()), strict=False)
        are_same = (same_values(summarise(as_array(a)), summarise(as_array(b))) for a, b in pairs)
        if field in new and not (field in old and all(are_same)):
            raise _StaleColumnError(
                f"the column {name!r} describes {field!r} as its source gives it, and {stage.name} "
                f"has changed that since. Choose samples before that stage, or let a map() add a "
                f"field that describes the new {field!r}, and choose by that."
            )
        return np.zeros(len(rows), bool), old_bytes + new_bytes

    if not stage.traits.keeps_meaning:
        scan(checked, field, positions)
