"""A new process's time to its first batches, beyond importing torch, with and without kernels.

``python -m benchmarks.starting JOB FOLDER`` is that process.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import feedline as fl
from benchmarks.harness import Settings, table
from benchmarks.photos import BATCH_SIZE, make_photos
from benchmarks.recipe import whole_recipe

#: Whether each has helpers, and whether it keeps the kernels of the way before.
_WAYS = {
    "No kernel cache": (True, False),
    "No kernel cache, and no helper": (False, False),
    "With the cache": (True, True),
}


def _readme(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as shards:
        fl.source("svrt", problem=2, size=2_000).balance("label").write(shards)
        train = fl.open(shards).shuffle(seed=1).apply("dihedral").apply("normalize")
        sum(1 for _ in train.loader(batch_size=32))


def _recipe(folder: Path) -> None:
    next(iter(whole_recipe(fl.open(folder / "photos")).loader(BATCH_SIZE)))


_JOBS = {"The README's example": _readme, "The recipe's first batch": _recipe}


def run(settings: Settings) -> str:
    files = make_photos()[:256]
    with settings.scratch() as folder:
        source = fl.source("arrays", data={"image": files, "label": np.arange(len(files))})
        source.write(folder / "photos", codecs={"image": "jpg"})
        return table("Seconds", {job: _column(job, folder, settings.rounds) for job in _JOBS})


def _column(job: str, folder: Path, rounds: int) -> dict[str, str]:
    seconds: dict[str, list[float]] = {way: [] for way in _WAYS}
    cache = ""
    for _ in range(rounds):
        for way, (is_helped, is_warm) in _WAYS.items():
            cache = cache if is_warm else tempfile.mkdtemp(dir=folder)
            env = {"NUMBA_CACHE_DIR": cache, "FEEDLINE_COMPILE_AHEAD": str(int(is_helped))}
            command = [sys.executable, "-m", __name__, job, str(folder)]
            done = subprocess.run(command, env=os.environ | env, capture_output=True, check=True)
            seconds[way].append(float(done.stdout))
    return {way: f"{statistics.median(each):.1f}" for way, each in seconds.items()}


if __name__ == "__main__":
    began = time.perf_counter()
    _JOBS[sys.argv[1]](Path(sys.argv[2]))
    print(time.perf_counter() - began)
