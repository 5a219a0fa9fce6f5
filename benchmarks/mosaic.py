"""A few patches of a 100,000² mosaic, and the class shares of a smaller one."""

import time
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

import feedline as fl
from benchmarks.harness import Settings, table
from benchmarks.memory import isolated, megabytes
from benchmarks.sizes import sized
from tests.support.geodata import write_mosaic
from tests.support.servers import web_server

_PATCHES, _PATCH, _CACHE_SIZE = sized(100, 20), 256, "1GB"
_COUNTED_SIDE = sized(40_000, 8_000)


def run(settings: Settings) -> str:
    columns = {}
    with settings.scratch() as folder, web_server(folder) as server:
        mosaic, size = write_mosaic(folder, sized(100_000, 20_000))
        for name, images in {"local": mosaic, "HTTP": f"{server.url}/mosaic.vrt"}.items():
            (opening, reading), memory = isolated(random_patches, images, mosaic, folder / name)
            columns[name] = _costs(opening, reading, memory, folder / name)
        columns["HTTP"]["Share of the bytes fetched"] = f"{sum(server.sent.values()) / size:.2%}"
        (labels := folder / "labels").mkdir()
        mosaic, _ = write_mosaic(labels, _COUNTED_SIDE)
        (opening, reading), memory = isolated(class_shares, mosaic, labels / "cache")
        columns[f"shares of {_COUNTED_SIDE:,}²"] = _costs(
            opening, reading, memory, labels / "cache"
        )
    rows = dict.fromkeys(columns["HTTP"], "")
    return table("", {name: rows | column for name, column in columns.items()})


def _costs(opening: float, reading: float, memory: int, cache: Path) -> dict[str, str]:
    return {
        "Opening": f"{opening:.1f} s",
        "Reading": f"{reading:.1f} s",
        "Own memory": megabytes(memory),
        "Cache": megabytes(sum(file.stat().st_size for file in cache.rglob("*.feedline"))),
    }


def random_patches(images: str, local: str, cache: str) -> tuple[float, float]:
    began = time.perf_counter()
    every = fl.source("landcover", images=images, stride=1, cache_dir=cache, cache_size=_CACHE_SIZE)
    opened = time.perf_counter()
    patches = list(every.shuffle().take(_PATCHES))
    read = time.perf_counter()
    with rasterio.open(local) as dataset:
        for patch in patches:
            window = Window(patch["col"], patch["row"], _PATCH, _PATCH)
            if not np.array_equal(patch["image"], dataset.read(window=window)):
                raise RuntimeError("a patch is not rasterio's window")
    return opened - began, read - opened


def class_shares(path: str, cache: str) -> tuple[float, float]:
    began = time.perf_counter()
    patches = fl.source(
        "landcover", images=path, masks=path, cache_dir=cache, cache_size=_CACHE_SIZE
    )
    opened = time.perf_counter()
    if not np.allclose(patches.column("shares").sum(axis=1), 1):
        raise RuntimeError("the shares do not add up")
    return opened - began, time.perf_counter() - opened
