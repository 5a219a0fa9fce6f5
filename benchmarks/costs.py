"""What single features cost, each beside its natural rival."""

import functools
import io
import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset

import feedline as fl
from benchmarks.harness import Settings, figure, race, table, times
from benchmarks.workloads import Workload, workload


def run(settings: Settings) -> str:
    pairs = {
        **_drawing(workload("small"), settings),
        **_drawing(workload("image"), settings),
        "`gaussian` beside `torch.randn`, 3×32×32": _generating(settings),
        **_foreign(workload("image"), settings),
        "Pure Python on 2 processes beside `DataLoader`": _processes(settings),
        **{
            f"First batches after a resume at 90% beside a start, 10^{n} samples": _resuming(
                10**n, settings
            )
            for n in (5, 9)
        },
    }
    columns: dict[str, dict[str, str]] = {"First": {}, "Second": {}, "Ratio": {}}
    for name, runs in pairs.items():
        for column, cell in zip(columns.values(), runs, strict=True):
            column[name] = cell
    return table("A second", columns)


def _pair(ours: Any, theirs: Any, settings: Settings, **options: Any) -> tuple[str, str, str]:
    runs = {"ours": ours, "theirs": theirs}
    result = race("cost", runs, settings.rounds, **{"close": tuple(runs)} | options)
    return (
        figure(result.rate("ours")),
        figure(result.rate("theirs")),
        times(result.ratio("ours", "theirs")),
    )


def _count(batches: Iterable[Any]) -> int:
    return sum(len(batch["label"]) for batch in batches)


def _drawing(work: Workload, settings: Settings) -> dict[str, tuple[str, str, str]]:
    rng, size = np.random.default_rng(0), len(work.data["label"])
    many = work.data | {"label": rng.permutation(size) % 1000}
    with settings.scratch() as folder:
        few, thousand = (
            fl.source("arrays", data=data).write(folder / name, work.per_shard)
            for name, data in (("few", work.data), ("many", many))
        )
        rivals = {
            "`balance`": (few.balance(), few),
            "`balance` of 1,000 classes": (thousand.balance(), thousand),
            "`sample`": (few.sample(rng.uniform(0.5, 1.5, size)), few),
        }
        return {
            f"{name} beside `shuffle`, {work.name}": _pair(
                functools.partial(_count, drawn.loader(work.batch_size)),
                functools.partial(_count, shards.shuffle().loader(work.batch_size)),
                settings,
            )
            for name, (drawn, shards) in rivals.items()
        }


def _generating(settings: Settings) -> tuple[str, str, str]:
    loader = fl.source("gaussian", size=25_600, shape=(3, 32, 32)).loader(256, workers=0)
    return _pair(
        lambda: _count(loader),
        lambda: sum(len(torch.randn(256, 3, 32, 32)) for _ in range(100)),
        settings,
    )


def _foreign(work: Workload, settings: Settings) -> dict[str, tuple[str, str, str]]:
    with settings.scratch() as folder:
        (tars := folder / "tars").mkdir()
        with webdataset.ShardWriter(
            str(tars / "%d.tar"), work.per_shard, verbose=0, mtime=0
        ) as sink:
            for index, (image, label) in enumerate(zip(*work.data.values(), strict=True)):
                np.save(buffer := io.BytesIO(), image)
                sink.write(
                    {"__key__": str(index), "image.npy": buffer.getvalue(), "label.cls": int(label)}
                )

        def index() -> int:
            return len(fl.open(tars, cache_dir=folder / "cache"))

        def forget() -> None:
            shutil.rmtree(folder / "cache", ignore_errors=True)

        indexing = _pair(
            index, lambda: sum(map(_members, tars.iterdir())) // 2, settings, reset=forget, close=()
        )
        own = fl.source("arrays", data=work.data).write(folder / "own", work.per_shard)
        sets = fl.open(tars, cache_dir=folder / "cache"), own
        runs = (
            functools.partial(work.consume, each.shuffle().loader(work.batch_size)) for each in sets
        )
        return {
            "Indexing foreign tars beside `tarfile`, image": indexing,
            "Reading foreign tars beside our own, image": _pair(*runs, settings),
        }


def _members(path: Path) -> int:
    with tarfile.open(path) as tar:
        return len(tar.getmembers())


class PurePython:
    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> dict[str, Any]:
        values = [sum(step * index % 7 for step in range(start, start + 64)) for start in range(64)]
        return {"x": np.array(values, np.float32), "label": index % 2}


def _processes(settings: Settings) -> tuple[str, str, str]:
    theirs = torch.utils.data.DataLoader(
        PurePython(), 64, True, num_workers=2, persistent_workers=True
    )
    with fl.source(PurePython()).shuffle().loader(64, workers=2, processes=True) as ours:
        return _pair(lambda: _count(ours), lambda: _count(theirs), settings)


def _resuming(size: int, settings: Settings) -> tuple[str, str, str]:
    """Both make a loader and take one batch; only one loads a state."""
    pipeline = fl.source("gaussian", size=size).shuffle()
    state = pipeline.loader(256).state_dict() | {"position": size // 10 * 9, "step": 1}

    def first_batch(resumed: bool) -> int:
        loader = pipeline.loader(256, workers=0)
        if resumed:
            loader.load_state_dict(state)
        return len([next(iter(loader))])

    return _pair(lambda: first_batch(True), lambda: first_batch(False), settings)
