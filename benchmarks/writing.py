"""Writing arrays that are in memory to eight shards."""

import functools
import shutil
from pathlib import Path

import feedline as fl
from benchmarks import peers
from benchmarks.harness import RAW_ARRAYS, Settings, figure, library, race, table, times
from benchmarks.workloads import Workload, workloads


def run(settings: Settings) -> str:
    return table("Samples a second", {w.name: _column(w, settings) for w in workloads()})


def _column(work: Workload, settings: Settings) -> dict[str, str]:
    source = fl.source("arrays", data=work.data)

    def write(folder: Path, workers: int | None = None) -> int:
        return len(source.write(folder, work.per_shard, workers=workers))

    with settings.scratch(in_ram=True) as ram, settings.scratch() as disk:
        runs = {
            "feedline": functools.partial(write, ram / "out"),
            "feedline inline": functools.partial(write, ram / "out", workers=0),
            "webdataset": functools.partial(peers.write_webdataset, work, ram / "out"),
            "litdata": functools.partial(peers.write_litdata, work, ram / "out"),
            "grain": functools.partial(peers.write_grain, work, ram / "out"),
            "disk": functools.partial(write, disk / "out"),
        }

        def reset() -> None:
            for folder in (ram, disk):
                shutil.rmtree(folder / "out", ignore_errors=True)

        result = race(f"write {work.name}", runs, settings.rounds, reset)
    rival = result.best("webdataset", "litdata", "grain")
    gain = result.ratio("feedline inline", rival)
    settings.chart(RAW_ARRAYS, f"Write “{work.name}”, one thread each", library(rival), gain)
    return {
        "**Feedline**, one thread": figure(result.rate("feedline inline")),
        "webdataset": figure(result.rate("webdataset")),
        "litdata": figure(result.rate("litdata")),
        "grain's ArrayRecord": figure(result.rate("grain")),
        "**Over the fastest peer**": times(gain),
        "Over webdataset": times(result.ratio("feedline inline", "webdataset")),
        "Feedline, two threads": figure(result.rate("feedline")),
        "Feedline, two threads, to disk with fsync": figure(result.rate("disk")),
    }
