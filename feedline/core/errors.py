"""The errors and warnings that Feedline gives, and the wording they share."""

import contextlib
import difflib
import inspect
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

_MOST_LISTED = 40
_LONGEST_ENDING = 3


class FeedlineError(Exception):
    """The base of Feedline's own errors. Catch it to handle any of them.

    Example:
        >>> issubclass(fl.ShardError, fl.FeedlineError)
        True
    """


class UsageError(FeedlineError, ValueError):
    """A name, an argument, an input file or a chain of stages cannot work as given.

    It is also a ``ValueError``. Most are raised while a pipeline is built, and say what to change.

    Example:
        >>> try:
        ...     fl.source("gaussian").take(0)
        ... except fl.UsageError as error:
        ...     print(error)
        the n of take() must be a whole number of at least 1, not 0
    """


class UnknownNameError(UsageError):
    """There is no source, stage, field or argument of this name."""


class ChainError(UsageError):
    """A fault of the program that only the samples show. It is no bad sample, and never skipped."""


class PluginError(FeedlineError):
    """A plugin cannot be registered, or breaks its contract.

    For example, two packages claim one name, a hook is misspelled, or a codec returns no bytes.

    Example:
        >>> try:
        ...     fl.register(object())
        ... except fl.PluginError as error:
        ...     print(error)
        plugin builtins.object implements no hook. ...
    """


class CheckpointError(FeedlineError, ValueError):
    """A loader state is damaged, from a newer release, or does not belong to this pipeline.

    It is also a ``ValueError``. If the pipeline has changed, the message says which step differs.

    Example:
        >>> state = fl.source("gaussian").shuffle(seed=1).loader(4).state_dict()
        >>> try:
        ...     fl.source("gaussian").shuffle(seed=2).loader(4).load_state_dict(state)
        ... except fl.CheckpointError as error:
        ...     print(error)
        this state belongs to another pipeline: its order differs. ...
    """


class ShardError(FeedlineError):
    """A shard set is missing, damaged or cannot be written where asked.

    ``fl.verify`` lists all the damage in a set, and running the same ``write`` again repairs it.

    Example:
        >>> try:
        ...     fl.open("missing")
        ... except fl.ShardError as error:
        ...     print(error)
        there is no shard set at ...missing: it does not exist.
    """


class StoreError(ShardError):
    """Shards cannot be had just now, or not as they were. No sample is to blame, or to skip."""


class RefusedError(StoreError):
    """A store denies access. Some say the same of a file that they lack."""


class UnreachableError(StoreError):
    """A store gave no sound answer before the deadline."""


class SampleError(FeedlineError):
    """A source or stage failed on a sample. The original exception is the ``__cause__``.

    A loader with ``on_error="skip"`` substitutes another sample in place of raising it. If the
    sample's shard is damaged, the error is also a ``ShardError``. The arguments below are kept as
    attributes.

    Args:
        stage: The name of the source or stage that failed.
        reason: What went wrong.
        row: The failing row of the batch that was being read, or None if no row fails alone.
        sample: How the source names the sample, such as by its file, if that is known.

    Attributes:
        position: The position in the pipeline that was being read, if that is known. If no row
            fails alone, the batch's first position.

    Example:
        >>> data = fl.source([{"x": "1"}, {"x": "one"}]).map(lambda s: {"x": int(s["x"])})
        >>> try:
        ...     list(data)
        ... except fl.SampleError as error:
        ...     print(error.position, type(error.__cause__))
        1 <class 'ValueError'>
    """

    def __init__(self, stage: str, reason: str, row: int | None, sample: str | None = None) -> None:
        super().__init__(stage, reason, row, sample)
        self.stage = stage
        self.reason = reason
        self.sample = sample
        #: Row of the batch being read; None when no row fails alone.
        self.row = row
        #: Position in the pipeline that was read; for a whole batch, its first.
        self.position: int | None = None

    def __str__(self) -> str:
        place = "at" if self.row is not None else "on the batch that starts at"
        where = "" if self.position is None else f" {place} position {self.position}"
        which = "" if self.sample is None else f" ({self.sample})"
        return f"{self.stage} failed{where}{which}: {self.reason}"


class DamagedSampleError(SampleError, ShardError):
    """A sample could not be read because its shard is damaged."""


class UnavailableSampleError(SampleError, StoreError):
    """A sample could not be read because its store is failing, or has changed."""


class FeedlineWarning(UserWarning):
    """The category of every warning that Feedline gives. Filter by it to hide or to raise them.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=fl.FeedlineWarning):
        ...     len(fl.source("gaussian", size=10).shuffle())
        10
    """


def warn(message: str, category: type[FeedlineWarning] = FeedlineWarning) -> None:
    """The warning points at the line that called into Feedline, however deep it arises."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("feedline."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextlib.contextmanager
def ignoring_warnings(category: type[Warning]) -> Iterator[None]:
    """Takes back only its own filter, so any thread may use it.

    ``catch_warnings`` puts back the whole list that it found, which undoes what other threads have
    changed meanwhile, or keeps a passing filter of theirs for good.
    """
    filters: Any = warnings.filters
    filters.insert(0, own := ("ignore", None, category, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The user has reset the filters.
            filters.remove(own)


def replaced(shown: object, remedy: str = "") -> StoreError:
    return StoreError(f"{shown} has changed since it was opened. {remedy or 'Open it again.'}")


def store_error_behind(error: BaseException | None) -> StoreError | None:
    while error is not None and not isinstance(error, StoreError):
        error = error.__cause__
    return error


class RowError(Exception):
    """Raised from an exception by code that works row by row, to say which row it was."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row


@contextlib.contextmanager
def in_rows(rows: Any) -> Iterator[None]:
    """For working on some rows of a batch by themselves: a failure gets its row in the whole."""
    try:
        yield
    except (RowError, SampleError) as error:
        if error.row is not None:
            error.row = int(rows[error.row])
        raise


def explain(error: BaseException) -> str:
    """One line for an exception; our own messages need no class name."""
    return str(error) if isinstance(error, FeedlineError) else f"{type(error).__name__}: {error}"


def unknown(
    kind: str, name: object, valid: Iterable[object], owner: str = "", advice: str = ""
) -> UsageError:
    """An error that lists the valid names. Without ``advice``, it suggests a near miss."""
    names = [str(each) for each in valid]
    sentences = [f"unknown {kind} {name!r}{f' for {owner}' if owner else ''}."]
    if advice:
        sentences.append(advice)
    elif meant := near_miss(str(name), names):
        sentences.append(f"Did you mean {meant!r}?")
    return UnknownNameError(" ".join([*sentences, f"Valid: {listing(names) or 'none'}."]))


def listing(names: Iterable[object]) -> str:
    """Names joined by commas, cut short when there are too many to read."""
    texts = [str(each) for each in names]
    more = f" and {len(texts) - _MOST_LISTED:,} more" if len(texts) > _MOST_LISTED else ""
    return ", ".join(texts[:_MOST_LISTED]) + more


def size_text(size: float) -> str:
    from rich.filesize import decimal

    return decimal(int(size))


def spelling(name: str) -> str:
    """One form for ``RandomCrop``, ``random-crop`` and ``random_crop``."""
    return re.sub(r"[-_ ]", "", name).casefold()


def near_miss(name: str, valid: Iterable[str]) -> str | None:
    """The valid name that differs from this one by a slip of the hand or an ending, if any."""
    given = spelling(name)
    matchers = {each: difflib.SequenceMatcher(None, given, spelling(each)) for each in valid}
    near = [each for each, matcher in matchers.items() if _is_near(given, spelling(each), matcher)]
    return max(near, key=lambda each: matchers[each].ratio(), default=None)


def _is_near(given: str, valid: str, matcher: difflib.SequenceMatcher[str]) -> bool:
    shorter, longer = sorted((given, valid), key=len)
    if len(shorter) < 3:
        return given == valid
    if len(longer) - len(shorter) > _LONGEST_ENDING:
        return False
    if longer.startswith(shorter):
        return True
    unmatched = len(longer) - sum(block.size for block in matcher.get_matching_blocks())
    return unmatched <= (1 if len(longer) < 6 else 2)
