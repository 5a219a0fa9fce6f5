"""The errors Feedline raises, and the wording they share."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from typing import Any

_MOST_LISTED = 40


class FeedlineError(Exception):
    """Base of every error that Feedline raises on purpose."""


class UsageError(FeedlineError, ValueError):
    """A name, an argument, an input file or a chain of stages cannot work as given."""


class UnknownNameError(UsageError):
    """There is no source, stage, field or argument of this name."""


class PluginError(FeedlineError):
    """A plugin cannot be registered, or breaks its contract."""


class CheckpointError(FeedlineError, ValueError):
    """A loader state does not belong to this pipeline."""


class ShardError(FeedlineError):
    """A shard set is missing, damaged or cannot be written where asked."""


class SampleError(FeedlineError):
    """A source or stage failed on a sample. The original exception is the ``__cause__``."""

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


def unknown(kind: str, name: object, valid: Iterable[object], owner: str = "") -> UsageError:
    """An error that lists the valid names and suggests the nearest."""
    names = [str(each) for each in valid]
    message = f"unknown {kind} {name!r}{f' for {owner}' if owner else ''}."
    by_lowercase = {each.lower(): each for each in names}
    if nearest := difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5):
        message += f" Did you mean {by_lowercase[nearest[0]]!r}?"
    return UnknownNameError(f"{message} Valid: {listing(names) or 'none'}.")


def listing(names: Iterable[object]) -> str:
    """Names joined by commas, cut short when there are too many to read."""
    texts = [str(each) for each in names]
    more = f" and {len(texts) - _MOST_LISTED:,} more" if len(texts) > _MOST_LISTED else ""
    return ", ".join(texts[:_MOST_LISTED]) + more


def size_text(size: float) -> str:
    from rich.filesize import decimal

    return decimal(int(size))
