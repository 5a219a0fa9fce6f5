"""How far a loader has come, and that as a dict for checkpoints."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.core.digest import digest
from feedline.core.errors import CheckpointError

STATE_VERSION = 1
_SEPARATOR = " -> "
_LONGEST_STAGE = 240


class Cursor(NamedTuple):
    #: The number of the pass. Without ``steps=``, that is the pipeline's epoch.
    epoch: int
    #: The first position that no rank has been given yet.
    position: int
    #: Batches delivered in this pass.
    step: int


def to_state(cursor: Cursor, steps: int | None, order: tuple[str, ...]) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        **cursor._asdict(),
        "steps": steps or 0,
        "fingerprint": _SEPARATOR.join(_shortened(order)),
    }


def checked_cursor(state: Any, order: tuple[str, ...]) -> Cursor:
    if not isinstance(state, Mapping) or not {"version", "fingerprint"} <= state.keys():
        raise CheckpointError(
            "this is not the state of a Feedline loader. Pass what loader.state_dict() returned."
        )
    if type(state["version"]) is int and state["version"] > STATE_VERSION:
        raise CheckpointError(
            f"this loader state has version {state['version']}, and this Feedline reads up to "
            f"{STATE_VERSION}. Upgrade Feedline."
        )
    _compare_orders(str(state["fingerprint"]).split(_SEPARATOR), _shortened(order))
    return Cursor(*(_count(state, key) for key in Cursor._fields))


def from_state(state: Any, steps: int | None, order: tuple[str, ...], size: int) -> Cursor:
    epoch, position, step = checked_cursor(state, order)
    saved_steps = _count(state, "steps")
    if not saved_steps and not epoch * size <= position <= (epoch + 1) * size:
        raise CheckpointError(
            f"this loader state is damaged: epoch {epoch} has no position {position}"
        )
    if bool(steps) != bool(saved_steps):
        return Cursor(position // size, position, 0)
    # A pass that was finished stays finished when passes have become longer.
    finished = steps is not None and step >= min(saved_steps, steps)
    return Cursor(epoch, position, steps if steps and finished else step)


def _count(state: Mapping[str, Any], key: str) -> int:
    value = state.get(key)
    if not isinstance(value, int) or isinstance(value, bool) or not 0 <= value < 2**62:
        raise CheckpointError(f"this loader state is damaged: its {key!r} is {value!r}")
    return value


def _shortened(order: tuple[str, ...]) -> list[str]:
    stages = [stage.replace(_SEPARATOR, " ") for stage in order]
    return [
        s if len(s) <= _LONGEST_STAGE else f"{s[:_LONGEST_STAGE]}... {digest(s)}" for s in stages
    ]


def _compare_orders(saved: list[str], current: list[str]) -> None:
    pairs = itertools.zip_longest(saved, current, fillvalue="nothing")
    for place, (then, now) in enumerate(pairs):
        if then != now:
            raise CheckpointError(
                f"this state belongs to another pipeline: its {'order' if place else 'source'} "
                f"differs. It was saved with {then}, where this loader has {now}. Build the "
                "pipeline as it was, or start without the state."
            )
