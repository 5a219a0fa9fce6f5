"""Interleaved rounds, and tables of their medians.

These machines drift, so contenders take turns and are compared round by round.
"""

import gc
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.sizes import sized

#: Does one whole run, checks it, and returns the number of samples.
Run = Callable[[], int]

#: The chart's headings.
REAL_DATA, RAW_ARRAYS, GENERATED = "Files and ragged data", "Raw arrays", "Built-in sources"
OWN_CODE, STORES, STARTING = "Your own Datasets", "From an object store", "Starting"

# Warming up also uses up the batches that a contender prefetched while it waited for its turn.
# A run of this many seconds is not repeated, since both would be lost in its noise.
_NEEDS_NO_WARM_UP = sized(7, 600)
_SHORTEST_TIMING = 0.5
_CLOSE_FACTOR = 5


class Bar(NamedTuple):
    """One line of the chart: Feedline's speed over a rival's, on the same job and cores."""

    job: str
    rival: str
    ratio: float


@dataclass(frozen=True)
class Settings:
    rounds: int
    disk: Path
    ram: Path
    #: Filled by the suites, under the chart's headings.
    bars: dict[str, list[Bar]] = field(default_factory=dict)

    def chart(self, heading: str, job: str, rival: str, ratio: float) -> None:
        print(f"  {heading}: {job}: {ratio:.3f} of {rival}", file=sys.stderr)
        self.bars.setdefault(heading, []).append(Bar(job, rival, ratio))

    @contextmanager
    def scratch(self, in_ram: bool = False) -> Iterator[Path]:
        parent = self.ram if in_ram else self.disk
        with tempfile.TemporaryDirectory(prefix="feedline-bench-", dir=parent) as folder:
            yield Path(folder)


@dataclass(frozen=True)
class Race:
    #: Samples a second, for each contender in each round.
    rates: dict[str, list[float]]

    def rate(self, name: str) -> float:
        return statistics.median(self.rates[name])

    def best(self, *prefixes: str) -> str:
        """The fastest of the contenders whose names start with one of the prefixes."""
        return max((name for name in self.rates if name.startswith(prefixes)), key=self.rate)

    def ratio(self, name: str, other: str) -> float:
        """Over the rounds in which both ran."""
        pairs = zip(self.rates[name], self.rates[other], strict=False)
        return statistics.median(ours / theirs for ours, theirs in pairs)


def race(
    title: str,
    runs: Mapping[str, Run],
    rounds: int,
    reset: Callable[[], None] | None = None,
    finalists: tuple[str, ...] = (),
    files: Path | None = None,
    close: tuple[str, ...] = (),
) -> Race:
    """Time every run in every round, right after warming it up. ``reset`` is not timed.

    The folder in ``files`` that is named by a run's first word is read into memory before it.

    ``finalists`` are name prefixes. Of the settings under each, those that reach less than
    three quarters of the best in the first round leave the race.

    ``close`` are the name prefixes of quick runs whose differences are near the machine's noise.
    They go on alone for more rounds.
    """
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for round_number in range(sized(_CLOSE_FACTOR, 1) * rounds):
        for name in [name for name in rates if round_number < rounds or name.startswith(close)]:
            if files:
                _read_through(files / name.split()[0])
            gc.collect()
            rate, seconds = timed(runs[name], reset, 0)
            if seconds <= _NEEDS_NO_WARM_UP:
                rate, _ = timed(runs[name], reset, sized(_SHORTEST_TIMING, 0.1))
            rates[name].append(rate)
        if round_number > 0:
            continue
        for prefix in finalists:
            firsts = {name: each[0] for name, each in rates.items() if name.startswith(prefix)}
            for name in [name for name in firsts if firsts[name] < 0.75 * max(firsts.values())]:
                del rates[name]
    result = Race(rates)
    for name in rates:
        print(f"  {title}: {name}: {result.rate(name):,.0f} a second", file=sys.stderr)
    return result


def _read_through(folder: Path) -> None:
    for path in folder.glob("*"):
        with path.open("rb") as file:
            while file.read(2**20):
                pass


def library(contender: str) -> str:
    """How the chart spells the first word of a contender's name."""
    word = contender.split()[0]
    return {"dali": "DALI", "grain": "Grain"}.get(word, word)


def timed(run: Run, reset: Callable[[], None] | None, at_least: float) -> tuple[float, float]:
    samples, seconds = 0, 0.0
    while not samples or seconds < at_least:
        if reset:
            reset()
        began = time.perf_counter()
        samples += run()
        seconds += time.perf_counter() - began
    return samples / seconds, seconds


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    packages = ("numpy", "numba", "torch", "webdataset", "litdata", "grain", "torchgeo")
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in packages if name in installed)
    processor = model[1] if model else platform.machine()
    return f"{os.cpu_count()} cores of {processor}; Python {platform.python_version()}, {versions}."


def figure(rate: float) -> str:
    """Three significant digits, as 412, 38.1k or 5.40M."""
    for unit, scale in (("M", 1e6), ("k", 1e3)):
        if rate >= 0.9995 * scale:
            return f"{rate / scale:#.3g}".rstrip(".") + unit
    return f"{rate:.0f}"


def times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 2 else 2}f}×"


def table(title: str, columns: Mapping[str, Mapping[str, str]]) -> str:
    """Markdown, from ``{column: {row: cell}}``."""
    rows = dict.fromkeys(row for cells in columns.values() for row in cells)
    lines = [[title, *columns], ["---", *["--:"] * len(columns)]]
    lines += [[row, *(cells.get(row, "") for cells in columns.values())] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def first_epoch(loader: Any) -> Any:
    """A new loader that says that it is a run of its own."""
    loader.set_epoch(0)
    return loader
