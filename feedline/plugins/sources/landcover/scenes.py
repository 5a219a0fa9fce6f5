"""A tile's rasters on one grid: its imagery, which may be several files, and its labels."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window

from feedline.core.batch import Array
from feedline.core.digest import digest
from feedline.core.errors import UsageError
from feedline.core.runtime.locks import cached_property
from feedline.plugins.sources.landcover import ground
from feedline.plugins.sources.landcover.codes import colour_codes
from feedline.plugins.sources.landcover.rasters import Raster

# GDAL interpolates between exactly transformed points, to within this many label pixels.
_WARP_TOLERANCE = 0.001
_ANY_CRS = "EPSG:3857"
_WARPED_AT_ONCE, _WARP_BLOCK_ROWS = 2**19, 128
_WIDEST_WARP, _SIDE_OF_WIDER = 2**15, 512


@dataclass(frozen=True)
class Scene:
    rasters: tuple[Raster, ...]
    #: The one on whose pixels everything lies.
    grid: Raster
    scaled: bool

    @classmethod
    def of(cls, rasters: Sequence[Raster], scaled: bool) -> "Scene":
        grid = rasters[0]
        for other in rasters[1:]:
            ground.check_overlap(other, grid)
            if other.transform and grid.transform and _is_finer(other, grid):
                grid = other
        for raster in rasters:
            if raster.nodata is None and not _covers(raster, grid):
                raise UsageError(
                    f"{raster.path} covers only a part of {grid.path}, and has no value for no "
                    "data to fill the rest with. Give image_nodata=."
                )
        return cls(tuple(rasters), grid, scaled)

    @property
    def bands(self) -> int:
        return sum(raster.bands for raster in self.rasters)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        stored = np.result_type(*(raster.dtype for raster in self.rasters))
        return np.dtype(np.float32) if self.scaled and stored != np.float64 else stored

    @cached_property
    def content(self) -> str:
        own = [raster.content for raster in self.rasters]
        return own[0] if len(own) == 1 else digest(*own)

    @property
    def may_lack_data(self) -> bool:
        return any(
            r.nodata is not None or r.has_mask_band or "float" in r.dtype for r in self.rasters
        )

    @property
    def unscaled(self) -> list[Raster]:
        """The files that declare no scale or offset."""
        return [r for r in self.rasters if {*r.scales} == {1} and {*r.offsets} == {0}]

    @cached_property
    def scales(self) -> list[tuple[float, float]]:
        """The scale and offset that each band declares."""
        return [pair for r in self.rasters for pair in zip(r.scales, r.offsets, strict=True)]

    @property
    def scaling(self) -> str:
        """Empty unless it changes some value."""
        return str(self.scales) if self.scaled and len(self.unscaled) < len(self.rasters) else ""

    def nodata_by_file(self, bands: Sequence[int]) -> Iterator[dict[str, list[Any]]]:
        """For each file that has one: its bands in a sample, and the value that each then holds."""
        for raster, own, places in self._parts(bands):
            if raster.nodata is not None and math.isfinite(raster.nodata):
                held = np.full((len(own), 1, 1), raster.nodata)
                held = self._scaled(raster, own, held).astype(self.dtype) if self.scaled else held
                yield {"bands": places, "values": held.ravel().tolist()}

    def read(self, bands: Sequence[int], window: Window) -> Array:
        parts = []
        for raster, own, places in self._parts(bands):
            read = functools.partial(_pixels, own)
            pixels = self._on_grid(raster, window, read, raster.nodata)
            parts.append((places, self._scaled(raster, own, pixels) if self.scaled else pixels))
        if len(parts) == 1:
            return parts[0][1].astype(self.dtype, copy=False)
        stacked = np.empty((len(bands), window.height, window.width), self.dtype)
        for places, pixels in parts:
            stacked[places] = pixels
        return stacked

    def valid(self, bands: Sequence[int], window: Window) -> Array:
        """One plane, true where every file has data."""
        planes = (
            self._on_grid(raster, window, functools.partial(_valid, own, raster), False)
            for raster, own, _ in self._parts(bands)
        )
        return functools.reduce(np.logical_and, planes)

    def _parts(self, bands: Sequence[int]) -> Iterator[tuple[Raster, list[int], list[int]]]:
        """The files that have some of the bands: which of their own, and where those go."""
        first = 0
        for raster in self.rasters:
            places = [n for n, band in enumerate(bands) if 0 <= band - first < raster.bands]
            if places:
                yield raster, [bands[place] - first for place in places], places
            first += raster.bands

    def _scaled(self, raster: Raster, bands: list[int], pixels: Array) -> Array:
        scales, offsets = np.array([raster.scales, raster.offsets])[:, bands, None, None]
        return pixels * scales + offsets

    def _on_grid(
        self,
        raster: Raster,
        window: Window,
        read: Callable[[Any, Window], Array],
        outside: float | None,
    ) -> Array:
        """By nearest neighbour. GDAL's warp would take a band that is tagged alpha for a mask."""
        if raster.lies_on(self.grid):
            with raster.reading() as dataset:
                return read(dataset, window)
        wanted = (np.arange(*each) for each in window.toranges())
        rows, columns = ground.pixels_under(raster, self.grid, *wanted)
        held_rows, held_columns = _held(raster, rows, columns)
        top, left = int(held_rows.min()), int(held_columns.min())
        part = Window.from_slices((top, held_rows.max() + 1), (left, held_columns.max() + 1))
        with raster.reading() as dataset:
            pixels = read(dataset, part)[:, held_rows - top, held_columns - left]
        if outside is not None:
            pixels[:, (rows != held_rows) | (columns != held_columns)] = outside
        return pixels


def _held(raster: Raster, rows: Array, columns: Array) -> tuple[Array, Array]:
    return rows.clip(0, raster.shape[0] - 1), columns.clip(0, raster.shape[1] - 1)


def _is_finer(raster: Raster, other: Raster) -> bool:
    """Two of the raster's pixels are measured in the other's CRS, whose unit may differ."""
    xs, ys = ground.on_map(raster, np.array([0, 1, 0]), np.array([0, 0, 1]))
    xs, ys = ground.reprojected(raster.crs, other.crs, xs, ys)
    area = abs((xs[1] - xs[0]) * (ys[2] - ys[0]) - (xs[2] - xs[0]) * (ys[1] - ys[0]))
    return bool(area < 0.98 * ground.pixel_size(other) ** 2)


def _covers(raster: Raster, grid: Raster) -> bool:
    if raster.lies_on(grid):
        return True
    probes = (np.linspace(0, side - 1, 9).round() for side in grid.shape)
    rows, columns = ground.pixels_under(raster, grid, *probes)
    held_rows, held_columns = _held(raster, rows, columns)
    return bool((rows == held_rows).all() and (columns == held_columns).all())


def _pixels(bands: list[int], dataset: Any, window: Window) -> Array:
    return dataset.read([band + 1 for band in bands], window=window)


def _valid(bands: list[int], raster: Raster, dataset: Any, window: Window) -> Array:
    """True unless all bands hold nodata, any is NaN, or a mask band says so."""
    pixels = _pixels(bands, dataset, window)
    invalid = (pixels == raster.nodata).all(axis=0) | (pixels != pixels).any(axis=0)
    return ~(invalid | raster.masked_out(dataset, window))[None]


def check_labels(labels: Raster, image: Raster, is_by_colour: bool) -> None:
    if is_by_colour and (labels.bands not in (3, 4) or labels.dtype != "uint8"):
        raise UsageError(f"remap= has colours, but {labels.path} is not 8-bit RGB. Give its codes.")
    if labels.bands != 1 and not is_by_colour:
        raise UsageError(
            f"{labels.path} has {labels.bands} bands. Labels need one, of class codes. If they are "
            "colours, give those as in remap={'#00ff00': 1, '#0000ff': 2}."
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
            codes = _codes(labels, dataset, window)
            return codes, _missing(labels, codes) | labels.masked_out(dataset, window)
        (top, bottom), columns = window.toranges()
        step = warp_shape(image)[0]
        bands = [((row, min(row + step, bottom)), columns) for row in range(top, bottom, step)]
        with _warped(dataset, labels, image) as warped:  # It applies the mask band.
            codes = np.concatenate([_codes(labels, warped, band) for band in bands])
    missing = _missing(labels, codes)
    # Labels that are no data throughout are allowed, and look the same after a warp.
    if codes.shape == image.shape and labels.nodata is None and missing.all():
        raise ground.missed(labels.path, image)
    return codes, missing


def _codes(labels: Raster, dataset: Any, window: Any) -> Array:
    if labels.bands == 1:
        return dataset.read(1, window=window)
    planes = dataset.read([1, 2, 3], window=window)
    codes = colour_codes(np.nan_to_num(planes))
    return np.where(np.isnan(planes[0]), np.nan, codes) if planes.dtype.kind == "f" else codes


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
        **({} if labels.bands == 1 else {"src_nodata": None}),
    )
