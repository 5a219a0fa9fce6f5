"""Drawing SVRT pictures, beside the published rates of the original generator.

Rates are per yardstick, the CPU time of a fixed sort measured right beside each timing.
"""

import itertools
import os
import statistics
import subprocess
import sys
import time

import numpy as np

import feedline as fl
from benchmarks.harness import GENERATED, Settings, figure, race, table, times

#: Pictures a yardstick from the original C++ generator on one core, for problems 1 to 23.
_ORIGINAL = [
    340.51, 30.55, 2.7, 65.38, 842.44, 189.62, 791.03, 23.75, 176.61, 1088.3, 8.17, 10.07,
    8.01, 2123.53, 261.87, 2421.24, 2089.23, 2478.62, 232.47, 911.04, 275.53, 1206.3, 48.61,
]  # fmt: skip
_ORIGINAL_MIX = 26.7
_SIZE = 23 * 256


def run(settings: Settings) -> str:
    mix = fl.source("svrt", problem="all", size=4 * _SIZE)
    cached = mix.cache()
    loaders = {
        "one": mix.loader(256, workers=0),
        "two": mix.loader(256, workers=2),
        "cached": cached.shuffle().loader(256),
    }
    runs = {
        name: lambda each=each: sum(len(b["label"]) for b in each) for name, each in loaders.items()
    }
    result = race("svrt", runs, settings.rounds)
    ratios = {n: _per_yardstick(n, settings) / rate for n, rate in enumerate(_ORIGINAL, 1)}
    lowest = min(ratios, key=ratios.__getitem__)
    gain = _per_yardstick("all", settings) / _ORIGINAL_MIX
    settings.chart(GENERATED, "SVRT, one core", "the original's recorded rate", gain)
    column = {
        "Even mix, one thread": figure(result.rate("one")),
        "Even mix, two threads": figure(result.rate("two")),
        "**Even mix over the original's recorded rate, one core**": times(gain),
        "Least gain over its recorded rates": f"{times(ratios[lowest])} (problem {lowest})",
        "Shuffled from `cache()`": figure(result.rate("cached")),
        "Bytes a vignette in `cache()`": f"{cached._node.nbytes / len(cached):.0f}",
        "First use, compiling": f"{_first_use(settings):.1f} s",
    }
    return table("Samples a second", {"SVRT": column})


def _per_yardstick(problem: int | str, settings: Settings) -> float:
    numbers = np.random.default_rng(0).integers(0, 2**40, 200_000).tolist()
    source, rates = fl.source("svrt", problem=problem, size=10**9), []
    starts = itertools.count(0, 256)
    for _ in range(settings.rounds):
        began = time.process_time()
        sorted(numbers)
        middle = time.process_time()
        for start in itertools.islice(starts, _SIZE // 256):
            source.read(np.arange(start, start + 256))
        rates.append(_SIZE * (middle - began) / (time.process_time() - middle))
    return statistics.median(rates)


def _first_use(settings: Settings) -> float:
    with settings.scratch() as folder:
        began = time.perf_counter()
        command = [
            sys.executable,
            "-c",
            "import feedline as fl; fl.source('svrt', problem='all')[0]",
        ]
        subprocess.run(command, env={**os.environ, "NUMBA_CACHE_DIR": str(folder)}, check=True)
        return time.perf_counter() - began
