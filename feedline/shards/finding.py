"""From what a user names (a folder, a tar, a glob, a brace pattern, a wids index) to its shards."""

import glob
import itertools
import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from feedline.core.errors import ShardError, UsageError
from feedline.core.parallel import for_each
from feedline.core.paths import is_litter
from feedline.shards import limits
from feedline.shards.disk_cache import DiskCache
from feedline.shards.foreign.files import ForeignFiles, Listed, each_tar
from feedline.shards.foreign.tars import PUBLISHED
from feedline.shards.index import INDEX_NAME, SHARD_FILE, Index, parse_index
from feedline.shards.shard_files import OwnFiles, ShardFiles
from feedline.shards.sidecar import MAGIC
from feedline.shards.storage import urls
from feedline.shards.storage.folder import Folder
from feedline.shards.storage.remote import Access, RemoteFolder

Where: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz")
_DEEPEST_INDEX = 8
_BRACES = re.compile(r"\{[^{}]*(\.\.|,)[^{}]*\}")


@dataclass(frozen=True)
class OwnSet:
    folder: Folder
    index: Index


def open_files(where: Where, access: Access, cache: DiskCache) -> ShardFiles:
    found = find(where, access)
    return (
        OwnFiles(found.folder, found.index, cache)
        if isinstance(found, OwnSet)
        else ForeignFiles(found, cache)
    )


def faults_of(where: Where, access: Access, cache: DiskCache) -> list[str]:
    found = find(where, access)
    if not isinstance(found, OwnSet):
        return each_tar("Verifying", found, lambda tar: tar.check(cache))
    files = OwnFiles(found.folder, found.index, cache)
    faults = for_each("Verifying", files.faults, range(len(found.index.shards)))
    return [fault for each in faults for fault in each]


def find(where: Where, access: Access) -> OwnSet | list[Listed]:
    """Nothing is indexed or downloaded yet."""
    if isinstance(where, str | os.PathLike):
        return _find_one(urls.checked(where), access)
    parts = [find(each, access) for each in where]
    if len(parts) == 1:
        return parts[0]
    if not parts or any(isinstance(part, OwnSet) for part in parts):
        raise UsageError("a list names one or more tars. Join Feedline's sets with fl.concat().")
    return [tar for part in parts if isinstance(part, list) for tar in part]


def _find_one(url: str, access: Access) -> OwnSet | list[Listed]:
    exists = not urls.is_remote(url) and os.path.exists(url)
    path = urls.split_query(url)[0]
    if not exists and _BRACES.search(url):
        return [_listed(each, access) for each in _expanded(url)]
    if not exists and glob.has_magic(path.partition("://")[2] or path) and not urls.is_http(url):
        return _matching(url, access)
    is_file = os.path.isfile(url) if exists else path.lower().endswith((*_TAR_SUFFIXES, ".json"))
    if not is_file:
        return _in_folder(access.folder(url), access)
    parent, name = urls.parent_and_name(url)
    if not name.lower().endswith(".json"):
        return [_listed(url, access)]
    try:
        return _from_index(access.folder(parent), name, access)
    except FileNotFoundError:
        raise ShardError(f"{urls.redacted(url)} does not exist.") from None


def _listed(url: str, access: Access, nsamples: int | None = None) -> Listed:
    parent, name = urls.parent_and_name(url)
    return Listed(access.folder(parent), name, nsamples)


def _expanded(url: str) -> list[str]:
    from braceexpand import UnbalancedBracesError, braceexpand

    spans = re.findall(r"\{-?(\d+)\.\.-?(\d+)", url)
    try:
        if all(abs(int(a) - int(b)) < limits.SHARDS for a, b in spans):
            found = list(itertools.islice(braceexpand(url), limits.SHARDS + 1))
            if len(found) <= limits.SHARDS:
                return found
    except UnbalancedBracesError:
        raise UsageError(f"the braces in {urls.redacted(url)} do not match") from None
    raise UsageError(f"{urls.redacted(url)} names more than {limits.SHARDS:,} shards, the limit")


def _matching(pattern: str, access: Access) -> list[Listed]:
    if urls.is_remote(pattern):
        found = RemoteFolder(pattern, access).glob("")
    else:
        found = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    listed = [
        _listed(url, access) for url in found if not url.endswith((PUBLISHED, ".idx", ".json"))
    ]
    if not (listed := [each for each in listed if not is_litter(each.name)]):
        raise ShardError(f"no tar matches {urls.redacted(pattern)}.")
    return listed


def _in_folder(folder: Folder, access: Access) -> OwnSet | list[Listed]:
    try:
        return _from_index(folder, INDEX_NAME, access)
    except (FileNotFoundError, NotADirectoryError, _NoShardListError):
        pass
    try:
        names = [name for name in folder.names() if not is_litter(name)]
    except (FileNotFoundError, NotADirectoryError):
        hint = (
            f"it has no {INDEX_NAME}; name tars as in {{000..099}}.tar"
            if urls.is_http(folder.url)
            else "it does not exist"
        )
        raise ShardError(f"there is no shard set at {folder}: {hint}.") from None
    sidecars = [name for name in names if SHARD_FILE.fullmatch(name) and name.endswith(".idx")]
    if any(folder.read(name, 0, len(MAGIC)) == MAGIC for name in sidecars[:8]):
        raise ShardError(
            f"the shard set at {folder} is unfinished. Run the same write again to finish it."
        )
    # A published index also stands for a tar that has gone missing.
    published = {name.removesuffix(PUBLISHED) for name in names if name.endswith(PUBLISHED)}
    if tars := sorted({name for name in names if name.lower().endswith(_TAR_SUFFIXES)} | published):
        return [Listed(folder, name) for name in tars]
    inside = (
        []
        if folder.is_remote
        else [n for n in names if os.path.exists(f"{folder.url}/{n}/{INDEX_NAME}")]
    )
    hint = f" There are sets inside it: {', '.join(inside)}." if inside else ""
    raise ShardError(
        f"there is no shard set at {folder}: it has no {INDEX_NAME} and no tars.{hint}"
    )


class _NoShardListError(ShardError):
    pass


def read_document(folder: Folder, name: str) -> Any:
    data = folder.read(name, 0, None if folder.is_remote else limits.INDEX_BYTES)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ShardError(
            f"{folder.show(name)} is damaged ({error}). Restore it from a copy."
        ) from None


def _from_index(folder: Folder, name: str, access: Access) -> OwnSet | list[Listed]:
    document = read_document(folder, name)
    if isinstance(document, dict) and "feedline" in document:
        return OwnSet(folder, parse_index(document, folder.show(name)))
    if not (isinstance(document, dict) and document.keys() & {"shardlist", "datasets"}):
        raise _NoShardListError(f"{folder.show(name)} is neither Feedline's index nor one of wids.")
    try:
        listed = list(itertools.islice(_wids_entries(document, folder, access, 0), limits.SHARDS))
    except (KeyError, TypeError, AttributeError) as error:
        raise ShardError(f"{folder.show(name)} is not a sound wids index ({error!r}).") from None
    if not 0 < len(listed) < limits.SHARDS:
        raise ShardError(f"{folder.show(name)} must list between 1 and {limits.SHARDS:,} shards.")
    return listed


def _wids_entries(document: Any, folder: Folder, access: Access, depth: int) -> Iterator[Listed]:
    if depth > _DEEPEST_INDEX:
        raise ShardError(f"the wids indexes in {folder} include each other without end.")
    base = _resolved(document["base"], folder) if document.get("base") else folder.url
    for entry in document.get("shardlist", ()):
        url = _resolved(entry["url"], access.folder(base))
        yield _listed(url, _access_for(url, folder, access), entry.get("nsamples"))
    for part in document.get("datasets", ()):
        if "source_url" not in part:
            own = _access_for(base, folder, access)
            yield from _wids_entries(part, own.folder(base), own, depth + 1)
            continue
        parent, name = urls.parent_and_name(_resolved(part["source_url"], folder))
        own = _access_for(parent, folder, access)
        yield from _wids_entries(
            read_document(own.folder(parent), name), own.folder(parent), own, depth + 1
        )


def _resolved(entry: str, folder: Folder) -> str:
    if urls.is_remote(entry) or entry.startswith(("/", "pipe:")):
        url = urls.checked(entry)
        if folder.is_remote and not urls.is_remote(url):
            raise ShardError(f"the index in {folder} names a local file, which it may not.")
        return url
    path, query = urls.split_query(folder.url)
    scheme, mark, rest = path.rpartition("://")
    return scheme + mark + posixpath.normpath(f"{rest}/{entry}") + query * ("?" not in entry)


def _access_for(url: str, folder: Folder, access: Access) -> Access:
    """A remote index must not lead the user's credentials to another host."""
    return (
        access
        if not folder.is_remote or url.split("/")[:3] == folder.url.split("/")[:3]
        else Access()
    )
