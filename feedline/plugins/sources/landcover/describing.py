"""The ``meta`` of some tiles."""

from typing import Any

from feedline.plugins.sources.landcover.legends import legend
from feedline.plugins.sources.landcover.patch_set import CLASS_COLUMNS
from feedline.plugins.sources.landcover.tiles import Tile, TileOpener


def meta_of(
    tiles: list[Tile], opener: TileOpener, patch: tuple[int, int], schemes: dict[str, str | None]
) -> dict[str, Any]:
    """``schemes`` names the known codes that each label field's files have."""
    meta: dict[str, Any] = {
        "tiles": [tile.meta for tile in tiles],
        "patch": patch,
        "nodata": {field: each.nodata for field, each in opener.labellings.items()},
        "skipped": sorted(opener.skipped),
        "lookups": {"tile": "tiles"},
    }
    by_tile = [[*tile.image.scene.nodata_by_file(tile.image.bands)] for tile in tiles]
    if values := {value for files in by_tile for file in files for value in file["values"]}:
        meta["image_nodata"] = sorted(values)
        if len(tiles[0].image.scene.rasters) > 1 and all(each == by_tile[0] for each in by_tile):
            meta["image_nodata_by_file"] = by_tile[0]
    for field, labelling in opener.labellings.items():
        files = [tile.labels[field].labels for tile in tiles if field in tile.labels]
        entry = legend(files, labelling, opener.names[field], schemes[field])
        if labelling.nodata_is_declared:
            entry["unlabelled"] = labelling.nodata
        if entry:
            meta.setdefault("legends", {})[field] = entry | {"columns": CLASS_COLUMNS[field]}
    if names := opener.names.get("mask"):
        meta["class_to_idx"] = names
    return meta
