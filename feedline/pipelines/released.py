"""Following a pipeline with its twin: the same calls, as an earlier release understood them.

A mended order is for new runs. A state or a half-written set from before the mend has to go on in
the order that it promised. The twin is built only when such a one turns up.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from feedline.core.errors import warn
from feedline.shards.writing.destination import OtherSetError

Built = TypeVar("Built")
Method = TypeVar("Method", bound=Callable[..., Any])

_CREDENTIAL = "for which a credential among the source's arguments decided the order"
SHARED_BLOCKS = "whose mix() made every rank read every block of a windowed part"
FIXED_CYCLE = "in which a share below 1/64 kept the same company and the same ranks"
_SOURCE = "which read the source otherwise"
_SPLIT_WARNING = (
    " New pipelines are split otherwise now, so their parts overlap this one: do not "
    "evaluate this run on them."
)


def with_twin(built: Built, build_twin: Callable[[], Any]) -> Built:
    """``built`` is a new pipeline or stream."""
    made: Any = built
    made._lineage = dataclasses.replace(made._lineage, as_released=build_twin)
    return built


def twin_of(built: Any) -> Any:
    twin = built if built._lineage.as_released is None else built._lineage.as_released()
    return twin._as_twin()


def joined_with_twin(join: Callable[[list[Any]], Built], parts: Sequence[Any]) -> Built:
    joined: Any = join(list(parts))
    if all(part._lineage.as_released is None for part in parts) and not joined._lineage.mends:
        return cast(Built, joined)
    return cast(Built, with_twin(joined, lambda: join([twin_of(part) for part in parts])))


def keeps_twin(method: Method) -> Method:
    """For each method that gives a new pipeline or stream, or a dict of them."""

    @functools.wraps(method)
    def build(self: Any, /, *values: Any, **arguments: Any) -> Any:
        built = method(self, *values, **arguments)
        is_mended = not isinstance(built, dict) and built._lineage.mends != self._lineage.mends
        if built is self or (self._lineage.as_released is None and not is_mended):
            return built

        def build_twin(part: str | None = None) -> Any:
            twin = method(twin_of(self), *values, **arguments)
            return twin if part is None else twin[part]

        if isinstance(built, dict):
            return {n: with_twin(built[n], functools.partial(build_twin, n)) for n in built}
        return with_twin(built, build_twin)

    return cast(Method, build)


def continues_as_twin(write: Method) -> Method:
    """For ``write``: a set that the twin has begun is finished by the twin."""

    @functools.wraps(write)
    def write_either(self: Any, /, *values: Any, **arguments: Any) -> Any:
        try:
            return write(self, *values, **arguments)
        except OtherSetError:
            if self._lineage.as_released is not None:
                with contextlib.suppress(OtherSetError):
                    written = write(twin := twin_of(self), *values, **arguments)
                    warn_of_twin("This set was begun", twin, self._lineage)
                    return written
            raise

    return cast(Method, write_either)


def warn_of_twin(subject: str, twin: Any, today: Any) -> None:
    """``today`` is the lineage of the pipeline that has this twin."""
    then = twin._lineage
    is_renamed = then.identity != today.identity
    if then.text != today.text:
        cause = _CREDENTIAL
    else:
        cause = _SOURCE if is_renamed or not today.mends else today.mends[0]
    message = f"{subject} by an earlier release, {cause}, and goes on in that order."
    if is_renamed and "split" in then.kinds:
        message += _SPLIT_WARNING
    warn(message)
