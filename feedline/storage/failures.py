"""What a store's exception means: absent, refused, or worth another try."""

import email.utils
import ftplib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_WORTH_A_RETRY = (408, 425, 429)


class WrongContentError(Exception):
    """A download is not what was expected. The fault may lie on the way."""


@dataclass(frozen=True)
class Failure:
    #: The exception that says the most.
    cause: BaseException
    status: int | None
    #: How many seconds the store has asked us to wait.
    retry_after: float

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        chain = list(_chain(error))
        # aiohttp gives a broken answer the status 400.
        if any(type(each).__module__ == "aiohttp.http_exceptions" for each in chain):
            chain = []
        status, headers = next(filter(None, map(_answer_in, chain)), (None, {}))
        # fsspec calls any failure to look at a web address a missing file.
        is_disguised = isinstance(error, FileNotFoundError) and status != 404
        is_unlisted = isinstance(error.__cause__, LookupError | StopIteration)
        cause = error.__cause__ if is_disguised and error.__cause__ and not is_unlisted else error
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
            # S3 reports an idle connection as a bad request.
            is_idle = "RequestTimeout" in repr(self.cause.__cause__)
            return 400 <= self.status < 500 and self.status not in _WORTH_A_RETRY and not is_idle
        cause = self.cause
        # gcsfs gives a plain OSError for 403.
        is_forbidden = type(cause) is OSError and str(cause).startswith("Forbidden")
        is_denied = isinstance(cause, PermissionError | ftplib.error_perm)
        return is_forbidden or is_denied or "Credentials" in type(cause).__name__

    @property
    def is_hopeless(self) -> bool:
        """The request cannot be made as it is, as with a wrong option or certificate."""
        is_malformed = isinstance(self.cause, TypeError | NotImplementedError)
        words = ("Certificate", "InvalidURL", "ParamValidation")
        return is_malformed or any(word in type(self.cause).__name__ for word in words)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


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
