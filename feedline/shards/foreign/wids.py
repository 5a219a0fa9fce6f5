"""The tars that a wids index lists."""

import itertools
import posixpath
from collections.abc import Iterator
from typing import Any

from feedline.core import limits
from feedline.core.errors import ShardError
from feedline.shards.foreign.files import Listed
from feedline.shards.format.index import read_document
from feedline.storage import urls
from feedline.storage.folder import Folder
from feedline.storage.remote.stores import Stores

_DEEPEST_INDEX = 8


def listed_by(document: Any, name: str, folder: Folder, stores: Stores) -> list[Listed]:
    try:
        listed = list(itertools.islice(_entries(document, folder, stores, 0), limits.SHARDS))
    except (KeyError, TypeError, AttributeError) as error:
        raise ShardError(f"{folder.show(name)} is not a sound wids index ({error!r}).") from None
    if not 0 < len(listed) < limits.SHARDS:
        raise ShardError(f"{folder.show(name)} must list between 1 and {limits.SHARDS:,} shards.")
    return listed


def _entries(document: Any, folder: Folder, stores: Stores, depth: int) -> Iterator[Listed]:
    if depth > _DEEPEST_INDEX:
        raise ShardError(f"the wids indexes in {folder} include each other without end.")
    base = _resolved(document["base"], folder) if document.get("base") else folder.url
    for entry in document.get("shardlist", ()):
        url = _resolved(entry["url"], stores.folder(base))
        yield Listed.at(url, _stores_for(url, folder, stores), entry.get("nsamples"))
    for part in document.get("datasets", ()):
        if "source_url" not in part:
            own = _stores_for(base, folder, stores)
            yield from _entries(part, own.folder(base), own, depth + 1)
            continue
        url = _resolved(part["source_url"], folder)
        own = _stores_for(url, folder, stores)
        there, name = own.around(url)
        yield from _entries(read_document(there, name), there, own, depth + 1)


def _resolved(entry: str, folder: Folder) -> str:
    if urls.is_remote(entry) or entry.startswith(("/", "pipe:")):
        url = urls.checked(entry)
        if folder.is_remote and not urls.is_remote(url):
            raise ShardError(f"the index in {folder} names a local file, which it may not.")
        return url
    path, query = urls.split_query(folder.url)
    scheme, mark, rest = path.rpartition("://")
    url = scheme + mark + posixpath.normpath(f"{rest}/{entry}")
    return url if "?" in entry else url + query


def _stores_for(url: str, folder: Folder, stores: Stores) -> Stores:
    """A remote index must not lead the user's credentials to another host."""
    same_host = url.split("/")[:3] == folder.url.split("/")[:3]
    return stores if same_host or not folder.is_remote else Stores(timeout=stores.timeout)
