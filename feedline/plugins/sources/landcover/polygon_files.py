"""Reading GeoJSON, GeoPackage and shapefiles. Only this needs pyogrio."""

import contextlib
import importlib.util
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from feedline.core.batch import Array
from feedline.core.errors import UsageError, listing, unknown
from feedline.plugins.sources.landcover.places import Place, as_path

VECTOR_SUFFIXES = (".geojson", ".json", ".gpkg", ".shp", ".fgb", ".kml", ".zip")
#: The other files that make up a shapefile.
SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg", ".qix", ".qmd", ".sbn", ".sbx")


class Features(NamedTuple):
    #: Shapely's, in the order of the file.
    shapes: Array
    #: The attribute's value for each, if one was asked for.
    values: Array | None
    crs: str | None


def holds_polygons(place: Place) -> bool:
    return as_path(place).suffix.lower() in VECTOR_SUFFIXES


def read_features(
    place: Place, attribute: str | Literal[False] | None, layer: str | None, remedy: str
) -> Features:
    """``remedy`` is for a file of several layers. Without an attribute, the file must have none."""
    if not all(map(importlib.util.find_spec, ("pyogrio", "shapely"))):
        raise UsageError(f"reading {place} needs pyogrio. Install the polygons extra of Feedline.")
    import pyogrio
    import shapely

    try:
        with _local(place) as file:
            layer = _chosen_layer(place, pyogrio.list_layers(file), layer, remedy)
            names = pyogrio.read_info(file, layer)["fields"].tolist()
            wanted = _chosen_attribute(place, names, attribute)
            about, _, geometry, columns = pyogrio.raw.read(
                file, layer, columns=wanted, force_2d=True
            )
        shapes = shapely.from_wkb(geometry, on_invalid="fix")
    except (RuntimeError, shapely.errors.ShapelyError) as error:
        raise UsageError(f"{place} cannot be read as polygons ({error}).") from error
    values = columns[0] if wanted else None
    kept = ~(shapely.is_missing(shapes) | shapely.is_empty(shapes))
    kept &= True if values is None else np.array([not _is_blank(v) for v in values.tolist()], bool)
    if not kept.all():
        lacking = f"no shape or no {attribute!r}" if wanted else "no shape"
        warnings.warn(
            f"{(~kept).sum():,} of {len(kept):,} features of {place} have {lacking}, and are left "
            "out.",
            stacklevel=2,
        )
    shapes = shapes[kept]
    _check_shapes(place, shapes, about["crs"])
    return Features(shapes, None if values is None else values[kept], about["crs"])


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


def _is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _check_shapes(place: Place, shapes: Array, crs: str | None) -> None:
    import rasterio
    import shapely

    if len(others := shapes[shapely.get_dimensions(shapes) < 2]):
        raise UsageError(
            f"{place} has {len(others):,} features that cover no area, such as a "
            f"{others[0].geom_type}. Buffer them into polygons, or remove them."
        )
    is_in_degrees = crs and rasterio.CRS.from_user_input(crs).is_geographic
    if len(shapes) and is_in_degrees and (np.abs(shapely.total_bounds(shapes)[1::2]) > 90).any():
        raise UsageError(
            f"{place} counts as longitude and latitude, as GeoJSON does unless it names a CRS, but "
            "it has latitudes beyond 90. Save it with its real CRS, or check the order of its axes."
        )
