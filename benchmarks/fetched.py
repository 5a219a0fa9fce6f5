"""What all ranks together fetch of a remote set, as its server counts it."""

import io
import json
import subprocess
import sys
import tarfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import feedline as fl
from benchmarks import nginx
from benchmarks.encoded_workloads import WORKLOADS
from benchmarks.harness import Settings, table
from benchmarks.sizes import sized

_RANKS, _SAMPLES, _SHARDS = 4, sized(20_000, 2_000), 100
_TARS, _PER_TAR = sized(1000, 100), 20
_ORDERS: dict[str, Callable[[fl.Pipeline], fl.Pipeline]] = {
    "shuffled globally": lambda data: data.shuffle(),
    "balanced": lambda data: data.balance(),
    "evaluated": lambda data: data,
}


def run(settings: Settings) -> str:
    with settings.scratch() as root, nginx.serving(root, 0.03, root / "log") as url:
        rows = _own_set(root, url) | _crawl(root, url)
    columns = {"Bytes over the set's": {row: f"{share:.3f}" for row, (share, _) in rows.items()}}
    return table("Job", columns | {"Requests": {row: f"{n:,}" for row, (_, n) in rows.items()}})


def _served(root: Path, folder: str) -> tuple[float, int]:
    """Since the last call."""
    sizes = [*map(int, (root / "log").read_text().split())]
    (root / "log").write_text("")
    return sum(sizes) / _tar_bytes(root / folder), len(sizes)


def _tar_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.tar"))


def _own_set(root: Path, url: str) -> dict[str, tuple[float, int]]:
    rng, found = np.random.default_rng(0), {}
    data = {
        "x": rng.integers(0, 256, (_SAMPLES, 4096), np.uint8),
        "label": rng.zipf(2, _SAMPLES) % 10,
    }
    fl.source("arrays", data=data).write(root / "own", _SAMPLES // _SHARDS)
    for name, order in _ORDERS.items():
        for rank in range(_RANKS):
            cache = {
                "cache_dir": root / f"{name}{rank}",
                "cache_size": _tar_bytes(root / "own") // 20,
            }
            loader = order(fl.open(f"{url}/own", **cache)).loader(64, rank=rank, world_size=_RANKS)
            for _ in loader:
                pass
        found[f"4 kB samples, {name} on {_RANKS} ranks"] = _served(root, "own")
    return found


def _crawl(root: Path, url: str) -> dict[str, tuple[float, int]]:
    _write_crawl(root / "crawl")
    url, found = f"{url}/crawl/{{00000..{_TARS - 1:05d}}}.tar", {}

    def loader(cache: str, window: int | None) -> fl.Loader:
        data = fl.open(url, cache_dir=root / cache, cache_size=_tar_bytes(root / "crawl") // 20)
        crops = data.shuffle(window=window).apply("random_resized_crop", field="jpg", size=32)
        return crops.loader(64, on_error="skip")

    with warnings.catch_warnings(action="ignore", category=fl.FeedlineWarning):
        next(iter(loader("first", 2)))
        found[f"{_TARS:,} crawled tars with counts: the first batch"] = _served(root, "crawl")
        sum(1 for _ in loader("whole", 2))
        found["A windowed epoch, with 1% broken"] = _served(root, "crawl")
        command = [sys.executable, "-m", "feedline", "index", root / "crawl"]
        subprocess.run(command, check=True, capture_output=True)
        indexed = loader("indexed", None)
        found["Opening them, once indexed"] = _served(root, "crawl")
        sum(1 for _ in indexed)
        found["Then a globally shuffled epoch"] = _served(root, "crawl")
    return found


def _write_crawl(folder: Path) -> None:
    folder.mkdir()
    photos = WORKLOADS["photos"].source.take(_PER_TAR).column("image")
    for number in range(_TARS):
        with tarfile.open(folder / f"{number:05d}.tar", "w") as tar:
            for key, photo in enumerate(photos, number * _PER_TAR):
                picture = b"<html>gone</html>" if key % 100 == 7 else photo
                for suffix, data in {"jpg": picture, "txt": b"a caption"}.items():
                    (member := tarfile.TarInfo(f"{key:09d}.{suffix}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        (folder / f"{number:05d}_stats.json").write_text(json.dumps({"successes": _PER_TAR}))
