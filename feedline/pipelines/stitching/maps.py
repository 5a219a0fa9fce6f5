"""Writing a tile's cells as a GeoTIFF."""

import os
import secrets
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from PIL import ImageColor
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.errors import UsageError
from feedline.pipelines.stitching.canvas import SIDE, Cell

_SUFFIXES = (".tif", ".tiff")
_FORM = {"tiled": True, "compress": "deflate", "bigtiff": "if_safer", "sparse_ok": True}
_GDAL_CACHE_BYTES = 64 * 2**20


def map_files(path: Path, tiles: list[dict[str, Any]], overwrite: bool) -> list[Path]:
    """Where the map of each tile goes."""
    if path.suffix.lower() not in _SUFFIXES:
        if path.is_file():
            raise UsageError(f"{path} is a file, and no GeoTIFF. Give a folder, or a name in .tif.")
        # A name may have come with a shard set, and must not lead out of the folder.
        names = [Path(*(p for p in t["name"].split("/") if p.strip("."))).as_posix() for t in tiles]
        repeated = len({*names}) < len(names)
        files = [
            path / (f"{n}-{own}.tif" if repeated else f"{own}.tif") for n, own in enumerate(names)
        ]
    elif len(tiles) == 1:
        files = [path]
    else:
        raise UsageError(
            f"these patches come from {len(tiles):,} tiles, and each gets a map of its own. Give "
            f"stitch() a folder, not {path}."
        )
    if not overwrite and (taken := next((file for file in files if file.exists()), None)):
        raise UsageError(f"{taken} exists. Choose another path, or give overwrite=True.")
    return files


@dataclass(frozen=True)
class MapForm:
    bands: int
    dtype: np.dtype[Any]
    nodata: float
    colours: Mapping[int, str]


def write_map(
    file: Path, tile: dict[str, Any], form: MapForm, cells: Iterable[tuple[Cell, Array]]
) -> None:
    """It appears whole, or not at all."""
    height, width = tile["shape"]
    transform = rasterio.Affine(*tile["transform"]) if tile["transform"] else None
    profile = {"crs": tile["crs"], "transform": transform, "nodata": form.nodata, **_FORM}
    file.parent.mkdir(parents=True, exist_ok=True)
    part = file.with_name(f".{file.name}.{secrets.token_hex(8)}.part")
    try:
        with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES), warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            sizes = width, height, form.bands
            with rasterio.open(part, "w", "GTiff", *sizes, dtype=form.dtype, **profile) as raster:
                if form.colours and form.bands == 1 and form.dtype in (np.uint8, np.uint16):
                    raster.write_colormap(
                        1, {v: ImageColor.getrgb(c) for v, c in form.colours.items()}
                    )
                for (_, row, column), pixels in cells:
                    pixels = pixels[:, : height - row * SIDE, : width - column * SIDE]
                    window = Window(column * SIDE, row * SIDE, pixels.shape[2], pixels.shape[1])
                    raster.write(pixels, window=window)
        # What GIS programs put beside an earlier map would be shown in place of this one.
        for ending in (".aux.xml", ".ovr"):
            file.with_name(file.name + ending).unlink(missing_ok=True)
        os.replace(part, file)
    finally:
        part.unlink(missing_ok=True)
