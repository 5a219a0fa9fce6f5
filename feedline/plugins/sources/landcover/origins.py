"""A lasting number for each square's place on the ground, shared by all squares that overlap."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import rasterio

from feedline.core.batch import Array, Indices, Keys
from feedline.core.relatives import components
from feedline.kernels.origins import file_names
from feedline.kernels.random import row_keys
from feedline.plugins.sources.landcover import ground
from feedline.plugins.sources.landcover.grid import Squares
from feedline.plugins.sources.landcover.tiles import Tile

_WORLD = "EPSG:4326"
# Grids of round numbers must not lie on the edges of cells, where rounding errors would decide.
_PHASE = 0.1234567
_Links = tuple[Indices, Indices]


def origins_of(tiles: Sequence[Tile], squares: Squares, block: tuple[int, int] | None) -> Keys:
    starts = np.searchsorted(squares.tiles, np.arange(len(tiles) + 1))
    own = list(map(np.arange, starts, starts[1:]))
    windows = np.stack([squares.tops, squares.lefts, squares.heights, squares.widths], axis=1)
    places = np.concatenate(
        [_places(t, windows[rows], block) for t, rows in zip(tiles, own, strict=True)]
    )

    firsts: dict[object, int] = {}
    links = []
    for number, tile in enumerate(tiles):
        grid = tile.grid
        kind = (grid.crs, grid.transform, grid.shape) if grid.transform else tile.scene.content
        links.append((own[firsts.setdefault(kind, number)], own[number]))
    # Whole tiles first, since most overlap no other and may have millions of squares.
    whole = {
        n: np.array([[0, 0, *tiles[n].grid.shape]])
        for n in firsts.values()
        if tiles[n].grid.transform
    }
    numbers = np.array([*whole], np.int64)
    touching = sorted(
        {n for pair in _overlapping(tiles, whole) for side in pair for n in numbers[side].tolist()}
    )
    if touching:
        rows = np.concatenate([own[number] for number in touching])
        found = _overlapping(tiles, {number: windows[own[number]] for number in touching})
        links += [(rows[left], rows[right]) for left, right in found]

    groups = components(len(places), *map(np.concatenate, zip(*links, strict=True)))
    np.minimum.at(lowest := places.copy(), groups, places)
    return lowest[groups]


def _places(tile: Tile, windows: Array, block: tuple[int, int] | None) -> Keys:
    """The cell that holds a square's middle, among cells of nearly its size.

    So another date of the same ground has the same number, even if it is cut a little otherwise.
    """
    tops, lefts = windows[:, :2].T
    if not tile.grid.transform:
        return row_keys(int(file_names([tile.name])[0]), tops * 2**32 + lefts)
    height, width = block or tile.grid.shape
    power = int(np.floor(np.log2(min(height, width) * ground.pixel_size(tile.grid)) - _PHASE))
    middles = ground.on_map(tile.grid, lefts + width / 2, tops + height / 2)
    xs, ys = (np.floor(each / 2.0**power + _PHASE).astype(np.int64) for each in middles)
    return row_keys(0, row_keys(power % 2**32, xs) ^ ys.view(np.uint64))


def _overlapping(tiles: Sequence[Tile], windows: dict[int, Array]) -> Iterator[_Links]:
    """Links between windows of different tiles, which are counted through in the order given."""
    if len(windows) < 2:
        return
    systems = {crs: n for n, crs in enumerate(dict.fromkeys(tiles[n].grid.crs for n in windows))}
    counts = list(map(len, windows.values()))
    tile_of = np.repeat([*windows], counts)
    system_of = np.repeat([systems[tiles[n].grid.crs] for n in windows], counts)
    # Bounds in another CRS are too wide, so those are used only where they have to be.
    for is_across in (False, True)[: 1 + (len(systems) > 1)]:
        boxes = np.concatenate([_bounds(tiles[n], each, is_across) for n, each in windows.items()])
        for left, right in _intersecting(boxes):
            counts_here = (system_of[left] != system_of[right]) == is_across
            counts_here &= tile_of[left] != tile_of[right]
            yield left[counts_here], right[counts_here]


def _bounds(tile: Tile, windows: Array, in_degrees: bool) -> Array:
    """Through the middles of the outer pixels, so that tiles that only touch do not overlap."""
    tops, lefts, heights, widths = windows.T
    rows = np.stack([tops + 0.49, tops + heights - 0.49]).repeat(2, axis=0)
    columns = np.tile([lefts + 0.49, lefts + widths - 0.49], (2, 1))
    xs, ys = ground.on_map(tile.grid, columns, rows)
    if in_degrees:
        own, xs = xs, np.full_like(xs, np.nan)  # A CRS may have no place on the earth.
        with contextlib.suppress(rasterio.errors.CRSError, rasterio._err.CPLE_BaseError):
            xs, ys = (
                ground.reprojected(tile.grid.crs, _WORLD, own, ys) if tile.grid.crs else (xs, ys)
            )
        xs = np.where(xs.max(axis=0) - xs > 180, xs + 360, xs)
    return np.stack([xs.min(axis=0), ys.min(axis=0), xs.max(axis=0), ys.max(axis=0)], axis=1)


def _intersecting(boxes: Array) -> Iterator[_Links]:
    """In order from west to east, each box is compared with the next until one lies beyond it."""
    order = np.argsort(boxes[:, 0])
    (wests, souths, easts, norths), pending = boxes[order].T, np.arange(len(boxes))
    for distance in range(1, len(boxes)):
        pending = pending[pending + distance < len(boxes)]
        if not len(pending := pending[wests[pending + distance] < easts[pending]]):
            return
        others = pending + distance
        meet = (souths[others] < norths[pending]) & (souths[pending] < norths[others])
        yield order[pending[meet]], order[others[meet]]
