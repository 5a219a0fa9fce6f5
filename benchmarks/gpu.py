"""A ResNet-50 training step, and how long it waits for each way of feeding it.

Without a GPU it runs on the CPU at a small size, which shows only that it works.
"""

import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet50
from torchvision.transforms import v2

import feedline as fl
from benchmarks.harness import Settings, figure, race, table, times
from feedline.core.runtime.machine import default_threads

_MEAN, _STD = [125.3, 123.0, 113.9], [63.0, 62.1, 66.7]
_CLASSES = 1000
_RESIDENT = "A resident batch"

Pair = tuple[torch.Tensor, torch.Tensor]


class _Size(NamedTuple):
    steps: int
    batch_size: int
    side: int


_SIZES = {"cuda": _Size(40, 256, 224), "cpu": _Size(3, 4, 32)}


class _Cropped(Dataset):
    def __init__(self, data: dict[str, np.ndarray], side: int) -> None:
        self._images, self._labels = torch.from_numpy(data["image"]), data["label"].tolist()
        self._move = v2.Compose([v2.RandomCrop(side), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._move(self._images[index]), self._labels[index]


class _Transferred:
    """The best of the usual loop: bytes cross from pinned memory, and are normalised there."""

    def __init__(self, loader: DataLoader, device: str) -> None:
        self._loader, self._device = loader, device
        self._mean, self._std = torch.tensor([_MEAN, _STD], device=device)[..., None, None]

    def __iter__(self) -> Iterator[Pair]:
        for batch in self._loader:
            images, labels = (each.to(self._device, non_blocking=True) for each in batch)
            images = images.contiguous(memory_format=torch.channels_last)
            yield (images - self._mean) / self._std, labels


class _Training:
    def __init__(self, device: str, samples: int) -> None:
        self._model = resnet50(num_classes=_CLASSES).to(device, memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 1e-4, momentum=0.9)
        self._device, self._samples = device, samples
        #: The share of each contender's latest epoch that the loop spent asking for a batch.
        self.waited: dict[str, float] = {}

    def epoch(self, name: str, batches: Iterable[Pair]) -> int:
        began, stepping, count = time.perf_counter(), 0.0, 0
        for images, labels in batches:
            start = time.perf_counter()
            self._step(images, labels)
            stepping += time.perf_counter() - start
            count += len(labels)
        asking = time.perf_counter() - began - stepping
        if self._device == "cuda":
            torch.cuda.synchronize()
        self.waited[name] = asking / (time.perf_counter() - began)
        if count != self._samples:
            raise RuntimeError(f"an epoch of {name} has {count} samples")
        return count

    def _step(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast(self._device, torch.bfloat16, enabled=self._device == "cuda"):
            loss = torch.nn.functional.cross_entropy(self._model(images), labels)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()


def run(settings: Settings) -> str:
    """The ``DataLoader`` reads from memory; Feedline reads from shards, with checksums."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps, batch_size, side = _SIZES[device]
    size, stored = steps * batch_size, side * 8 // 7
    rng = np.random.default_rng(0)
    data = {
        "image": rng.integers(0, 256, (size, 3, stored, stored), np.uint8),
        "label": rng.integers(0, _CLASSES, size),
    }
    torch.backends.cudnn.benchmark = True
    training = _Training(device, size)
    with settings.scratch() as folder:
        shards = fl.source("arrays", data=data).write(folder).shuffle()
        pool = fl.source(
            "gaussian", size=size, shape=(3, side, side), classes=_CLASSES, as_image=True,
            unique=batch_size, on_device=True,
        )  # fmt: skip
        ours, pooled = (
            each.apply("normalize", mean=_MEAN, std=_STD, on_device=True).loader(
                batch_size, device=device, channels_last=True, as_tuple=("image", "label")
            )
            for each in (shards.apply("random_crop", size=side).apply("flip"), pool)
        )
        theirs = DataLoader(
            _Cropped(data, side), batch_size, shuffle=True, num_workers=default_threads(),
            pin_memory=device == "cuda", persistent_workers=True,
        )  # fmt: skip
        feeds = {
            _RESIDENT: list(itertools.repeat(next(iter(pooled)), steps)),
            "Feedline, a pool on the device": pooled,
            "**Feedline**, from shards": ours,
            "A pinned `DataLoader`": _Transferred(theirs, device),
        }
        runs = {name: functools.partial(training.epoch, name, feeds[name]) for name in feeds}
        for warm_up in runs.values():  # cuDNN and the kernels take seconds to get ready.
            warm_up()
        result = race("gpu", runs, settings.rounds)
    columns: dict[str, Any] = {
        "Samples a second": {name: figure(result.rate(name)) for name in feeds},
        "Over the resident batch": {name: times(result.ratio(name, _RESIDENT)) for name in feeds},
        "Time waited": {name: f"{training.waited[name]:.1%}" for name in feeds},
    }
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    return table(f"ResNet-50 on {where}, {batch_size} × {side}²", columns)
