"""Land cover as a source."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from feedline.contract.argument_types import Incidental, Share, Size, Unspoken, as_pair
from feedline.core.batch import Array, Batch, Indices, Keys
from feedline.core.digest import digest
from feedline.core.errors import UsageError, unknown
from feedline.plugins.sources.base import BuiltinSource, Wanted, those_wanted
from feedline.plugins.sources.landcover.arguments import Given, Images, LabelFiles, Names, Roi
from feedline.plugins.sources.landcover.codes import (
    RemapArgument,
    as_remap,
    remaps_as_given,
    remaps_text,
)
from feedline.storage.cache.disk_cache import DiskCache


class LandCover(BuiltinSource):
    """Patches of GeoTIFF imagery, with their fine and coarse labels.

    Samples have ``image``, as bands×H×W in the file's dtype; ``mask`` and ``coarse``, as H×W, if
    there are such labels; and ``tile``, ``row`` and ``col``, which say where the patch lies. Labels
    on another grid are warped onto the image by nearest neighbour. Files may be of any size, and
    behind a URL: only the chunks that patches need are decoded, into the disk cache. ``split``
    keeps a tile's patches together, or with ``block`` those of a square, and with them all others
    of the same ground.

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
        images: In place of ``path``, the imagery as a file, folder, glob, URL or list. An inner
            list is one scene's bands or dates, which are stacked on the finest grid among them.
            A glob in it gives its files in the order of their numbers.
        masks: The fine labels of ``images``, as rasters or polygons. A folder or glob is paired
            with them by name. A list is paired by order, with None for a tile that has only
            coarse ones. One georeferenced file may serve all the images. Rasters that hold
            fractions, such as heights, give a float32 ``mask``.
        coarse: The coarse labels of ``images``, given as ``masks`` is.
        imagery: With ``path``, another ending for the imagery's names, such as ``"naip-old"``.
        bands: The bands to read, counted from 0. By default, all.
        remap: New values for the fine labels: ``{code: value}``, a table file with those two
            columns, ``"chesapeake"`` or ``"nlcd"``. ``"chesapeake"`` maps 5 and 6 to 4, and 15 to
            0. ``"nlcd"`` maps NLCD codes to 0 to 21, and goes to the coarse labels if there are any
            and ``coarse_remap`` is not given. For RGB labels, a code is a colour such as
            ``"#00ff00"``, and a file has four columns. By default values are unchanged.
        coarse_remap: The same, for the coarse labels.
        nodata: The value of ``mask`` where there is no label. By default the files' own no-data
            value after ``remap``, -1 if that is NaN, else 0. ``meta["nodata"]`` records it.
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
            ``"none"`` confirms to ``min_valid`` that files which declare none have none.
        scaled: Whether to apply the scale and offset that the image files declare, giving floats.
            It must be given if tiles declare different ones.
        attribute: The attribute of the polygons that holds their class. Text is numbered from 1 in
            sorted order, or by ``class_names``. With False, polygons are 1 and the rest is 0.
        layer: The layer of the labels, in a polygon file that has several.
        roi: Keeps the patches that lie wholly inside the polygons of a file, or inside (left,
            bottom, right, top) in the imagery's CRS.
        block: Cuts each tile into squares of this many pixels, which no patch crosses and which
            ``split`` keeps whole.
        class_names: Names for the values of ``mask``: a list from 0 on, ``{value: name}``, or
            ``"chesapeake"`` or ``"nlcd"`` for files with those codes. A list of names for one value
            merges text classes.
        storage_options: Passed to fsspec for a remote store, such as credentials or an endpoint.
        timeout: How many seconds a remote store may fail or stay silent, retries included.
    """

    feedline_blocks_are_originals = True
    #: Whether a glob's band files were put into another order than that of their letters.
    is_reordered = False

    def __init__(
        self,
        path: Annotated[Given | None, Incidental] = None,
        patch: Size = 256,
        stride: Size | None = None,
        images: Annotated[Images, Incidental] = None,
        masks: Annotated[LabelFiles, Incidental] = None,
        coarse: Annotated[LabelFiles, Incidental] = None,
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
        image_nodata: Annotated[float | Literal["none"] | None, Unspoken("none")] = None,
        scaled: Annotated[bool | None, Unspoken(False)] = None,
        attribute: str | Literal[False] | None = None,
        layer: str | None = None,
        roi: Roi = None,
        block: Size | None = None,
        class_names: Annotated[Names, Incidental] = None,
        storage_options: Annotated[Any, Incidental] = None,
        timeout: Annotated[float | None, Incidental] = None,
    ) -> None:
        from feedline.plugins.sources.landcover import layout
        from feedline.plugins.sources.landcover.grid import Grid
        from feedline.plugins.sources.landcover.legends import LabelChoices, spelled_out
        from feedline.plugins.sources.landcover.patch_set import TOO_MANY_PATCHES, PatchSet
        from feedline.plugins.sources.landcover.places import Finder, RemoteFiles
        from feedline.plugins.sources.landcover.regions import as_region
        from feedline.plugins.sources.landcover.tiles import Inspector, TileSet
        from feedline.storage.remote.stores import Stores

        grid = Grid(as_pair(patch), as_pair(stride or patch), as_pair(block) if block else None)
        finder = Finder(RemoteFiles(Stores(storage_options, timeout)))
        if imagery is not None and images is not None:
            raise UsageError("imagery= picks among the files of path=. With images=, leave it out.")
        if images is not None and path is None:
            files = layout.tiles_as_given(
                finder, images, masks, coarse, attribute is not None, self._in_order
            )
        elif path is not None and images is masks is coarse is None:
            files = layout.tiles_by_name(finder, path, imagery)
        else:
            raise UsageError("source 'landcover' needs either path=, or images= with their labels")
        if remap == "nlcd" and coarse_remap is None and any(tile.coarse for tile in files):
            remap, coarse_remap = None, remap
        layout.check_needed(files, attribute, layer, class_names, remap, coarse_remap)
        remaps = {"mask": as_remap(remap), "coarse": as_remap(coarse_remap)}
        names = spelled_out(class_names, remaps["mask"])
        scheme = class_names if isinstance(class_names, str) else None
        coarse_scheme = None if path is None else "nlcd"
        choices = {
            "mask": LabelChoices(remaps["mask"], nodata, names, scheme),
            "coarse": LabelChoices(remaps["coarse"], coarse_nodata, None, coarse_scheme),
        }
        cache = DiskCache("tiles", cache_dir, cache_size)
        given = None if image_nodata == "none" else image_nodata
        inspector = Inspector(
            finder.files, grid.patch, given, bool(scaled), attribute, layer, remaps
        )
        self._tile_set = TileSet(files, inspector, bands, choices, cache, on_error == "skip")
        tiles = self._tile_set.tiles
        if min_valid and not image_nodata and not any(tile.scene.may_lack_data for tile in tiles):
            raise UsageError(
                "min_valid would keep every patch, since the imagery declares no value for no "
                "data. Give one with image_nodata=; nodata= is for the labels. If it has none, "
                "say image_nodata='none'."
            )
        if scaled is None:
            self._tile_set.refuse_other_scales()
        if region := as_region(roi, finder):
            region.check([tile.grid for tile in tiles])

        self.patches = PatchSet(self._tile_set, grid, region, min_valid)
        if not self.patches.size:
            raise _no_patches(region is not None, min_valid)
        self.feedline_columns = self.patches.derivations()
        for name in columns:
            if name not in self.feedline_columns:
                raise unknown("column", name, self.feedline_columns, "columns=")
        self._added = {name: self.patches.column(name) for name in columns}
        self.blocks = self.patches.blocks
        self.feedline_store = self.patches.store()
        self.feedline_size_remedy = TOO_MANY_PATCHES
        contents = *(tile.content for tile in tiles), remaps_text(remaps)
        self.fingerprint = digest(*contents, *([region.content] if region else []))
        others = [tile.others_content for tile in tiles]
        self.feedline_evidence = digest(*others) if any(others) else None
        self.feedline_details = remaps_as_given(remaps)
        self.meta, self.labellings = self._tile_set.meta(), self._tile_set.labellings

    def _in_order(self, bands: list[Any]) -> list[Any]:
        from feedline.plugins.sources.landcover.layout import by_their_numbers

        self.is_reordered |= (ordered := by_their_numbers(bands)) != bands
        return ordered

    def __len__(self) -> int:
        return self.patches.size

    def read(self, indices: Indices, fields: Wanted = None) -> Batch:
        added = {name: self._added[name][indices] for name in those_wanted(self._added, fields)}
        places = self.patches.places(indices)
        return self._tile_set.crop(places, fields) | places | added

    def column(self, name: str) -> Array:
        known = [*self.patches.fields, *(self.feedline_columns or ())]
        if name not in known:
            advice = "Patches have no label, so balance by 'shares'." if name == "label" else ""
            raise unknown("field", name, known, advice=advice)
        if name in self._tile_set.chunks:
            raise KeyError(name)
        return self.patches.column(name)

    def feedline_origins(self, indices: Indices) -> Keys:
        return self.patches.square_origins[self.patches.squares_of(indices)]

    def feedline_inputs(self, portable: bool) -> Iterator[Any]:
        """The fingerprint has only pieces of each file."""
        for tile in self._tile_set.tiles:
            if not portable:
                yield [layer.key for layer in tile.layers.values()]
            else:
                yield from (each.path for each in tile.rasters if isinstance(each.path, Path))

    def name_sample(self, index: int) -> str:
        places = self.patches.places(np.array([index]))
        tile, row, column = (int(each[0]) for each in places.values())
        return f"row {row}, column {column} of {self._tile_set.tiles[tile].grid.path}"


def _no_patches(has_region: bool, min_valid: float) -> UsageError:
    if not has_region:
        return UsageError(f"no patch has a share of {min_valid:g} valid pixels. Lower min_valid.")
    valid = f" with a share of {min_valid:g} valid pixels" if min_valid else ""
    return UsageError(f"no patch{valid} lies wholly inside roi=. Lower patch or stride.")
