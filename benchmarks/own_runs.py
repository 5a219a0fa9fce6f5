"""Feedline's side of every suite, through public names alone, so that any revision can run it.

Each group takes a folder, and makes there whatever is missing. Two revisions share that folder,
and so read the very same pages.
"""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import webdataset

import feedline as fl
from benchmarks import costs, encoded_workloads, landcover, photos, tables, words
from benchmarks.harness import Run, first_epoch
from benchmarks.workloads import Workload, workload

Runs = dict[str, Run]


def _count(batches: Iterable[Any]) -> int:
    return sum(len(batch["__valid__"]) for batch in batches)


def _epochs(pipeline: fl.Pipeline, batch_size: int, **options: Any) -> Run:
    return functools.partial(_count, pipeline.loader(batch_size, **options))


def _stored(work: Workload, folder: Path) -> fl.Pipeline:
    return fl.source("arrays", data=work.data).write(folder / work.name, work.per_shard)


def reading(name: str, folder: Path) -> Runs:
    work = workload(name)
    shards = _stored(work, folder)
    loaders = {
        f"Read {name}": shards.shuffle().loader(work.batch_size),
        f"Read {name}, `workers=0`": shards.shuffle().loader(work.batch_size, workers=0),
    }
    if name == "image":
        moved = shards.shuffle().apply("random_crop", size=32, padding=4).apply("flip")
        ready = moved.apply("normalize", mean=[125.3, 123.0, 113.9], std=[63.0, 62.1, 66.7])
        loaders["Crop, flip, normalise"] = ready.loader(work.batch_size)
    runs: Runs = {title: functools.partial(work.consume, each) for title, each in loaders.items()}
    if name in ("small", "image"):
        runs[f"`balance`, {name}"] = _epochs(shards.balance(), work.batch_size)
    return runs


def writing(name: str, folder: Path) -> Runs:
    work = workload(name)
    source = fl.source("arrays", data=work.data)

    def write(workers: int | None) -> int:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as out:
            return len(source.write(out, work.per_shard, workers=workers))

    return {f"Write {name}": lambda: write(None), f"Write {name}, `workers=0`": lambda: write(0)}


def cold(name: str, folder: Path) -> Runs:
    work = workload(name)
    fl.source("arrays", data=work.data).write(folder / name, work.per_shard // 4)
    os.sync()

    def read(**order: int) -> int:
        for path in (folder / name).iterdir():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return work.consume(
            first_epoch(fl.open(folder / name).shuffle(**order).loader(work.batch_size))
        )

    return {f"Cold {name}": read, f"Cold {name}, windowed": lambda: read(window=2, lanes=2)}


def jpeg(folder: Path) -> Runs:
    if not (folder / "set").exists():
        files = photos.make_photos()[:1024]
        source = fl.source("arrays", data={"image": files, "label": np.arange(1024) % 10})
        source.write(folder / "set", 128, codecs={"image": "jpg"})
    cropped = fl.open(folder / "set").shuffle().apply("random_resized_crop", size=photos.SIDE)
    return {"JPEG, crop and flip": _epochs(cropped.apply("flip"), photos.BATCH_SIZE)}


def svrt(folder: Path) -> Runs:
    mix = fl.source("svrt", problem="all", size=23 * 1024)
    return {
        "SVRT, one thread": _epochs(mix, 256, workers=0),
        "SVRT, two threads": _epochs(mix, 256, workers=2),
        "SVRT from `cache()`": _epochs(mix.cache().shuffle(), 256),
    }


def tiles(folder: Path) -> Runs:
    if not (folder / "tiles").exists():
        landcover.make_tiles(folder / "tiles")
    cached = landcover.crops(folder / "tiles", folder / "cache", 1).loader(32, steps=200)

    def first_pass() -> int:
        shutil.rmtree(folder / "cold", ignore_errors=True)
        return landcover.consume(
            first_epoch(landcover.crops(folder / "tiles", folder / "cold", 256).loader(32))
        )

    return {"Land cover": lambda: landcover.consume(cached), "Land cover, first pass": first_pass}


def text(folder: Path) -> Runs:
    if not (folder / "words.txt").exists():
        words.make_corpus(folder / "words.txt", 10**7, 30_000)

    def prepare() -> int:
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            return len(fl.source("word_position", path=folder / "words.txt", cache_dir=cache))

    source = fl.source("word_position", path=folder / "words.txt", cache_dir=folder)
    return {"Word positions": _epochs(source, 20, tail="drop"), "Preparing a corpus": prepare}


def large_text(folder: Path) -> Runs:
    if not (folder / "words.txt").exists():
        words.make_corpus(folder / "words.txt", 10**9, 800_000)

    def prepare() -> int:
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            return words.prepare(str(folder / "words.txt"), cache)[1]

    return {"Preparing a large corpus": prepare}


def foreign(folder: Path) -> Runs:
    work = workload("image")
    if not (tars := folder / "tars").exists():
        tars.mkdir()
        with webdataset.ShardWriter(str(tars / "%d.tar"), work.per_shard, verbose=0) as sink:
            for index, (image, label) in enumerate(zip(*work.data.values(), strict=True)):
                sink.write({"__key__": str(index), "image.npy": image, "label.cls": int(label)})

    def index() -> int:
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            return len(fl.open(tars, cache_dir=cache))

    loader = fl.open(tars, cache_dir=folder / "cache").shuffle().loader(work.batch_size)
    return {"Indexing foreign tars": index, "Reading foreign tars": lambda: work.consume(loader)}


def features(folder: Path) -> Runs:
    noise = fl.source("gaussian", size=10**9).shuffle()
    state = noise.loader(256).state_dict() | {"position": 9 * 10**8, "step": 1}

    def first_batch(resumed: bool) -> int:
        loader = noise.loader(256, workers=0)
        if resumed:
            loader.load_state_dict(state)
        return len([next(iter(loader))])

    images = fl.source("gaussian", size=25_600, shape=(3, 32, 32))
    in_python = fl.source(costs.PurePython()).shuffle()
    return {
        "`gaussian`": _epochs(images, 256, workers=0),
        "Pure Python on 2 processes": _epochs(in_python, 64, workers=2, processes=True),
        "First batch after a start": lambda: first_batch(False),
        "First batch after a resume": lambda: first_batch(True),
    }


def many_shards(folder: Path) -> Runs:
    labels = fl.source("gaussian", size=10**6, shape=1, classes=10).apply("select", fields="label")
    if not (folder / "set").exists():
        labels.write(folder / "set", 500)

    def first_batch() -> int:
        return len([next(iter(fl.open(folder / "set").shuffle().loader(256)))])

    return {
        "2,000 shards, opening and the first batch": first_batch,
        "2,000 shards, an epoch": _epochs(fl.open(folder / "set").shuffle(), 256),
    }


def members(folder: Path) -> Runs:
    """Fields that go through a codec, which no other suite has."""
    rng, size = np.random.default_rng(0), 10_000
    notes = [{"n": number, "source": "web", "score": 0.5} for number in range(size)]
    sources = {
        "drawings": fl.source("svrt", problem="all", size=2000).cache(),
        "ragged arrays": fl.source(
            "arrays", data={"x": [np.ones(n, np.uint16) for n in rng.integers(8, 500, size)]}
        ),
        "text and JSON": fl.source("arrays", data={"text": ["a caption"] * size, "note": notes}),
    }

    def write(source: fl.Pipeline) -> int:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as out:
            return len(source.write(out))

    runs = {f"Write {name}": functools.partial(write, each) for name, each in sources.items()}
    for name, source in sources.items():
        runs[f"Read {name}"] = _epochs(source.write(folder / name, 1000).shuffle(), 256)
    return runs


_WORKLOADS = ("small", "image", "vignette", "patch")
GROUPS: dict[str, Callable[[Path], Runs]] = {
    **{f"read-{name}": functools.partial(reading, name) for name in _WORKLOADS},
    **{f"write-{name}": functools.partial(writing, name) for name in _WORKLOADS},
    **{f"cold-{name}": functools.partial(cold, name) for name in ("vignette", "patch")},
    **{
        f"read-{name}": functools.partial(encoded_workloads.reading, name)
        for name in encoded_workloads.WORKLOADS
    },
    "tables": tables.first_openings,
    "write-drawings": encoded_workloads.writing_drawings,
    **{
        group.__name__: group
        for group in (jpeg, svrt, tiles, text, large_text, foreign, features, many_shards, members)
    },
}
