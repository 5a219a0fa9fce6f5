"""Users' own Datasets, through Feedline and through a ``DataLoader``."""

import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

import feedline as fl
from benchmarks.harness import OWN_CODE, Settings, figure, race, table, times
from benchmarks.photos import SIDE, make_photos
from benchmarks.sizes import sized

_ROWS, _PHOTOS, _BATCH_SIZE = sized(50_000, 5_000), sized(512, 128), 64


class Dicts:
    def __init__(self) -> None:
        self._rows = np.random.default_rng(0).random((_ROWS, 64), np.float32)

    def __len__(self) -> int:
        return _ROWS

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": self._rows[index], "label": index % 10}


def doubled(sample: dict[str, Any]) -> dict[str, Any]:
    return {**sample, "x": sample["x"] * 2}


class Doubled(Dicts):
    def __getitem__(self, index: int) -> dict[str, Any]:
        return doubled(super().__getitem__(index))


class Large:
    _picture = np.ones((3, SIDE, SIDE), np.float32)

    def __len__(self) -> int:
        return sized(2048, 512)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": self._picture, "label": index % 10}


def _image_folder(folder: Path) -> datasets.ImageFolder:
    for number, file in enumerate((make_photos() * 2)[:_PHOTOS]):
        (folder / str(number % 8)).mkdir(exist_ok=True)
        (folder / str(number % 8) / f"{number}.jpg").write_bytes(file)
    steps = [
        transforms.RandomResizedCrop(SIDE),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    return datasets.ImageFolder(folder, transforms.Compose(steps))


def run(settings: Settings) -> str:
    tensors = TensorDataset(torch.rand(_ROWS, 64), torch.arange(_ROWS) % 10)
    with settings.scratch() as folder:
        pictures = _image_folder(folder)
        jobs = {
            "`TensorDataset`": (fl.source(tensors, fields=["x", "label"]), tensors),
            "dicts": (fl.source(Dicts()), Dicts()),
            "dicts, `map`": (fl.source(Dicts()).map(doubled), Doubled()),
            "`ImageFolder`": (fl.source(pictures, fields=["x", "label"]), pictures),
        }
        columns = {name: _column(name, *job, settings) for name, job in jobs.items()}
    return f"{table('Samples a second', columns)}\n\n{_parents_cost(settings)}"


def _count(size: int, batches: Iterable[Any]) -> int:
    count = sum(len(each["label"] if isinstance(each, dict) else each[1]) for each in batches)
    if count != size:
        raise RuntimeError(f"an epoch had {count} samples of {size}")
    return count


def _with_workers(dataset: Any, workers: int) -> DataLoader:
    return DataLoader(dataset, _BATCH_SIZE, True, num_workers=workers, persistent_workers=True)


def _column(name: str, data: fl.Pipeline, dataset: Any, settings: Settings) -> dict[str, str]:
    with data.shuffle().loader(_BATCH_SIZE, processes=True) as in_processes:
        loaders = {
            "ours": data.shuffle().loader(_BATCH_SIZE),
            "theirs": DataLoader(dataset, _BATCH_SIZE, True),
            "processes": in_processes,
            **{f"workers {count}": _with_workers(dataset, count) for count in (1, 2)},
        }
        runs = {n: functools.partial(_count, len(data), each) for n, each in loaders.items()}
        # This loop does nothing but wait, and is told so.
        with warnings.catch_warnings(action="ignore"):
            result = race(name, runs, settings.rounds, finalists=("workers",))
    best = result.best("workers")
    plain, parallel = result.ratio("ours", "theirs"), result.ratio("processes", best)
    job = name.replace("`", "")
    settings.chart(OWN_CODE, job, "DataLoader", plain)
    settings.chart(OWN_CODE, f"{job}, in processes", "DataLoader", parallel)
    return {
        "**Feedline**": figure(result.rate("ours")),
        "`DataLoader`": figure(result.rate("theirs")),
        "**Over `DataLoader`**": times(plain),
        "**Feedline**, `processes=True`": figure(result.rate("processes")),
        "`DataLoader`, with its best number of workers": figure(result.rate(best)),
        "**Over those**": times(parallel),
    }


def parents_seconds(epoch: Callable[[], int]) -> float:
    """The processor time of this process for a sample, on all its threads."""
    began = time.process_time()
    count = epoch()
    return (time.process_time() - began) / count


def _parents_cost(settings: Settings) -> str:
    with fl.source(Large()).loader(_BATCH_SIZE, workers=2, processes=True) as ours:
        loaders = {"**Feedline**": ours, "`DataLoader`": _with_workers(Large(), 2)}
        runs = [functools.partial(_touched, each) for each in loaders.values()]
        rounds = [[*map(parents_seconds, runs)] for _ in range(1 + 3 * settings.rounds)][1:]
    costs = (f"{statistics.median(each) * 1e6:.0f} µs" for each in zip(*rounds, strict=True))
    column = dict(zip(loaders, costs, strict=True))
    return table("The parent's processor time", {"A sample of 3×224×224 floats": column})


def _touched(batches: Iterable[Any]) -> int:
    """Shared memory costs its page faults only once it is looked at."""
    count = 0
    for batch in batches:
        batch["x"].numpy().reshape(-1)[::1024].sum()
        count += len(batch["x"])
    return count
