"""The one layer of retries, with one deadline."""

import secrets
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from feedline.core.errors import FeedlineError, RefusedError, ShardError, UnreachableError, explain
from feedline.core.stopping import pause
from feedline.storage import urls
from feedline.storage.failures import Failure, WrongContentError

Result = TypeVar("Result")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15
_WRONG_DOWNLOADS = 3
_QUIET_SECONDS = 10
# For this long after giving up, a file gets one attempt. Several readers meet the same outage one
# after another, and must not each wait out the deadline.
_GIVEN_UP_SECONDS = 5


class Deadline:
    """The time that one request has left. Getting further than ever before renews it."""

    def __init__(self, timeout: float, since: float) -> None:
        self._timeout, self.since, self._furthest = timeout, since, 0

    @property
    def seconds_left(self) -> float:
        return self.since + self._timeout - time.monotonic()

    def reached(self, byte: int) -> None:
        if byte > self._furthest:
            self._furthest, self.since = byte, time.monotonic()


class Retrier:
    def __init__(self, timeout: float, options: Mapping[str, Any]) -> None:
        """The values of ``options`` are kept out of errors."""
        self._timeout, self._options = timeout, options
        self._given_up: dict[str, float] = {}

    def run(self, url: str, shown: str, attempt: Callable[[Deadline], Result]) -> Result:
        """Errors are raised outside the handler, so that no chained one shows a credential."""
        deadline = Deadline(self._timeout, began := time.monotonic())
        attempts = wrong = 0
        while True:
            try:
                result = attempt(deadline)
                self._given_up.pop(url, None)
                return result
            except FeedlineError:
                raise
            except Exception as error:
                failure = Failure.of(error)
            attempts += 1
            wrong += isinstance(failure.cause, WrongContentError)
            reason = urls.redacted(explain(failure.cause), url, self._options).rstrip(": ")
            _raise_if_absent_or_refused(failure, shown, reason)
            if wrong == _WRONG_DOWNLOADS:
                raise ShardError(f"{shown} is damaged: {failure.cause}. Restore it from a copy.")
            left = deadline.seconds_left
            is_given_up = self._given_up.get(url, 0) > began
            if failure.is_hopeless or is_given_up or failure.retry_after >= left:
                break
            wait = max(min(_backoff(attempts), left), failure.retry_after)
            waited = time.monotonic() - began
            is_slow_from_now = waited <= _QUIET_SECONDS < waited + wait
            if is_slow_from_now or (attempts == 1 and waited > _QUIET_SECONDS):
                warnings.warn(f"{shown} cannot be reached ({reason}). Still trying.", stacklevel=2)
            pause(wait)
        self._given_up[url] = time.monotonic() + _GIVEN_UP_SECONDS
        asked = ""
        if failure.retry_after:
            asked = f", and it asks for a wait of {failure.retry_after:.0f} s"
        raise UnreachableError(
            f"{shown} cannot be reached ({reason}){asked}. Check the URL and the connection, or "
            f"wait longer than {self._timeout:g} s with timeout= or FEEDLINE_TIMEOUT."
        )


def _raise_if_absent_or_refused(failure: Failure, shown: str, reason: str) -> None:
    if failure.is_absent:
        raise FileNotFoundError(2, "No such file", shown)
    if failure.is_refusal:
        raise RefusedError(
            f"access to {shown} is refused ({reason}). Check the URL and the credentials."
        )


def _backoff(attempts: int) -> float:
    """Seconds that double with each attempt, with jitter so that ranks do not retry together."""
    usual = min(_FIRST_PAUSE * 2.0 ** min(attempts - 1, 32), _LONGEST_PAUSE)
    return usual * (0.5 + secrets.randbelow(100) / 100)
