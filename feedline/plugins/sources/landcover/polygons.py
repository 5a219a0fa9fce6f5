"""Polygons: reading their files, and burning them onto the pixels of an image."""

import contextlib
import dataclasses
import importlib.util
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from rasterio import CRS, Affine
from rasterio.features import rasterize
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.digest import digest
from feedline.core.errors import UsageError, listing, unknown, warn
from feedline.core.runtime.locks import cached_property
from feedline.plugins.sources.landcover import ground
from feedline.plugins.sources.landcover.places import Place, as_path
from feedline.plugins.sources.landcover.rasters import Raster, quietly

VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp", ".fgb", ".kml", ".zip")
#: The other files that make up a shapefile.
SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg", ".qix", ".qmd", ".sbn", ".sbx")
# An edge that is straight in one CRS bends a little in another.
_MARGIN = 0.05


@dataclass(frozen=True, eq=False)
class Polygons:
    path: Place
    #: Shapely's, in the order of the file.
    shapes: Array
    crs: str | None
    #: Each one's class: a whole number, or text until ``numbered``. None if all are one class.
    classes: Array | None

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


def holds_polygons(place: Place) -> bool:
    return as_path(place).suffix.lower() in VECTOR_SUFFIXES


def read_polygons(
    place: Place, attribute: str | Literal[False] | None, layer: str | None, remedy: str
) -> Polygons:
    """``remedy`` is for a file of several layers. Without an attribute, the file must have none."""
    if not all(map(importlib.util.find_spec, ("pyogrio", "shapely"))):
        raise UsageError(f"reading {place} needs pyogrio. Install the polygons extra of Feedline.")
    import pyogrio
    import shapely

    try:
        with _local(place) as file:
            layer = _chosen_layer(place, pyogrio.list_layers(file), layer, remedy)
            info = pyogrio.read_info(file, layer)
            # A file without features, as for a tile with nothing on it, has no attributes either.
            wanted = (
                _chosen_attribute(place, info["fields"].tolist(), attribute)
                if info["features"]
                else []
            )
            about, _, geometry, columns = pyogrio.raw.read(
                file, layer, columns=wanted, force_2d=True
            )
        shapes = shapely.from_wkb(geometry, on_invalid="fix")
    except (RuntimeError, shapely.errors.ShapelyError) as error:
        raise UsageError(f"{place} cannot be read as polygons ({error}).") from error
    values = columns[0] if wanted else np.zeros(0) if attribute else None
    kept = ~(shapely.is_missing(shapes) | shapely.is_empty(shapes))
    kept &= True if values is None else np.array([not _is_blank(v) for v in values.tolist()], bool)
    if not kept.all():
        lacking = f"no shape or no {attribute!r}" if wanted else "no shape"
        warn(
            f"{(~kept).sum():,} of {len(kept):,} features of {place} have {lacking}, and are left "
            "out."
        )
    shapes = shapes[kept]
    _check_shapes(place, shapes, about["crs"])
    classes = None if values is None else _as_classes(place, values[kept])
    return Polygons(place, shapes, about["crs"], classes)


@contextlib.contextmanager
def _local(place: Place) -> Iterator[Path]:
    if isinstance(place, Path):
        yield place
        return
    if (suffix := as_path(place).suffix.lower()) == ".shp":
        raise UsageError(f"{place} is one of a shapefile's several files. Give a .zip of them all.")
    folder, name = place.files.stores.around(place.url)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            (copy := Path(scratch, f"polygons{suffix}")).write_bytes(folder.read(name))
        except FileNotFoundError:
            raise UsageError(f"{place} does not exist. Check the URL.") from None
        yield copy


def _chosen_layer(place: Place, layers: Array, layer: str | None, remedy: str) -> str:
    # QGIS keeps its styles in a layer without shapes.
    names = [name for name, kind in layers.tolist() if kind]
    if layer is not None and layer not in names:
        raise unknown("layer", layer, names, str(place))
    if layer is None and len(names) != 1:
        found = f"the layers {listing(names)}. {remedy}" if names else "no layer of shapes."
        raise UsageError(f"{place} has {found}")
    return layer or names[0]


def _chosen_attribute(
    place: Place, names: list[str], attribute: str | Literal[False] | None
) -> list[str]:
    if attribute is None and names:
        raise UsageError(
            f"say which attribute of {place} holds the class, as in attribute={names[0]!r}. It "
            f"has {listing(names)}. With attribute=False, every polygon is 1 and the rest 0."
        )
    if not attribute:
        return []
    # A shapefile's names are often in capitals.
    alike = [name for name in names if name.casefold() == attribute.casefold()]
    if attribute not in names and len(alike) != 1:
        raise unknown("attribute", attribute, names, str(place))
    return [attribute] if attribute in names else alike


def _as_classes(place: Place, values: Array) -> Array:
    if values.dtype.kind not in "biuf":
        return np.array([str(each).strip() for each in values], object)
    if (values != np.rint(values)).any():
        raise UsageError(f"that attribute of {place} holds fractions, not classes.")
    return values.astype(np.int64)


def _is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _check_shapes(place: Place, shapes: Array, crs: str | None) -> None:
    import shapely

    if len(others := shapes[shapely.get_dimensions(shapes) < 2]):
        raise UsageError(
            f"{place} has {len(others):,} features that cover no area, such as a "
            f"{others[0].geom_type}. Buffer them into polygons, or remove them."
        )
    is_in_degrees = crs and CRS.from_user_input(crs).is_geographic
    if len(shapes) and is_in_degrees and (np.abs(shapely.total_bounds(shapes)[1::2]) > 90).any():
        raise UsageError(
            f"{place} counts as longitude and latitude, as GeoJSON does unless it names a CRS, but "
            "it has latitudes beyond 90. Save it with its real CRS, or check the order of its axes."
        )
