"""Taking values for patches, and writing them as maps."""

import contextlib
import itertools
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import rasterio
from PIL import ImageColor
from rasterio.windows import Window

from feedline.contract.facts import is_marked_as_moved
from feedline.contract.fields import Field
from feedline.core.batch import VALID, Array
from feedline.core.digest import digest
from feedline.core.errors import FeedlineError, UsageError, explain, ignoring_warnings
from feedline.core.runtime.parallel import for_each
from feedline.maps.canvas import SIDE, Canvas, Cell, RankGroup
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.plan.node import walk
from feedline.pipelines.plan.tree import stages_among
from feedline.plugins.sources.landcover.rasters import small_block_cache
from feedline.storage.urls import is_remote

_SUFFIXES = (".tif", ".tiff")
_FORM = {"tiled": True, "compress": "deflate", "bigtiff": "if_safer", "sparse_ok": True}
_PLACES = ("tile", "row", "col")


@contextlib.contextmanager
def stitch(
    patches: Pipeline,
    path: str | os.PathLike[str],
    *,
    argmax: bool = False,
    nodata: float | None = None,
    overwrite: bool = False,
    alone: bool = False,
    partial: bool = False,
) -> Iterator["Stitcher"]:
    """Write a value for each pixel of land-cover patches, such as a prediction, onto the map.

    Use it in a ``with`` statement, and call ``add(batch, values)`` for each batch. ``values`` is a
    tensor or array of N×H×W or N×C×H×W. Filler rows are passed over. Where patches overlap, floats
    are averaged; of whole numbers, a pixel gets that of the patch in which it lies deepest. The
    GeoTIFFs appear when the block ends without an error. Until then the sums lie in a scratch file
    beside them, so memory does not follow their size.

    In a distributed job every rank enters the block and adds its own batches. Rank 0 writes.

    Args:
        patches: The pipeline that the batches come from, with no stage that moves pixels.
        path: A ``.tif`` file, if there is one tile. Else a folder, which gets ``<name>.tif`` for
            each tile that has patches.
        argmax: Whether to write the number of the highest of the C averaged scores, in the colours
            of the labels, in place of the scores.
        nodata: The value where no patch lies. By default NaN, or the highest whole number of the
            map's type. It must be given if you add that number, unless it is the labels' own.
        overwrite: Whether maps that exist may be replaced.
        alone: True if this rank of a distributed job stitches without the others.
        partial: Whether to write the maps even if not all patches were added, as for a preview.

    Returns:
        An object with the method ``add``. After the block, its ``files`` lists the maps.

    Raises:
        UsageError: If the patches have no places, a map exists, the values have another size than
            the patches, a batch was flipped or cropped, or patches are missing.

    Example:
        >>> import rasterio
        >>> place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
        >>> with rasterio.open("a.tif", "w", "GTiff", 6, 4, 1, dtype="uint8", **place) as file:
        ...     file.write(np.ones((1, 4, 6), "uint8"))
        >>> patches = fl.source("landcover", images="a.tif", patch=4, stride=1)
        >>> with fl.stitch(patches, "map.tif") as maps:
        ...     for batch in patches.loader(2):
        ...         maps.add(batch, batch["image"] / 2)
        >>> rasterio.open("map.tif").read(1)[0]
        array([0.5, 0.5, 0.5, 0.5, 0.5, 0.5], dtype=float32)
    """
    if not isinstance(patches, Pipeline) or "tiles" not in patches.meta:
        raise UsageError(
            "stitch() needs a pipeline of land-cover patches, whose meta['tiles'] places them."
        )
    if is_remote(os.fspath(path)):
        raise UsageError("stitch() writes to a local path. Upload the maps afterwards.")
    records = patches._built.facts.records
    # Some stored sets mark patches that were flipped only by a patch of None in their meta.
    if any(each.is_moved for each in records.values()) or patches.meta.get("patch", ()) is None:
        raise UsageError(
            "a stage has flipped, turned, cropped or resized these patches, so they no longer lie "
            "where their rows and columns say. Stitch patches as the source cuts them."
        )
    image = records.holder("image")
    for stage in stages_among(walk(patches._node)):
        is_known = stage.traits.augments and not stage.traits.partners
        if stage.is_random and stage.traits.may_write(image) and not is_known:
            raise UsageError(
                f"{stage.name} changes these patches at random, and may have moved their pixels. "
                "If it moves none, give stitch() the patches from before that stage."
            )
    path = Path(path).expanduser().absolute()
    files = _map_files(path, patches.meta["tiles"], overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    ranks, labels = RankGroup(alone), records[records.holder("mask")]
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        stitcher = Stitcher(patches.meta, labels, scratch, argmax, nodata)
        yield stitcher
        stitcher.finish(ranks, files, None if partial else patches)


def _map_files(path: Path, tiles: list[dict[str, Any]], overwrite: bool) -> list[Path]:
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
class _MapForm:
    bands: int
    dtype: np.dtype[Any]
    nodata: float
    colours: Mapping[int, str]


def _write_map(
    file: Path, tile: dict[str, Any], form: _MapForm, cells: Iterable[tuple[Cell, Array]]
) -> None:
    """It appears whole, or not at all."""
    height, width = tile["shape"]
    transform = rasterio.Affine(*tile["transform"]) if tile["transform"] else None
    profile = {"crs": tile["crs"], "transform": transform, "nodata": form.nodata, **_FORM}
    file.parent.mkdir(parents=True, exist_ok=True)
    part = file.with_name(f".{file.name}.{secrets.token_hex(8)}.part")
    written = {}
    try:
        with small_block_cache, ignoring_warnings(rasterio.errors.NotGeoreferencedWarning):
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
                    written[window] = digest(pixels)
            # GDAL writes its last blocks as it closes the file, and only logs a failure then.
            with rasterio.open(part) as raster:
                if any(digest(raster.read(window=each)) != written[each] for each in written):
                    raise rasterio.errors.RasterioIOError("it came back with other values")
        with part.open("rb") as whole:
            os.fsync(whole.fileno())
        # What GIS programs put beside an earlier map would be shown in place of this one.
        for ending in (".aux.xml", ".ovr"):
            file.with_name(file.name + ending).unlink(missing_ok=True)
        os.replace(part, file)
    except rasterio.errors.RasterioIOError as error:
        raise FeedlineError(
            f"writing {file} failed, as it does on a full disk ({error.__cause__ or error}). Any "
            "earlier map of that name is unchanged. Make room, and stitch again."
        ) from error
    finally:
        part.unlink(missing_ok=True)


class _Kind(NamedTuple):
    planes: int
    dtype: np.dtype[Any]


class Stitcher:
    def __init__(
        self,
        meta: dict[str, Any],
        labels: Field,
        scratch: BinaryIO,
        argmax: bool,
        nodata: float | None,
    ) -> None:
        self._meta, self._scratch, self._argmax, self._nodata = meta, scratch, argmax, nodata
        self._colours, self._unlabelled = labels.colours, labels.nodata
        self._kind: _Kind | None = None
        self._places: list[Array] = [np.empty((0, len(_PLACES)), np.int64)]
        #: The maps, once they have been written.
        self.files: list[Path] = []

    def add(self, batch: Mapping[str, Any], values: Any) -> None:
        """``values`` has a row for each of the batch: N×H×W or N×C×H×W."""
        if self._scratch.closed:
            raise UsageError(
                "add() comes after the end of the with block, so the maps are written."
            )
        if not isinstance(batch, Mapping) or not all(name in batch for name in _PLACES):
            raise UsageError("add() needs a batch with the fields tile, row and col. Keep them.")
        if moved := [name for name, column in batch.items() if is_marked_as_moved(column)]:
            raise UsageError(
                f"a stage has flipped, turned or cropped {moved[0]!r} in this batch, so it no "
                "longer lies where its row and column say. Leave that stage out. If you have moved "
                "the values back, give add() only the batch's tile, row and col."
            )
        places = np.stack([_as_array(batch[name]) for name in _PLACES], axis=1)
        values = self._checked(_as_array(values), len(places))
        rows = np.flatnonzero(_as_array(batch.get(VALID, np.ones(len(places)))))
        for row in rows.tolist():
            self._check_inside(values.shape[2:], *places[row].tolist())
        self._begin(_Kind(values.shape[1], values.dtype))
        self._check_not_hidden(values, rows)
        for row in rows.tolist():
            tile, top, left = places[row].tolist()
            self._canvas.add_patch(tile, top, left, values[row])
        self._places.append(places[rows])

    def _checked(self, values: Array, count: int) -> Array:
        patch = tuple(self._meta.get("patch", values.shape[-2:]))
        fits = values.ndim in (3, 4) and len(values) == count and values.shape[-2:] == patch
        if not fits or values.dtype.kind not in "biuf":
            size = "×".join(map(str, patch))
            raise UsageError(
                f"add() needs numbers of {count}×{size} or {count}×C×{size} for this batch, not "
                f"{values.dtype} of {values.shape}. Resize them to the source's patches."
            )
        values = values[:, None] if values.ndim == 3 else values
        if values.dtype.kind == "f":
            return values.astype(np.float32, copy=False)
        # Few programs read TIFFs of 64-bit integers, which is what torch's argmax gives.
        dtype = np.int32 if values.itemsize == 8 else values.dtype
        narrow = values.astype(np.uint8 if values.dtype == bool else dtype)
        if (narrow != values).any():
            raise UsageError("add() takes whole numbers of up to 32 bits. Give floats.")
        return narrow

    def _check_inside(self, size: tuple[int, ...], tile: int, top: int, left: int) -> None:
        tiles = self._meta["tiles"]
        if tile >= len(tiles) or (np.add((top, left), size) > tiles[tile]["shape"]).any():
            raise UsageError(
                f"row {top}, column {left} of tile {tile} has no room for a patch. Give stitch() "
                "the pipeline that this batch comes from."
            )

    def _check_not_hidden(self, values: Array, rows: Array) -> None:
        """A map of 0 and 255 would show nothing of what was found."""
        nodata = self._form.nodata
        is_guessed = self._nodata is None and nodata != self._unlabelled
        if is_guessed and self._canvas.holds_classes and (values[rows] == nodata).any():
            raise UsageError(
                f"add() got the value {nodata}, which in a map of {values.dtype} stands for no "
                f"data. If it means that, give stitch() nodata={nodata}. If not, give another "
                "number there, or add the values in a wider type."
            )

    def _begin(self, kind: _Kind) -> None:
        if self._kind is None:
            self._form = self._form_for(kind)
            self._canvas = Canvas(self._scratch, kind.planes, kind.dtype.kind != "f")
            self._kind = kind
        if kind != self._kind:
            raise UsageError(
                f"add() got {kind.planes} planes of {kind.dtype}, after {self._kind.planes} of "
                f"{self._kind.dtype}. Use one stitch() for each kind of value."
            )

    def _form_for(self, kind: _Kind) -> _MapForm:
        bands, dtype = kind
        if self._argmax:
            if bands < 2 or dtype.kind != "f":
                raise UsageError("argmax=True needs a float score for each class, as N×C×H×W.")
            bands, dtype = 1, np.min_scalar_type(bands)
        if dtype.kind == "f":
            return _MapForm(bands, dtype, np.nan if self._nodata is None else self._nodata, {})
        limits = np.iinfo(dtype)
        nodata = limits.max if self._nodata is None else self._nodata
        if not (limits.min <= nodata <= limits.max and float(nodata).is_integer()):
            raise UsageError(f"the map is {dtype}, which cannot hold nodata={nodata}.")
        colours = {value: each for value, each in self._colours.items() if 0 <= value <= limits.max}
        return _MapForm(bands, dtype, nodata, colours)

    def finish(self, ranks: RankGroup, files: list[Path], patches: Pipeline | None) -> None:
        """``patches`` are those that must all have been added."""
        own = self._kind, np.concatenate(self._places)
        kinds, places = zip(*ranks.all_gather(own), strict=True)
        if not (added := _distinct(np.concatenate(places))):
            raise UsageError("nothing was added to stitch(), so there is no map. Call add().")
        expected = 0
        # The columns may take a pass over the data, and matter only if a place may be repeated.
        if patches is not None and added < len(patches):
            expected = _distinct(np.stack([patches.column(name) for name in _PLACES], axis=1))
        if added < expected:
            raise UsageError(
                f"only {added:,} of {expected:,} patches were added to stitch(), so the maps "
                "would have holes. Add all batches of all ranks, from a loader that drops no tail. "
                "For a preview, give partial=True."
            )
        for kind in filter(None, kinds):
            self._begin(kind)
        ranks.merge_into_first(self._canvas)
        try:
            failure, written = None, self._write(files) if ranks.is_first else []
        except Exception as error:
            failure, written = error, []
        # The other ranks wait for the maps, and must not wait for good.
        reason, self.files = ranks.all_gather((failure and explain(failure), written))[0]
        if reason:
            raise failure or FeedlineError(f"rank 0 could not write the maps: {reason}")

    def _write(self, files: list[Path]) -> list[Path]:
        groups = itertools.groupby(sorted(self._canvas.offsets), lambda cell: cell[0])
        by_tile = {tile: list(cells) for tile, cells in groups}

        def write(tile: int) -> Path:
            cells = ((cell, self._pixels(cell)) for cell in by_tile[tile])
            _write_map(files[tile], self._meta["tiles"][tile], self._form, cells)
            return files[tile]

        return for_each("Writing maps", write, [*by_tile], threads=1)

    def _pixels(self, cell: Cell) -> Array:
        planes, form = self._canvas.cell(cell), self._form
        values, is_covered = planes[:-1], planes[-1] > 0
        if self._argmax:
            is_covered &= ~np.isnan(values).any(axis=0)
            values = values.argmax(axis=0)[None]
        elif not self._canvas.holds_classes:
            values = values / np.maximum(planes[-1], 1)
        return np.where(is_covered, values, form.nodata).astype(form.dtype)


def _distinct(places: Array) -> int:
    return len(np.unique(places, axis=0))


def _as_array(values: Any) -> Array:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values  # NumPy lacks bfloat16.
    return np.asarray(values)
