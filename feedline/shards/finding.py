"""From what a user names (a folder, a tar, a glob, a brace pattern, a wids index) to its shards."""

import contextlib
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from feedline.core import limits
from feedline.core.checking import whole_number
from feedline.core.errors import RefusedError, ShardError, StoreError, UsageError
from feedline.core.runtime.parallel import for_each
from feedline.shards.foreign.files import ForeignFiles
from feedline.shards.foreign.indexing import Rules
from feedline.shards.foreign.manifest import MANIFEST
from feedline.shards.foreign.surroundings import (
    is_companion,
    manifest_in,
    published_names,
    surveyed,
    unsigned_url,
)
from feedline.shards.foreign.tars import PUBLISHED, TAR_ENDING, Listed, each_tar
from feedline.shards.format.index import (
    INDEX_NAME,
    SHARD_FILE,
    Index,
    is_own_tar,
    parse_index,
    read_document,
    sidecar_name,
)
from feedline.shards.format.sidecar import is_sidecar
from feedline.shards.reading.files import Opening, OwnFiles, ShardFiles
from feedline.storage import urls
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.file_kinds import TAR, advice_for, kind_of
from feedline.storage.folder import Folder
from feedline.storage.paths import is_stray, matched_stray, warn_of_left_out
from feedline.storage.remote.stores import Stores

Where: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_TAR_SUFFIXES = (
    *(".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz"),
    *(".tar.zst", ".tar.zstd", ".tzst"),
)
_NOTES = (".md", ".log", ".md5", ".sha256", ".yaml", ".yml")
_BRACES = re.compile(r"\{[^{}]*(\.\.|,)[^{}]*\}")
_DEEPEST_WIDS_INDEX = 8


class NoTarsError(ShardError):
    """A folder is there, but holds other things than shards."""


class _NoShardListError(ShardError):
    """A JSON file is some other tool's."""


@dataclass(frozen=True)
class OwnSet:
    folder: Folder
    index: Index
    #: The places in the index of the shards that were named; None for all.
    chosen: list[int] | None = None


def find(where: Where, stores: Stores) -> OwnSet | list[Listed]:
    """A set that Feedline wrote, or another tool's tars. No tar is indexed or downloaded yet."""
    names = [where] if isinstance(where, str | os.PathLike) else where
    parts = [_find_one(urls.checked(url), stores) for name in names for url in _joined_in(name)]
    if len(parts) == 1 and isinstance(parts[0], OwnSet):
        return parts[0]
    if not parts or any(isinstance(part, OwnSet) for part in parts):
        raise UsageError("a list names one or more tars. Join Feedline's sets with fl.concat().")
    tars = [tar for part in parts if isinstance(part, list) for tar in part]
    return _as_own(tars) or tars


def _joined_in(name: Any) -> list[Any]:
    """webdataset joins tars with ``::``, which in fsspec also chains protocols."""
    parts = name.split("::") if isinstance(name, str) else []
    return parts if parts and all(p.lower().endswith(_TAR_SUFFIXES) for p in parts) else [name]


def _as_own(tars: list[Listed]) -> OwnSet | None:
    """The set of ours that these tars belong to, if any.

    Read as another tool's, they would lose their origins, dtypes and meta.
    """
    firsts = {
        unsigned_url(tar.folder): tar for tar in reversed(tars) if SHARD_FILE.fullmatch(tar.name)
    }
    if (own := next(filter(None, map(_set_around, firsts.values())), None)) is None:
        return None
    places = {entry.url: place for place, entry in enumerate(own.index.shards)}
    for tar in tars:
        if unsigned_url(tar.folder) != unsigned_url(own.folder):
            raise ShardError(
                f"these tars lie in the shard set at {own.folder} and also in {tar.folder}. Open "
                "each folder by itself, and join them with fl.concat()."
            )
        if tar.name not in places:
            raise ShardError(
                f"{tar.name} is no part of the shard set at {own.folder}. Check its name."
            )
    return OwnSet(own.folder, own.index, [places[tar.name] for tar in tars])


def _set_around(tar: Listed) -> OwnSet | None:
    """The set of ours in a tar's folder, if there is one.

    An outage is raised, since the same tars must not be ours on one rank and foreign on another.
    """
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if own := _own_set(read_document(tar.folder, INDEX_NAME), tar.folder, INDEX_NAME):
                return own
    except (RefusedError, PermissionError):
        # Stores also answer "forbidden" for what they lack, and signatures cover single files.
        if is_own_tar(tar.folder, tar.name):
            raise ShardError(
                f"Feedline wrote {tar.folder.show(tar.name)}, but access to the {INDEX_NAME} "
                "beside it is refused. Without that, its dtypes, meta and splits would differ. Get "
                "access to the whole folder."
            ) from None
    except StoreError:
        raise
    except ShardError:
        if not _has_sidecar(tar.folder, [sidecar_name(tar.name)]):
            return None  # Another tool's file of that name.
        raise
    _refuse_unfinished(tar.folder, [sidecar_name(tar.name)])
    return None


def _has_sidecar(folder: Folder, names: list[str]) -> bool:
    try:
        return any(is_sidecar(folder, name) for name in names)
    except (RefusedError, PermissionError):
        return False


def _own_set(document: Any, folder: Folder, name: str) -> OwnSet | None:
    is_ours = isinstance(document, dict) and "feedline" in document
    return OwnSet(folder, parse_index(document, folder.show(name))) if is_ours else None


def _refuse_unfinished(folder: Folder, sidecars: list[str]) -> None:
    if _has_sidecar(folder, sidecars):
        raise ShardError(
            f"the shard set at {folder} is unfinished. Run the same write again to finish it. "
            "To read just the tars that are there, copy them without their .idx files."
        )


def _find_one(url: str, stores: Stores) -> OwnSet | list[Listed]:
    exists = not urls.is_remote(url) and os.path.exists(url)
    path = urls.split_query(url)[0]
    if not exists and _BRACES.search(url):
        return [Listed.at(each, stores) for each in _expanded(url)]
    if glob.has_magic(path.partition("://")[2] or path) and not stores.kind_at(url):
        return _matching(url, stores)
    is_file = os.path.isfile(url) if exists else path.lower().endswith((*_TAR_SUFFIXES, ".json"))
    if not is_file:
        return _in_folder(stores.folder(url), stores)
    folder, name = stores.around(url)
    if name == MANIFEST:
        return _in_folder(folder, stores)
    if not name.lower().endswith(".json"):
        return [Listed.at(url, stores)]
    try:
        return _from_index(folder, name, stores)
    except FileNotFoundError:
        raise ShardError(f"{urls.shown(url)} does not exist.") from None


def _expanded(url: str) -> list[str]:
    from braceexpand import UnbalancedBracesError, braceexpand

    spans = re.findall(r"\{-?(\d+)\.\.-?(\d+)", url)
    try:
        if all(abs(int(a) - int(b)) < limits.SHARDS for a, b in spans):
            found = list(itertools.islice(braceexpand(url), limits.SHARDS + 1))
            if len(found) <= limits.SHARDS:
                return found
    except UnbalancedBracesError:
        raise UsageError(f"the braces in {urls.shown(url)} do not match") from None
    raise UsageError(f"{urls.shown(url)} names more than {limits.SHARDS:,} shards, the limit")


def _matching(pattern: str, stores: Stores) -> list[Listed]:
    if urls.is_remote(pattern):
        found = stores.remote_folder(pattern).matches()
    else:
        found = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    found = [url for url in found if not matched_stray(pattern, url) and not _is_ours(url)]
    # A tar may have any name, so only files that are known to be something else are left out.
    others = [url for url in found if kind_of(url) not in (None, TAR) or url.endswith(_NOTES)]
    names = [urls.parent_and_name(url)[1] for url in others]
    if len(others) == len(found):
        raise ShardError(f"no tar matches {urls.redacted(pattern)}.{advice_for(names)}")
    _warn_of_others(urls.redacted(pattern), names, (url.rpartition("/")[2] for url in found))
    left_out = set(others)
    return [Listed.at(url, stores) for url in found if url not in left_out]


def _warn_of_others(place: object, others: list[str], tars: Iterable[str]) -> None:
    stems = {TAR_ENDING.sub("", name) for name in tars}
    warn_of_left_out(place, [name for name in others if not is_companion(name, stems)], "tars")


def _is_ours(name: str) -> bool:
    return name.endswith((PUBLISHED, ".idx", INDEX_NAME))


def _in_folder(folder: Folder, stores: Stores) -> OwnSet | list[Listed]:
    try:
        return _from_index(folder, INDEX_NAME, stores)
    except (FileNotFoundError, NotADirectoryError, _NoShardListError):
        pass
    try:
        listing = folder.listing()
    except (FileNotFoundError, NotADirectoryError):
        if urls.is_http(folder.url) and (manifest := manifest_in(folder)) and not manifest.of:
            return [Listed(folder, name) for name in manifest.tars]
        if kind := kind_of(urls.split_query(folder.url)[0]):
            raise ShardError(f"{folder} names {kind.name}, not a tar. {kind.remedy}") from None
        hint = "it does not exist"
        if urls.is_http(folder.url):
            hint = f"it has no {INDEX_NAME}; name tars as in {{000..099}}.tar"
        raise ShardError(f"there is no shard set at {folder}: {hint}.") from None
    names = [name for name in listing if not is_stray(name)]
    sidecars = [name for name in names if SHARD_FILE.fullmatch(name) and name.endswith(".idx")]
    _refuse_unfinished(folder, sidecars[:8])
    published = published_names(names)
    if tars := sorted({name for name in names if name.lower().endswith(_TAR_SUFFIXES)} | published):
        others = sorted(name for name in {*names} - {*tars} if not _is_ours(name))
        _warn_of_others(folder, others, tars)
        return [Listed(folder, name, listing=listing) for name in tars]
    local = [] if folder.is_remote else names
    inside = [name for name in local if os.path.exists(f"{folder.url}/{name}/{INDEX_NAME}")]
    hint = f" There are sets inside it: {', '.join(inside)}." if inside else advice_for(names)
    raise NoTarsError(
        f"there is no shard set at {folder}: it has no {INDEX_NAME} and no tars.{hint}"
    )


def _from_index(folder: Folder, name: str, stores: Stores) -> OwnSet | list[Listed]:
    document = read_document(folder, name)
    if own := _own_set(document, folder, name):
        return own
    if not (isinstance(document, dict) and document.keys() & {"shardlist", "datasets"}):
        raise _NoShardListError(
            f"{folder.show(name)} is neither Feedline's index nor one of wids. A table is read "
            "with fl.source('table', path=...)."
        )
    return _listed_by_wids(document, name, folder, stores)


def _listed_by_wids(document: Any, name: str, folder: Folder, stores: Stores) -> list[Listed]:
    try:
        entries = _wids_entries(document, folder, stores, 0)
        listed = list(itertools.islice(entries, limits.SHARDS + 1))
    except (KeyError, TypeError, AttributeError) as error:
        raise ShardError(f"{folder.show(name)} is not a sound wids index ({error!r}).") from None
    if not 0 < len(listed) <= limits.SHARDS:
        raise ShardError(f"{folder.show(name)} must list between 1 and {limits.SHARDS:,} shards.")
    return listed


def _wids_entries(document: Any, folder: Folder, stores: Stores, depth: int) -> Iterator[Listed]:
    if depth > _DEEPEST_WIDS_INDEX:
        raise ShardError(f"the wids indexes in {folder} include each other without end.")
    base = _resolved(document["base"], folder) if document.get("base") else folder.url
    for entry in document.get("shardlist", ()):
        url = _resolved(entry["url"], stores.folder(base))
        yield Listed.at(url, _stores_for(url, folder, stores), entry.get("nsamples"))
    for part in document.get("datasets", ()):
        if "source_url" not in part:
            own = _stores_for(base, folder, stores)
            yield from _wids_entries(part, own.folder(base), own, depth + 1)
            continue
        url = _resolved(part["source_url"], folder)
        own = _stores_for(url, folder, stores)
        there, name = own.around(url)
        yield from _wids_entries(read_document(there, name), there, own, depth + 1)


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


def open_files(
    where: Where,
    indexes: str | os.PathLike[str] | None,
    stores: Stores,
    opening: Opening,
    rules: Rules,
    version: int | None = None,
) -> ShardFiles:
    apart = folder_at(indexes, stores) if indexes else None
    found = (apart and _listed_apart(where, apart, stores)) or find(where, stores)
    if version is not None:
        found = _at_version(found, whole_number("version", version))
    if isinstance(found, OwnSet):
        if indexes is not None:
            raise UsageError(f"Feedline wrote {found.folder}, so it has no use for index=.")
        files = OwnFiles(found.folder, found.index, found.chosen, opening.cache)
        return files.without_bad_tars() if opening.skips_bad_tars else files
    taken = list(itertools.compress(found, rules.tars_among([tar.name for tar in found])))
    return ForeignFiles(surveyed(taken, apart), opening, rules)


def _listed_apart(where: Where, indexes: Folder, stores: Stores) -> list[Listed]:
    """A web server cannot list its folder, but the manifest that was made of it can."""
    manifest = manifest_in(indexes) if isinstance(where, str) and urls.is_http(where) else None
    if not manifest or manifest.of != urls.shown(str(where)).rstrip("/"):
        return []
    return [Listed(stores.folder(str(where)), name) for name in manifest.tars]


def folder_at(url: str | os.PathLike[str], stores: Stores) -> Folder:
    """Of indexes, which may also be named by their manifest."""
    text = urls.checked(url)
    parent, name = urls.parent_and_name(text)
    return stores.folder(parent if name == MANIFEST else text)


def _at_version(found: OwnSet | list[Listed], version: int) -> OwnSet:
    if not isinstance(found, OwnSet) or found.chosen is not None:
        raise UsageError("version= is for a whole set that Feedline wrote. Name that set's folder.")
    if version > (latest := found.index.version):
        versions = "only version 1" if latest == 1 else f"the versions 1 to {latest}"
        raise UsageError(f"the set at {found.folder} has {versions}, and not {version}")
    return OwnSet(found.folder, found.index.at(version))


def faults_of(where: Where, stores: Stores, cache: DiskCache, rules: list[Rules]) -> list[str]:
    """A published index is sound if it follows any of the ``rules``."""
    found = find(where, stores)
    if not isinstance(found, OwnSet):
        return each_tar("Verifying", found, lambda tar: tar.check(cache, rules[1:]), rules[0])
    files = OwnFiles(found.folder, found.index, found.chosen, cache)
    faults = for_each("Verifying", files.faults, range(len(files.index.shards)))
    return [fault for each in faults for fault in each]
