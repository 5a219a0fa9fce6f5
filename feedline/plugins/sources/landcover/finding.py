"""From a file, folder, glob or URL to the files that it stands for."""

import glob
from dataclasses import dataclass
from pathlib import Path

from feedline.core.errors import UsageError
from feedline.plugins.sources.base import remote_matches
from feedline.plugins.sources.landcover.arguments import Given
from feedline.plugins.sources.landcover.places import Place, Remote
from feedline.plugins.sources.landcover.remote_files import RemoteFiles, gdal_prefix
from feedline.storage import urls
from feedline.storage.paths import find_files, warn_of_left_out


@dataclass(frozen=True)
class Finder:
    files: RemoteFiles

    def find(self, given: Given, suffixes: tuple[str, ...]) -> list[Place]:
        """A glob, or a folder's files with these suffixes, come sorted."""
        if not urls.is_remote(url := urls.checked(given)):
            return [*find_files(Path(str(given).removeprefix("file://")), suffixes)]
        gdal_prefix()  # On the user's own thread, where GDAL may close a file of ours as well.
        if self.is_one_file(url):
            return [Remote(url, self.files)]
        pattern = url if glob.has_magic(url) else f"{url.rstrip('/')}/**"
        found = remote_matches(pattern, self.files.stores)
        kept = [each for each in found if pattern == url or each.lower().endswith(suffixes)]
        shown, kinds = urls.shown(url), " or ".join(suffixes)
        if not kept:
            raise UsageError(f"there are no files that end in {kinds} at {shown}. Check the URL.")
        others = [urls.shown(each) for each in sorted({*found} - {*kept})]
        warn_of_left_out(shown, others, f"ending in {kinds}")
        return [Remote(each, self.files) for each in kept]

    def is_one_file(self, given: Given) -> bool:
        """A web server lists no folders. In another store, a file's name has a suffix."""
        if not urls.is_remote(url := urls.checked(given)):
            return Path(url).is_file()
        has_suffix = "." in url.partition("://")[2].partition("/")[2].rpartition("/")[2]
        return urls.is_http(url) or (has_suffix and not glob.has_magic(url))
