"""From a URL to its folder, with the options, connections and retries that folders share."""

import os
from collections.abc import Mapping
from typing import Any

from feedline.core.errors import UsageError
from feedline.storage import urls
from feedline.storage.folder import Folder, LocalFolder
from feedline.storage.remote.connections import Connections
from feedline.storage.remote.folder import RemoteFolder

_DEFAULT_TIMEOUT = 60


class Stores:
    def __init__(self, options: Mapping[str, Any] | None = None, timeout: Any = None) -> None:
        self.options, self.timeout = dict(options or {}), _checked_timeout(timeout)
        self._connections = Connections(self.options, self.timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stores, (self.options, self.timeout)

    def folder(self, url: str) -> Folder:
        return self.remote_folder(url) if urls.is_remote(url) else LocalFolder(url)

    def remote_folder(self, url: str) -> RemoteFolder:
        return RemoteFolder(url, self._connections)

    def around(self, url: str) -> tuple[Folder, str]:
        """The folder and name of a file, which is asked for just as ``url`` spells it."""
        parent, name = urls.parent_and_name(url)
        if not urls.is_http(url):
            return self.folder(parent), name
        return RemoteFolder(parent, self._connections, (name, urls.spelled_name(url))), name


def _checked_timeout(timeout: Any) -> float:
    given = (os.environ.get("FEEDLINE_TIMEOUT") or _DEFAULT_TIMEOUT) if timeout is None else timeout
    try:
        if float(given) > 0:
            return min(float(given), 1e9)
    except (TypeError, ValueError):
        pass
    name = "FEEDLINE_TIMEOUT" if timeout is None else "timeout"
    raise UsageError(f"{name} must be a number of seconds above 0, not {given!r}")
