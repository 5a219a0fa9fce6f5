"""Disjoint parts that are the same in every epoch."""

import math
from collections.abc import Mapping

import numpy as np

from feedline.core.batch import Array, promoted
from feedline.core.checking import checked_weights
from feedline.core.columns import categories
from feedline.core.errors import UsageError
from feedline.core.runs import run_starts
from feedline.pipelines.nodes.node import Node, every_position
from feedline.pipelines.nodes.subset import Runs, Subset
from feedline.pipelines.nodes.tree import origins, reordered_by
from feedline.pipelines.ordering.partition import partition


def split(
    node: Node,
    fractions: Mapping[str, float],
    stratify: str | None,
    group: str | bool | None,
    key: int,
) -> dict[str, Subset | Runs]:
    if cause := reordered_by(node):
        raise UsageError(
            f"split() follows {cause}, so samples would leak between the parts from one epoch "
            "to the next. Split first, then do that to each part."
        )
    if not isinstance(fractions, Mapping):
        raise UsageError("split() takes a dict such as {'train': 0.9, 'valid': 0.1}")
    # By name, so that the order in which parts are written down does not decide their members.
    names = sorted(fractions, key=str)
    shares = checked_weights([fractions[name] for name in names], "the fractions of split()")
    if not (math.isclose(shares.sum(), 1, abs_tol=1e-6) or shares.sum() == node.size):
        raise UsageError(
            f"the fractions of split() add up to {shares.sum():g}. They must add up to 1, or be "
            f"counts that add up to {node.size:,}."
        )
    if not shares.all():
        raise UsageError(f"the part {names[int(shares.argmin())]!r} would be empty. Leave it out.")

    runs = node.group_runs() if group is None and stratify is None else None
    groups = _groups(node, group) if runs is None else origins(node, run_starts(runs)[:-1])
    if len(names) > (group_count := len(np.unique(groups))):
        which = "samples" if group_count == node.size else "groups of samples that stay together"
        raise UsageError(f"split() cannot make {len(names)} parts from {group_count} {which}.")
    strata = None if stratify is None else _strata(node, stratify)
    parts = partition(groups, strata, shares / shares.sum(), key, runs)
    if runs is not None:
        kept = {name: parts == names.index(name) for name in fractions}
        return {n: Runs(node, run_starts(runs)[:-1][k], runs[k]) for n, k in kept.items()}
    return {
        name: Subset(node, np.flatnonzero(parts == names.index(name)).astype(np.int32))
        for name in fractions
    }


def _groups(node: Node, group: str | bool | None) -> Array:
    if group is False:
        return every_position(node)
    if isinstance(group, str):
        return categories(promoted(node.column(group)), group)[1]
    return origins(node, every_position(node))


def _strata(node: Node, field: str) -> Array:
    column = promoted(node.column(field))
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return np.unique(column, axis=0, return_inverse=True)[1].reshape(-1)
    return categories(column, field)[1].astype(np.int64)
