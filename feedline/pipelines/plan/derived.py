"""A source works out some columns from a field, which a later stage may have rewritten."""

import contextlib
from collections.abc import Collection

import numpy as np

from feedline.contract.fields import Derivation
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.values.copies import as_array
from feedline.core.batch import Column, Indices, same_values
from feedline.core.columns import scan
from feedline.core.errors import FeedlineError, UsageError, warn
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.scanning import PROBED_ROWS, field_names, read_field


class _StaleColumnError(UsageError):
    pass


def warn_of_stale_fields(node: Node, derivations: Collection[str]) -> None:
    """Warn before a write stores a stale derived field, since nothing could tell afterwards."""
    if not derivations:
        return
    rows = np.unique(np.linspace(0, node.size - 1, PROBED_ROWS).astype(np.int64))
    # Any other fault is for the write itself to report.
    with contextlib.suppress(FeedlineError):
        fields = field_names(node)
        for name in filter(fields.__contains__, derivations):
            try:
                node.column(name, rows)
            except _StaleColumnError as error:
                warn(f"Field {name!r} is stored, although {error}")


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
    For that a few samples are looked at, and a difference is a warning.
    """
    field, summarise = derivation

    def differs(rows: Indices) -> tuple[Column, int]:
        (old, old_bytes), (new, new_bytes) = (read_field(n, field, rows) for n in (before, after))
        if field not in new:
            return np.zeros(len(rows), bool), old_bytes + new_bytes
        same = []
        if field in old:
            pairs = zip(old[field], new[field], strict=True)
            same = [same_values(summarise(as_array(a)), summarise(as_array(b))) for a, b in pairs]
        if field not in old or not (all(same) or stage.traits.keeps_meaning):
            raise _StaleColumnError(
                f"the column {name!r} describes {field!r} as its source gives it, and {stage.name} "
                f"has changed that since. Choose samples before that stage, or let a map() add a "
                f"field that describes the new {field!r}, and choose by that."
            )
        return ~np.array(same), old_bytes + new_bytes

    if stage.traits.keeps_meaning:
        positions = positions[:: -(-len(positions) // PROBED_ROWS)]
    if np.any(scan(differs, field, positions)):
        warn(
            f"The column {name!r} describes {field!r} as it was before {stage.name}, and fits the "
            "samples after it only roughly. If that is meant, choose samples before that stage."
        )
