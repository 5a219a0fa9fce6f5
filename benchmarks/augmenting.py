"""Pad-4 crop, flip and normalise on the image workload, and what a training loop waits for it."""

import functools
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from kornia import augmentation as kornia
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.transforms import v2

import feedline as fl
from benchmarks.harness import RAW_ARRAYS, Settings, figure, library, race, table, times
from benchmarks.peers import RamLimit
from benchmarks.workloads import Workload, workload

_MEAN, _STD = [125.3, 123.0, 113.9], [63.0, 62.1, 66.7]
_STEP_SECONDS = 0.01


class _PerSample(Dataset):
    def __init__(self, work: Workload, module: Any) -> None:
        self._images = torch.from_numpy(work.data["image"])
        self._labels = work.data["label"].tolist()
        self._move = module.Compose([module.RandomCrop(32, 4), module.RandomHorizontalFlip()])
        self._normalize = module.Normalize(_MEAN, _STD, inplace=True)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = self._normalize(self._move(self._images[index]).float())
        return {"image": image, "label": self._labels[index]}


class _Kornia:
    def __init__(self, work: Workload, mode: str) -> None:
        self._batches = RamLimit(work)
        self._augment = torch.nn.Sequential(
            kornia.RandomCrop((32, 32), 4, resample="nearest", cropping_mode=mode),
            kornia.RandomHorizontalFlip(),
            kornia.Normalize(_MEAN, _STD),
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (
            {**batch, "image": self._augment(batch["image"].float())} for batch in self._batches
        )


def run(settings: Settings) -> str:
    """The peers read from memory; Feedline reads from shards, with checksums."""
    work = workload("image")
    with settings.scratch() as folder:
        shards = fl.source("arrays", data=work.data).write(folder, work.per_shard).shuffle()
        moved = shards.apply("random_crop", size=32, padding=4).apply("flip")
        ours = moved.apply("normalize", mean=_MEAN, std=_STD).loader(work.batch_size)
        loaders: dict[str, Any] = {"feedline": ours}
        for name, module in (("v1", transforms), ("v2", v2)):
            loaders[f"torchvision {name}"] = DataLoader(
                _PerSample(work, module),
                work.batch_size,
                True,
                num_workers=2,
                persistent_workers=True,
            )
        loaders |= {f"kornia {mode}": _Kornia(work, mode) for mode in ("slice", "resample")}
        runs = {name: functools.partial(work.consume, each) for name, each in loaders.items()}
        peers = ("torchvision", "kornia")
        result = race("augment", runs, settings.rounds, finalists=peers)
        waiting = statistics.median(_share_waited(ours) for _ in range(settings.rounds))
    rival = result.best(*peers)
    gain = result.ratio("feedline", rival)
    settings.chart(RAW_ARRAYS, "Crop, flip and normalise “image”", library(rival), gain)
    column = {
        "**Feedline**, from shards": figure(result.rate("feedline")),
        "torchvision, per sample, 2 workers": figure(result.rate(result.best("torchvision"))),
        "kornia": figure(result.rate(result.best("kornia"))),
        **{
            f"**Over {peer}**": times(result.ratio("feedline", result.best(peer))) for peer in peers
        },
        "Time waited beside a 10 ms step": f"{waiting:.1%}",
    }
    return table("Samples a second", {"crop, flip, normalise": column})


def _share_waited(loader: Iterable[Any]) -> float:
    """The step sleeps, as a loop that waits for its GPU does."""
    began, trained = time.perf_counter(), 0.0
    for _ in loader:
        start = time.perf_counter()
        time.sleep(_STEP_SECONDS)
        trained += time.perf_counter() - start
    return 1 - trained / (time.perf_counter() - began)
