"""Many samples, many shards and many ranks."""

import io
import resource
import shutil
import tarfile
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Run, Settings, figure, race, table, timed, times
from benchmarks.memory import isolated, megabytes, own_bytes
from benchmarks.sizes import sized
from feedline.pipelines.loader.steps import Steps

_RANKS, _SAMPLES, _SHARDS, _BATCH_SIZE = 1024, sized(10**9, 10**8), sized(100_000, 10_000), 256
#: Samples and shards.
_SETS = sized([(10**6, 100), (10**6, 10_000), (10**7, 100)], [(10**5, 10), (10**5, 1_000)])
_FEW_TARS = sized(500, 50)
_FEW_ROWS = sized(100_000, 10_000)


def run(settings: Settings) -> str:
    columns = {}
    for samples, shards in _SETS:
        with settings.scratch(in_ram=True) as folder:
            source = fl.source("gaussian", size=samples, shape=1, classes=10)
            source.apply("select", fields="label").write(folder, samples // shards)
            columns[f"{samples:,} in {shards:,} shards"] = isolated(measure, folder)[0]
    sets = table("One label a sample, 256 open files", columns)
    return "\n\n".join([sets, _many_ranks(), many_foreign_tars(settings), ten_times(settings)])


def many_foreign_tars(settings: Settings) -> str:
    with settings.scratch() as folder:
        for number in range(10 * _FEW_TARS):
            with tarfile.open(folder / f"{number}.tar", "w") as tar:
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = 1
                tar.addfile(member, io.BytesIO(b"1"))

        def opening(count: int) -> Run:
            pattern = f"{folder}/{{0..{count - 1}}}.tar"
            return lambda: len(fl.open(pattern, cache_dir=folder / "cache"))

        def forget() -> None:
            shutil.rmtree(folder / "cache", ignore_errors=True)

        runs = {"few": opening(_FEW_TARS), "many": opening(10 * _FEW_TARS)}
        result = race("foreign tars", runs, 2 * settings.rounds, forget)
    column = {
        f"{_FEW_TARS:,} tars": f"{_FEW_TARS / result.rate('few'):.2f} s",
        f"{10 * _FEW_TARS:,} tars": f"{10 * _FEW_TARS / result.rate('many'):.2f} s",
        "Ratio": times(10 * result.ratio("few", "many")),
    }
    return table("Small foreign tars, empty cache", {"Opening": column})


def ten_times(settings: Settings) -> str:
    """Single calls in turns, since in a loop only the small size would use its memory again."""
    sizes = _FEW_ROWS, 10 * _FEW_ROWS
    columns: dict[str, dict[str, str]] = {f"{size:,} rows": {} for size in sizes} | {"Ratio": {}}
    small, large = map(_calls_on, sizes)
    for name in small:
        rounds = range(1 + 5 * settings.rounds)
        turns = np.array(
            [[timed(each[name], None, 0)[1] for each in (small, large)] for _ in rounds]
        )[1:]
        cells = [f"{1e3 * seconds:,.0f} ms" for seconds in np.median(turns, axis=0)]
        cells.append(times(np.median(turns[:, 1] / turns[:, 0])))
        for column, cell in zip(columns.values(), cells, strict=True):
            column[name] = cell
    return table("Building, with ids in random order", columns)


def _calls_on(size: int) -> dict[str, Run]:
    ids, shares = np.random.default_rng(0).permutation(size), {"a": 0.8, "b": 0.1, "c": 0.1}
    texts = [f"{each}.jpg" for each in ids.tolist()]
    columns = {"id": ids, "text": texts, "label": ids % 100, "patient": ids // 4}
    rows = fl.source("arrays", data=columns)
    by_id, by_text = (
        fl.source("arrays", data={n: columns[n][::-1].copy(), "y": ids}) for n in ("id", "text")
    )
    calls: dict[str, Callable[[], object]] = {
        "`split`": lambda: rows.split(shares),
        "`split(stratify=)`": lambda: rows.split(shares, stratify="label"),
        "`split(group=)`": lambda: rows.split(shares, group="patient"),
        "`split(group=, stratify=)`": lambda: rows.split(shares, group="patient", stratify="label"),
        "`split(key=)`, text": lambda: rows.split(shares, key="text"),
        "`join(on=)`, numbers": lambda: fl.join([rows, by_id], on="id"),
        "`join(on=)`, text": lambda: fl.join([rows, by_text], on="text"),
    }
    return {name: lambda call=call: int(call() is not None) for name, call in calls.items()}


def measure(folder: str) -> dict[str, str]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    # Loads torch and the kernels.
    with tempfile.TemporaryDirectory() as scratch:
        list(fl.source("gaussian", size=999).write(scratch).balance().shuffle().loader(_BATCH_SIZE))
        _sampled(fl.open(scratch))
    before, began = own_bytes(), time.perf_counter()
    shards = fl.open(folder)
    opened, loader = time.perf_counter(), shards.shuffle().loader(_BATCH_SIZE)
    next(iter(loader))
    first, rates = time.perf_counter(), []
    for _ in range(2):
        start = time.perf_counter()
        rates.append(sum(len(batch["label"]) for batch in loader) / (time.perf_counter() - start))
    grown = own_bytes() - before
    peak = _peak_bytes(shards.balance)
    weighted_peak = _peak_bytes(lambda: _sampled(shards))
    return {
        "Opening": f"{(opened - began) * 1e3:,.0f} ms",
        "Opening and the first shuffled batch": f"{(first - began) * 1e3:,.0f} ms",
        "Samples a second, first epoch": figure(rates[0]),
        "Samples a second, second epoch": figure(rates[1]),
        "Growth of own memory": megabytes(grown),
        "Peak bytes a sample in `balance`": f"{peak / len(shards):.1f}",
        "Peak bytes a sample in `sample`": f"{weighted_peak / len(shards):.1f}",
    }


def _sampled(shards: fl.Pipeline) -> None:
    """The weights count too, and so do the tables that three windowed epochs are read by."""
    drawn = shards.sample(np.random.default_rng(0).random(len(shards)), window=4)
    drawn.read(np.arange(3) * len(shards))


def _peak_bytes(work: Callable[[], object]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


class _Positions:
    """Samples that are only their own index, so that nothing is stored."""

    thread_safe = True

    def __init__(self, size: int, part: int = 0) -> None:
        self._size, self._part = size, part
        self.blocks = np.full(size // (_SAMPLES // _SHARDS), _SAMPLES // _SHARDS)

    def __len__(self) -> int:
        return self._size

    def read(self, indices: np.ndarray) -> dict[str, Any]:
        return {
            "shard": indices // (_SAMPLES // _SHARDS),
            "label": np.full(len(indices), self._part),
        }


def _many_ranks() -> str:
    """Whole epochs of every 128th rank. A mix of classes has the schedule that balance has."""
    source = fl.source(_Positions(_SAMPLES))
    classes = fl.mix([fl.source(_Positions(_SAMPLES // 10, part)).shuffle() for part in range(10)])
    plans = [Steps(0, 0, _SAMPLES, rank, _RANKS, _BATCH_SIZE, "keep") for rank in range(_RANKS)]
    steps = {len(source.loader(_BATCH_SIZE, rank=r, world_size=_RANKS)) for r in range(_RANKS)}
    epochs = [rows.positions[rows.valid] for rows in (p.rows(0, len(p)) for p in plans[::128])]
    shares = np.array([np.bincount(classes.read(each)["label"]) / len(each) for each in epochs])

    def touched(pipeline: fl.Pipeline) -> str:
        return f"{max(len(np.unique(pipeline.read(each)['shard'])) for each in epochs):,}"

    column = {
        "Steps, on every rank": ", ".join(f"{each:,}" for each in steps),
        "A rank's share of each of 10 classes": f"{shares.min():.2%} to {shares.max():.2%}",
        "Most shards that a rank touches, global shuffle": touched(source.shuffle()),
        "The same with `window=4, lanes=1024`": touched(source.shuffle(window=4, lanes=_RANKS)),
    }
    title = f"{_RANKS:,} ranks, {_SAMPLES:,} samples, {_SHARDS:,} shards"
    return table("From positions alone", {title: column})
