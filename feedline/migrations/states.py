"""Loader states of earlier versions."""

from collections.abc import Mapping
from typing import Any

from feedline.migrations.first_release import order_as_stored
from feedline.migrations.releases import as_released, warn_of_earlier_order
from feedline.pipelines.loader.state import (
    STATE_VERSION,
    fingerprint,
    order_and_weights,
    with_order_of,
)
from feedline.pipelines.plan.calls import Built


def migrated(
    state: Mapping[str, Any], built: Built[Any]
) -> tuple[Built[Any], Mapping[str, Any], int] | None:
    """What gives the samples that a state promised, the state for that, and the version to save."""
    saved = order_and_weights(state)[0]
    for earlier in as_released(built, state["version"]):
        lineage = earlier.lineage
        if saved not in map(fingerprint, (lineage.shown_order, order_as_stored(lineage))):
            continue
        if earlier is built:
            return built, with_order_of(state, lineage), STATE_VERSION
        warn_of_earlier_order("This run was begun", lineage, built.lineage)
        return earlier, with_order_of(state, lineage), state["version"]
    return None
