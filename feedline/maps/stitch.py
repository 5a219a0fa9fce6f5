"""``fl.stitch``."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from feedline.core.errors import UsageError, warn
from feedline.maps.canvas import RankGroup
from feedline.maps.stitcher import Stitcher, map_files
from feedline.pipelines.pipeline import Pipeline
from feedline.storage.urls import is_remote


@contextlib.contextmanager
def stitch(
    patches: Pipeline,
    path: str | os.PathLike[str],
    *,
    argmax: bool = False,
    nodata: float | None = None,
    overwrite: bool = False,
    alone: bool = False,
) -> Iterator[Stitcher]:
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
            map's type.
        overwrite: Whether maps that exist may be replaced.
        alone: True if this rank of a distributed job stitches without the others.

    Returns:
        An object with the method ``add``. After the block, its ``files`` lists the maps.

    Raises:
        UsageError: If the patches have no places, a map exists, or the values have another size
            than the patches.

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
    if any(each.is_moved for each in records.values()) or patches.meta.get("patch", ()) is None:
        raise UsageError(
            "a stage has flipped, turned, cropped or resized these patches, so they no longer lie "
            "where their rows and columns say. Stitch patches as the source cuts them."
        )
    if patches._node.varies(records.holder("image")):
        warn(
            "A random stage changes the images of these patches. If it flips, turns or crops them, "
            "stitch() puts their values in the wrong places. Stitch patches without that stage."
        )
    path = Path(path).expanduser().absolute()
    files = map_files(path, patches.meta["tiles"], overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    ranks, colours = RankGroup(alone), records[records.holder("mask")].colours
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        stitcher = Stitcher(patches.meta, colours, scratch, argmax, nodata)
        yield stitcher
        stitcher.finish(ranks, files, len(patches))
