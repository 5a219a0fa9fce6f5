"""Shuffled epochs from local shards, arriving as tensors in the main process."""

import functools
import shutil
from pathlib import Path
from typing import Any

import feedline as fl
from benchmarks import peers
from benchmarks.harness import RAW_ARRAYS, Settings, figure, library, race, table, times
from benchmarks.workloads import Workload, workloads

_PEERS = ("webdataset", "litdata", "grain")
_PAGE = 4096


def run(settings: Settings) -> str:
    return table("Samples a second", {w.name: _column(w, settings) for w in workloads()})


def _column(work: Workload, settings: Settings) -> dict[str, str]:
    with settings.scratch() as folder:
        shards = fl.source("arrays", data=work.data).write(folder / "feedline", work.per_shard)
        peers.write_webdataset(work, folder / "webdataset")
        peers.write_litdata(work, folder / "litdata")
        peers.write_grain(work, folder / "grain")
        peers.write_arrays(work, folder / "mapped")
        for name in ("feedline", "mapped"):
            _copy_into_ordinary_pages(folder / name, folder / f"ordinary-{name}")
        loaders: dict[str, Any] = {
            "ordinary-feedline": fl.open(folder / "ordinary-feedline")
            .shuffle()
            .loader(work.batch_size),
            "grain processes": peers.read_grain(work, folder / "grain", 2, processes=True),
            "feedline": shards.shuffle().loader(work.batch_size),
            "ram": peers.RamLimit(work),
            "feedline inline": shards.shuffle().loader(work.batch_size, workers=0),
        }
        for count in (0, 2):
            for name in ("mapped", "ordinary-mapped"):
                loaders[f"{name} {count}"] = peers.read_memory_map(work, folder / name, count)
            loaders[f"webdataset {count}"] = peers.read_webdataset(
                work, folder / "webdataset", count
            )
            loaders[f"grain {count}"] = peers.read_grain(work, folder / "grain", count)
            for decode in ("auto", 0):
                reader = peers.read_litdata(work, folder / "litdata", count, decode)
                loaders[f"litdata {count} {decode}"] = reader
        runs = {name: functools.partial(work.consume, each) for name, each in loaders.items()}
        result = race(
            f"read {work.name}",
            runs,
            settings.rounds,
            finalists=(*_PEERS, "mapped", "ordinary-mapped"),
            files=folder,
            close=("feedline", "ram", "mapped", "ordinary"),
        )
    ours, peer = "ordinary-feedline", result.best(*_PEERS)
    mapped, huge_mapped = result.best("ordinary-mapped"), result.best("mapped")
    job = f"Read “{work.name}”"
    settings.chart(RAW_ARRAYS, job, "DataLoader over a memory map", result.ratio(ours, mapped))
    settings.chart(RAW_ARRAYS, f"{job} from shards", library(peer), result.ratio(ours, peer))
    settings.chart(
        RAW_ARRAYS, f"{job}, beside RAM", "np.take on one core", result.ratio(ours, "ram")
    )
    return {
        "**Feedline**, ordinary pages": figure(result.rate(ours)),
        "Feedline, huge pages": figure(result.rate("feedline")),
        "Feedline, huge pages, `workers=0`": figure(result.rate("feedline inline")),
        "`DataLoader` over a memory map, ordinary pages": figure(result.rate(mapped)),
        "`DataLoader` over a memory map, huge pages": figure(result.rate(huge_mapped)),
        "RAM limit": figure(result.rate("ram")),
        **{name: figure(result.rate(result.best(name))) for name in _PEERS},
        "**Over the memory map**, ordinary pages": times(result.ratio(ours, mapped)),
        "Over the memory map, huge pages": times(result.ratio("feedline", huge_mapped)),
        "**Over the fastest shard library**, ordinary pages": times(result.ratio(ours, peer)),
        "Over the RAM limit, ordinary pages": times(result.ratio(ours, "ram")),
        "Over the RAM limit, huge pages": times(result.ratio("feedline", "ram")),
    }


def _copy_into_ordinary_pages(folder: Path, copy: Path) -> None:
    """Linux caches a file in pieces no larger than the writes that made it."""
    copy.mkdir()
    for path in folder.iterdir():
        with path.open("rb") as old, (copy / path.name).open("wb", buffering=0) as new:
            shutil.copyfileobj(old, new, _PAGE)
