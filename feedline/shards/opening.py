"""Opening or verifying what a user names."""

from feedline.core.checking import whole_number
from feedline.core.errors import UsageError
from feedline.core.parallel import for_each
from feedline.shards.finding import NEWER_SUFFIXES, OwnSet, Where, find
from feedline.shards.foreign.files import ForeignFiles, Listed, each_tar
from feedline.shards.foreign.indexing import Rules
from feedline.shards.reading.files import ShardFiles
from feedline.shards.reading.own_files import OwnFiles
from feedline.storage.disk_cache import DiskCache
from feedline.storage.stores import Stores


def open_files(
    where: Where, stores: Stores, cache: DiskCache, rules: Rules, version: int | None = None
) -> ShardFiles:
    found = find(where, stores)
    if version is not None:
        found = _at_version(found, whole_number("version", version))
    if isinstance(found, OwnSet):
        return OwnFiles(found.folder, found.index, found.chosen, cache)
    # The first release did not look for xz, bz2 and Zstandard.
    known = [tar for tar in found if not tar.name.lower().endswith(NEWER_SUFFIXES)]
    return ForeignFiles(known if rules.are_first and known else found, cache, rules)


def _at_version(found: OwnSet | list[Listed], version: int) -> OwnSet:
    if not isinstance(found, OwnSet) or found.chosen is not None:
        raise UsageError("version= is for a whole set that Feedline wrote. Name that set's folder.")
    if version > (latest := found.index.version):
        versions = "only version 1" if latest == 1 else f"the versions 1 to {latest}"
        raise UsageError(f"the set at {found.folder} has {versions}, and not {version}")
    return OwnSet(found.folder, found.index.at(version))


def faults_of(where: Where, stores: Stores, cache: DiskCache) -> list[str]:
    found = find(where, stores)
    if not isinstance(found, OwnSet):
        return each_tar("Verifying", found, lambda tar: tar.check(cache), Rules())
    files = OwnFiles(found.folder, found.index, found.chosen, cache)
    faults = for_each("Verifying", files.faults, range(len(files.index.shards)))
    return [fault for each in faults for fault in each]
