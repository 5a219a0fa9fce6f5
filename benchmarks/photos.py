"""JPEG photos: decode, random resized crop to 224 with antialiasing, flip."""

import functools
import io
import math
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import litdata
import numpy as np
import simplejpeg
import torch
import webdataset
from litdata.streaming import Cache
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.io import decode_jpeg
from torchvision.transforms.v2 import functional

import feedline as fl
from benchmarks.harness import Settings, figure, race, table, times
from benchmarks.peers import GrainEpochs, write_records
from benchmarks.workloads import SHARDS

SIZE, BATCH_SIZE, SIDE = 4_000, 64, 224
_WIDTH, _HEIGHT = 500, 375
_DISTINCT = 200


def run(settings: Settings) -> str:
    files = make_photos()
    with settings.scratch() as folder:
        shards = _write_all(files, folder)
        ours = shards.shuffle().apply("random_resized_crop", size=SIDE).apply("flip")
        loaders: dict[str, Any] = {"feedline": ours.loader(BATCH_SIZE)}
        for decoder in (with_pillow, with_torchvision):
            readers = {
                "webdataset": _read_webdataset,
                "litdata": _read_litdata,
                "grain": _read_grain,
            }
            for name, read in readers.items():
                loaders[f"{name} {decoder.__name__}"] = read(folder / name, decoder)
        runs = {name: functools.partial(consume, each) for name, each in loaders.items()}
        peers = ("webdataset", "litdata", "grain")
        result = race("jpeg", runs, settings.rounds, finalists=peers, files=folder)
    settings.gains["JPEG, crop and flip"] = result.ratio("feedline", result.best(*peers))
    column = {
        "**Feedline**": figure(result.rate("feedline")),
        **{peer: figure(result.rate(result.best(peer))) for peer in peers},
        "**Over the fastest peer**": times(result.ratio("feedline", result.best(*peers))),
    }
    return table("Samples a second", {"jpeg": column})


def make_photos() -> list[bytes]:
    """Noise whose amplitude falls with frequency, as in photos, at about ImageNet's bit rate."""
    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(_HEIGHT)[:, None], np.fft.rfftfreq(_WIDTH)) + 1 / _WIDTH
    files = []
    for _ in range(_DISTINCT):
        noise = np.fft.rfft2(rng.normal(size=(4, _HEIGHT, _WIDTH)))
        planes = np.fft.irfft2(noise / frequency**1.2)
        planes = (planes - planes.mean()) / planes.std()
        pixels = (128 + 50 * planes[0] + 15 * planes[1:]).clip(0, 255).astype(np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(pixels.transpose(1, 2, 0)).save(buffer, "JPEG", quality=90)
        files.append(buffer.getvalue())
    return files * (SIZE // _DISTINCT)


def _write_all(files: list[bytes], folder: Path) -> fl.Pipeline:
    for name in ("webdataset", "litdata"):
        (folder / name).mkdir()
    cache = Cache(str(folder / "litdata"), chunk_size=SIZE // SHARDS)
    pattern = str(folder / "webdataset" / "%06d.tar")
    with webdataset.ShardWriter(pattern, maxcount=SIZE // SHARDS, verbose=0, mtime=0) as sink:
        for index, file in enumerate(files):
            sink.write({"__key__": f"{index:09d}", "jpg": file, "cls": index % 10})
            cache[index] = {"jpg": file, "cls": index % 10}
    write_records(folder / "grain", (bytes([n % 10]) + file for n, file in enumerate(files)), SIZE)
    cache.done()
    cache.merge()
    source = fl.source("arrays", data={"image": files, "label": np.arange(SIZE) % 10})
    return source.write(folder / "feedline", SIZE // SHARDS, codecs={"image": "jpg"})


def _random_box(full_height: int, full_width: int) -> tuple[int, int, int, int]:
    """Left, top, width and height, distributed as torchvision's, without its tensor overhead."""
    for _ in range(10):
        area = full_width * full_height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= full_width and height <= full_height:
            left = random.random() * (full_width - width + 1)
            top = random.random() * (full_height - height + 1)
            return int(left), int(top), width, height
    return 0, 0, full_width, full_height


def with_pillow(data: bytes) -> torch.Tensor:
    pixels = simplejpeg.decode_jpeg(data)
    left, top, width, height = _random_box(*pixels.shape[:2])
    image = Image.fromarray(pixels[top : top + height, left : left + width])
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def with_torchvision(data: bytes) -> torch.Tensor:
    image = decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    left, top, width, height = _random_box(*image.shape[1:])
    image = functional.resized_crop(image, top, left, height, width, [SIDE, SIDE], antialias=True)
    return functional.horizontal_flip(image) if random.random() < 0.5 else image


def _collate(decoder: Any, samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    return {
        "image": torch.stack([decoder(sample["jpg"]) for sample in samples]),
        "label": torch.tensor([int(sample["cls"]) for sample in samples]),
    }


def _read_webdataset(folder: Path, decoder: Any) -> DataLoader:
    urls = sorted(map(str, folder.glob("*.tar")))
    dataset = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(SIZE // SHARDS)
    batches = dataset.batched(BATCH_SIZE, collation_fn=functools.partial(_collate, decoder))
    return DataLoader(batches, None, num_workers=2, persistent_workers=True)


def _read_litdata(folder: Path, decoder: Any) -> DataLoader:
    return litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(folder), shuffle=True),
        batch_size=BATCH_SIZE,
        num_workers=2,
        persistent_workers=True,
        collate_fn=functools.partial(_collate, decoder),
    )


def _read_grain(folder: Path, decoder: Any) -> Iterable[dict[str, Any]]:
    def collate(records: list[bytes]) -> dict[str, torch.Tensor]:
        return _collate(decoder, [{"jpg": record[1:], "cls": record[0]} for record in records])

    return GrainEpochs(folder, BATCH_SIZE, collate, threads=2)


def consume(batches: Iterable[dict[str, Any]]) -> int:
    labels = []
    for batch in batches:
        if batch["image"].shape[1:] != (3, SIDE, SIDE):
            raise RuntimeError(f"a batch has the shape {batch['image'].shape}")
        labels += batch["label"].tolist()
    if (len(labels), sum(labels)) != (SIZE, SIZE // 10 * 45):
        raise RuntimeError(f"an epoch has {len(labels)} samples that sum to {sum(labels)}")
    return SIZE
