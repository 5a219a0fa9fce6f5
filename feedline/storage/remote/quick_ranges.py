"""Byte ranges through obstore, which leaves the GIL free.

It takes only plain requests to S3 and web servers, and tries each once. All else, and whatever
fails here, goes through fsspec, which has the retries and gives the errors.
"""

import functools
import os
import re
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from feedline.core.errors import warn
from feedline.core.runtime.locks import Lock
from feedline.core.runtime.traffic import count_traffic
from feedline.storage import urls
from feedline.storage.remote.connections import Connection, Connections

#: Of one file. obstore has no more than ten in flight for a call.
RANGES_AT_ONCE = 8
# obstore spells a request anew, which would break a signature or an escape.
_PLAIN_URL = re.compile(r"((?:https?|s3a?)://[\w.:-]+)/([\w.=/-]+)", re.ASCII)
_AWS_REGION = re.compile(r"[./]s3[.-](\w+-[\w-]+-\d+)\.amazonaws\.")
# botocore renews credentials at least ten minutes before they expire.
_RENEWAL_SECONDS = 300
#: In a row, of requests that fsspec then made without trouble.
_MOST_FAILURES = 500

_is_inherited = False


def _after_fork() -> None:
    """obstore's threads are not copied, so a child would wait for them for good."""
    global _is_inherited
    _is_inherited = "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)


class QuickRanges:
    def __init__(self, connections: Connections) -> None:
        self.connections, self._lock = connections, Lock()
        #: By host or bucket: its settings, its client, and until when those are trusted.
        self._stores: dict[str, tuple[dict[str, Any], Any, float]] = {}
        self._failures = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return QuickRanges, (self.connections,)

    def serves(self, url: str) -> bool:
        is_plain = url.startswith("s3") or self.connections.options.keys() <= {"headers"}
        is_usable = not _is_inherited and self._failures < _MOST_FAILURES
        return is_usable and is_plain and bool(_PLAIN_URL.fullmatch(url))

    def get(self, url: str, starts: list[int], sizes: list[int]) -> list[Any] | None:
        """A buffer for each range, or None if any is lacking."""
        if not (self.serves(url) and (parts := _PLAIN_URL.fullmatch(url))):
            return None
        import obstore

        try:
            store = self._store(parts[1], url)
            count_traffic(requests=len(starts))
            found = obstore.get_ranges(store, parts[2], starts=starts, lengths=sizes, coalesce=0)
        except (obstore.exceptions.BaseError, OSError, ValueError):
            return None
        count_traffic(fetched_bytes=sum(found_sizes := [*map(len, found)]))
        self._failures = 0
        return found if found_sizes == sizes else None

    def note_failure(self, shown: str) -> None:
        with self._lock:
            self._failures += 1
            if self._failures == _MOST_FAILURES:
                warn(
                    f"obstore cannot fetch ranges of {shown}, so fsspec does, which is several "
                    "times slower. If this is S3, give the bucket's region in AWS_DEFAULT_REGION."
                )

    def _store(self, root: str, url: str) -> Any:
        with self._lock:
            settings, store, until = self._stores.get(root, ({}, None, 0))
            if time.monotonic() > until:
                request = functools.partial(self.connections.request, url, urls.shown(url))
                now = {} if urls.is_http(url) else request(_s3_settings)
                store = store if store and now == settings else self._connect(root, now)
                self._stores[root] = now, store, time.monotonic() + _RENEWAL_SECONDS
            return store

    def _connect(self, root: str, settings: dict[str, Any]) -> Any:
        from obstore.store import HTTPStore, S3Store

        silent = timedelta(seconds=self.connections.silent_seconds)
        client: Any = {"allow_http": True, "connect_timeout": silent, "read_timeout": silent}
        client["timeout"] = timedelta(seconds=self.connections.timeout)
        once: Any = {"max_retries": 0}
        if settings:
            bucket = root.partition("://")[2]
            return S3Store(bucket, client_options=client, retry_config=once, **settings)
        client["default_headers"] = dict(self.connections.options.get("headers", {}))
        return HTTPStore(root, client_options=client, retry_config=once)


def _s3_settings(connection: Connection) -> dict[str, Any]:
    """Those that s3fs has arrived at. A URL that it signs shows where it sends requests."""
    system = connection.system
    bucket, _, key = connection.url.partition("://")[2].partition("/")
    root = connection.run(lambda: system.sign(connection.url)).partition("?")[0]
    root = root.replace("%3D", "=").removesuffix(f"/{key}")
    is_in_path = root.split("/")[3:][-1:] == [bucket]
    region = _AWS_REGION.search(root)
    settings = {
        "endpoint": root.removesuffix(f"/{bucket}") if is_in_path else root,
        "virtual_hosted_style_request": not is_in_path,
        "region": region[1] if region else system.s3.meta.region_name or "us-east-1",
        "request_payer": bool(system.req_kw),
    }
    if system.anon:
        return settings | {"skip_signature": True}
    found = _given_credentials(system) or connection.awaited(_found_credentials(system))
    names = "access_key_id", "secret_access_key", "session_token"
    return settings | {name: value for name, value in zip(names, found, strict=False) if value}


def _given_credentials(system: Any) -> tuple[str | None, ...]:
    client: Mapping[str, Any] = system.client_kwargs
    key = system.key or client.get("aws_access_key_id")
    secret = system.secret or client.get("aws_secret_access_key")
    return (key, secret, system.token or client.get("aws_session_token")) if key else ()


async def _found_credentials(system: Any) -> tuple[str | None, ...]:
    return await (await system.session.get_credentials()).get_frozen_credentials()
