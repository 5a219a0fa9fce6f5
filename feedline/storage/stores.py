"""Connecting to stores."""

import os
from collections.abc import Mapping
from typing import Any

from feedline.core.errors import UsageError
from feedline.storage import urls
from feedline.storage.folder import Folder, LocalFolder
from feedline.storage.remote import RemoteFolder

_SILENT_SECONDS = 60
_EXTRAS = {"s3": "the s3 extra of Feedline", "gs": "gcsfs", "gcs": "gcsfs"}


class Stores:
    """The way to one or more stores: ``storage_options``, and a connection for each process."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})
        self._systems: dict[tuple[int, str], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Stores, (self.options,)

    def folder(self, url: str) -> Folder:
        return self.remote_folder(url) if urls.is_remote(url) else LocalFolder(url)

    def remote_folder(self, url: str) -> RemoteFolder:
        return RemoteFolder(url, self.system, self.options)

    def system(self, url: str) -> Any:
        scheme = url.partition("://")[0].lower()
        if (key := (os.getpid(), scheme)) not in self._systems:
            self._systems[key] = self._connect(scheme, url)
        return self._systems[key]

    def _connect(self, scheme: str, url: str) -> Any:
        import fsspec

        options = dict(self.options)
        if urls.is_http(url):
            import aiohttp

            # The default limits the whole of a download, however large, to five minutes.
            timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
            defaults = {"timeout": timeout, "trust_env": True}
            options["client_kwargs"] = defaults | options.get("client_kwargs", {})
        else:
            options["use_listings_cache"] = False
        try:
            return fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)[0]
        except ImportError:
            package = _EXTRAS.get(scheme, "fsspec's package for it")
            raise UsageError(f"to use {scheme}:// URLs, install {package}") from None
        except (ValueError, TypeError) as error:
            reason = urls.redacted(str(error), url, self.options)
            raise UsageError(f"{urls.redacted(url)} cannot be used: {reason}") from None
