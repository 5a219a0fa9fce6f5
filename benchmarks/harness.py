"""Interleaved rounds, and tables of their medians.

These machines drift, so contenders take turns and are compared round by round.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

#: Does one whole run, checks it, and returns the number of samples.
Run = Callable[[], int]

_SHORTEST_TIMING = 0.3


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
        pairs = zip(self.rates[name], self.rates[other], strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)


def race(
    title: str, runs: Mapping[str, Run], rounds: int, reset: Callable[[], None] | None = None
) -> Race:
    """Time every run in every round, right after warming it up. ``reset`` is not timed."""
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            gc.collect()
            _time(run, reset, 0)
            rates[name].append(_time(run, reset, _SHORTEST_TIMING))
    result = Race(rates)
    for name in runs:
        print(f"  {title}: {name}: {result.rate(name):,.0f} a second", file=sys.stderr)
    return result


def _time(run: Run, reset: Callable[[], None] | None, at_least: float) -> float:
    samples, seconds = 0, 0.0
    while not samples or seconds < at_least:
        if reset:
            reset()
        began = time.perf_counter()
        samples += run()
        seconds += time.perf_counter() - began
    return samples / seconds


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
