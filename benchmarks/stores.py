"""Streaming from an object store: ranges, and a first epoch beside webdataset and litdata."""

import asyncio
import dataclasses
import functools
import itertools
import multiprocessing
import os
import shutil
import tarfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import feedline as fl
from benchmarks import nginx, photos
from benchmarks.encoded_workloads import WORKLOADS
from benchmarks.harness import (
    STORES,
    Race,
    Run,
    Settings,
    figure,
    first_epoch,
    library,
    race,
    table,
    times,
)
from benchmarks.sizes import sized

_LATENCIES = {"30 ms": 0.03, "no delay": 0.0}
_WORK, _PHOTO_SHARDS = dataclasses.replace(WORKLOADS["photos"], size=sized(8192, 1024)), 32
_SMALL, _SMALL_SHARDS, _SMALL_BYTES = sized(32_768, 2048), 256, 4096
_POOL_REQUESTS, _POOL_SIZES = sized(2048, 256), (32, 128)
_PEERS = ("webdataset", "litdata")
#: Opens a set, with an empty cache, and gives its batches.
_Start = Callable[[], Iterable[dict[str, Any]]]


def run(settings: Settings) -> str:
    columns = {}
    with settings.scratch() as root:
        _write(root / "bucket")
        for name, latency in _LATENCIES.items():
            with nginx.serving(root, latency) as url, mock.patch.dict(os.environ, _variables(url)):
                races = _races(url, root, settings.rounds)
            columns[name] = _column(*races)
            if latency:
                rival = races[0].best(*_PEERS)
                ratio = races[0].ratio("feedline auto", rival)
                settings.chart(STORES, "A first epoch of photos", library(rival), ratio)
                rival = races[1].best(*_PEERS)
                ratio = races[1].ratio("feedline auto", rival)
                settings.chart(STORES, "Their first batch", library(rival), ratio)
                ratio = races[2].ratio("feedline", races[2].best("s3fs"))
                settings.chart(STORES, "4 kB samples by range", "s3fs", ratio)
    return table("Samples a second", columns)


def _variables(url: str) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def _write(bucket: Path) -> None:
    from litdata.streaming import Cache

    _WORK.source.write(bucket / "photos", _WORK.size // _PHOTO_SHARDS, codecs=_WORK.extensions)
    (bucket / "litdata").mkdir()
    cache = Cache(str(bucket / "litdata"), chunk_size=_WORK.size // _PHOTO_SHARDS)
    for index, sample in enumerate(_WORK.source):
        cache[index] = {"image": sample["image"], "label": int(sample["label"])}
    cache.done()
    cache.merge()
    rows = np.random.default_rng(0).integers(0, 256, (_SMALL, _SMALL_BYTES), np.uint8)
    small = fl.source("arrays", data={"x": rows, "label": np.arange(_SMALL) % 10})
    small.write(bucket / "small", _SMALL // _SMALL_SHARDS)


def _races(url: str, root: Path, rounds: int) -> tuple[Race, Race, Race]:
    """Of a first epoch, of its first batch, and of small samples."""
    cold = root / "cold"
    starts = {f"feedline {f}": functools.partial(_feedline, f, cold) for f in ("auto", "ranges")}
    for workers in (2, 8):
        starts[f"webdataset {workers}"] = functools.partial(_webdataset, url, workers)
        starts[f"litdata {workers}"] = functools.partial(_litdata, cold, workers)
    later = {
        "warm": functools.partial(_WORK.consume, _feedline("shards", root / "warm")),
        "later": functools.partial(_WORK.consume, _feedline("ranges", root / "later")),
    }

    # litdata's workers hang if they are forked from a process that has used obstore.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_fork) as apart:

        def timed(job: Callable[[_Start], int], name: str) -> int:
            is_ours = name.startswith("feedline")
            return job(starts[name]) if is_ours else apart.submit(job, starts[name]).result()

        epochs, firsts = (
            {name: functools.partial(timed, job, name) for name in starts}
            for job in (_epoch, _first_batch)
        )
        reset = functools.partial(shutil.rmtree, cold, ignore_errors=True)
        return (
            race("an epoch", epochs | later, rounds, reset, _PEERS),
            race("first batches", firsts, rounds, reset),
            race("small samples", _small_runs(root), rounds),
        )


def _use_fork() -> None:
    multiprocessing.set_start_method("fork", force=True)


def _epoch(start: _Start) -> int:
    return _WORK.consume(start())


def _first_batch(start: _Start) -> int:
    next(iter(start()))
    return 1


def _feedline(fetch: str, cache: Path) -> Iterable[dict[str, Any]]:
    shards = fl.open("s3://bucket/photos", fetch=fetch, cache_dir=cache)
    return first_epoch(_WORK.ready(shards).loader(_WORK.batch_size))


def _collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    import torch

    labels = [int(each.get("label", each.get("label.cls"))) for each in samples]
    images = [photos.with_pillow(each.get("image") or each["image.jpg"]) for each in samples]
    return {"image": torch.stack(images), "label": torch.tensor(labels)}


def _webdataset(url: str, workers: int) -> Iterable[dict[str, Any]]:
    import webdataset
    from torch.utils.data import DataLoader

    urls = [f"{url}/bucket/photos/shard-{number:06d}.tar" for number in range(_PHOTO_SHARDS)]
    dataset = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(_WORK.size // len(urls))
    return DataLoader(dataset.batched(_WORK.batch_size, _collate), None, num_workers=workers)


def _litdata(cache: Path, workers: int) -> Iterable[dict[str, Any]]:
    import litdata
    from litdata.streaming import downloader

    # Its quickest client has no public way to do without TLS.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True

    dataset = litdata.StreamingDataset(
        "s3://bucket/litdata", cache_dir=str(cache), shuffle=True, batch_decode=0
    )
    options = {"batch_size": _WORK.batch_size, "num_workers": workers, "collate_fn": _collate}
    return litdata.StreamingDataLoader(dataset, **options)


def _small_runs(root: Path) -> dict[str, Run]:
    shards = fl.open("s3://bucket/small", fetch="ranges", cache_dir=root / "later")
    loader, label_sum = shards.shuffle().loader(256), int((np.arange(_SMALL) % 10).sum())

    def ours() -> int:
        if sum(int(batch["label"].sum()) for batch in loader) != label_sum:
            raise RuntimeError("an epoch of small samples has other labels")
        return _SMALL

    with tarfile.open(root / "bucket" / "small" / "shard-000000.tar") as tar:
        starts = [member.offset_data for member in tar if member.name.endswith(".npy")]
    pools = {f"s3fs {size}": functools.partial(_pool, starts, size) for size in _POOL_SIZES}
    return {"feedline": ours} | pools


def _pool(starts: list[int], size: int) -> int:
    """It only fetches, as coroutines, which is quicker than threads."""
    import s3fs
    from fsspec.asyn import sync

    system = s3fs.S3FileSystem(
        skip_instance_cache=True, config_kwargs={"max_pool_connections": size}
    )
    wanted = zip(itertools.cycle(range(_SMALL_SHARDS)), np.random.choice(starts, _POOL_REQUESTS))

    async def work() -> None:
        for shard, start in wanted:
            path = f"bucket/small/shard-{shard:06d}.tar"
            data = await system._cat_file(
                path, start=int(start), end=int(start) + _SMALL_BYTES + 128
            )
            if len(data) != _SMALL_BYTES + 128:
                raise RuntimeError("s3fs gave a short range")

    async def together() -> None:
        await asyncio.gather(*(work() for _ in range(size)))

    sync(system.loop, together)
    return _POOL_REQUESTS


def _column(epochs: Race, firsts: Race, small: Race) -> dict[str, str]:
    names = {"**Feedline**": "feedline auto", 'Feedline, `fetch="ranges"`': "feedline ranges"}
    rows = {f"First epoch: {row}": figure(epochs.rate(name)) for row, name in names.items()}
    rows |= {f"First epoch: {peer}": figure(epochs.rate(epochs.best(peer))) for peer in _PEERS}
    rows["**Over the faster peer**"] = times(epochs.ratio("feedline auto", epochs.best(*_PEERS)))
    waits = {"**Feedline**": "feedline auto"} | {peer: firsts.best(peer) for peer in _PEERS}
    rows |= {f"First batch: {row}": f"{1 / firsts.rate(name):.2f} s" for row, name in waits.items()}
    return rows | {
        "Later epochs by range": figure(epochs.rate("later")),
        "**Over a warm cache**": times(epochs.ratio("later", "warm")),
        "4 kB samples by range": figure(small.rate("feedline")),
        "**Over a pool of s3fs requests**": times(small.ratio("feedline", small.best("s3fs"))),
    }
