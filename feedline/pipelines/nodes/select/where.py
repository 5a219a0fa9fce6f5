"""Choosing samples by a column, beneath any shuffles."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.core.batch import Array, Column, promoted, take
from feedline.core.digest import digest
from feedline.core.errors import UsageError, explain
from feedline.pipelines.nodes.select.guard import guarded
from feedline.pipelines.nodes.select.subset import restricted
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.tree import fixed_order, rekeyed, walk


def where(node: Node, field: str, predicate: Callable[[Array], Any]) -> tuple[Node, Array]:
    """The matching samples, and which of the unshuffled ones they are."""
    fixed = fixed_order(node, "where()")
    column = promoted(fixed.column(field))
    rule = (
        f"the predicate of where() gets the whole column {field!r} and must return one boolean a "
        f"sample, as `lambda {field}: np.isin({field}, [1, 2])` does."
    )
    try:
        keep = np.asarray(predicate(_as_array(column)))
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{rule} It raised {explain(error)}") from error
    if keep.dtype != bool or keep.shape != (fixed.size,):
        raise UsageError(f"{rule} It returned {keep.dtype} of shape {keep.shape}.")
    if not keep.any():
        raise UsageError(f"where({field!r}) matches none of the {fixed.size:,} samples.")
    # Stages above a shuffle now count the subset's positions, as they would its sibling's.
    untouched = set(walk(node))
    subset = rekeyed(restricted(node, keep), digest(keep), lambda each: each not in untouched)
    if subset.varies(field):
        subset = guarded(subset, field, take(column, np.flatnonzero(keep)), "where()")
    return subset, keep


def _as_array(column: Column) -> Array:
    """A read-only array, so that ``==`` works row by row and the predicate can harm nothing."""
    if isinstance(column, np.ndarray):
        array = column.view()
    elif all(isinstance(value, str) for value in column):
        array = np.array(column, np.dtypes.StringDType())
    else:
        array = np.fromiter(column, object, len(column))
    array.flags.writeable = False
    return array
