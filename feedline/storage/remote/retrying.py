"""What a store's exception means, and the one layer of retries, with one deadline."""

import email.utils
import errno
import ftplib
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from feedline.core.errors import (
    FeedlineError,
    RefusedError,
    ShardError,
    UnreachableError,
    explain,
    warn,
)
from feedline.core.runtime.parallel import pause
from feedline.storage import urls

Result = TypeVar("Result")

_WORTH_A_RETRY = (408, 425, 429)
# What S3 and its kin report as a bad request, although the next attempt may pass.
_PASSING_CODES = (
    *("RequestTimeout", "Throttl", "SlowDown", "LimitExceeded", "TooManyRequests"),
    *("BadDigest", "SHA256Mismatch", "ChecksumMismatch", "IncompleteBody", "OperationAborted"),
)
_PAST_THE_END = 416
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15
_WRONG_DOWNLOADS = 3
_QUIET_SECONDS = 10
# For this long after giving up, a file gets one attempt. Several readers meet the same outage one
# after another, and must not each wait out the deadline.
_GIVEN_UP_SECONDS = 5


class WrongContentError(Exception):
    """A download is not what was expected. The fault may lie on the way."""


@dataclass(frozen=True)
class _Failure:
    """What a store's exception means: absent, refused, or worth another try."""

    #: The exception that says the most.
    cause: BaseException
    status: int | None
    #: How many seconds the store has asked us to wait.
    retry_after: float

    @classmethod
    def of(cls, error: BaseException) -> "_Failure":
        chain = list(_chain(error))
        # aiohttp gives a broken answer the status 400.
        if any(type(each).__module__ == "aiohttp.http_exceptions" for each in chain):
            chain = []
        status, headers = next(filter(None, map(_answer_in, chain)), (None, {}))
        # fsspec calls any failure to look at a web address a missing file.
        is_disguised = isinstance(error, FileNotFoundError) and status != 404
        is_unlisted = isinstance(error.__cause__, LookupError | StopIteration)
        cause = error.__cause__ if is_disguised and error.__cause__ and not is_unlisted else error
        if status == _PAST_THE_END:
            return cls(WrongContentError("it is cut short"), None, 0)
        wait = next((text for name, text in headers.items() if name.lower() == "retry-after"), "")
        return cls(cause, status, _seconds_until(str(wait)))

    @property
    def is_absent(self) -> bool:
        if self.status:
            return self.status in (404, 410)
        # FTP answers 550 for a file that it lacks.
        is_ftp = isinstance(self.cause, ftplib.error_perm) and str(self.cause).startswith("550")
        return is_ftp or isinstance(self.cause, FileNotFoundError)

    @property
    def is_refusal(self) -> bool:
        if self.status:
            said = " ".join(map(_code_in, _chain(self.cause)))
            may_pass = self.status in _WORTH_A_RETRY or any(c in said for c in _PASSING_CODES)
            return 400 <= self.status < 500 and not may_pass
        cause = self.cause
        # gcsfs gives a plain OSError for 403.
        is_forbidden = type(cause) is OSError and str(cause).startswith("Forbidden")
        is_denied = isinstance(cause, PermissionError | ftplib.error_perm)
        words = "Credential", "ProfileNotFound", "SSOToken", "TokenRetrieval", "ConfigParse"
        return is_forbidden or is_denied or any(word in type(cause).__name__ for word in words)

    @property
    def is_hopeless(self) -> bool:
        """The request cannot be made as it is, as with a wrong option or certificate."""
        is_malformed = isinstance(self.cause, TypeError | NotImplementedError)
        is_read_only = getattr(self.cause, "errno", None) == errno.EROFS or self.status == 501
        words = ("Certificate", "InvalidURL", "ParamValidation")
        return (
            is_malformed or is_read_only or any(word in type(self.cause).__name__ for word in words)
        )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _code_in(error: Any) -> str:
    response = getattr(error, "response", None)
    return str(response.get("Error", {}).get("Code")) if isinstance(response, Mapping) else ""


def _answer_in(error: Any) -> tuple[int, Mapping[str, Any]] | None:
    """The HTTP status and headers, as botocore, requests, httpx, aiohttp and gcsfs hold them."""
    response = getattr(error, "response", None)
    if isinstance(response, Mapping):
        facts = response.get("ResponseMetadata", {})
        status, headers = facts.get("HTTPStatusCode"), facts.get("HTTPHeaders")
    elif response is not None:
        status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
    else:
        status = getattr(error, "status", None) or getattr(error, "code", None)
        headers = getattr(error, "headers", None)
    return (status, headers or {}) if isinstance(status, int) and status >= 400 else None


def _seconds_until(text: str) -> float:
    if text.strip().isdecimal():
        return float(text)
    date = email.utils.parsedate_tz(text)
    return max(0, email.utils.mktime_tz(date) - time.time()) if date else 0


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
                failure = _Failure.of(error)
                # It would tie the callers' frames into a cycle, with any shards that they map.
                error.__traceback__ = None
            attempts += 1
            wrong += isinstance(failure.cause, WrongContentError)
            reason = urls.redacted(explain(failure.cause), url, self._options).rstrip(": ")
            _raise_if_absent_or_refused(failure, shown, reason)
            if wrong == _WRONG_DOWNLOADS:
                raise ShardError(f"{shown} is damaged: {failure.cause}. Restore it from a copy.")
            if failure.is_hopeless:
                raise RefusedError(
                    f"the request for {shown} cannot be made ({reason}). Check the URL and "
                    "storage_options, and for a write, that the store takes files."
                )
            left = deadline.seconds_left
            is_given_up = self._given_up.get(url, 0) > began
            if is_given_up or failure.retry_after >= left:
                break
            wait = max(min(_backoff(attempts), left), failure.retry_after)
            waited = time.monotonic() - began
            is_slow_from_now = waited <= _QUIET_SECONDS < waited + wait
            if is_slow_from_now or (attempts == 1 and waited > _QUIET_SECONDS):
                warn(f"{shown} cannot be reached ({reason}). Still trying.")
            pause(wait)
        self._given_up[url] = time.monotonic() + _GIVEN_UP_SECONDS
        asked = ""
        if failure.retry_after:
            asked = f", and it asks for a wait of {failure.retry_after:.0f} s"
        raise UnreachableError(
            f"{shown} cannot be reached ({reason}){asked}. Check the URL and the connection, or "
            f"wait longer than {self._timeout:g} s with timeout= or FEEDLINE_TIMEOUT."
        )


def _raise_if_absent_or_refused(failure: _Failure, shown: str, reason: str) -> None:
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
