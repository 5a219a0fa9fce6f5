"""Where rasters lie, in relation to each other."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from rasterio import Affine
from rasterio.warp import transform as transform_points
from rasterio.warp import transform_bounds
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.errors import UsageError, warn
from feedline.plugins.sources.landcover.rasters import Raster

# Tiles of one product differ a little in resolution.
_OTHER_RESOLUTION = 1.05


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


def warn_of_same_ground(images: Sequence[Raster], bands: int) -> None:
    """Warn if two tiles cover the same ground, as the band files of one scene do."""
    by_crs = collections.defaultdict(list)
    for image in images:
        if image.transform:
            by_crs[image.crs].append(image)
    for group in by_crs.values():
        if pair := _at_other_resolutions(group) or (bands == 1 and _on_one_grid(group)):
            first, second = pair
            warn(
                f"{first.path} and {second.path} cover the same ground, with pixels of "
                f"{pixel_size(first):g} and {pixel_size(second):g}, but are separate tiles, which "
                "split() may put into different parts. If they are one scene's bands or dates, "
                "give them as an inner list: images=[[first, second]]."
            )
            return


def _at_other_resolutions(images: list[Raster]) -> tuple[Raster, Raster] | None:
    sizes = np.array([pixel_size(image) for image in images])
    if not (coarser := np.flatnonzero(sizes > _OTHER_RESOLUTION * sizes.min()).tolist()):
        return None
    lows, highs = np.split(np.array([bounds(image) for image in images]), 2, axis=1)
    areas = (highs - lows).prod(axis=1)
    for one in coarser:
        shared = (np.minimum(highs, highs[one]) - np.maximum(lows, lows[one])).clip(0).prod(axis=1)
        is_finer = _OTHER_RESOLUTION * sizes < sizes[one]
        if (found := is_finer & (2 * shared > np.minimum(areas, areas[one]))).any():
            return images[int(found.argmax())], images[one]
    return None


def _on_one_grid(images: list[Raster]) -> tuple[Raster, Raster] | None:
    seen: dict[object, Raster] = {}
    for image in images:
        if (first := seen.setdefault((image.shape, image.transform), image)).path != image.path:
            return first, image
    return None
