"""Opening rasters through rasterio, and keeping a few of them open."""

import atexit
import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rasterio
from rasterio.env import get_gdal_config, set_gdal_config

from feedline.core.errors import UsageError
from feedline.core.locks import Lock
from feedline.plugins.sources.landcover.places import Place, Remote
from feedline.plugins.sources.landcover.remote_files import serving_gdal

_SETTINGS = {
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
    # On threads of its own, GDAL gives zeros for a source of a mosaic that it cannot read.
    "VRT_NUM_THREADS": 1,
    "GDAL_NUM_THREADS": 1,
}
_BLOCK_CACHE_BYTES = 64 * 2**20
_MOST_IDLE = 16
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


_small_block_cache = _SmallBlockCache()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Python's warning filters are shared, so only one thread at a time may change them."""
    with _quiet, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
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
        with _small_block_cache, rasterio.Env(**_SETTINGS), contextlib.ExitStack() as closing:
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
