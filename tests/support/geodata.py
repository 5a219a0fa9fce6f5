"""Rasters and polygon files for the land-cover tests."""

import numpy as np
import pyogrio.raw
import rasterio
import rasterio.features
import shapely
from rasterio.transform import from_origin
from rasterio.warp import transform_geom

import feedline as fl

RNG = np.random.default_rng(0)
CRS, ORIGIN = "EPSG:32617", (500_000, 4_000_000)


def landcover(**arguments):
    return fl.source("landcover", **arguments)


def write(path, pixels, origin=ORIGIN, pixel=1, **profile):
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    if origin:
        profile = {"crs": CRS, "transform": from_origin(*origin, pixel, pixel)} | profile
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **profile
    ) as f:
        f.write(pixels)
    return path


def imagery(bands=4, height=40, width=50):
    return RNG.integers(0, 256, (bands, height, width), np.uint8)


def codes(height=40, width=50):
    return RNG.integers(1, 7, (height, width), np.uint8)


def pixels_of(path):
    with rasterio.open(path) as dataset:
        return dataset.read()


def cut(pixels, sample):
    height, width = sample["image"].shape[1:]
    return pixels[
        ..., sample["row"] : sample["row"] + height, sample["col"] : sample["col"] + width
    ]


def pixels_in(patches, shape):
    seen = np.zeros(shape, bool)
    for sample in patches:
        cut(seen, sample)[:] = True
    return seen


def over_pixels(top, left, bottom, right):
    """A rectangle on the map, over those pixels of what ``write`` makes by default."""
    return shapely.box(ORIGIN[0] + left, ORIGIN[1] - bottom, ORIGIN[0] + right, ORIGIN[1] - top)


def write_polygons(path, shapes, columns=None, crs=CRS, given_in=CRS, **options):
    if crs and crs != given_in:
        shapes = [
            each and shapely.geometry.shape(transform_geom(given_in, crs, each)) for each in shapes
        ]
    arrays = [
        np.array(values, object if isinstance(values[0], str) else None)
        for values in (columns or {}).values()
    ]
    options = {"geometry_type": "Unknown", "crs": crs} | options
    pyogrio.raw.write(path, shapely.to_wkb(shapes), arrays, [*(columns or {})], **options)
    return path


def zion_as_delivered(data, folder):
    """Real imagery as a file for each band, one of them at 60 m, and real labels as polygons."""
    zion = data / "landcover" / "zion"
    with rasterio.open(zion / "landsat8_b2345.tif") as scene:
        for number, band in enumerate(scene.read(), 2):
            step = 2 if number == 5 else 1
            place = {"crs": scene.crs, "transform": scene.transform * rasterio.Affine.scale(step)}
            write(folder / "scene" / f"zion_B{number}.tif", band[::step, ::step], **place)
        bounds, crs = scene.bounds, scene.crs
    names = {2: "developed", 3: "barren", 4: "forest", 5: "shrub"}
    with rasterio.open(zion / "nlcd2011.tif") as labels:
        window = labels.window(*rasterio.warp.transform_bounds(crs, labels.crs, *bounds))
        window = window.round_offsets().round_lengths()
        groups = rasterio.features.sieve(labels.read(1, window=window) // 10, 8)
        place = {"mask": np.isin(groups, [*names]), "transform": labels.window_transform(window)}
        found = list(rasterio.features.shapes(groups, **place))
        shapes = [shapely.geometry.shape(shape) for shape, _ in found]
        columns = {"cover": [names[value] for _, value in found]}
        write_polygons(folder / "labels.gpkg", shapes, columns, "EPSG:4326", labels.crs)


def write_mosaic(folder, side=100_000, tile=4_000):
    """A VRT of many links to a few tiles of noise, and the bytes that its files add up to."""
    form = {"tiled": True, "compress": "deflate", "zlevel": 1}
    originals = [write(folder / f"{n}.tif", imagery(1, tile, tile), **form) for n in range(3)]
    (folder / "tiles").mkdir()
    sources = []
    for number, (row, column) in enumerate(np.ndindex(side // tile, side // tile)):
        (folder / "tiles" / f"{number}.tif").hardlink_to(originals[number % 3])
        size = f'xSize="{tile}" ySize="{tile}"'
        sources.append(
            f'<SimpleSource><SourceFilename relativeToVRT="1">tiles/{number}.tif</SourceFilename>'
            f'<SrcRect xOff="0" yOff="0" {size}/>'
            f'<DstRect xOff="{column * tile}" yOff="{row * tile}" {size}/></SimpleSource>'
        )
    (folder / "mosaic.vrt").write_text(
        f'<VRTDataset rasterXSize="{side}" rasterYSize="{side}"><SRS>{CRS}</SRS>'
        f"<GeoTransform>{ORIGIN[0]}, 1, 0, {ORIGIN[1]}, 0, -1</GeoTransform>"
        f'<VRTRasterBand dataType="Byte" band="1">{"".join(sources)}</VRTRasterBand></VRTDataset>'
    )
    return folder / "mosaic.vrt", sum(file.stat().st_size for file in (folder / "tiles").iterdir())
