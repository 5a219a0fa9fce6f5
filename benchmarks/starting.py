"""A new process's time to its first batches, beyond importing torch, with and without kernels.

``python -m benchmarks.starting JOB FOLDER`` is that process.
"""

import collections
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import feedline as fl
from benchmarks.harness import STARTING, Settings, table
from benchmarks.photos import BATCH_SIZE, make_photos
from benchmarks.recipe import whole_recipe, with_torchvision

_COLD, _WARM = "No kernel cache", "With the cache"
#: Whether each has helpers, and whether it keeps the kernels of the way before.
_WAYS = {
    _COLD: (True, False),
    "No kernel cache, and no helper": (False, False),
    _WARM: (True, True),
}


def _readme(folder: Path) -> None:
    page = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    with tempfile.TemporaryDirectory(dir=folder) as empty, contextlib.chdir(empty):
        exec(page.split("```python")[1].split("```")[0], {"__name__": "__main__"})


def _recipe(folder: Path) -> None:
    next(iter(whole_recipe(fl.open(folder / "photos")).loader(BATCH_SIZE)))


def _torchvision(folder: Path) -> None:
    next(iter(with_torchvision([file.read_bytes() for file in folder.glob("*.jpg")])))


_README, _RECIPE, _PEER = "The README's example", "The recipe's first batch", "torchvision"
_JOBS = {_README: _readme, _RECIPE: _recipe, _PEER: _torchvision}


def run(settings: Settings) -> str:
    files = make_photos()[:256]
    with settings.scratch() as folder:
        source = fl.source("arrays", data={"image": files, "label": np.arange(len(files))})
        source.write(folder / "photos", codecs={"image": "jpg"})
        for number, file in enumerate(files):
            (folder / f"{number}.jpg").write_bytes(file)
        seconds = {job: _medians(job, folder, settings.rounds) for job in (_README, _RECIPE)}
    for way in (_COLD, _WARM):
        ratio = seconds[_RECIPE][_PEER] / seconds[_RECIPE][way]
        settings.chart(STARTING, f"{_RECIPE}, {way.lower()}", _PEER, ratio)
    columns = {job: {way: f"{s:.2f}" for way, s in each.items()} for job, each in seconds.items()}
    return table("Seconds", columns)


def _medians(job: str, folder: Path, rounds: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = collections.defaultdict(list)
    cache = ""
    for _ in range(rounds):
        for way, (is_helped, is_warm) in _WAYS.items():
            cache = cache if is_warm else tempfile.mkdtemp(dir=folder)
            env = {"NUMBA_CACHE_DIR": cache, "FEEDLINE_COMPILE_AHEAD": str(int(is_helped))}
            seconds[way].append(_timed(job, folder, env))
        if job == _RECIPE:
            seconds[_PEER].append(_timed(_PEER, folder, {}))
    return {way: statistics.median(each) for way, each in seconds.items()}


def _timed(job: str, folder: Path, env: dict[str, str]) -> float:
    command = [sys.executable, "-m", __name__, job, str(folder)]
    return float(subprocess.check_output(command, env=os.environ | env))


if __name__ == "__main__":
    began = time.perf_counter()
    _JOBS[sys.argv[1]](Path(sys.argv[2]))
    print(time.perf_counter() - began)
