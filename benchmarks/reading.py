"""Shuffled epochs from local shards, arriving as tensors in the main process."""

import functools
from typing import Any

import feedline as fl
from benchmarks import peers
from benchmarks.harness import Settings, figure, race, table, times
from benchmarks.workloads import Workload, workloads

_PEERS = ("webdataset", "litdata", "grain")


def run(settings: Settings) -> str:
    return table("Samples a second", {w.name: _column(w, settings) for w in workloads()})


def _column(work: Workload, settings: Settings) -> dict[str, str]:
    with settings.scratch() as folder:
        shards = fl.source("arrays", data=work.data).write(folder / "feedline", work.per_shard)
        peers.write_webdataset(work, folder / "webdataset")
        peers.write_litdata(work, folder / "litdata")
        peers.write_grain(work, folder / "grain")
        peers.write_arrays(work, folder / "mapped")
        loaders: dict[str, Any] = {
            "feedline": shards.shuffle().loader(work.batch_size),
            "ram": peers.RamLimit(work),
            "feedline inline": shards.shuffle().loader(work.batch_size, workers=0),
        }
        for count in (0, 2):
            loaders[f"mapped {count}"] = peers.read_memory_map(work, folder / "mapped", count)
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
            finalists=(*_PEERS, "mapped"),
            files=folder,
            close=("feedline", "ram", "mapped"),
        )
    gain = settings.gains[f"Read {work.name}"] = result.ratio("feedline", result.best(*_PEERS))
    return {
        "**Feedline**": figure(result.rate("feedline")),
        "Feedline, `workers=0`": figure(result.rate("feedline inline")),
        **{peer: figure(result.rate(result.best(peer))) for peer in _PEERS},
        "`DataLoader` over a memory map": figure(result.rate(result.best("mapped"))),
        "RAM limit": figure(result.rate("ram")),
        "**Over the fastest of the three peers**": times(gain),
        "Over the memory map": times(result.ratio("feedline", result.best("mapped"))),
        "Over the RAM limit": times(result.ratio("feedline", "ram")),
    }
