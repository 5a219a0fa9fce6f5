"""Loader states of earlier versions."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.migrations.first_release import order_as_stored
from feedline.migrations.releases import as_released
from feedline.migrations.second_release import gave_other_values
from feedline.pipelines.loader.state import fingerprint, order_of
from feedline.pipelines.plan.calls import Built


@contextlib.contextmanager
def migrating(
    state: Mapping[str, Any], built: Built[Any]
) -> Iterator[tuple[Built[Any], Mapping[str, Any]]]:
    """Gives what has the samples that a state promised, and the state for that.

    If the state loads, the other parts of its splits follow.
    """
    for replay in as_released(built, state["version"]):
        if replay.built is built and gave_other_values(built):
            continue
        lineage = replay.built.lineage
        spellings = lineage.stored_order, lineage.shown_order, order_as_stored(lineage)
        if order_of(state) in map(fingerprint, spellings):
            notes = str(state["fingerprint"]).removeprefix(order_of(state))
            yield replay.built, {**state, "fingerprint": fingerprint(lineage.stored_order) + notes}
            replay.adopt("This run was begun")
            return
    yield built, state
