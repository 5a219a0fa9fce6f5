"""A whole ImageNet recipe on JPEG photos, beside torchvision's and our own crop and flip."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

import feedline as fl
from benchmarks.harness import REAL_DATA, Settings, figure, race, table, times
from benchmarks.photos import BATCH_SIZE, SIDE, make_photos
from benchmarks.sizes import sized
from benchmarks.workloads import SHARDS

_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_CLASSES, _REPEATS, _STEPS = 1000, 3, sized(20, 4)


def run(settings: Settings) -> str:
    files = make_photos()
    with settings.scratch() as folder:
        source = fl.source(
            "arrays", data={"image": files, "label": np.arange(len(files)) % _CLASSES}
        )
        shards = source.write(folder / "set", len(files) // SHARDS, codecs={"image": "jpg"})
        plain = shards.shuffle().apply("random_resized_crop", size=SIDE).apply("flip")
        loaders: dict[str, Any] = {
            "recipe": whole_recipe(shards).loader(BATCH_SIZE, steps=_STEPS, workers=2),
            "plain": plain.loader(BATCH_SIZE, steps=_STEPS, workers=2),
            "torchvision": with_torchvision(files),
        }
        runs = {name: functools.partial(consume, each) for name, each in loaders.items()}
        result = race("recipe", runs, settings.rounds)
    gain = result.ratio("recipe", "torchvision")
    settings.chart(REAL_DATA, "A whole ImageNet recipe", "torchvision", gain)
    column = {
        "**Feedline**": figure(result.rate("recipe")),
        "Feedline, crop and flip alone": figure(result.rate("plain")),
        "torchvision": figure(result.rate("torchvision")),
        "**Over torchvision**": times(gain),
        "Over crop and flip alone": times(result.ratio("recipe", "plain")),
    }
    return table("Samples a second", {"recipe": column})


def whole_recipe(photos: fl.Pipeline) -> fl.Pipeline:
    return (
        photos.shuffle()
        .repeat_each(_REPEATS)
        .apply("random_resized_crop", size=SIDE)
        .apply("flip")
        .apply("rand_augment")
        .apply("normalize", mean=_MEAN, std=_STD, scale=1 / 255)
        .apply("erase", p=0.25, value="random")
        .apply("mixup", alpha=0.8, cutmix=1, classes=_CLASSES)
    )


class _Photos(Dataset):
    def __init__(self, files: list[bytes]) -> None:
        self._files = files
        cropping = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.RandAugment()]
        scaled = ([255 * each for each in figures] for figures in (_MEAN, _STD))
        floats = [v2.ToDtype(torch.float32), v2.Normalize(*scaled, inplace=True)]
        self._transform = v2.Compose(
            [*cropping, *floats, v2.RandomErasing(0.25, value="random", inplace=True)]
        )

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = decode_jpeg(torch.frombuffer(bytearray(self._files[index]), dtype=torch.uint8))
        return self._transform(image), index % _CLASSES


class _Repeated:
    def __init__(self, size: int) -> None:
        self._size = size

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(self._size).repeat_interleave(_REPEATS)
        return iter(order[: _STEPS * BATCH_SIZE].tolist())


def with_torchvision(files: list[bytes]) -> DataLoader:
    mix = v2.RandomChoice(
        [v2.MixUp(alpha=0.8, num_classes=_CLASSES), v2.CutMix(num_classes=_CLASSES)]
    )

    def collate(samples: list[Any]) -> dict[str, torch.Tensor]:
        return dict(zip(("image", "label"), mix(*default_collate(samples)), strict=True))

    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": collate}
    return DataLoader(_Photos(files), BATCH_SIZE, sampler=_Repeated(len(files)), **options)


def consume(batches: Iterable[dict[str, Any]]) -> int:
    count = 0
    for batch in batches:
        if batch["image"].shape[1:] != (3, SIDE, SIDE):
            raise RuntimeError(f"a batch has the shape {batch['image'].shape}")
        count += len(batch["label"])
    return count
