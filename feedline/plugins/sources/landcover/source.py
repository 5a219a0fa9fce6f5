"""Land cover as a source."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from feedline.contract.argument_types import Share, Size, as_pair
from feedline.contract.protocols import Incidental
from feedline.core.batch import Array, Batch, Indices
from feedline.core.digest import digest
from feedline.core.errors import UsageError, unknown
from feedline.plugins.sources.base import BuiltinSource, Wanted, those_wanted
from feedline.plugins.sources.landcover.codes import RemapArgument, as_remap, remaps_text
from feedline.plugins.sources.landcover.layout import Labels, tiles_as_given, tiles_by_name
from feedline.storage.blocks import BlockStore
from feedline.storage.disk_cache import DiskCache


class LandCover(BuiltinSource):
    """Patches of GeoTIFF imagery, with their fine and coarse labels."""

    feedline_blocks_are_originals = True

    def __init__(
        self,
        path: Path | None = None,
        patch: Size = 256,
        stride: Size | None = None,
        images: Annotated[Path | Sequence[Path] | None, Incidental] = None,
        masks: Annotated[Labels, Incidental] = None,
        coarse: Annotated[Labels, Incidental] = None,
        imagery: str | None = None,
        bands: Sequence[int] | None = None,
        remap: Annotated[RemapArgument, Incidental] = None,
        coarse_remap: Annotated[RemapArgument, Incidental] = None,
        nodata: int | None = None,
        coarse_nodata: int | None = None,
        min_valid: Share = 0,
        columns: Sequence[str] = (),
        on_error: Annotated[Literal["raise", "skip"], Incidental] = "raise",
        cache_dir: Annotated[Path | None, Incidental] = None,
        cache_size: Annotated[int | str | None, Incidental] = None,
    ) -> None:
        from feedline.plugins.sources.landcover.patch_set import TOO_MANY_PATCHES, PatchSet
        from feedline.plugins.sources.landcover.patches import Grid
        from feedline.plugins.sources.landcover.tiles import TileOpener

        if images is not None and path is None:
            files = tiles_as_given(images, masks, coarse)
        elif path is not None and images is masks is coarse is None:
            files = tiles_by_name(path, imagery)
        else:
            raise UsageError("source 'landcover' needs either path=, or images= with their labels")
        if remap == "nlcd" and coarse_remap is None and any(tile.coarse for tile in files):
            remap, coarse_remap = None, remap
        remaps = {"mask": as_remap(remap), "coarse": as_remap(coarse_remap)}
        grid = Grid(as_pair(patch), as_pair(stride or patch))
        cache = DiskCache("tiles", cache_dir, cache_size)
        opener = TileOpener(cache, grid.patch, on_error == "skip")
        tiles = opener.open(files, bands, remaps, {"mask": nodata, "coarse": coarse_nodata})

        self._patches = PatchSet(tiles, opener.labellings, grid, min_valid)
        if not self._patches.size:
            raise UsageError(
                f"no patch has a share of {min_valid:g} valid pixels. Lower min_valid."
            )
        for name in columns:
            if name not in self._patches.extra_columns:
                raise unknown("column", name, self._patches.extra_columns, "columns=")
        self._added = {name: self._patches.column(name) for name in columns}
        self.blocks = self._patches.index.blocks
        self.feedline_store = BlockStore([tile.nbytes for tile in tiles], cache.capacity)
        self.feedline_columns = self._patches.derivations()
        self.feedline_size_remedy = TOO_MANY_PATCHES
        self.fingerprint = digest(*(tile.content for tile in tiles), remaps_text(remaps))
        self.meta: dict[str, Any] = {
            "tiles": [tile.meta for tile in tiles],
            "nodata": {field: each.nodata for field, each in opener.labellings.items()},
            "skipped": sorted(opener.skipped),
        }

    def __len__(self) -> int:
        return self._patches.size

    def read(self, indices: Indices, fields: Wanted = None) -> Batch:
        added = {name: self._added[name][indices] for name in those_wanted(self._added, fields)}
        return self._patches.read(indices, fields) | added

    def column(self, name: str) -> Array:
        known = [*self._patches.fields, *self._patches.extra_columns]
        if name not in known:
            raise unknown("field", name, known)
        if name in ("image", "mask", "coarse"):
            raise KeyError(name)
        return self._patches.column(name)

    def feedline_origins(self, indices: Indices) -> Array:
        """By the tile's content, so that grids of one tile stay together when they are mixed."""
        contents = [int(tile.imagery.content, 16) for tile in self._patches.tiles]
        return np.array(contents, np.uint64)[self._patches.index.locate(indices)[0]]

    def name_sample(self, index: int) -> str:
        places = self._patches.places(np.array([index]))
        tile, row, column = (int(each[0]) for each in places.values())
        return f"row {row}, column {column} of {self._patches.tiles[tile].imagery.path}"
