"""Opening the files of each tile, and checking that they go together."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np

from feedline.core.errors import UsageError
from feedline.plugins.sources.landcover import rasters
from feedline.plugins.sources.landcover.label_rasters import check_labels
from feedline.plugins.sources.landcover.labelling import Labels
from feedline.plugins.sources.landcover.layout import TileFiles
from feedline.plugins.sources.landcover.places import Place
from feedline.plugins.sources.landcover.polygon_files import holds_polygons, read_features
from feedline.plugins.sources.landcover.polygons import Polygons
from feedline.plugins.sources.landcover.rasters import Raster
from feedline.plugins.sources.landcover.remote_files import RemoteFiles
from feedline.plugins.sources.landcover.scenes import Scene

LABEL_FIELDS = ("mask", "coarse")


@dataclass(frozen=True)
class Headers:
    name: str
    scene: Scene
    labels: dict[str, Labels]


@dataclass(frozen=True)
class Inspector:
    remote: RemoteFiles
    patch: tuple[int, int]
    image_nodata: float | None
    scaled: bool
    attribute: str | Literal[False] | None
    layer: str | None

    def labels(self, place: Place) -> Labels:
        if not holds_polygons(place):
            return rasters.inspect(place, self.remote)
        features = read_features(place, self.attribute, self.layer, "Choose one with layer=.")
        return Polygons.of(place, features)

    def headers(self, tile: TileFiles, labels: dict[str, Labels], shared: set[Place]) -> Headers:
        """``shared`` are the label files that several tiles have."""
        scene = Scene.of([self._image(place) for place in tile.images], self.scaled)
        image = scene.grid
        if image.shape[0] < self.patch[0] or image.shape[1] < self.patch[1]:
            raise UsageError(
                f"{image.path} is {image.shape}, smaller than a patch of {self.patch}. Lower patch."
            )
        for each in labels.values():
            if isinstance(each, Raster):
                check_labels(each, image)
                if each.path in shared and not (each.transform and image.transform):
                    raise UsageError(
                        f"{each.path} is given for several images, which takes georeferencing."
                    )
        return Headers(tile.name, scene, labels)

    def _image(self, place: Place) -> Raster:
        if holds_polygons(place):
            raise UsageError(f"{place} holds polygons, not pixels. Give it as masks= or roi=.")
        image = rasters.inspect(place, self.remote)
        if (given := self.image_nodata) is None:
            return image
        if (dtype := np.dtype(image.dtype)).kind == "f":
            given = float(dtype.type(given))
        elif not (
            float(given).is_integer() and np.iinfo(dtype).min <= given <= np.iinfo(dtype).max
        ):
            raise UsageError(f"{image.path} is {dtype}, which cannot hold image_nodata={given:g}.")
        return dataclasses.replace(image, nodata=given)
