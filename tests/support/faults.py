"""Seeded damage to every file that Feedline writes or caches.

``python -m tests.support.faults 10000`` runs it at length. A wrong result, a raw error, a crash
or a hang ends the run with a failure.
"""

import collections
import contextlib
import faulthandler
import gzip
import json
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numba
import numpy as np

import feedline as fl
from feedline.kernels.jit import kernel
from tests.support import assert_same, contents, feedline, numbered
from tests.support.geodata import codes, imagery
from tests.support.geodata import write as write_raster
from tests.support.servers import web_server
from tests.support.tables import FLOWERS, save
from tests.support.tars import counting, tar_bytes

HANG_SECONDS = 120
KINDS = ("flip", "cut", "empty", "zeros", "noise", "longer", "shifted", "swapped", "gone")


def damage(path, kind, others, rng):
    """In place, as a failing disk or ``cp`` would."""
    if kind == "gone":
        return path.unlink()
    data = bytearray(path.read_bytes() or b"\0")
    # Headers are small, and would hardly ever be hit.
    at = int(rng.integers(min(len(data), 200) if rng.random() < 0.3 else len(data)))
    length = len(data[at : at + int(rng.integers(1, 4097))])
    match kind:
        case "flip":
            data[at] ^= 1 << rng.integers(8)
        case "cut" | "empty":
            del data[at if kind == "cut" else 0 :]
        case "zeros" | "noise":
            data[at : at + length] = bytes(length) if kind == "zeros" else rng.bytes(length)
        case "longer":
            data += rng.bytes(length)
        case "shifted":
            del data[at : at + length]
        case "swapped":
            data = others[rng.integers(len(others))]
    path.write_bytes(data)


@dataclass
class Scene:
    #: Every file below it may be damaged.
    folder: Path
    run: Callable
    #: A cache must be made again. Elsewhere a named error is a right answer too.
    is_cache: bool = True
    #: Called before the damage. Its result is given to ``run``.
    before: Callable | None = None


def delivered(pipeline):
    """The samples, their order, a split and the description."""
    train = pipeline.split({"train": 0.7, "valid": 0.3})["train"]
    batches = [*pipeline.shuffle(1).loader(8, workers=0), *train.loader(64, workers=0)]
    return [[dict(batch) for batch in batches], repr(pipeline.meta)]


def samples(offset=0):
    ids = np.arange(24) + offset
    words = [f"word {number}" for number in ids]
    return numbered(24, x=np.outer(ids, np.arange(300)), text=words).with_meta(classes=["a", "b"])


def own_set(root, stack):
    samples().write(root / "set", 8)
    return Scene(root / "set", lambda: delivered(fl.open(root / "set")), is_cache=False)


def own_set_being_read(root, stack):
    def opened():
        delivered(shards := fl.open(root / "set"))
        # Sidecars are watched by the clock, and this stands for the moment that passes.
        shards._node.adapter.source._reader._next_watch = 0
        for file in (root / "set").glob("*.idx"):
            while time.time() - file.stat().st_mtime < 0.01:  # A file's time moves in ticks.
                time.sleep(0.002)
        return shards

    samples().write(root / "set", 8)
    return Scene(root / "set", delivered, is_cache=False, before=opened)


def half_written_set(root, stack):
    def finish():
        samples().write(root / "set", 8, workers=0)
        return {name: data.hex() for name, data in contents(root / "set").items()}

    def begin():
        shutil.rmtree(root / "set", ignore_errors=True)
        samples().write(root / "set", 8, part=(0, 2), workers=0)

    return Scene(root / "set", lambda _: finish(), is_cache=False, before=begin)


def foreign_tars(folder, zipped=False):
    folder.mkdir()
    for number in range(3):
        tar = tar_bytes(counting(6 * number, 6 * number + 6))
        name = f"{number}.tar.gz" if zipped else f"{number}.tar"
        (folder / name).write_bytes(gzip.compress(tar) if zipped else tar)
    return folder


def published_indexes(root, stack):
    def run():
        shutil.rmtree(root / "cache", ignore_errors=True)
        return delivered(fl.open(tars, cache_dir=root / "cache"))

    feedline("index", tars := foreign_tars(root / "tars"))
    (root / "kept").mkdir()
    for index in tars.glob("*-idx"):
        index.symlink_to(index.rename(root / "kept" / index.name))
    return Scene(root / "kept", run, is_cache=False)


def cached(root, opening):
    return Scene(root / "cache", lambda: delivered(opening(cache_dir=root / "cache")))


def downloads(root, stack):
    samples().write(root / "set", 8)
    url = stack.enter_context(web_server(root / "set")).url
    return cached(root, lambda **cache: fl.open(url, **cache))


def foreign_downloads(root, stack):
    url = stack.enter_context(web_server(foreign_tars(root / "tars"))).url
    return cached(root, lambda **cache: fl.open(url + "/{0..2}.tar", **cache))


def unzipped_tars(root, stack):
    tars = foreign_tars(root / "tars", zipped=True)
    return cached(root, lambda **cache: fl.open(tars, **cache))


def text(root, stack):
    words = np.random.default_rng(0).integers(40, size=(30, 6))
    (root / "a.txt").write_text("".join(f"w{' w'.join(map(str, line))}\n" for line in words))
    return cached(root, lambda **c: fl.source("word_position", path=root / "a.txt", seq_len=4, **c))


def tables(root, stack):
    def run():
        sources = (
            fl.source("table", path=path, label="species", cache_dir=root / "cache")
            for path in (root / "a.csv", root / "a.jsonl", f"{url}/a.parquet")
        )
        return list(map(delivered, sources))

    for suffix in ("csv", "jsonl", "parquet"):
        save(FLOWERS, root / f"a.{suffix}")
    url = stack.enter_context(web_server(root)).url
    return Scene(root / "cache", run)


def tiles(root, stack):
    def run():
        arguments = {"patch": 16, "min_valid": 0.5, "cache_dir": root / "cache"}
        patches = fl.source("landcover", path=root / "tiles", **arguments)
        return [delivered(patches), patches.column("classes")]

    for number, name in enumerate("abcd"):
        origin = (500_000 + 100 * number, 4_000_000)
        write_raster(root / "tiles" / f"{name}_NAIP.tif", imagery(), origin, nodata=0)
        write_raster(root / "tiles" / f"{name}_LandCover.tif", codes(), origin)
    return Scene(root / "cache", run)


def kernels(root, stack):
    def run():
        @kernel
        def tripled(value):
            return 3 * value

        return [tripled(5), tripled(0.5)]

    stack.enter_context(mock.patch.object(numba.config, "CACHE_DIR", str(root / "kernels")))
    return Scene(root / "kernels", run)


SCENES = [
    *(own_set, own_set_being_read, half_written_set, published_indexes),
    *(downloads, foreign_downloads, unzipped_tars, text, tables, tiles, kernels),
]


def restore(folder, files):
    for path in folder.rglob("*"):
        if path.is_file():
            path.unlink()
    for path, data in files.items():
        path.write_bytes(data)


def files_in(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def try_faults(scene, count, rng):
    def prepared():
        return [scene.before()] if scene.before else []

    outcomes, expected = collections.Counter(), scene.run(*prepared())
    sound = files_in(scene.folder)
    for _ in range(count):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        restore(scene.folder, sound)
        arguments, files = prepared(), files_in(scene.folder)
        path, kind = list(files)[rng.integers(len(files))], rng.choice(KINDS)
        damage(path, kind, [data for other, data in sound.items() if other != path], rng)
        try:
            assert_same(scene.run(*arguments), expected)
            outcomes["right"] += 1
        except Exception as error:
            if scene.is_cache or not isinstance(error, fl.FeedlineError):
                error.add_note(f"after the fault {kind!s} in {path}")
                raise
            outcomes["refused"] += 1
    faulthandler.cancel_dump_traceback_later()
    return outcomes


def main(count, seed=0, *names):
    warnings.simplefilter("ignore")
    chosen = [scene for scene in SCENES if not names or scene.__name__ in names]
    for make in chosen:
        with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
            os.environ["FEEDLINE_CACHE_DIR"] = f"{root}/default-cache"
            rng = np.random.default_rng([int(seed), SCENES.index(make)])
            outcomes = try_faults(make(Path(root), stack), int(count) // len(chosen), rng)
            print(json.dumps({"scene": make.__name__, **outcomes}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
