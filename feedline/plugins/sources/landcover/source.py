"""Land cover as a source."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np

from feedline.contract.argument_types import Share, Size, as_pair
from feedline.contract.protocols import Incidental
from feedline.core.batch import Array, Batch, Indices
from feedline.core.digest import digest
from feedline.core.errors import UsageError, unknown
from feedline.plugins.sources.base import BuiltinSource, Wanted, those_wanted
from feedline.plugins.sources.landcover.codes import (
    RemapArgument,
    as_remap,
    remap_text,
    remaps_text,
)
from feedline.plugins.sources.landcover.layout import Labels, tiles_as_given, tiles_by_name
from feedline.storage.blocks import BlockStore
from feedline.storage.disk_cache import DiskCache


class LandCover(BuiltinSource):
    """Patches of GeoTIFF imagery, with their fine and coarse labels.

    Samples have ``image``, as bands×H×W in the file's dtype; ``mask`` and ``coarse``, as H×W, if
    there are such labels; and ``tile``, ``row`` and ``col``, which say where the patch lies. Labels
    on another grid are warped onto the image by nearest neighbour. Each tile is decoded once into
    the disk cache, and ``split`` keeps a tile's patches together.

    ``balance``, ``where`` and ``column`` can also use these columns: ``classes`` and
    ``coarse_classes``, booleans for the label values that a patch contains; ``shares`` and
    ``coarse_shares``, their shares of its pixels; and ``labelled``, whether it has fine labels.

    Args:
        path: A folder, searched with its subfolders for ``<base>_NAIP.tif`` or
            ``<base>_naip-new.tif``. Fine labels are ``<base>_LandCover.tif`` or ``<base>_lc.tif``,
            and coarse ones ``<base>_NLCD.tif``, in any case. For other names, give ``images``.
        patch: The size of a patch in pixels, as one number or (height, width).
        stride: The step between patches; by default, their size. The last row and column of patches
            are flush with the tile's edge. With 1, ``shuffle`` gives random crops.
        images: In place of ``path``, the imagery as a file, a folder, a glob or a list.
        masks: The fine labels of ``images``. A folder or glob is paired with them by name. A list
            is paired by order, with None for a tile that has none. One georeferenced file may serve
            all the images.
        coarse: The coarse labels of ``images``, given as ``masks`` is.
        imagery: With ``path``, another ending for the imagery's names, such as ``"naip-old"``.
        bands: The bands to read, counted from 0. By default, all.
        remap: New values for the fine labels: ``{code: value}``, a table file with those two
            columns, ``"chesapeake"`` or ``"nlcd"``. ``"chesapeake"`` maps 5 and 6 to 4, and 15 to
            0. ``"nlcd"`` maps NLCD codes to 0 to 21, and goes to the coarse labels if there are any
            and ``coarse_remap`` is not given. By default values are unchanged.
        coarse_remap: The same, for the coarse labels.
        nodata: The value of ``mask`` where there is no label. By default the files' own no-data
            value after ``remap``, else 0. ``meta["nodata"]`` records it.
        coarse_nodata: The same, for ``coarse``.
        min_valid: Leaves out patches with a smaller share of valid pixels. A pixel is invalid if
            all its bands hold the no-data value, any is NaN, or a mask band says so.
        columns: Which of the columns above to add to each sample, so that shards keep them.
        on_error: With ``"raise"``, a bad file is an error. ``"skip"`` decodes every tile now,
            leaves out the bad ones, and lists them in a warning and in ``meta["skipped"]``.
        cache_dir: The disk cache's folder. By default ``FEEDLINE_CACHE_DIR``, else the user's cache
            folder.
        cache_size: How much the disk cache keeps of these files, in bytes or as in ``"20GB"``. By
            default ``FEEDLINE_CACHE_SIZE``, else 50 GB.
        image_nodata: The imagery's value for no data, in place of what its files declare.
            ``min_valid`` and ``normalize`` go by it, and ``meta["image_nodata"]`` lists it.
    """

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
        image_nodata: float | None = None,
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
        opener = TileOpener(cache, grid.patch, on_error == "skip", image_nodata)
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
        others = [tile.others_content for tile in tiles]
        if any(others):
            self.feedline_evidence: str | None = digest(*others)
            self.feedline_as_released = self._without_evidence
        self.feedline_details = (
            ", ".join(
                f"{name}={remap_text(each)}"
                for name, each in (("remap", remaps["mask"]), ("coarse_remap", remaps["coarse"]))
                if each
            )
            or None
        )
        self.meta: dict[str, Any] = {
            "tiles": [tile.meta for tile in tiles],
            "nodata": {field: each.nodata for field, each in opener.labellings.items()},
            "skipped": sorted(opener.skipped),
            "lookups": {"tile": "tiles"},
        }
        declared = {tile.imagery.nodata for tile in tiles}
        if values := sorted(each for each in declared if each is not None and math.isfinite(each)):
            self.meta["image_nodata"] = values

    def _without_evidence(self) -> Self:
        """The first release knew only the named files, and named its shard sets by those."""
        earlier = copy.copy(self)
        earlier.feedline_evidence = None
        return earlier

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
