"""Regions of interest: which patches lie wholly inside."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.errors import UsageError
from feedline.plugins.sources.landcover import ground
from feedline.plugins.sources.landcover.arguments import Roi
from feedline.plugins.sources.landcover.grid import Panel
from feedline.plugins.sources.landcover.places import Finder
from feedline.plugins.sources.landcover.polygons import Polygons, read_polygons
from feedline.plugins.sources.landcover.rasters import Raster
from feedline.storage.urls import redacted

# A patch counts from near the centres of its outer pixels, so that rounding decides nothing.
_INSET = 0.49
# Reprojection opens hairline gaps between polygons that touch.
_SEAM = 0.1


def _edges(panel: Panel) -> tuple[Array, Array, Array, Array]:
    """Left, top, right and bottom of each patch, in pixels, as rows and columns."""
    (height, width), tops, lefts = panel.patch, panel.tops[:, None], panel.lefts
    return lefts + _INSET, tops + _INSET, lefts + width - _INSET, tops + height - _INSET


@dataclass(frozen=True)
class Bounds:
    left: float
    bottom: float
    right: float
    top: float

    @property
    def content(self) -> str:
        return str(self)

    def check(self, images: Sequence[Raster]) -> None:
        if not (self.left < self.right and self.bottom < self.top):
            raise UsageError("roi= must be (left, bottom, right, top), each below its opposite.")
        for image in images:
            if image.transform is None:
                raise UsageError(f"{image.path} is not on a map grid, so roi= has no place on it.")
            if ground.differ(image.crs, images[0].crs):
                raise UsageError(
                    f"bounds are in the imagery's CRS, but {image.path} and {images[0].path} have "
                    "different ones. Give roi= a polygon file."
                )
        if not any(map(self.reaches, images)):
            own = tuple(ground.bounds(images[0]).tolist())
            raise UsageError(
                f"roi= does not overlap {images[0].path}, which has the bounds {own}. Give them in "
                "its CRS."
            )

    def reaches(self, image: Raster, window: Window | None = None) -> bool:
        left, bottom, right, top = ground.bounds(image, window).tolist()
        return left < self.right and self.left < right and bottom < self.top and self.bottom < top

    def holds(self, image: Raster, panel: Panel) -> Array:
        left, top, right, bottom = _edges(panel)
        inside = np.ones(panel.shape, bool)
        for corner in ((left, top), (right, top), (left, bottom), (right, bottom)):
            xs, ys = ground.on_map(image, *corner)
            inside &= (self.left <= xs) & (xs <= self.right)
            inside &= (self.bottom <= ys) & (ys <= self.top)
        return inside


@dataclass(frozen=True)
class Outline:
    polygons: Polygons

    @property
    def content(self) -> str:
        return self.polygons.content

    def check(self, images: Sequence[Raster]) -> None:
        if not any(map(self.reaches, images)):
            raise self.polygons.missed(images[0])

    def reaches(self, image: Raster, window: Window | None = None) -> bool:
        return bool(len(self.polygons.near(image, window)))

    def holds(self, image: Raster, panel: Panel) -> Array:
        import shapely

        shapes = self.polygons.in_pixels(self.polygons.near(image, panel.window), image)
        left, top, right, bottom = edges = _edges(panel)
        around = shapely.box(left.min(), top.min(), right.max(), bottom.max())
        parts = shapely.intersection(shapely.make_valid(shapes), around.buffer(1))
        outline = shapely.union_all(shapely.buffer(parts, _SEAM))
        shapely.prepare(outline)
        if (is_inside := outline.covers(around)) or outline.disjoint(around):
            return np.full(panel.shape, is_inside)
        return shapely.covers(outline, shapely.box(*edges))


Region = Bounds | Outline


def as_region(given: Roi, finder: Finder) -> Region | None:
    if given is None:
        return None
    if isinstance(given, tuple):
        return Bounds(*given)
    if not finder.is_one_file(given):
        raise UsageError(
            f"roi= takes one polygon file or four bounds, and there is no file at "
            f"{redacted(str(given))}."
        )
    (place,) = finder.find(given, ())
    return Outline(read_polygons(place, False, None, "Save the region as a file of its own."))
