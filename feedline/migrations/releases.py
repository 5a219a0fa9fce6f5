"""Replaying a pipeline's calls as each earlier release understood them.

To change an order, give the last release a module like ``first_release.py``, and put it first in
``RELEASES``. If a release came in between, also raise ``STATE_VERSION``.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from feedline.core.errors import FeedlineError, FeedlineWarning, ignoring_warnings, warn
from feedline.migrations import first_release
from feedline.pipelines.plan.calls import Built, Call, Lineage, called


class Release(NamedTuple):
    state_version: int
    #: By builder, how it differs from the next release. Each takes that one's builder first.
    changes: Mapping[Callable[..., Any], Callable[..., Any]]


#: Newest first.
RELEASES = [Release(1, first_release.CHANGES)]


def as_released(built: Built[Any], state_version: int | None = None) -> Iterator[Built[Any]]:
    """The pipeline or stream as it is, and then as each release with such states built it."""
    yield built
    for count, release in enumerate(RELEASES, 1):
        if state_version not in (None, release.state_version):
            continue
        earlier = None
        # What cannot be built that way was not built by that release. Its warnings were given.
        with contextlib.suppress(FeedlineError, RecursionError), ignoring_warnings(FeedlineWarning):
            earlier = _replayed(built.last_call, RELEASES[:count], {})
        if earlier:
            yield earlier


def _replayed(call: Call, releases: Sequence[Release], done: dict[int, Built[Any]]) -> Built[Any]:
    """``done`` keeps a pipeline that several calls build on from being built twice."""
    if id(call) not in done:
        build = call.build
        for change in (each.changes[call.build] for each in releases if call.build in each.changes):
            build = functools.partial(change, build)
        inputs = [_replayed(each, releases, done) for each in call.inputs]
        made = called(build, *inputs, **call.arguments)
        done[id(call)] = made if call.part is None else made[call.part]
    return done[id(call)]


def warn_of_earlier_order(subject: str, then: Lineage, today: Lineage) -> None:
    message = f"{subject} by an earlier release, which ordered it otherwise, and keeps that order."
    if then.identity != today.identity and "split" in then.kinds:
        message += (
            " New pipelines are split otherwise now, so their parts overlap this one: do not "
            "evaluate this run on them."
        )
    warn(message)
