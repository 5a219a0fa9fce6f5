"""DINO's eight crops of each photo beside torchvision's, and clips of a long video."""

import functools
import io
from collections.abc import Iterable
from typing import Any

import av
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

import feedline as fl
from benchmarks.harness import REAL_DATA, Settings, figure, race, table, times
from benchmarks.photos import make_photos
from benchmarks.sizes import sized
from benchmarks.workloads import SHARDS

_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_BATCH_SIZE, _STEPS = 32, sized(16, 4)
#: Each view's side, its share of the area, and its chances of a blur and of solarising.
_VIEWS = {
    "large0": (224, (0.4, 1.0), 1.0, 0.0),
    "large1": (224, (0.4, 1.0), 0.1, 0.2),
    **{f"small{n}": (96, (0.05, 0.4), 0.5, 0.0) for n in range(6)},
}
_JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1}
#: Three times the highest sigma either way. torchvision's usual 23 would only slow it.
_SPAN = 13
_FPS, _SECONDS, _CLIP = 25, sized(60, 20), 16


def run(settings: Settings) -> str:
    return f"{_dino(settings)}\n\n{_clips(settings)}"


def _dino(settings: Settings) -> str:
    files = make_photos()
    sampler = RandomSampler(files, num_samples=_STEPS * _BATCH_SIZE)
    options = {"num_workers": 2, "persistent_workers": True, "sampler": sampler}
    with settings.scratch() as folder:
        source = fl.source("arrays", data={"image": files})
        shards = source.write(folder / "set", len(files) // SHARDS, codecs={"image": "jpg"})
        branches = {name: functools.partial(_branch, *each) for name, each in _VIEWS.items()}
        loaders: dict[str, Any] = {
            "feedline": shards.shuffle()
            .views(branches)
            .loader(_BATCH_SIZE, steps=_STEPS, workers=2),
            "torchvision": DataLoader(_Photos(files), _BATCH_SIZE, **options),
        }
        runs = {name: functools.partial(_consume, each) for name, each in loaders.items()}
        result = race("dino", runs, settings.rounds)
    settings.chart(REAL_DATA, "DINO's eight crops", "torchvision", result.ratio(*runs))
    column = {
        "**Feedline**": figure(result.rate("feedline")),
        "torchvision": figure(result.rate("torchvision")),
        "**Over torchvision**": times(result.ratio(*runs)),
    }
    return table("Photos a second", {"DINO": column})


def _branch(side: int, scale: Any, blur: float, solarize: float, view: fl.Pipeline) -> fl.Pipeline:
    view = view.apply("random_resized_crop", size=side, scale=scale, interpolation="bicubic")
    view = view.apply("flip").apply("color_jitter", **_JITTER, p=0.8).apply("grayscale", p=0.2)
    view = view.apply("blur", kernel_size=_SPAN, p=blur)
    view = view.apply("solarize", p=solarize) if solarize else view
    return view.apply("normalize", mean=_MEAN, std=_STD, scale=1 / 255)


def _transform(side: int, scale: Any, blur: float, solarize: float) -> v2.Compose:
    scaled = ([255 * each for each in figures] for figures in (_MEAN, _STD))
    return v2.Compose(
        [
            v2.RandomResizedCrop(side, scale, interpolation=v2.InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(**_JITTER)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(_SPAN)], blur),
            *([v2.RandomSolarize(128, solarize)] if solarize else []),
            v2.ToDtype(torch.float32),
            v2.Normalize(*scaled, inplace=True),
        ]
    )


class _Photos(Dataset):
    def __init__(self, files: list[bytes]) -> None:
        self._files = files
        self._views = {f"{name}_image": _transform(*each) for name, each in _VIEWS.items()}

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        image = decode_jpeg(torch.frombuffer(bytearray(self._files[index]), dtype=torch.uint8))
        return {name: transform(image) for name, transform in self._views.items()}


def _consume(batches: Iterable[dict[str, Any]]) -> int:
    count = 0
    for batch in batches:
        for name, (side, *_) in _VIEWS.items():
            if (shape := batch[f"{name}_image"].shape)[1:] != (3, side, side):
                raise RuntimeError(f"the view {name} has the shape {shape}")
        count += shape[0]
    return count


def _clips(settings: Settings) -> str:
    video = fl.source([{"video": _panning()}])
    clips, whole = video.apply("decode_video", frames=_CLIP), video.apply("decode_video")
    runs = {
        "clip": lambda: len(clips.read(np.arange(20))["video"]),
        "whole": lambda: len(whole.read([0])["video"]),
    }
    result = race("clips", runs, settings.rounds)
    column = {
        f"A random clip of {_CLIP} frames": figure(result.rate("clip")),
        "All its frames": figure(result.rate("whole")),
        "**What a clip costs of the whole**": f"{result.ratio('whole', 'clip'):.1%}",
    }
    return table("Decodings a second", {f"A video of {_SECONDS} s": column})


def _panning() -> bytes:
    """H.264 with its encoder's usual distance between key frames, ten seconds."""
    photo = fl.Encoded("jpg", make_photos()[0]).decode().transpose(1, 2, 0)
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", _FPS, {"preset": "veryfast"})
        stream.height, stream.width = 240, 320
        for number in range(_SECONDS * _FPS):
            pixels = np.roll(photo, number, axis=1)[:240, :320].copy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()
