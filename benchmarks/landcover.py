"""Random 256-pixel patches from 4,000² deflate GeoTIFFs, with their masks."""

import functools
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.transform import from_origin

import feedline as fl
from benchmarks.harness import REAL_DATA, Settings, figure, first_epoch, race, table, times
from benchmarks.memory import isolated, megabytes
from benchmarks.sizes import sized

_SIDE, _PATCH, _BATCH_SIZE, _TILES = sized(4_000, 1_280), 256, 32, 4


def run(settings: Settings) -> str:
    with settings.scratch() as folder:
        tiles = make_tiles(folder / "tiles")
        loaders = {
            "feedline": crops(tiles, folder / "cache", 1).loader(_BATCH_SIZE, steps=200),
            "torchgeo 0": _torchgeo(tiles, 0),
            "torchgeo 2": _torchgeo(tiles, 2),
        }
        runs = {name: functools.partial(consume, each) for name, each in loaders.items()}

        def first_pass() -> int:
            shutil.rmtree(folder / "cold", ignore_errors=True)
            return consume(first_epoch(crops(tiles, folder / "cold", _PATCH).loader(_BATCH_SIZE)))

        runs["first"] = first_pass
        for workers in (0, 2):
            runs[f"grid {workers}"] = functools.partial(_torchgeo_first_pass, tiles, workers)
        result = race("landcover", runs, settings.rounds, finalists=("torchgeo", "grid"))
        for copy in range(10):
            shutil.copytree(tiles, folder / "many" / str(copy), copy_function=os.link)
        few, many = (
            isolated(read_all, folder / name, folder / f"{name}-cache")[1]
            for name in ("tiles", "many")
        )
    warm, cold = result.best("torchgeo"), result.best("grid")
    first_gain, later_gain = result.ratio("first", cold), result.ratio("feedline", warm)
    settings.chart(REAL_DATA, "GeoTIFF patches, first pass", "torchgeo", first_gain)
    settings.chart(REAL_DATA, "GeoTIFF patches, from our disk cache", "torchgeo", later_gain)
    column = {
        "**Feedline**, first pass": figure(result.rate("first")),
        "torchgeo, first pass": figure(result.rate(cold)),
        "**Over torchgeo**, first pass": times(first_gain),
        "**Feedline**, random patches from its disk cache": figure(result.rate("feedline")),
        "torchgeo, random patches": figure(result.rate(warm)),
        "**Over torchgeo**, random patches": times(later_gain),
        f"Own memory, {_TILES} tiles and {10 * _TILES}": f"{megabytes(few)} and {megabytes(many)}",
    }
    return table("Patches a second", {"land cover": column})


def crops(tiles: Path | str, cache: Path | str, stride: int) -> fl.Pipeline:
    return fl.source(
        "landcover", path=tiles, patch=_PATCH, stride=stride, cache_dir=cache
    ).shuffle()


def read_all(tiles: str, cache: str) -> float:
    began = time.perf_counter()
    consume(crops(tiles, cache, _PATCH).loader(_BATCH_SIZE))
    return time.perf_counter() - began


def make_tiles(folder: Path) -> Path:
    """Fields of 40 pixels, each with a class and a colour, under noise."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(_TILES):
        mask = (
            rng.integers(1, 7, (1, _SIDE // 40, _SIDE // 40), np.uint8).repeat(40, 1).repeat(40, 2)
        )
        image = mask * 30 + rng.integers(0, 24, (4, _SIDE, _SIDE), np.uint8)
        place = {"crs": "EPSG:32617", "transform": from_origin(5e5 + number * _SIDE, 4e6, 1, 1)}
        for name, pixels in (("NAIP", image), ("LandCover", mask)):
            shape = _SIDE, _SIDE, len(pixels)
            path, form = folder / f"{number}_{name}.tif", {"compress": "deflate", "tiled": True}
            with rasterio.open(path, "w", "GTiff", *shape, dtype="uint8", **place, **form) as file:
                file.write(pixels)
    return folder


def _torchgeo_dataset(tiles: Path) -> Any:
    from torchgeo.datasets import RasterDataset

    class Images(RasterDataset):
        filename_glob = "*_NAIP.tif"

    class Masks(RasterDataset):
        filename_glob, is_image = "*_LandCover.tif", False

    return Images(tiles) & Masks(tiles)


def _torchgeo_first_pass(tiles: Path, workers: int) -> int:
    """In the grid's own order, which spares it the decoding that a shuffle would repeat."""
    from torch.utils.data import DataLoader
    from torchgeo.datasets import stack_samples
    from torchgeo.samplers import GridGeoSampler

    both = _torchgeo_dataset(tiles)
    options = {"sampler": GridGeoSampler(both, _PATCH, _PATCH), "collate_fn": stack_samples}
    return consume(DataLoader(both, _BATCH_SIZE, num_workers=workers, **options))


def _torchgeo(tiles: Path, workers: int) -> Iterable[dict[str, Any]]:
    from torch.utils.data import DataLoader
    from torchgeo.datasets import stack_samples
    from torchgeo.samplers import RandomBatchGeoSampler

    both, length = _torchgeo_dataset(tiles), sized(20, 4) * _BATCH_SIZE
    return DataLoader(
        both,
        batch_sampler=RandomBatchGeoSampler(both, _PATCH, _BATCH_SIZE, length=length),
        collate_fn=stack_samples,
        num_workers=workers,
        persistent_workers=workers > 0,
    )


def consume(batches: Iterable[dict[str, Any]]) -> int:
    count = 0
    for batch in batches:
        image, mask = batch["image"].numpy(), batch["mask"].numpy().reshape(-1, _PATCH, _PATCH)
        # A pixel of each page: the image's class, by its colour, must be the mask's.
        if (image[:, :, ::16, 0] // 30 != mask[:, None, ::16, 0]).any():
            raise RuntimeError("an image and its mask do not agree")
        count += len(image)
    return count
