"""fsspec file systems with their own retries off, and calls to them that can be given up."""

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from feedline.core.errors import UsageError
from feedline.core.runtime.parallel import check_stopped, crowd_poll_seconds
from feedline.core.runtime.traffic import count_traffic
from feedline.storage import urls
from feedline.storage.remote.in_flight import MOST_IN_FLIGHT
from feedline.storage.remote.retrying import Deadline, Retrier

Result = TypeVar("Result")

_EXTRAS = {"s3": "the s3 extra of Feedline", "gs": "gcsfs", "gcs": "gcsfs"}
# These notice a silent server by themselves, after this share of the deadline.
_TIME_OUT_THEMSELVES, _SILENT_SHARE = ("http", "https", "s3", "s3a"), 1 / 4
# The others show no progress within a call, so a large one gets more time.
_SLOWEST_BYTES_A_SECOND = 2**20


class Connection:
    """One attempt's use of a file system, for one URL."""

    def __init__(self, url: str, deadline: Deadline) -> None:
        self.url, self.deadline = url, deadline
        self.scheme = url.partition("://")[0].lower()
        #: Set by ``Connections``, since even connecting may have to be given up.
        self.system: Any = None

    def call(self, method: str, *more: Any, nbytes: int = 0, **options: Any) -> Any:
        """The method is given the URL first. ``nbytes`` is how much it may transfer."""
        system, arguments = self.system, (self.url, *more)
        count_traffic(requests=1)
        if system.async_impl:  # As a coroutine it really ends when it is given up.
            result = self.awaited(getattr(system, f"_{method}")(*arguments, **options), nbytes)
        else:
            result = self.run(lambda: getattr(system, method)(*arguments, **options), nbytes)
        count_traffic(fetched_bytes=len(result) if isinstance(result, bytes) else 0)
        return result

    def awaited(self, request: Coroutine[Any, Any, Result], nbytes: int = 0) -> Result:
        return self._wait(asyncio.run_coroutine_threadsafe(request, self.system.loop), nbytes)

    def run(self, work: Callable[[], Result], nbytes: int = 0) -> Result:
        """On a thread that is left behind if it is given up, and that does not delay the exit."""
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def finish() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=finish, name="feedline-request", daemon=True).start()
        return self._wait(future, nbytes)

    def _wait(self, future: "concurrent.futures.Future[Result]", nbytes: int) -> Result:
        try:
            while not concurrent.futures.wait([future], crowd_poll_seconds()).done:
                check_stopped()
                is_late = self.deadline.seconds_left < -1 - nbytes / _SLOWEST_BYTES_A_SECOND
                if is_late and self.scheme not in _TIME_OUT_THEMSELVES:
                    raise TimeoutError("no answer")
            return future.result()
        finally:
            future.cancel()


def _close_on_the_loop(close: Callable[..., None], loop: Any, *session: Any) -> None:
    """fsspec's finaliser waits for the loop, which may need a lock of the collecting thread.

    Every request would then stand still for a second for each file system that is collected.
    """
    is_exiting = not threading.main_thread().is_alive()
    if is_exiting or loop is None or not loop.is_running():
        close(loop, *session)
    else:
        loop.call_soon_threadsafe(close, loop, *session)


class Connections:
    """Idle file systems, kept by process and host, since some take their host from the URL."""

    def __init__(self, options: Mapping[str, Any], timeout: float, only_reads: bool) -> None:
        self.options, self.timeout, self.silent_seconds = options, timeout, timeout * _SILENT_SHARE
        self._only_reads = only_reads
        #: What has been found out about a host, or about the files of one type on it.
        self.findings: dict[tuple[str, ...], bool] = {}
        self._retrier = Retrier(timeout, options)
        self._idle: dict[tuple[int, str, str], list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Connections, (self.options, self.timeout, self._only_reads)

    def request(self, url: str, shown: str, work: Callable[[Connection], Result]) -> Result:
        """``work`` is called again, with another connection, after a failure that may pass."""
        return self._retrier.run(url, shown, functools.partial(self._attempt, url, work))

    def _attempt(
        self, url: str, work: Callable[[Connection], Result], deadline: Deadline
    ) -> Result:
        connection = Connection(url, deadline)
        scheme, host = connection.scheme, url.partition("://")[2].partition("/")[0]
        idle = self._idle.setdefault((os.getpid(), scheme, host), [])
        try:
            system = idle.pop()
        except IndexError:
            system = connection.run(lambda: self._connect(scheme, url))
        connection.system = system
        # Other file systems, such as FTP's, serve one thread, and are of no use after a failure.
        if system.async_impl and not idle:
            idle.append(system)
        result = work(connection)
        if not system.async_impl:
            idle.append(system)
        return result

    def _connect(self, scheme: str, url: str) -> Any:
        import fsspec

        try:
            options = self._options_for(scheme)
            system = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)[0]
        except ImportError:
            package = _EXTRAS.get(scheme, "fsspec's package for it")
            raise UsageError(f"to use {scheme}:// URLs, install {package}") from None
        except (ValueError, TypeError) as error:
            reason = urls.redacted(str(error), url, self.options)
            raise UsageError(f"{urls.shown(url)} cannot be used: {reason}") from None
        if scheme.startswith("s3"):
            system.retries = 1
        if system.async_impl and hasattr(system, "close_session"):
            system.close_session = functools.partial(_close_on_the_loop, system.close_session)
        return system

    def _options_for(self, scheme: str) -> dict[str, Any]:
        options, seconds = dict(self.options), self.silent_seconds
        if scheme.startswith("http"):
            import aiohttp

            # The default limits the whole of a download, however large, to five minutes.
            timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
            # A signature covers the very bytes of its URL.
            client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
            return options | {
                "encoded": True,
                "client_kwargs": client | options.get("client_kwargs", {}),
            }
        if scheme.startswith("s3"):
            config = {"connect_timeout": seconds, "read_timeout": seconds}
            config["max_pool_connections"] = MOST_IN_FLIGHT
            config |= {"retries": {"total_max_attempts": 1}}  # type: ignore[dict-item]
            options["config_kwargs"] = config | (options.get("config_kwargs") or {})
        # Without it, the Hub lists a folder for every read of a file, and soon refuses.
        return options | {"use_listings_cache": scheme == "hf" and self._only_reads}
