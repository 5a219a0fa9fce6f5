"""Calling code that is not ours: one thread at a time, and with failures pinned to a row."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from feedline.contract.request import Request
from feedline.core.batch import Indices
from feedline.core.errors import (
    ChainError,
    DamagedSampleError,
    RowError,
    SampleError,
    ShardError,
    UnavailableSampleError,
    UnreachableError,
    explain,
    store_error_behind,
)
from feedline.core.runtime.locks import Lock

Result = TypeVar("Result")


class _Turn:
    """Holds its owner, so that the owner's id stays taken for as long as the lock exists."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.lock = Lock()


_turns: weakref.WeakValueDictionary[int, _Turn] = weakref.WeakValueDictionary()
_turns_lock = Lock()


def run_user_code(
    owner: object, thread_safe: bool, request: Request, call: Callable[[], Result]
) -> Result:
    """Unless it is thread-safe, two loaders that share ``owner`` take turns with it too."""
    if thread_safe:
        return call()

    def in_turn() -> Result:
        with _turns_lock:
            turn = _turns.setdefault(id(owner), _Turn(owner))
        with turn.lock:
            return call()

    result: Result = request.run_serial(in_turn)
    return result


def located(
    error: Exception,
    stage: str,
    positions: Indices,
    name_sample: Callable[[int], str],
    retry: Callable[[Indices], Any],
    always_retry: bool = False,
) -> SampleError:
    """The error to raise for a failed batch. If it names no row, rows are retried to find one.

    With ``always_retry`` even a single row is, since ``retry`` may give a better error.
    """
    cause: BaseException = error
    row = None
    for each in (error, error.__cause__):
        if isinstance(each, ChainError):
            raise ChainError(f"{stage}: {each}") from None
    if isinstance(error, RowError):
        cause, row = error.__cause__ or error, error.row
    elif (len(positions) == 1 and not always_retry) or store_error_behind(error):
        row = 0 if len(positions) == 1 else None
    else:
        row, cause = _first_failing(positions, retry) or (None if len(positions) > 1 else 0, error)
    # A name may have to be read, and would wait for a silent store a second time.
    is_nameless = isinstance(store_error_behind(cause), UnreachableError)
    sample = None if row is None or is_nameless else name_sample(int(positions[row]))
    failure = _kind_for(cause)(stage, explain(cause), row, sample)
    failure.__cause__ = cause
    return failure


def _kind_for(cause: BaseException) -> type[SampleError]:
    if store_error_behind(cause):
        return UnavailableSampleError
    return DamagedSampleError if isinstance(cause, ShardError) else SampleError


def _first_failing(
    positions: Indices, retry: Callable[[Indices], Any]
) -> tuple[int, BaseException] | None:
    for row in range(len(positions)):
        try:
            retry(positions[row : row + 1])
        except RowError as error:
            return row, error.__cause__ or error
        except Exception as error:
            return row, error
    return None
