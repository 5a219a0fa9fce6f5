"""Where rasters lie, in relation to each other."""

import math

import numpy as np
from rasterio import Affine
from rasterio.warp import transform as transform_points
from rasterio.warp import transform_bounds
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.errors import UsageError
from feedline.plugins.sources.landcover.rasters import Raster


def affine(raster: Raster) -> Affine:
    return Affine(*raster.transform or ())


def pixel_size(raster: Raster) -> float:
    return math.sqrt(abs(affine(raster).determinant))


def on_map(raster: Raster, columns: Array, rows: Array) -> tuple[Array, Array]:
    return moved(affine(raster), columns, rows)


def moved(by: Affine, xs: Array, ys: Array) -> tuple[Array, Array]:
    """Without rotation, a row of xs and a column of ys stay a row and a column."""
    return (
        by.a * xs + by.c + (by.b * ys if by.b else 0),
        by.e * ys + by.f + (by.d * xs if by.d else 0),
    )


def bounds(raster: Raster, window: Window | None = None, crs: str | None = None) -> Array:
    """Left, bottom, right and top. Across the antimeridian, left is beyond right."""
    whole = Window(0, 0, raster.shape[1], raster.shape[0])
    rows, columns = np.array((window or whole).toranges())
    xs, ys = on_map(raster, columns, rows[:, None])
    found = xs.min(), ys.min(), xs.max(), ys.max()
    return np.array(transform_bounds(raster.crs, crs, *found) if differ(raster.crs, crs) else found)


def differ(crs: str | None, other: str | None) -> bool:
    """A file that names no CRS is taken to have that of its partner."""
    return bool(crs and other and crs != other)


def reprojected(crs: str | None, to: str | None, xs: Array, ys: Array) -> tuple[Array, Array]:
    if not differ(crs, to):
        return xs, ys
    xs, ys = np.broadcast_arrays(xs, ys)
    new_xs, new_ys = transform_points(crs, to, xs.ravel(), ys.ravel())
    return np.reshape(new_xs, xs.shape), np.reshape(new_ys, ys.shape)


def pixels_under(raster: Raster, grid: Raster, rows: Array, columns: Array) -> tuple[Array, Array]:
    """The raster's row and column under the centre of each of these pixels of the grid."""
    xs, ys = reprojected(grid.crs, raster.crs, *on_map(grid, columns + 0.5, rows[:, None] + 0.5))
    # A centre may lie on an edge, where rounding errors must not decide.
    columns, rows = (np.floor(each + 1e-6) for each in moved(~affine(raster), xs, ys))
    return rows.astype(np.int64), columns.astype(np.int64)


def check_overlap(raster: Raster, image: Raster) -> None:
    """Raise unless the raster can be resampled onto the pixels of the image."""
    for placed, other in ((image, raster), (raster, image)):
        if placed.has_control_points and other.transform is not None:
            raise UsageError(
                f"{placed.path} is placed by control points and {other.path} on a map grid, so "
                "their pixels do not line up. Warp the first onto a grid, as with gdalwarp."
            )
    if raster.lies_on(image):
        return
    if raster.transform is None or image.transform is None:
        raise UsageError(
            f"{raster.path} is {raster.shape} and {image.path} is {image.shape}. Files without "
            "georeferencing must have equal shapes."
        )
    try:
        own, theirs = bounds(raster), bounds(image, crs=raster.crs)
    except Exception as error:
        raise UsageError(f"{raster.path} cannot be warped onto {image.path}: {error}") from error
    overlap = (own[:2] < theirs[2:]).all() and (theirs[:2] < own[2:]).all()
    if theirs[0] < theirs[2] and not overlap:
        raise missed(raster.path, image)


def missed(path: object, image: Raster) -> UsageError:
    return UsageError(f"{path} does not overlap {image.path}. Check the pair and their CRS.")
