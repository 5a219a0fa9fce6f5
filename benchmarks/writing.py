"""Writing arrays that are in memory to eight shards."""

import functools
import shutil
from pathlib import Path

import feedline as fl
from benchmarks import peers
from benchmarks.harness import Settings, figure, race, table, times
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
    gain = result.ratio("feedline", result.best("webdataset", "litdata", "grain"))
    settings.gains[f"Write {work.name}"] = gain
    return {
        "**Feedline**": figure(result.rate("feedline")),
        "Feedline, `workers=0`": figure(result.rate("feedline inline")),
        "webdataset": figure(result.rate("webdataset")),
        "litdata": figure(result.rate("litdata")),
        "grain's ArrayRecord": figure(result.rate("grain")),
        "**Over webdataset**": times(result.ratio("feedline", "webdataset")),
        "Over webdataset, `workers=0`": times(result.ratio("feedline inline", "webdataset")),
        "Over the fastest peer": times(gain),
        "Feedline to disk, with fsync": figure(result.rate("disk")),
    }
