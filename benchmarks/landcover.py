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
from benchmarks.harness import Settings, figure, race, table, times
from benchmarks.memory import isolated, megabytes

_SIDE, _PATCH, _BATCH_SIZE, _TILES = 4_000, 256, 32, 4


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
            return consume(crops(tiles, folder / "cold", _PATCH).loader(_BATCH_SIZE))

        result = race(
            "landcover", runs | {"first": first_pass}, settings.rounds, finalists=("torchgeo",)
        )
        for copy in range(10):
            shutil.copytree(tiles, folder / "many" / str(copy), copy_function=os.link)
        few, many = (
            isolated(read_all, folder / name, folder / f"{name}-cache")[1]
            for name in ("tiles", "many")
        )
    theirs = result.best("torchgeo")
    settings.gains["Land-cover patches"] = result.ratio("feedline", theirs)
    column = {
        "**Feedline**, cached": figure(result.rate("feedline")),
        "Feedline, first pass over the grid": figure(result.rate("first")),
        "torchgeo": figure(result.rate(theirs)),
        "**Over torchgeo**, cached": times(result.ratio("feedline", theirs)),
        "Over torchgeo, first pass": times(result.ratio("first", theirs)),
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


def _torchgeo(tiles: Path, workers: int) -> Iterable[dict[str, Any]]:
    from torch.utils.data import DataLoader
    from torchgeo.datasets import RasterDataset, stack_samples
    from torchgeo.samplers import RandomBatchGeoSampler

    class Images(RasterDataset):
        filename_glob = "*_NAIP.tif"

    class Masks(RasterDataset):
        filename_glob, is_image = "*_LandCover.tif", False

    both = Images(tiles) & Masks(tiles)
    return DataLoader(
        both,
        batch_sampler=RandomBatchGeoSampler(both, _PATCH, _BATCH_SIZE, length=20 * _BATCH_SIZE),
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
