"""Data that goes through a codec, and Feedline's side of reading it. Any revision can run this."""

import functools
import io
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import feedline as fl
from benchmarks.harness import Run, first_epoch
from benchmarks.sizes import sized

SIDE = 224
_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
_WORDS = [
    "a",
    "the",
    "dog",
    "cat",
    "red",
    "small",
    "on",
    "under",
    "street",
    "table",
    "with",
    "of",
    "two",
    "people",
    "café",
    "near",
]


@dataclass(frozen=True)
class Encoded:
    name: str
    size: int
    batch_size: int
    #: Gives a pipeline of that many samples, each with a ``label``.
    make: Callable[[int], fl.Pipeline]
    #: The extension of each other field.
    extensions: dict[str, str]

    @property
    def is_jpeg(self) -> bool:
        return "jpg" in self.extensions.values()

    @functools.cached_property
    def source(self) -> fl.Pipeline:
        return self.make(self.size)

    def stored(self, folder: Path) -> fl.Pipeline:
        if not (folder / "index.json").exists():
            self.source.write(folder, self.size // 8, codecs=self.extensions)
        return fl.open(folder)

    def ready(self, shards: fl.Pipeline, **cropping: Any) -> fl.Pipeline:
        shuffled = shards.shuffle()
        if self.is_jpeg:
            return shuffled.apply("random_resized_crop", size=SIDE, **cropping).apply("flip")
        return shuffled.apply("pad", field="tokens") if self.name == "tokens" else shuffled

    @functools.cached_property
    def _label_sum(self) -> int:
        return int(self.source.column("label").sum())

    def consume(self, batches: Iterable[dict[str, Any]]) -> int:
        """Check an epoch's count and label sum, and that each field has a row for each label."""
        count = total = 0
        for batch in batches:
            labels = batch["label"].numpy()
            if any(len(batch[name]) != len(labels) for name in self.extensions):
                raise RuntimeError(f"a batch of {self.name} lacks rows")
            count, total = count + len(labels), total + int(labels.sum())
        if (count, total) != (self.size, self._label_sum):
            raise RuntimeError(f"an epoch of {self.name} has {count} samples that sum to {total}")
        return count

    def epochs(self, pipeline: fl.Pipeline, workers: int | None = None) -> Run:
        loader = first_epoch(pipeline.loader(self.batch_size, workers=workers))
        return functools.partial(self.consume, loader)


def _labelled(**columns: Any) -> fl.Pipeline:
    size = len(next(iter(columns.values())))
    return fl.source("arrays", data={**columns, "label": np.arange(size) % 10})


def _drawings(size: int) -> fl.Pipeline:
    return fl.source("svrt", problem="all", size=size, seed=0)


def token_counts(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.lognormal(5.5, 1, size).clip(8, 2048).astype(int)


def _tokens(size: int) -> fl.Pipeline:
    rng = np.random.default_rng(0)
    lengths = token_counts(rng, size)
    return _labelled(tokens=[rng.integers(0, 50_000, length, np.uint16) for length in lengths])


def _captions(size: int) -> fl.Pipeline:
    rng = np.random.default_rng(0)
    texts = [" ".join(words) for words in rng.choice(_WORDS, (size, 10)).tolist()]
    notes = [{"id": n, "source": "web", "score": round(rng.random(), 4)} for n in range(size)]
    return _labelled(caption=texts, note=notes)


def _real_files(pattern: str) -> list[bytes]:
    if not (files := sorted(_DATA.glob(pattern))):
        raise FileNotFoundError(f"this workload needs the real pictures in {_DATA / pattern}")
    return [file.read_bytes() for file in files]


def _resaved(size: tuple[int, int], kind: str, **options: Any) -> list[bytes]:
    files = []
    for photo in _real_files("imagefolder/*/*.jpg"):
        buffer = io.BytesIO()
        Image.open(io.BytesIO(photo)).convert("RGB").resize(size).save(buffer, kind, **options)
        files.append(buffer.getvalue())
    return files


def unlike(files: list[bytes]) -> list[bytes]:
    """Each JPEG file gets a comment of its own, since equal files would share their decoding."""
    return [
        file.replace(b"\xff\xd8", b"\xff\xd8\xff\xfe\0\x0a%08d" % number, file[0] == 0xFF)
        for number, file in enumerate(files)
    ]


def _pictures(files: Callable[[], list[bytes]]) -> Callable[[int], fl.Pipeline]:
    def make(size: int) -> fl.Pipeline:
        distinct = files()
        return _labelled(image=unlike([distinct[n % len(distinct)] for n in range(size)]))

    return make


_JPEG, _TEXTS = {"image": "jpg"}, {"caption": "txt", "note": "json"}
_icons = _pictures(lambda: _resaved((32, 32), "PNG"))
_photos = _pictures(lambda: _real_files("imagefolder/*/*.jpg"))
_dense = _pictures(lambda: _resaved((500, 375), "JPEG", quality=96, subsampling=0))
_large = _pictures(lambda: _real_files("coco/boxes/terrain1.jpg"))
# An epoch has more batches than a peer holds ready, so that one warm-up uses those up.
WORKLOADS = {
    each.name: each
    for each in (
        Encoded("photos", sized(1024, 256), sized(32, 16), _photos, _JPEG),
        Encoded("dense", sized(1024, 256), sized(32, 16), _dense, _JPEG),
        Encoded("large", sized(256, 64), sized(8, 4), _large, _JPEG),
        Encoded("icons", sized(20_000, 2_000), 256, _icons, {"image": "png"}),
        Encoded("tokens", sized(50_000, 5_000), 64, _tokens, {"tokens": "npy"}),
        Encoded("captions", sized(50_000, 5_000), 256, _captions, _TEXTS),
        Encoded("drawings", sized(20_000, 2_000), 256, _drawings, {"image": "npy.gz"}),
    )
}


def reading(name: str, folder: Path) -> dict[str, Run]:
    work = WORKLOADS[name]
    ready = work.ready(work.stored(folder / name))
    return {
        f"Read {name}": work.epochs(ready),
        f"Read {name}, `workers=0`": work.epochs(ready, workers=0),
    }


def writing_drawings(folder: Path) -> dict[str, Run]:
    def write() -> int:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as out:
            return len(WORKLOADS["drawings"].source.write(out))

    return {"Write drawings from their source": write}
