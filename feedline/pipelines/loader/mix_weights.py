"""The weights of a pipeline's mixes in a state, which binds them only up to its position."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.core.errors import CheckpointError
from feedline.pipelines.nodes.mix import Mix, Weights, weights_stamp
from feedline.pipelines.nodes.node import Node

_LONGEST_LIST = 12


def weights_note(node: Node) -> str:
    """Empty for a pipeline without a mix."""
    mixes = {
        place: {start: each.tolist() for start, each in mix.weights.items()}
        for place, mix, _ in _mixes(node, 0)
    }
    return json.dumps(mixes) if mixes else ""


def check_weights(note: str, node: Node, position: int) -> None:
    """A state of the first release has no note, and no weights but its first."""
    if note == weights_note(node):
        return
    saved = _parsed(note)
    for place, mix, stop in _mixes(node, position):
        then, now = saved.get(place, {0: mix.weights[0]}), mix.weights
        for start in sorted(start for start in {*then, *now} if start < max(stop, 1)):
            old, new = _in_force(then, start), _in_force(now, start)
            if len(old) == len(new) and weights_stamp(old) != weights_stamp(new):
                raise CheckpointError(
                    "this state belongs to another pipeline, with other weights: from position "
                    f"{start:,} its mix() had {_shown(old)}, where this one has {_shown(new)}. "
                    f"Keep the weights that it had, and change them from position {max(stop, 1):,} "
                    "on, as in weights={0: old, position: new}."
                )


def _mixes(node: Node, stop: int, place: str = "") -> Iterator[tuple[str, Mix, int]]:
    """Each mix with its place, and how far it is read for the positions below ``stop``."""
    if isinstance(node, Mix):
        yield place or ".", node, stop
    for number, inner in enumerate(node.parent_stops(stop)):
        # Only forks count, so that stages may be added without moving a mix.
        is_fork = isinstance(node, Mix) or len(node.parents) > 1
        yield from _mixes(node.parents[number], inner, f"{place}.{number}" if is_fork else place)


def _parsed(note: str) -> dict[str, Weights]:
    try:
        mixes: Any = json.loads(note or "{}")
        return {
            place: {int(start): np.array(each[start], float) for start in ["0", *each]}
            for place, each in mixes.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        raise CheckpointError(f"this loader state is damaged: its weights are {note}") from None


def _in_force(weights: Weights, position: int) -> Any:
    return weights[max(start for start in weights if start <= position)]


def _shown(weights: Any) -> str:
    more = ", ..." if len(weights) > _LONGEST_LIST else ""
    return f"[{', '.join(f'{each:.15g}' for each in weights[:_LONGEST_LIST])}{more}]"
