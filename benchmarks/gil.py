"""How much of each workload's time holds the GIL, which caps the cores that threads can use.

``python -m benchmarks.gil WORKLOAD FOLDER`` is the process that py-spy samples.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import feedline as fl
from benchmarks.encoded_workloads import WORKLOADS
from benchmarks.harness import Settings, table
from benchmarks.sizes import sized

_SECONDS, _RATE = sized(8, 2), 500


def _encoded(name: str, folder: Path) -> fl.Loader:
    work = WORKLOADS[name]
    return work.ready(work.stored(folder / name)).loader(work.batch_size, workers=0)


def _recipe(name: str, folder: Path) -> fl.Loader:
    from benchmarks.photos import BATCH_SIZE, make_photos
    from benchmarks.recipe import whole_recipe

    files = make_photos()
    source = fl.source("arrays", data={"image": files, "label": np.arange(len(files)) % 1000})
    shards = source.write(folder / name, codecs={"image": "jpg"})
    return whole_recipe(shards).loader(BATCH_SIZE, workers=0)


def _land_cover(name: str, folder: Path) -> fl.Loader:
    from benchmarks.landcover import crops, make_tiles

    loader = crops(make_tiles(folder / "tiles"), folder / "cache", 1).loader(
        32, steps=200, workers=0
    )
    sum(1 for _ in loader)  # Its chunks are decoded once.
    return loader


_JOBS: dict[str, Callable[[str, Path], fl.Loader]] = {
    **dict.fromkeys(("photos", "dense", "large"), _encoded),
    "recipe": _recipe,
    "icons": _encoded,
    "land cover": _land_cover,
    "tokens": _encoded,
}


def run(settings: Settings) -> str:
    with settings.scratch() as folder:
        shares = {name: _share(name, folder) for name in _JOBS}
    cores = {name: f"{1 / share:.0f}" for name, share in shares.items()}
    columns = {"The GIL's share": {name: f"{share:.1%}" for name, share in shares.items()}}
    return table("Workload", columns | {"Cores that it allows": cores})


def _share(name: str, folder: Path) -> float:
    spy = shutil.which("py-spy", path=Path(sys.executable).parent) or "py-spy"
    options = ["--gil", "--idle", "--nonblocking", f"--rate={_RATE}", "--format=raw"]
    command = [spy, "record", *options, "-o", folder / "stacks", "--"]
    subprocess.run([*command, sys.executable, "-m", __name__, name, folder], capture_output=True)
    lines = (folder / "stacks").read_text().splitlines()
    held, control = (
        sum(int(line.rpartition(" ")[2]) for line in lines if f"{each.__name__} " in line)
        for each in (_measured, _holding)
    )
    return held / _SECONDS / control


def _measured(loader: fl.Loader) -> None:
    end = time.perf_counter() + _SECONDS
    while True:
        for _ in loader:
            if time.perf_counter() > end:
                return


def _holding() -> None:
    """For one second, which shows how many samples that is worth."""
    end = time.perf_counter() + 1
    while time.perf_counter() < end:
        pass


if __name__ == "__main__":
    batches = _JOBS[sys.argv[1]](sys.argv[1], Path(sys.argv[2]))
    for _ in zip(range(20), batches, strict=False):
        pass
    _measured(batches)
    _holding()
