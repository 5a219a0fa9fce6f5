"""Replaying a pipeline's calls as each earlier release understood them.

To change an order, give the last release a module like ``first_release.py``, and put it first in
``RELEASES``. If a release came in between, also raise ``STATE_VERSION``.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import FeedlineError, FeedlineWarning, ignoring_warnings, warn
from feedline.migrations import first_release, second_release
from feedline.pipelines.plan.calls import HOLDERS, Built, Call, called


class Release(NamedTuple):
    state_version: int
    #: By builder, how it differs from the next release. Each takes that one's builder first.
    changes: Mapping[Callable[..., Any], Callable[..., Any]]


#: Newest first.
RELEASES = [Release(1, second_release.CHANGES), Release(1, first_release.CHANGES)]


class Replay:
    """A pipeline or stream as the last of some releases built it. With none, as it is."""

    def __init__(self, today: Built[Any], releases: Sequence[Release]) -> None:
        self._today, self._releases = today, releases
        #: By the id of its arguments, which the parts of a split share: each call and its result.
        self._done: dict[int, tuple[Call, Any]] = {}
        #: Figures of today's that users may have passed on, and what the release made of each.
        self._figures: list[tuple[Any, Any]] = []
        self.built = self._replayed(today.last_call) if releases else today

    def _replayed(self, call: Call) -> Built[Any]:
        if id(call.arguments) not in self._done:
            # Pipelines and streams share some builders, as methods of their classes.
            build, name = call.build, getattr(call.build, "__func__", call.build)
            for changes in (each.changes for each in self._releases if name in each.changes):
                build = functools.partial(changes[name], build)
            inputs = [self._replayed(each) for each in call.inputs]
            with ignoring_warnings(FeedlineWarning):  # They were given when it was first built.
                self._done[id(call.arguments)] = (
                    call,
                    called(build, *inputs, **self._renewed(call.arguments)),
                )
        made = self._done[id(call.arguments)][1]
        made = made if call.part is None else made[call.part]
        version = self._releases[-1].state_version
        return replace(made, lineage=replace(made.lineage, state_version=version))

    def _renewed(self, value: Any) -> Any:
        """Validation that was given the figures of training must get those of the old run."""
        if not self._figures or not isinstance(value, dict | list):
            return value
        if isinstance(value, list):
            return [*map(self._renewed, value)]
        for ours, theirs in self._figures:
            if all(np.array_equal(value.get(name, ()), ours[name]) for name in ("mean", "std")):
                return value | {"mean": theirs["mean"], "std": theirs["std"]}
        return value | {n: self._renewed(value[n]) for n in ("arguments", "each") if n in value}

    def adopt(self, subject: str) -> None:
        """A stored thing goes on as this. All that builds on the same splits must do so too."""
        is_in_order = self.built.lineage.order == self._today.lineage.order
        if not self._releases or (
            is_in_order and not second_release.gave_other_values(self._today)
        ):
            return
        self._figures = second_release.figures_by_todays(self._today, self.built)
        splits = {key for key, (call, _) in self._done.items() if call.part is not None}
        for holder in list(HOLDERS) if splits else ():
            if _builds_on(call := holder._built.last_call, splits):
                holder._rebuilt(self._replayed(call))
        message = f"{subject} by an earlier release, and keeps the samples and order that it had."
        if splits:
            message += (
                " The other parts of the same split() call follow it. Evaluate only on those, "
                "since any other call is split otherwise."
            )
        warn(message)


def _builds_on(call: Call, splits: set[int]) -> bool:
    return id(call.arguments) in splits or any(_builds_on(each, splits) for each in call.inputs)


def as_released(built: Built[Any], state_version: int | None = None) -> Iterator[Replay]:
    """The pipeline or stream as it is, and then as each release with such states built it."""
    yield Replay(built, [])
    for count, release in enumerate(RELEASES, 1):
        replay = None
        # What cannot be built that way was not built by that release.
        with contextlib.suppress(FeedlineError, RecursionError):
            if state_version in (None, release.state_version):
                replay = Replay(built, RELEASES[:count])
        if replay:
            yield replay
