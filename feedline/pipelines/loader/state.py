"""How far a loader has come, and that as a dict for checkpoints."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from feedline.contract.secrets import masked
from feedline.core.digest import digest
from feedline.core.errors import CheckpointError
from feedline.pipelines.loader.epochs import Cursor
from feedline.pipelines.nodes.combine.mix import Weights, weights_stamp
from feedline.pipelines.plan.calls import Lineage
from feedline.pipelines.plan.evidence import contents_of
from feedline.pipelines.plan.node import Node

#: A run that began under an earlier version, and still has an order of that one, keeps its number.
STATE_VERSION = 2
_SEPARATOR = " -> "
_LONGEST_STAGE = 240
# In the fingerprint and not under a key, since torch's distributed checkpoints load only into a
# state that has the very keys that were saved.
_WEIGHTS, _CONTENTS = "\nweights ", "\ncontents "
_SHARES = re.compile(r"\[shares [^]]*\]")
_LONGEST_LIST = 12


def to_state(
    cursor: Cursor, steps: int | None, lineage: Lineage, notes: str = ""
) -> dict[str, Any]:
    return {
        "version": lineage.state_version or STATE_VERSION,
        **cursor._asdict(),
        "steps": steps or 0,
        "fingerprint": fingerprint(lineage.stored_order) + notes,
        **({"evidence": lineage.evidence} if lineage.evidence else {}),
    }


def version_of(state: Any) -> int:
    """Refuses what is no state, or is from a newer release."""
    if not isinstance(state, Mapping) or not {"version", "fingerprint"} <= state.keys():
        raise CheckpointError(
            "this is not the state of a Feedline loader. Pass what loader.state_dict() returned."
        )
    if (version := _count(state, "version")) > STATE_VERSION:
        raise CheckpointError(
            f"this loader state has version {version}, and this Feedline reads up to "
            f"{STATE_VERSION}. Upgrade Feedline."
        )
    return version


def order_of(state: Mapping[str, Any]) -> str:
    return str(state.get("fingerprint")).partition(_CONTENTS)[0].partition(_WEIGHTS)[0]


def notes_on(node: Node) -> str:
    """What a state says of a pipeline beside its order."""
    weights, contents = _weights_note(node), contents_of(node)
    listed = " ".join(f"{name}:{each}" for name, each in contents.items())
    return (weights and _WEIGHTS + weights) + (listed and _CONTENTS + listed)


def _contents_in(text: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+):(\w+)", text.partition(_CONTENTS)[2]))


def checked_cursor(state: Mapping[str, Any], lineage: Lineage) -> Cursor:
    if order_of(state) != fingerprint(lineage.stored_order):
        raise _mismatch(masked(order_of(state)), fingerprint(lineage.stored_order))
    if lineage.evidence and state.get("evidence", lineage.evidence) != lineage.evidence:
        raise _other_data()
    return Cursor(_count(state, "epoch"), _count(state, "position"), _count(state, "step"))


def _other_data() -> CheckpointError:
    return CheckpointError(
        "this state belongs to other data: the content or order of a source, or a function that "
        "chooses samples, has changed since it was saved. Restore that, and sort any list that "
        "comes from os.listdir, glob or a set. Or start without the state."
    )


def from_state(state: Any, steps: int | None, lineage: Lineage, node: Node, notes: str) -> Cursor:
    saved = str(state["fingerprint"])
    weights = saved.partition(_CONTENTS)[0].partition(_WEIGHTS)[2]
    _check_weights(weights, node, _count(state, "position"))
    epoch, position, step = checked_cursor(state, lineage)
    then, now = _contents_in(saved), _contents_in(notes)
    if any(then[name] != now[name] for name in then.keys() & now.keys()):
        raise _other_data()
    saved_steps, size = _count(state, "steps"), node.size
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
    if type(value) is not int or not 0 <= value < 2**62:
        raise CheckpointError(f"this loader state is damaged: its {key!r} is {value!r}")
    return value


@functools.lru_cache(maxsize=64)
def fingerprint(order: tuple[str, ...]) -> str:
    stages = [stage.replace(_SEPARATOR, " ") for stage in order]
    return _SEPARATOR.join(
        s if len(s) <= _LONGEST_STAGE else f"{s[:_LONGEST_STAGE]}... {digest(s)}" for s in stages
    )


def _mismatch(saved: str, current: str) -> CheckpointError:
    if saved != current and _SHARES.sub("", saved) == _SHARES.sub("", current):
        return CheckpointError(
            "this state belongs to another pipeline: its mix() had other weights at position 0, or "
            "another size. Keep those, and give new weights as in weights={0: old, position: new}."
        )
    stages = itertools.zip_longest(saved.split(_SEPARATOR), current.split(_SEPARATOR))
    differing = ((n, pair) for n, pair in enumerate(stages) if pair[0] != pair[1])
    place, (then, now) = next(differing, (0, ("another secret", current)))
    hint = ""
    if now and "'shards'" in now:
        hint = " A shard set that has grown opens as it was with version=."
    return CheckpointError(
        f"this state belongs to another pipeline: its {'order' if place else 'source'} differs. "
        f"It was saved with {then or 'no further step'}, where this loader has "
        f"{now or 'no further step'}. Build the pipeline as it was, or start without the "
        f"state.{hint}"
    )


def _weights_note(node: Node) -> str:
    """Empty for a pipeline without a mix."""
    mixes = {
        place: {start: each.tolist() for start, each in weights.items()}
        for place, weights, _ in _mixes(node, 0)
    }
    return json.dumps(mixes) if mixes else ""


def _check_weights(note: str, node: Node, position: int) -> None:
    """A mix that the note does not list had no weights but its first."""
    if note == _weights_note(node):
        return
    saved = _parsed(note)
    for place, now, stop in _mixes(node, position):
        then = saved.get(place, {0: now[0]})
        for start in sorted(start for start in {*then, *now} if start < max(stop, 1)):
            old, new = _in_force(then, start), _in_force(now, start)
            if len(old) == len(new) and weights_stamp(old) != weights_stamp(new):
                raise CheckpointError(
                    "this state belongs to another pipeline, with other weights: from position "
                    f"{start:,} its mix() had {_shown(old)}, where this one has {_shown(new)}. "
                    f"Keep the weights that it had, and change them from position {max(stop, 1):,} "
                    "on, as in weights={0: old, position: new}."
                )


def _mixes(node: Node, stop: int, place: str = "") -> Iterator[tuple[str, Weights, int]]:
    """Each mix's place and weights, and how far it is read for the positions below ``stop``."""
    if weights := node.traits.weights:
        yield place or ".", weights, stop
    for number, inner in enumerate(node.parent_stops(stop)):
        # Only forks count, so that stages may be added without moving a mix.
        is_fork = weights or len(node.parents) > 1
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
