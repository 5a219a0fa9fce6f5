"""Shuffled epochs from local shards, arriving as tensors in the main process."""

import functools

import feedline as fl
from benchmarks import peers
from benchmarks.harness import Settings, figure, race, table, times
from benchmarks.workloads import Workload, workloads


def run(settings: Settings) -> str:
    return table("Samples a second", {w.name: _column(w, settings) for w in workloads()})


def _column(work: Workload, settings: Settings) -> dict[str, str]:
    with settings.scratch() as folder:
        shards = fl.source("arrays", data=work.data).write(folder / "feedline", work.per_shard)
        peers.write_webdataset(work, folder / "webdataset")
        peers.write_litdata(work, folder / "litdata")
        loaders = {
            "feedline": shards.shuffle().loader(work.batch_size),
            "feedline inline": shards.shuffle().loader(work.batch_size, workers=0),
            "ram": peers.RamLimit(work),
        }
        for workers in (0, 2):
            loaders[f"webdataset {workers}"] = peers.read_webdataset(
                work, folder / "webdataset", workers
            )
            for decode in ("auto", 0):
                loaders[f"litdata {workers} {decode}"] = peers.read_litdata(
                    work, folder / "litdata", workers, decode
                )
        runs = {name: functools.partial(work.consume, each) for name, each in loaders.items()}
        result = race(
            f"read {work.name}", runs, settings.rounds, finalists=("webdataset", "litdata")
        )
    return {
        "**Feedline**": figure(result.rate("feedline")),
        "Feedline, `workers=0`": figure(result.rate("feedline inline")),
        "webdataset": figure(result.rate(result.best("webdataset"))),
        "litdata": figure(result.rate(result.best("litdata"))),
        "RAM limit": figure(result.rate("ram")),
        "**Over the faster peer**": times(
            result.ratio("feedline", result.best("webdataset", "litdata"))
        ),
        "Over the RAM limit": times(result.ratio("feedline", "ram")),
    }
