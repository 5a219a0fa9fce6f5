"""Small jobs that between them run every kernel, on every usual dtype."""

import importlib.util
import io
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl

_PIXEL_DTYPES = ("uint8", "uint16", "float32")
_MASK_DTYPES = ("uint8", "uint16", "int32", "int64")
_ROWS = 8


def _run(pipeline: "fl.Pipeline") -> None:
    for _ in pipeline.loader(_ROWS, workers=0):
        pass


def _table(**columns: Any) -> "fl.Pipeline":
    return fl.source("arrays", data={**columns, "label": np.arange(_ROWS) % 2})


def _orders(folder: Path) -> None:
    shards = fl.source("gaussian", size=_ROWS, classes=2).write(folder, 2)
    _run(fl.mix([shards.shuffle(), shards.shuffle(window=2), shards.balance(window=2)]))
    _run(shards.split({"a": 0.5, "b": 0.5})["a"].shuffle())
    _run(fl.join([ids := _table(id=np.arange(_ROWS)).apply("select", fields="id"), ids], on="id"))
    _run(_table(several=np.ones((_ROWS, 2), bool)).balance("several"))
    _run(fl.mix([shards, shards], {0: [99, 1], 1: [1, 1]}))
    _run(shards.balance(weights=[99, 1]))
    _run(shards.balance(max_repeats=2, window=2))
    _run(_table(name=["a", "b"] * (_ROWS // 2)).balance("name"))


def _codecs(folder: Path) -> None:
    image = np.zeros((_ROWS, 3, 16, 16), np.uint8)
    tokens = [np.zeros(row, np.int32) for row in range(_ROWS)]
    table = _table(a=image, b=image, c=image, tokens=tokens, text=["text"] * _ROWS)
    shards = table.write(folder, codecs={"a": "png", "b": "jpg", "c": "npy.gz"})
    _run(shards.apply("pad", field="tokens"))
    _run(shards.pack("tokens", 4))
    shards.batch("tokens", budget=_ROWS).read([0])
    _run(shards.pack("tokens", 4, whole=False))
    _run(table.cache())


def _read(pipeline: "fl.Pipeline") -> None:
    """Without a loader, which would take seconds to import torch."""
    pipeline.read(np.arange(_ROWS))


def _pictures() -> "fl.Pipeline":
    return _table(image=np.zeros((_ROWS, 3, 8, 8), np.uint8))


def _shards(folder: Path) -> None:
    _read(_pictures().write(folder, codecs={"image": "npy.gz"}, workers=0).shuffle())


def _moves(folder: Path) -> None:
    _read((flipped := _pictures().apply("flip")).apply("normalize", mean=1, std=2))
    _read(flipped)


def _photos(folder: Path) -> None:
    _read(_jpegs().apply("random_resized_crop", size=4))


def _normalized_photos(folder: Path) -> None:
    _read(_jpegs().apply("resize", size=4).apply("normalize", mean=1, std=2))


def _jpegs() -> "fl.Pipeline":
    from PIL import Image

    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "JPEG")
    return _table(image=[fl.Encoded("jpg", file.getvalue())] * _ROWS)


def _policies(folder: Path) -> None:
    _read(_pictures().apply("rand_augment"))


def _jitters(folder: Path) -> None:
    _read(_pictures().apply("color_jitter", brightness=0.1))


def _blurs(folder: Path) -> None:
    _read(_pictures().apply("blur"))


def _erasures(folder: Path) -> None:
    _read(_pictures().apply("normalize", mean=1, std=2).apply("erase", p=1, value="random"))


def _mixtures(folder: Path) -> None:
    _read(_pictures().apply("normalize", mean=1, std=2).apply("mixup", classes=2))


def _foreign_tars(folder: Path) -> None:
    np.save(member := io.BytesIO(), np.zeros(2))
    with tarfile.open(folder / "other.tar", "w") as tar:
        header = tarfile.TarInfo("0.npy")
        header.size = member.tell()
        tar.addfile(header, io.BytesIO(member.getvalue()))
    _run(fl.open(folder / "other.tar", cache_dir=folder))


def _stages_on(dtype: str) -> Callable[[Path], None]:
    def job(folder: Path) -> None:
        table = _table(image=np.zeros((_ROWS, 3, 8, 8), dtype))
        moved, resized = table.apply("random_crop", size=4), table.apply("resize", size=4)
        for each in (table, moved.apply("flip"), resized):
            _run(each)
            _run(each.apply("normalize", mean=1, std=2))
        _run(table.apply("random_resized_crop", size=4))
        _run(table.apply("affine", degrees=9))
        _run(table.apply("affine", degrees=9).apply("normalize", mean=1, std=2))
        _run(table.apply("erase", value="random").apply("mixup", classes=2))
        _run(table.apply("color_jitter", brightness=0.1))
        _run(table.apply("band_jitter"))
        _run(table.apply("blur").apply("grayscale").apply("solarize"))
        _run(table.apply("gaussian_noise", std=1))

    return job


def _masks(folder: Path) -> None:
    for dtype in _MASK_DTYPES:
        table = _table(image=np.zeros((_ROWS, 8, 8), "uint8"), mask=np.zeros((_ROWS, 8, 8), dtype))
        _run(table.apply("flip").apply("resize", size=4).apply("rand_augment"))


def _drawings(folder: Path) -> None:
    _read(fl.source("svrt", size=_ROWS))


def _land_cover(folder: Path) -> None:
    import rasterio

    for dtype in ("uint8", "uint16"):
        path = folder / f"{dtype}.tif"
        place = {"crs": "EPSG:3857", "transform": rasterio.Affine(1, 0, 10, 0, -1, 10)}
        with rasterio.open(path, "w", "GTiff", 8, 8, 1, dtype=dtype, **place) as raster:
            raster.write(np.ones((1, 8, 8), dtype))
        layers = {"images": path, "masks": path, "image_nodata": 0, "cache_dir": folder}
        _run(fl.source("landcover", patch=4, min_valid=0.5, **layers).balance("classes"))


def _words(folder: Path) -> None:
    # Enough for the table of words to grow.
    (path := folder / "words.txt").write_text(" ".join(map(str, range(100_000))))
    settings = {"path": path, "cache_dir": folder, "vocab_size": 50_000}
    _run(fl.source("word_position", **settings).take(1))
    _run(fl.source("word_position", **settings, across_lines=True).take(1))


def _tables(folder: Path) -> None:
    if importlib.util.find_spec("pyarrow"):
        (path := folder / "rows.jsonl").write_text('{"id": 1, "tokens": [1, 2]}')
        _run(fl.source("table", path=path, cache_dir=folder))


EVERY_JOB = [
    *(_photos, _normalized_photos),
    *(_orders, _codecs, _foreign_tars, *map(_stages_on, _PIXEL_DTYPES)),
    *(_masks, _drawings, _land_cover, _words, _tables),
]
#: For the kernels that take seconds, on the commonest pictures. What is written is soon read.
_JOBS_FOR = {
    "shards": [_shards],
    "write": [_moves, _shards],
    **{name: [_photos] for name in ("resize", "random_resized_crop")},
    **{name: [_moves] for name in ("flip", "dihedral", "random_crop", "center_crop")},
    "rand_augment": [_policies],
    "color_jitter": [_jitters],
    "blur": [_blurs],
    "erase": [_erasures],
    "mixup": [_mixtures],
}


def jobs_for(names: list[str]) -> list[Callable[[Path], None]]:
    """In the order in which a pipeline of these sources, stages and methods needs them."""
    jobs = list(dict.fromkeys(job for name in names for job in _JOBS_FOR.get(name, ())))
    # A resizing does the moves that follow it.
    return [job for job in jobs if job is not _moves or _photos not in jobs]
