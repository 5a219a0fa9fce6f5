"""What ``feedline index`` does: an index for each tar, and one manifest for each folder."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from feedline.core.digest import digest
from feedline.core.errors import UsageError
from feedline.shards.foreign.indexing import Rules
from feedline.shards.foreign.manifest import MANIFEST, Manifest, Summary
from feedline.shards.foreign.surroundings import by_folder, manifest_in, unsigned_url
from feedline.shards.foreign.tars import ForeignTar, Listed, each_tar
from feedline.storage import urls
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.folder import Folder


class Indexed(NamedTuple):
    #: By the tars' numbers.
    summaries: dict[int, Summary]
    faults: list[str]


@dataclass(frozen=True)
class Indexing:
    listed: Sequence[Listed]
    rules: Rules
    #: Where the indexes go, if not beside their tars.
    to: Folder | None

    def check(self) -> None:
        """Before any tar is downloaded."""
        groups = by_folder(self.listed)
        if self.to and len(groups) > 1:
            raise UsageError("--to takes the tars of one folder. Index each to a place of its own.")
        for numbers in groups:
            folder = self._folder_for(numbers)
            if urls.is_http(folder.url):
                raise UsageError(
                    f"indexes cannot be written to {folder}, since a web server can only be read. "
                    "Give --to a folder or an object store, and give that to fl.open as index=."
                )
            folder.create()
            if (there := manifest_in(folder)) and there.of != self._subject:
                raise UsageError(
                    f"{folder} holds the indexes of {there.of or 'its own tars'}. Give --to "
                    f"another place, or delete its {MANIFEST}."
                )

    def index_part(self, part: int, parts: int) -> Indexed:
        numbers, cache = range(part, len(self.listed), parts), DiskCache("shards")
        tars = [replace(self.listed[number], indexes=self.to) for number in numbers]
        summaries: dict[tuple[str, str], Summary] = {}

        def publish(tar: ForeignTar) -> None:
            summaries[tar.folder.url, tar.name] = tar.publish(cache)

        faults = each_tar("Indexing", tars, publish, self.rules)
        found = (summaries.get((tar.folder.url, tar.name)) for tar in tars)
        return Indexed({n: each for n, each in zip(numbers, found, strict=True) if each}, faults)

    def publish(self, summaries: dict[int, Summary]) -> None:
        """Of all parts. What a manifest says of other tars stays."""
        for numbers in by_folder(self.listed):
            there = manifest_in(folder := self._folder_for(numbers))
            ours = {self.listed[n].name: summaries.get(n) for n in numbers}
            if there or any(ours.values()):
                Manifest(self._subject, (there.tars if there else {}) | ours).publish(folder)

    def publish_part(self, part: int, parts: int, summaries: dict[int, Summary]) -> bool:
        """The last part to finish publishes the manifest. Gives whether this was that."""
        folder = self._folder_for([0])
        work = digest(*(tar.name for tar in self.listed))[:8]
        names = [MANIFEST.replace(".", f".{work}-{n}-of-{parts}.") for n in range(parts)]
        Manifest(None, {str(n): each for n, each in summaries.items()}).publish(folder, names[part])
        if not {*names} <= {*folder.names()}:
            return False
        with contextlib.suppress(FileNotFoundError):  # Another part has just done all this.
            found = [Manifest.read(folder, name).tars for name in names]
            self.publish(
                {int(n): summary for each in found for n, summary in each.items() if summary}
            )
            for name in names:
                folder.remove(name)
        return True

    @property
    def _subject(self) -> str | None:
        own = unsigned_url(self.listed[0].folder).rstrip("/")
        return urls.shown(own) if self.to and unsigned_url(self.to).rstrip("/") != own else None

    def _folder_for(self, numbers: list[int]) -> Folder:
        return self.to or self.listed[numbers[0]].folder
