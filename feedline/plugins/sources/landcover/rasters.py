"""Everything that goes through rasterio. Decoding yields a few rows at a time."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.enums import MaskFlags
from rasterio.vrt import WarpedVRT
from rasterio.warp import transform_bounds
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.digest import digest
from feedline.core.errors import FeedlineError, UsageError
from feedline.core.locks import Lock
from feedline.storage.paths import file_stamp, is_litter

_ROWS_BYTES = 8 * 2**20
_GDAL_CACHE_BYTES = 64 * 2**20
_SAMPLED_BYTES = 2**14
# GDAL interpolates between exactly transformed points, to within this many label pixels.
_WARP_TOLERANCE = 0.001
_VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp", ".fgb", ".kml")
_ANY_CRS = "EPSG:3857"
_opening = Lock()


@dataclass(frozen=True)
class Raster:
    path: Path
    #: Every file that GDAL reads for it, such as a VRT's sources or an ``.aux.xml``. Its own first.
    files: tuple[Path, ...]
    #: Changes whenever one of those does. It holds on this machine only.
    stamp: str
    #: Follows the content of its own file, and of the others.
    content: str
    others_content: str
    shape: tuple[int, int]
    bands: int
    dtype: str
    nodata: float | None
    crs: str | None
    #: None without georeferencing.
    transform: tuple[float, ...] | None
    #: Whether it is placed by control points or a sensor model, in place of a transform.
    has_control_points: bool

    def lies_on(self, image: "Raster") -> bool:
        """Whether its pixels are those of the image, one for one."""
        if self.transform is None or image.transform is None:
            return self.shape == image.shape
        same_crs = not (self.crs and image.crs) or self.crs == image.crs
        return same_crs and (self.shape, self.transform) == (image.shape, image.transform)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES, GDAL_ERROR_ON_LIBJPEG_WARNING=True):
            with _opening, warnings.catch_warnings():
                warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
                dataset = rasterio.open(path)
            with dataset:
                yield dataset
    except (rasterio.errors.RasterioError, rasterio._err.CPLE_BaseError) as error:
        if path.suffix.lower() in _VECTOR_SUFFIXES and "not recognized" in str(error):
            raise UsageError(
                f"{path} holds polygons, not pixels. Burn them into a GeoTIFF, as with "
                "gdal_rasterize."
            ) from error
        raise UsageError(
            f"{path} cannot be read, and may be cut short ({error.__cause__ or error}). Restore it."
        ) from error


def inspect(path: Path) -> Raster:
    with _opened(path) as dataset:
        if not dataset.count or "complex" in dataset.dtypes[0]:
            raise UsageError(f"{path} has no bands of real numbers. Convert it to a plain GeoTIFF.")
        # The last block is the first to be lost when a file is cut short.
        dataset.read(dataset.count, window=Window(dataset.width - 1, dataset.height - 1, 1, 1))
        transform = None if dataset.transform.is_identity else tuple(dataset.transform)[:6]
        crs = dataset.crs.to_wkt() if dataset.crs else None
        facts = dataset.shape, dataset.count, dataset.dtypes[0], dataset.nodata, crs, transform
        has_points = transform is None and bool(dataset.gcps[0] or dataset.rpcs)
        files = path, *_files_read_for(dataset, {path})
    content, others_content = _contents(files)
    return Raster(path, files, _stamp(files), content, others_content, *facts, has_points)


def _files_read_for(dataset: Any, seen: set[Path]) -> Iterator[Path]:
    """GDAL lists a VRT's sources, but not what lies beside those. Overviews are never read."""
    for file in (Path(name) for name in dataset.files if not name.endswith(".ovr")):
        if file not in seen and file.is_file():
            seen.add(file)
            yield file
            if dataset.driver == "VRT" and not is_litter(file.name):
                # A source may be raw bytes, which GDAL cannot open by themselves.
                with contextlib.suppress(UsageError), _opened(file) as source:
                    yield from _files_read_for(source, seen)


def _stamp(files: Sequence[Path]) -> str:
    return digest(*map(file_stamp, files))


def _contents(files: Sequence[Path]) -> tuple[str, str]:
    """Programs add statistics to an ``.aux.xml`` unasked, so its bytes are no evidence."""
    own, *others = (_sampled_digest(each) for each in files if not each.name.endswith(".aux.xml"))
    return own, digest(*others) if others else ""


def _sampled_digest(path: Path) -> str:
    """Hashing all of every tile would read the whole data set, on every rank."""
    size, parts = path.stat().st_size, []
    with path.open("rb") as file:
        for start in np.linspace(0, max(size - _SAMPLED_BYTES, 0), 8).astype(int).tolist():
            file.seek(start)
            parts.append(file.read(_SAMPLED_BYTES))
    return digest(str(size), *parts)


def check_labels(labels: Raster, image: Raster) -> None:
    if labels.bands != 1:
        raise UsageError(
            f"{labels.path} has {labels.bands} bands. Labels need one, of class codes."
        )
    for placed, other in ((image, labels), (labels, image)):
        if placed.has_control_points and other.transform is not None:
            raise UsageError(
                f"{placed.path} is placed by control points and {other.path} on a map grid, so "
                "their pixels do not line up. Warp the first onto a grid, as with gdalwarp."
            )
    if labels.lies_on(image):
        return
    if labels.transform is None or image.transform is None:
        raise UsageError(
            f"{labels.path} is {labels.shape} and {image.path} is {image.shape}. Files without "
            "georeferencing must have equal shapes."
        )
    own, theirs = _bounds(labels), _bounds(image)
    if labels.crs and image.crs:
        try:
            theirs = np.array(transform_bounds(image.crs, labels.crs, *theirs))
        except Exception as error:
            raise UsageError(
                f"{labels.path} cannot be warped onto {image.path}: {error}"
            ) from error
    # Bounds that cross the antimeridian come back reversed; decoding judges those.
    overlap = (own[:2] < theirs[2:]).all() and (theirs[:2] < own[2:]).all()
    if theirs[0] < theirs[2] and not overlap:
        raise _missed(labels, image)


def _missed(labels: Raster, image: Raster) -> UsageError:
    return UsageError(f"{labels.path} does not overlap {image.path}. Check the pair and their CRS.")


def _bounds(raster: Raster) -> Array:
    height, width = raster.shape
    pixels = np.array([(x, y, 1) for x in (0, width) for y in (0, height)])
    corners = np.reshape(raster.transform or (), (2, 3)) @ pixels.T
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)])


@contextlib.contextmanager
def _unchanged(raster: Raster) -> Iterator[Any]:
    with _opened(raster.path) as dataset:
        yield dataset
    contents = raster.content, raster.others_content
    if _stamp(raster.files) != raster.stamp and _contents(raster.files) != contents:
        raise FeedlineError(
            f"{raster.path} has changed since the source was opened. Open it again."
        )


def _row_windows(dataset: Any, pixel_bytes: int) -> Iterator[Window]:
    block = dataset.block_shapes[0][0]
    fitting = max(1, _ROWS_BYTES // (dataset.width * pixel_bytes))
    # Whole blocks where that is near the budget, so that none is decoded twice.
    rows = max(fitting // block, 1) * block if block <= 8 * fitting else fitting
    for top in range(0, dataset.height, rows):
        yield Window(0, top, dataset.width, min(rows, dataset.height - top))


def image_rows(image: Raster, bands: Sequence[int]) -> Iterator[Array]:
    with _unchanged(image) as dataset:
        for window in _row_windows(dataset, len(bands) * np.dtype(image.dtype).itemsize):
            yield dataset.read([band + 1 for band in bands], window=window)


def _has_mask_band(dataset: Any) -> bool:
    flags = dataset.mask_flag_enums[0]
    return MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags


def valid_rows(image: Raster, bands: Sequence[int]) -> Iterator[Array]:
    """1 unless all bands hold nodata, any is NaN, or a mask band says so. Alpha is data."""
    with _unchanged(image) as dataset:
        has_mask_band = _has_mask_band(dataset)
        for window in _row_windows(dataset, len(bands) * np.dtype(image.dtype).itemsize):
            pixels = dataset.read([band + 1 for band in bands], window=window)
            invalid = (pixels == image.nodata).all(axis=0) | (pixels != pixels).any(axis=0)
            if has_mask_band:
                invalid |= dataset.read_masks(1, window=window) == 0
            yield (~invalid)[None].view(np.uint8)


def label_rows(labels: Raster, image: Raster) -> Iterator[tuple[Array, Array]]:
    """Codes on the image's grid, by nearest neighbour, and where there are none."""
    with _unchanged(labels) as dataset, contextlib.ExitStack() as stack:
        warped, covered = not labels.lies_on(image), False
        if warped:
            dataset = stack.enter_context(_warped(dataset, labels, image))
        for window in _row_windows(dataset, 16):
            codes = dataset.read(1, window=window)
            missing = (codes != codes) | (codes == labels.nodata)
            if not warped and _has_mask_band(dataset):  # A warp has applied it already.
                missing |= dataset.read_masks(1, window=window) == 0
            covered = covered or not missing.all()
            yield codes, missing
    # Labels that are no data throughout are allowed, and look the same after a warp.
    if warped and not covered and labels.nodata is None:
        raise _missed(labels, image)


def _warped(dataset: Any, labels: Raster, image: Raster) -> Any:
    return WarpedVRT(
        dataset,
        src_crs=labels.crs or image.crs or _ANY_CRS,
        crs=image.crs or labels.crs or _ANY_CRS,
        transform=rasterio.Affine(*image.transform or ()),
        height=image.shape[0],
        width=image.shape[1],
        dtype=np.result_type(labels.dtype, np.float32).name,
        nodata=np.nan,
        tolerance=_WARP_TOLERANCE,
    )
