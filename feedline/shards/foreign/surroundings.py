"""What lies around foreign tars: their folder's listing, its manifest, and other tools' counts."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from feedline.core.digest import digest
from feedline.core.errors import RefusedError, ShardError
from feedline.core.runtime.parallel import for_each
from feedline.shards.foreign.manifest import MANIFEST, Manifest
from feedline.shards.foreign.tars import PUBLISHED, TAR_ENDING, Listed
from feedline.storage import urls
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.folder import Folder, Listing

# Those of open_clip and timm, and the ending of img2dataset's, which has one for each tar.
_COUNTS, _STATS = ("sizes.json", "_info.json", "info.json"), "_stats.json"
_COMPANION = re.compile(r"(\d+)(_stats\.json|\.parquet)")
#: For fewer tars of a folder, which may be huge, it is cheaper to look at each.
_LEAST_LISTED = 8
# Stores answer "forbidden" for what they lack, and a signature covers a single file.
_ABSENT = FileNotFoundError, NotADirectoryError, IsADirectoryError, RefusedError


def is_companion(name: str, stems: set[str]) -> bool:
    """Whether it is a file that tools put beside tars, whose names without endings are given."""
    match = _COMPANION.fullmatch(name)
    is_ours = name.startswith(MANIFEST.removesuffix("json"))
    return is_ours or name in _COUNTS or bool(match and match[1] in stems)


def unsigned_url(folder: Folder) -> str:
    """A folder's URL without its query, since each tar there may be signed differently."""
    return urls.split_query(folder.url)[0]


def by_folder(listed: Sequence[Listed]) -> list[list[int]]:
    places: dict[str, list[int]] = {}
    for number, tar in enumerate(listed):
        places.setdefault(unsigned_url(tar.folder), []).append(number)
    return list(places.values())


def manifest_in(folder: Folder, listing: Listing | None = None) -> Manifest | None:
    if listing is None or MANIFEST in listing:
        with contextlib.suppress(*_ABSENT):
            return Manifest.read(folder)
    return None


def surveyed(listed: Sequence[Listed], indexes: Folder | None) -> list[Listed]:
    """With what the listings and the manifests say of each. ``indexes`` is where those lie."""
    apart = indexes and manifest_in(indexes)
    if indexes and not apart:
        raise ShardError(
            f"{indexes.show(MANIFEST)} is missing or cannot be read. Check index=, or make it "
            "with `feedline index --to`."
        )

    def survey(numbers: list[int]) -> Iterator[tuple[int, Listed]]:
        first = listed[numbers[0]]
        listing = first.listing
        if listing is None and first.folder.is_remote and len(numbers) >= _LEAST_LISTED:
            with contextlib.suppress(*_ABSENT):
                listing = first.folder.listing()
        manifest = apart or manifest_in(first.folder, listing)
        for number in numbers:
            tar = replace(listed[number], listing=listing, indexes=indexes)
            yield number, replace(tar, summary=manifest.tars.get(tar.name) if manifest else None)

    threads = listed[0].folder.waiting_threads
    found = for_each("Listing", lambda each: dict(survey(each)), by_folder(listed), threads)
    every = {number: tar for part in found for number, tar in part.items()}
    return [every[number] for number in range(len(listed))]


class StatedCounts:
    """How many samples some tars have by their wids index, or by files beside them."""

    def __init__(self, listed: Sequence[Listed]) -> None:
        self._listed = listed
        self._by_first = _counts_beside(listed[0]) if listed[0].nsamples is None else {}
        #: Going by the first tar.
        self.exist = listed[0].nsamples is not None or listed[0].name in self._by_first

    def of_all(self, cache: DiskCache) -> list[int] | None:
        """None unless all are stated."""
        listed, counts = self._listed, [tar.nsamples for tar in self._listed]
        for numbers in by_folder(listed):
            if tars := [listed[number] for number in numbers if counts[number] is None]:
                found = self._by_first if tars[0] is listed[0] else _counts_beside(tars[0])
                if found.keys() == {tars[0].name}:
                    found = found | _from_stats(tars[1:], cache)
                for number in numbers:
                    counts[number] = found.get(listed[number].name, counts[number])
            if not all(type(count := counts[n]) is int and count >= 0 for n in numbers):
                return None
        return [count or 0 for count in counts]


def _document(tar: Listed, name: str) -> Any:
    """A JSON file beside it. None if there is none, or it is of another kind."""
    if tar.listing is None or name in tar.listing:
        with contextlib.suppress(*_ABSENT, ValueError, RecursionError):
            return json.loads(tar.folder.read(name))
    return None


def _counts_beside(tar: Listed) -> dict[str, Any]:
    """By the names of tars. Empty unless this one is among them."""
    names, threads = [_stats_name(tar), *_COUNTS], 4 if tar.folder.is_remote else 1
    stats, sizes, *infos = for_each("Counting", lambda name: _document(tar, name), names, threads)
    if isinstance(sizes, dict) and str(sizes.get(tar.name)).isdecimal():
        return {name: int(n) if str(n).isdecimal() else None for name, n in sizes.items()}
    for info in infos:
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
            found = dict(pair for split in info["splits"].values() for pair in _of_split(split))
            if tar.name in found:
                return found
    return {} if (count := _successes(stats)) is None else {tar.name: count}


def _of_split(split: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    from braceexpand import braceexpand

    names = split["filenames"]
    names = list(braceexpand(names)) if isinstance(names, str) else names
    return zip(names, split["shard_lengths"], strict=True)


def _stats_name(tar: Listed) -> str:
    return TAR_ENDING.sub("", tar.name) + _STATS


def _successes(stats: Any) -> Any:
    return stats.get("successes") if isinstance(stats, dict) else None


def _from_stats(tars: list[Listed], cache: DiskCache) -> dict[str, Any]:
    def count(tar: Listed) -> Any:
        return _successes(_document(tar, _stats_name(tar)))

    def counts() -> bytes:
        threads = tars[0].folder.waiting_threads if tars else 1
        return json.dumps(for_each("Counting", count, tars, threads)).encode()

    if all(stamps := [(tar.listing or {}).get(_stats_name(tar)) for tar in tars]):
        text = bytes(cache.get(f"counts {digest(repr(stamps))}", lambda file: file.write(counts())))
    else:
        text = counts()
    return dict(zip((tar.name for tar in tars), json.loads(text), strict=True))


def published_names(names: Sequence[str]) -> set[str]:
    """A published index also stands for a tar that has gone missing."""
    return {name.removesuffix(PUBLISHED) for name in names if name.endswith(PUBLISHED)}
