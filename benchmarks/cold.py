"""One epoch of a set whose pages have been evicted, opening included."""

import gc
import os

import feedline as fl
from benchmarks import peers
from benchmarks.harness import Settings, figure, first_epoch, race, table, times
from benchmarks.workloads import Workload, workload


def run(settings: Settings) -> str:
    return table(
        "Samples a second", {n: _column(workload(n), settings) for n in ("vignette", "patch")}
    )


def _column(work: Workload, settings: Settings) -> dict[str, str]:
    with settings.scratch() as folder:
        fl.source("arrays", data=work.data).write(folder / "feedline", work.per_shard // 4)
        peers.write_webdataset(work, folder / "webdataset")
        os.sync()

        def evict() -> None:
            gc.collect()  # Pages that are still mapped would stay.
            for path in folder.glob("*/*"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        def read(**order: int) -> int:
            return work.consume(
                first_epoch(fl.open(folder / "feedline").shuffle(**order).loader(work.batch_size))
            )

        runs = {
            "global": read,
            "windowed": lambda: read(window=2, lanes=2),
            "webdataset 0": lambda: work.consume(
                peers.read_webdataset(work, folder / "webdataset", 0)
            ),
            "webdataset 2": lambda: work.consume(
                peers.read_webdataset(work, folder / "webdataset", 2)
            ),
        }
        result = race(f"cold {work.name}", runs, settings.rounds, evict)
    return {
        "Feedline, global shuffle": figure(result.rate("global")),
        "Feedline, windowed": figure(result.rate("windowed")),
        "webdataset, sequential": figure(result.rate(result.best("webdataset"))),
        "**Windowed over webdataset**": times(result.ratio("windowed", result.best("webdataset"))),
    }
