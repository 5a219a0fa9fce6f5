"""Reading a label raster on the pixels of an image."""

from typing import Any

import numpy as np
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.errors import UsageError
from feedline.plugins.sources.landcover import ground
from feedline.plugins.sources.landcover.rasters import Raster

# GDAL interpolates between exactly transformed points, to within this many label pixels.
_WARP_TOLERANCE = 0.001
_ANY_CRS = "EPSG:3857"
_WARPED_AT_ONCE, _WARP_BLOCK_ROWS = 2**19, 128
_WIDEST_WARP, _SIDE_OF_WIDER = 2**15, 512


def check_labels(labels: Raster, image: Raster) -> None:
    if labels.bands != 1:
        raise UsageError(
            f"{labels.path} has {labels.bands} bands. Labels need one, of class codes."
        )
    ground.check_overlap(labels, image)


def warp_shape(image: Raster) -> tuple[int, int]:
    """The windows in which labels are warped.

    GDAL interpolates across each, so a pixel on the very edge of a label cell could get another
    label from another window. These follow from the image's width alone, and must stay.
    """
    if (width := image.shape[1]) > _WIDEST_WARP:
        return _SIDE_OF_WIDER, _SIDE_OF_WIDER
    return max(_WARPED_AT_ONCE // width // _WARP_BLOCK_ROWS, 1) * _WARP_BLOCK_ROWS, width


def read_labels(labels: Raster, image: Raster, window: Window) -> tuple[Array, Array]:
    """Codes by nearest neighbour, and where there are none."""
    with labels.reading() as dataset:
        if labels.lies_on(image):
            codes = dataset.read(1, window=window)
            return codes, _missing(labels, codes) | labels.masked_out(dataset, window)
        (top, bottom), columns = window.toranges()
        step = warp_shape(image)[0]
        bands = [((row, min(row + step, bottom)), columns) for row in range(top, bottom, step)]
        with _warped(dataset, labels, image) as warped:  # It applies the mask band.
            codes = np.concatenate([warped.read(1, window=band) for band in bands])
    missing = _missing(labels, codes)
    # Labels that are no data throughout are allowed, and look the same after a warp.
    if codes.shape == image.shape and labels.nodata is None and missing.all():
        raise ground.missed(labels.path, image)
    return codes, missing


def _missing(labels: Raster, codes: Array) -> Array:
    missing = codes != codes
    return missing if labels.nodata is None else missing | (codes == labels.nodata)


def _warped(dataset: Any, labels: Raster, image: Raster) -> Any:
    return WarpedVRT(
        dataset,
        src_crs=labels.crs or image.crs or _ANY_CRS,
        crs=image.crs or labels.crs or _ANY_CRS,
        transform=ground.affine(image),
        height=image.shape[0],
        width=image.shape[1],
        dtype=np.result_type(labels.dtype, np.float32).name,
        nodata=np.nan,
        tolerance=_WARP_TOLERANCE,
    )
