"""Raster files: keeping a few open, what each is like, and reading windows of it."""

import atexit
import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.digest import digest
from feedline.core.errors import UsageError, ignoring_warnings, replaced, warn
from feedline.core.runtime.locks import Lock
from feedline.core.runtime.parallel import in_order
from feedline.plugins.sources.landcover.places import (
    Place,
    Remote,
    RemoteFiles,
    as_path,
    sampled_digest,
    serving_gdal,
    stamp_of,
)
from feedline.storage import urls
from feedline.storage.paths import is_stray

_SETTINGS = {
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
    # On threads of its own, GDAL gives zeros for a source of a mosaic that it cannot read.
    "VRT_NUM_THREADS": 1,
    "GDAL_NUM_THREADS": 1,
}
_BLOCK_CACHE_BYTES = 64 * 2**20
_MOST_IDLE = 16
#: Requests wait for the network and not for a core.
REMOTE_THREADS = 16
_FEW_FILES = 8
# Checking a mosaic of many files for changes may take at most 1/20 of the time.
_CHECKING_SHARE = 20
# While one thread checks, no other begins to for this long.
_CHECKING_SECONDS = 20
_MOST_COLOURS = 1024

_quiet = Lock()
_idle_lock = Lock()
#: Opening a large VRT costs more than decoding a chunk of it. The oldest comes first.
_idle: list[tuple[tuple[int, str, str], Any]] = []


class _SmallBlockCache:
    """GDAL has one for the whole process, so the last thread to leave puts the user's size back."""

    def __init__(self) -> None:
        self._lock, self._readers, self._usual = Lock(), 0, 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._usual = get_gdal_config("GDAL_CACHEMAX")
                set_gdal_config("GDAL_CACHEMAX", _BLOCK_CACHE_BYTES)
            self._readers += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                set_gdal_config("GDAL_CACHEMAX", self._usual)


small_block_cache = _SmallBlockCache()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """One thread at a time, since rasterio swaps the process's warning filters as it rasterises."""
    with _quiet, ignoring_warnings(rasterio.errors.NotGeoreferencedWarning):
        yield


@contextlib.contextmanager
def opened(place: Place, stamp: str | None = None) -> Iterator[Any]:
    """With a stamp, the dataset stays open for whoever next gives the same."""
    name = str(place) if isinstance(place, Path) else place.files.gdal_name(place.url)
    # A forked child shares its parent's position in the file, so it opens its own.
    key = os.getpid(), name, stamp or ""
    if not stamp:
        _close_idle(0)  # GDAL may lend an open VRT's sources to a new one, as they once were.
    try:
        with small_block_cache, rasterio.Env(**_SETTINGS), contextlib.ExitStack() as closing:
            with serving_gdal():
                dataset = _taken(key) or _opened(place, name)
                closing.callback(_close, dataset)
                yield dataset
            if stamp:
                closing.pop_all()
                _keep(key, dataset)
    except (rasterio.errors.RasterioError, rasterio._err.CPLE_BaseError) as error:
        reason = str(error.__cause__ or error).replace(name, str(place))
        raise UsageError(
            f"{place} cannot be read, and may be cut short ({reason}). Restore it."
        ) from error


def _opened(place: Place, name: str) -> Any:
    if isinstance(place, Remote) and (facts := place.files.known(place.url)):
        # Other threads wait for the lock, so the header is fetched before it is taken.
        place.files.read_buffered(place.url, 0, 1, facts[0])
    with quietly():
        return rasterio.open(place if isinstance(place, Path) else name)


def _taken(key: tuple[int, str, str]) -> Any:
    with _idle_lock:
        return next((_idle.pop(n)[1] for n, (own, _) in enumerate(_idle) if own == key), None)


def _keep(key: tuple[int, str, str], dataset: Any) -> None:
    with _idle_lock:
        _idle.append((key, dataset))
    _close_idle(_MOST_IDLE)


def _close_idle(kept: int) -> None:
    with _idle_lock:
        spare = [_idle.pop(0)[1] for _ in range(len(_idle) - kept)]
    for dataset in spare:
        _close(dataset)


def _close(dataset: Any) -> None:
    with serving_gdal():
        dataset.close()


# Closing a remote one calls back into Python, which must still be there.
atexit.register(_close_idle, 0)


@dataclass(frozen=True)
class Raster:
    path: Place
    #: Every file that GDAL reads for it, such as a VRT's sources or an ``.aux.xml``. Its own first.
    files: tuple[Place, ...]
    #: Changes whenever one of those does.
    stamp: str
    #: The same for the sources that only GDAL can open; new each time, if it cannot be known.
    further_stamp: str
    #: Digests of the content of its own file, and of the other files.
    content: str
    others_content: str
    shape: tuple[int, int]
    #: Of the pieces that are compressed together.
    block_shape: tuple[int, int]
    bands: int
    dtype: str
    nodata: float | None
    crs: str | None
    #: None without georeferencing.
    transform: tuple[float, ...] | None
    #: Whether it is placed by control points or a sensor model, in place of a transform.
    has_control_points: bool
    has_mask_band: bool
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    palette: dict[int, tuple[int, ...]]
    _next_check: list[float] = field(compare=False)

    @property
    def version(self) -> str:
        return self.stamp + self.further_stamp

    @property
    def is_remote(self) -> bool:
        return any(isinstance(file, Remote) for file in self.files)

    def lies_on(self, image: "Raster") -> bool:
        """Whether its pixels are those of the image, one for one."""
        if self.transform is None or image.transform is None:
            return self.shape == image.shape
        same_crs = not (self.crs and image.crs) or self.crs == image.crs
        return same_crs and (self.shape, self.transform) == (image.shape, image.transform)

    def masked_out(self, dataset: Any, window: Window) -> Array | bool:
        """Where a mask band says that there is no data. An alpha band is data."""
        return self.has_mask_band and dataset.read_masks(1, window=window) == 0

    @contextlib.contextmanager
    def reading(self) -> Iterator[Any]:
        """Its dataset. What was read counts only if the files prove unchanged afterwards."""
        try:
            with opened(self.path, self.stamp) as dataset:
                yield dataset
        except (UsageError, FileNotFoundError):
            self._check_unchanged()
            raise
        if len(self.files) <= _FEW_FILES or time.time() >= self._next_check[0]:
            began = time.time()
            self._next_check[0] = began + _CHECKING_SECONDS
            self._check_unchanged()
            self._next_check[0] = began + _CHECKING_SHARE * (time.time() - began)

    def _check_unchanged(self) -> None:
        stamps = _stamps(self.files)
        if digest(*stamps) == self.stamp:
            return
        # A local file may only have been touched. A store's version is trusted over samples.
        may_be_alike = "gone" not in stamps and not self.is_remote
        is_versionless = self.is_remote and stamps != _stamps(self.files)
        contents = self.content, self.others_content
        if not (is_versionless or (may_be_alike and _contents(self.files, stamps) == contents)):
            raise replaced(self.path)


def inspect(path: Place, remote: RemoteFiles) -> Raster:
    """Read a file's header, and stamp every file that GDAL will read for it."""
    if isinstance(path, Remote):
        if stamp_of(path) == "gone":
            advice = " A web server lists no files, so name each." if "*" in str(path) else ""
            raise UsageError(f"{path} does not exist. Check the URL.{advice}")
        remote.check_ranges(path.url)
    with opened(path) as dataset:
        if not dataset.count or "complex" in dataset.dtypes[0]:
            raise UsageError(f"{path} has no bands of real numbers. Convert it to a plain GeoTIFF.")
        # The last block is the first to be lost when a file is cut short.
        dataset.read(dataset.count, window=Window(dataset.width - 1, dataset.height - 1, 1, 1))
        transform = None if dataset.transform.is_identity else tuple(dataset.transform)[:6]
        flags = dataset.mask_flag_enums[0]
        found = [*_files_read_for(dataset, {path}, remote)]
        files = path, *(each for each in found if not isinstance(each, str))
        began, stamps = time.time(), _stamps(files)
        next_check = began + _CHECKING_SHARE * (time.time() - began)
        if "gone" in stamps:
            raise UsageError(
                f"{path} is made of {files[stamps.index('gone')]}, which does not exist. Restore "
                "that, or build the mosaic anew."
            )
        return Raster(
            path,
            files,
            digest(*stamps),
            _further_stamp(path, [each for each in found if isinstance(each, str)]),
            *_contents(files, stamps),
            shape=dataset.shape,
            block_shape=dataset.block_shapes[0],
            bands=dataset.count,
            dtype=dataset.dtypes[0],
            nodata=dataset.nodata,
            crs=dataset.crs.to_wkt() if dataset.crs else None,
            transform=transform,
            has_control_points=transform is None and bool(dataset.gcps[0] or dataset.rpcs),
            has_mask_band=MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags,
            scales=dataset.scales,
            offsets=dataset.offsets,
            palette=_palette(dataset),
            _next_check=[next_check],
        )


def _palette(dataset: Any) -> dict[int, tuple[int, ...]]:
    """Files fill their tables up with black, which is left out."""
    if dataset.colorinterp[0] != ColorInterp.palette:
        return {}
    with contextlib.suppress(ValueError):  # A band may claim a table that it lacks.
        colours = {code: rgba[:3] for code, rgba in dataset.colormap(1).items() if any(rgba[:3])}
        return colours if len(colours) <= _MOST_COLOURS else {}
    return {}


def _files_read_for(dataset: Any, seen: set[Place], remote: RemoteFiles) -> Iterator[Place | str]:
    """GDAL lists a VRT's sources, but not what lies beside those. Overviews are never read.

    A name that is GDAL's own comes as text.
    """
    for name in (name for name in dataset.files if not name.endswith(".ovr")):
        if (file := _place_of(name, remote)) is None:
            yield name
        elif file not in seen:
            seen.add(file)
            yield file
            # Opening every source of a remote mosaic would cost more than most jobs read.
            is_cheap = isinstance(file, Path) or as_path(file).suffix.lower() == ".vrt"
            if dataset.driver == "VRT" and is_cheap and not is_stray(as_path(file).name):
                # A source may be raw bytes, which GDAL cannot open by themselves.
                with contextlib.suppress(UsageError), opened(file) as source:
                    yield from _files_read_for(source, seen, remote)


def _place_of(gdal_name: str, remote: RemoteFiles) -> Place | None:
    if urls.is_http(url := gdal_name.removeprefix("/vsicurl/")):
        return Remote(url, remote)
    if gdal_name.startswith("/vsi") and (own_url := remote.url_of(gdal_name)):
        return Remote(own_url, remote)
    # Other names are GDAL's own, such as that of a variable in a netCDF file.
    is_plain = not (gdal_name.startswith("/vsi") or ":" in gdal_name or Path(gdal_name).is_dir())
    return Path(gdal_name) if is_plain or Path(gdal_name).is_file() else None


def _further_stamp(raster: Place, gdal_names: list[str]) -> str:
    """Such a name may hold the path of a local archive or netCDF file, or lead to a store."""
    stamps = []
    for name in gdal_names:
        inner = Path(
            max(re.sub(r"^(/vsi(zip|tar|gzip)/)+", "", name).split('"'), key=lambda n: "/" in n)
        )
        if (file := next(filter(Path.is_file, (inner, *inner.parents)), None)) is None:
            warn(
                f"{raster} is made of {urls.redacted(name)}, whose changes cannot be seen, so it "
                "is decoded anew each time it is opened. To keep it cached, put the mosaic beside "
                "its sources, with relative paths."
            )
            return secrets.token_hex(8)
        stamps.append(stamp_of(file))
    return digest(*stamps) if stamps else ""


def _stamps(files: Sequence[Place]) -> list[str]:
    many_remote = len(files) > _FEW_FILES and isinstance(files[-1], Remote)
    return list(in_order(stamp_of, files, REMOTE_THREADS if many_remote else 0))


def _contents(files: Sequence[Place], stamps: Sequence[str]) -> tuple[str, str]:
    """Programs add statistics to an ``.aux.xml`` unasked, so its bytes are no evidence."""
    others = [
        sampled_digest(file)
        if isinstance(file, Path)
        else stamp.replace(urls.split_query(file.url)[1], "")
        for file, stamp in zip(files[1:], stamps[1:], strict=True)
        if not as_path(file).name.endswith(".aux.xml")
    ]
    return sampled_digest(files[0]), digest(*others) if others else ""
