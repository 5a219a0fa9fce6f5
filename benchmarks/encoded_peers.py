"""The peers on encoded data. Each stores the very bytes of our members, and gets quick decoders."""

import functools
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import deflate
import litdata
import msgpack
import numpy as np
import torch
import webdataset
from litdata.streaming import Cache
from PIL import Image
from pydantic_core import from_json
from torch.utils.data import DataLoader
from torchvision.io import decode_png

import feedline as fl
from benchmarks import photos
from benchmarks.encoded_workloads import SIDE, Encoded
from benchmarks.peers import Epochs, GrainEpochs, write_records
from benchmarks.workloads import SHARDS

Decoder = Callable[[list[bytes]], Any]

_NPY_HEADER = 128
_SHUFFLE_BUFFER = 1000


def _drawings(members: list[bytes]) -> torch.Tensor:
    joined = bytearray().join(deflate.gzip_decompress(each)[_NPY_HEADER:] for each in members)
    return torch.frombuffer(joined, dtype=torch.uint8).view(len(members), 1, 128, 128)


def _tokens(members: list[bytes]) -> torch.Tensor:
    rows = [np.frombuffer(each, np.uint16, offset=_NPY_HEADER) for each in members]
    out = np.zeros((len(rows), max(map(len, rows))), np.uint16)
    for line, row in zip(out, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(out)


def _stacked(decode: Callable[[bytes], torch.Tensor]) -> Decoder:
    return lambda members: torch.stack(list(map(decode, members)))


_DECODERS: dict[str, list[Decoder]] = {
    "npy.gz": [_drawings],
    "npy": [_tokens],
    "txt": [lambda members: [str(each, "utf-8") for each in members]],
    "json": [lambda members: [from_json(bytes(each)) for each in members]],
    "png": [
        lambda members: torch.from_numpy(np.stack([Image.open(io.BytesIO(m)) for m in members])),
        _stacked(lambda data: decode_png(torch.frombuffer(bytearray(data), dtype=torch.uint8))),
    ],
    "jpg": [_stacked(photos.with_pillow), _stacked(photos.with_torchvision)],
}


def contenders(work: Encoded, ours: Path, folder: Path) -> dict[str, Epochs]:
    """Each peer with each of its settings."""
    _write(work, ours, folder)
    found: dict[str, Epochs] = {}
    choices = zip(*(_DECODERS[each] for each in work.extensions.values()), strict=True)
    for number, decoders in enumerate(choices):
        collate = functools.partial(_collate, dict(zip(work.extensions, decoders, strict=True)))
        for workers in (2,) if work.is_jpeg else (0, 2):
            for peer, read in _READERS.items():
                found[f"{peer} {workers} {number}"] = read(work, folder / peer, collate, workers)
        found[f"grain processes {number}"] = _read_grain(work, folder / "grain", collate, 2, True)
    return found | {"dali": _Dali(work, folder / "dali")} if work.is_jpeg else found


def _write(work: Encoded, ours: Path, folder: Path) -> None:
    raw = {part: bytes for each in work.extensions.values() for part in each.split(".")}
    batch = fl.open(ours, decode=raw).read(np.arange(work.size))
    samples = [
        {name: batch[name][row] for name in work.extensions} | {"label": label}
        for row, label in enumerate(batch["label"].tolist())
    ]
    for peer in ("webdataset", "litdata", "dali"):
        (folder / peer).mkdir()
    cache = Cache(str(folder / "litdata"), chunk_size=work.size // SHARDS)
    pattern = str(folder / "webdataset" / "%06d.tar")
    with webdataset.ShardWriter(
        pattern, maxcount=work.size // SHARDS, verbose=0, mtime=0, encoder=False
    ) as sink:
        for index, sample in enumerate(samples):
            sink.write({"__key__": f"{index:09d}", **sample, "label": b"%d" % sample["label"]})
            cache[index] = sample
            if work.is_jpeg:
                (folder / "dali" / f"{index}-{sample['label']}.jpg").write_bytes(sample["image"])
    cache.done()
    cache.merge()
    write_records(folder / "grain", map(msgpack.packb, samples), work.size)


def _collate(decoders: dict[str, Decoder], samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch = {name: decode([each[name] for each in samples]) for name, decode in decoders.items()}
    return batch | {"label": torch.tensor([int(each["label"]) for each in samples])}


def _read_webdataset(work: Encoded, folder: Path, collate: Any, workers: int) -> Epochs:
    urls = sorted(map(str, folder.glob("*.tar")))
    dataset = webdataset.WebDataset(urls, shardshuffle=len(urls))
    dataset = dataset.shuffle(min(_SHUFFLE_BUFFER, work.size // SHARDS))
    batches = dataset.batched(work.batch_size, collation_fn=collate)
    return DataLoader(batches, None, num_workers=workers, persistent_workers=workers > 0)


def _read_litdata(work: Encoded, folder: Path, collate: Any, workers: int) -> Epochs:
    dataset = litdata.StreamingDataset(
        str(folder), shuffle=True, batch_decode=0 if work.is_jpeg else "auto"
    )
    options = {"num_workers": workers, "persistent_workers": workers > 0, "collate_fn": collate}
    return litdata.StreamingDataLoader(dataset, batch_size=work.batch_size, **options)


def _read_grain(
    work: Encoded, folder: Path, collate: Any, workers: int, processes: bool = False
) -> Epochs:
    def unpack(records: list[bytes]) -> dict[str, Any]:
        return collate(list(map(msgpack.unpackb, records)))

    return GrainEpochs(folder, work.batch_size, unpack, workers, processes)


_READERS = {"webdataset": _read_webdataset, "litdata": _read_litdata, "grain": _read_grain}


class _Dali:
    """On the CPU, decoding only the crop. Its pictures stay H×W×C, in its own memory."""

    def __init__(self, work: Encoded, folder: Path) -> None:
        from nvidia.dali import fn, pipeline_def, types

        files = sorted(folder.iterdir())
        labels = [int(file.stem.split("-")[1]) for file in files]

        @pipeline_def(batch_size=work.batch_size, num_threads=2, device_id=None, seed=0)
        def crops() -> Any:
            data, label = fn.readers.file(
                files=list(map(str, files)), labels=labels, shuffle_after_epoch=True
            )
            crop = fn.decoders.image_random_crop(
                data, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3]
            )
            # A negative side mirrors, in the same pass.
            side = SIDE * (1.0 - 2.0 * fn.random.coin_flip(dtype=types.INT32))
            return fn.resize(crop, resize_x=side, resize_y=SIDE, antialias=True), label

        self._pipeline, self._steps = crops(), work.size // work.batch_size
        self._pipeline.build()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for _ in range(self._steps):
            images, labels = self._pipeline.run()
            yield {"image": images, "label": torch.from_numpy(labels.as_array()[:, 0].copy())}
