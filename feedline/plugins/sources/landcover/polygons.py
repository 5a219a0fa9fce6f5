"""Polygons in any CRS, and burning them onto the pixels of an image."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from rasterio import Affine
from rasterio.features import rasterize
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.digest import digest
from feedline.core.errors import UsageError, unknown
from feedline.core.locks import cached_property
from feedline.plugins.sources.landcover import ground
from feedline.plugins.sources.landcover.datasets import quietly
from feedline.plugins.sources.landcover.places import Place
from feedline.plugins.sources.landcover.polygon_files import Features
from feedline.plugins.sources.landcover.rasters import Raster

# An edge that is straight in one CRS bends a little in another.
_MARGIN = 0.05


@dataclass(frozen=True, eq=False)
class Polygons:
    path: Place
    shapes: Array
    crs: str | None
    #: Each one's class: a whole number, or text until ``numbered``. None if all are one class.
    classes: Array | None

    @classmethod
    def of(cls, path: Place, features: Features) -> "Polygons":
        classes = features.values
        if classes is not None and classes.dtype.kind in "biuf":
            if (classes != np.rint(classes)).any():
                raise UsageError(f"that attribute of {path} holds fractions, not classes.")
            classes = classes.astype(np.int64)
        elif classes is not None:
            classes = np.array([str(each).strip() for each in classes], object)
        return cls(path, features.shapes, features.crs, classes)

    @property
    def texts(self) -> set[str]:
        is_text = self.classes is not None and self.classes.dtype == object
        return set(self.codes.tolist()) if is_text else set()

    @cached_property
    def codes(self) -> Array:
        return np.ones(len(self.shapes), np.int64) if self.classes is None else self.classes

    @property
    def dtype(self) -> str:
        low, high = (int(each) for each in (self.codes.min(initial=0), self.codes.max(initial=0)))
        return np.result_type(np.min_scalar_type(low), np.min_scalar_type(high)).name

    @cached_property
    def content(self) -> str:
        import shapely

        points, owners = shapely.get_coordinates(self.shapes, return_index=True)
        codes = "" if self.classes is None else self.classes
        return digest(points, owners.astype(np.int64), codes, self.crs or "")

    @cached_property
    def _tree(self) -> Any:
        import shapely

        return shapely.STRtree(self.shapes)

    def numbered(self, numbers: Mapping[str, int]) -> "Polygons":
        if lacking := sorted(self.texts - numbers.keys()):
            raise UsageError(
                f"{self.path}: {unknown('class', lacking[0], numbers, 'class_names=')}"
            )
        if self.codes.dtype != object:
            return self
        codes = np.array([numbers[text] for text in self.codes], np.int64)
        return dataclasses.replace(self, classes=codes)

    def missed(self, image: Raster) -> UsageError:
        if self.crs:
            return ground.missed(self.path, image)
        return UsageError(
            f"{self.path} names no CRS, and in that of {image.path} it does not overlap it. Save "
            "it with its CRS, which a shapefile keeps in a .prj file."
        )

    def near(self, image: Raster, window: Window | None = None) -> Array:
        """The numbers of those that may reach into the window, ascending."""
        import shapely

        if image.transform is None:
            raise UsageError(
                f"{image.path} is not on a map grid, so the polygons of {self.path} have no place "
                "on it. Georeference it, as with gdalwarp."
            )
        left, bottom, right, top = ground.bounds(image, window, self.crs)
        left, right = (left, right) if left <= right else (-180, 180)
        margin = _MARGIN * (top - bottom) if ground.differ(self.crs, image.crs) else 0
        around = shapely.box(left - margin, bottom - margin, right + margin, top + margin)
        return np.sort(self._tree.query(around))

    def in_pixels(self, numbers: Array, image: Raster) -> Array:
        """Only their corners are reprojected, as GIS programs do."""
        import shapely

        def move(points: Array) -> Array:
            on_map = ground.reprojected(self.crs, image.crs, *points.T)
            return np.stack(ground.moved(~ground.affine(image), *on_map), axis=1)

        return shapely.transform(self.shapes[numbers], move) if len(numbers) else self.shapes[:0]

    def burn(self, image: Raster, window: Window) -> tuple[Array, Array]:
        """The code of the last polygon that holds each pixel's centre, and where none does."""
        numbers, shape = self.near(image, window), (window.height, window.width)
        owners = np.zeros(shape, np.int32)
        if len(numbers):
            shapes = zip(self.in_pixels(numbers, image), range(1, len(numbers) + 1), strict=True)
            corner = Affine.translation(window.col_off, window.row_off)
            with quietly():
                rasterize(list(shapes), out=owners, transform=corner)
        codes = np.append(0, self.codes[numbers]).astype(self.dtype)[owners]
        # Around polygons of a single class lies the class 0.
        return codes, np.zeros(shape, bool) if self.classes is None else owners == 0
