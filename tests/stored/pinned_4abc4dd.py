"""What is pinned of the release 4abc4dd, beyond ``pinned.py``, and how it is recorded.

Nothing here may use more than that release's public names. The folder ``4abc4dd`` holds:

- ``inputs``: the files that the pipelines read. They are stored because identities follow their
  bytes, and those follow the library that wrote them.
- ``sets``: finished shard sets, and other tools' tars with their published indexes.
- ``training part``: one part of a split, as a set.
- ``records.jsonl``: a line for each pipeline, stream, split and map.
- ``near.npz``: the arrays that may differ a little, which a hash could not tell.
- ``manual``: the code blocks of the manual, which ``tests/manual/test_docs.py`` runs.

To pin more, add to a table below, and run the release on it from the root of the repository::

    mkdir -p out/release && git archive 4abc4dd feedline docs README.md | tar -x -C out/release
    PYTHONPATH=out/release:. python -P -m tests.stored.pinned_4abc4dd

That adds what is missing. It never replaces a record or a file, and refuses any other Feedline.
"""

import gzip
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

import feedline as fl
from tests.stored.pinned import sha, spelled, with_filler
from tests.support import geodata
from tests.support.pages import manual_in

STORED = Path(__file__).parent / "4abc4dd"
INPUTS, SETS = STORED / "inputs", STORED / "sets"
RECORDS, NEAR_ARRAYS = STORED / "records.jsonl", STORED / "near.npz"

# Sources

KINDS = ("iris", "rose", "tulip")


def arrays(**columns):
    return fl.source("arrays", data=columns)


def rows(size=60, first=0):
    ids = np.arange(first, first + size)
    return arrays(
        id=ids,
        label=np.where(ids % 2, ids // 2 % 3, 0),
        site=[f"site {number % 7}" for number in ids],
        weight=(1 + ids % 5) / 2,
        has=np.c_[ids % 2 == 0, ids % 5 == 0, ids % 9 == 0],
        tags=[list(range(number % 4)) for number in ids],
        shares=np.c_[ids % 7 + 1, ids % 3, 4 * (ids % 10 == 0)].astype(np.float32),
    )


def noisy(sample, rng):
    return {**sample, "noise": int(rng.integers(2**62))}


def drawn(pipeline):
    """Shows each position's key beside its sample."""
    return pipeline.map(noisy, reads="id", writes="noise")


def documents():
    rng, lengths = np.random.default_rng(1), 1 + np.arange(40) * 7 % 19
    return arrays(
        id=np.arange(40),
        input_ids=[rng.integers(1, 99, length, np.int32) for length in lengths],
        learn=[np.arange(length) >= length // 2 for length in lengths],
        tokens=lengths,
        seconds=lengths / 4,
    )


def pictures(dtype=np.uint8, bands=3):
    rng = np.random.default_rng(2)
    return arrays(
        id=np.arange(8),
        label=np.arange(8) % 3,
        image=rng.integers(0, 256, (8, bands, 8, 8)).astype(dtype),
        mask=rng.integers(0, 4, (8, 8, 8), np.uint8),
    ).shuffle(seed=2)


def drawings():
    return arrays(image=np.random.default_rng(6).integers(0, 2, (10, 1, 8, 8), np.uint8) * 255)


def annotated():
    """A field of every kind."""
    rng, counts = np.random.default_rng(3), [3, 1, 0, 2, 3, 2]
    corners = [rng.integers(0, 6, (count, 2)) for count in counts]
    points = [np.dstack([rng.integers(0, 8, (n, 3, 2)), np.full((n, 3), 2)]) for n in counts]
    return arrays(
        image=rng.integers(0, 256, (6, 3, 8, 8), np.uint8),
        before=rng.integers(0, 256, (6, 1, 8, 8), np.uint8),
        seg=rng.integers(0, 3, (6, 8, 8), np.uint8),
        prior=rng.integers(0, 3, (6, 8, 8), np.uint8),
        boxes=[np.c_[each, each + 2].astype(np.float32) for each in corners],
        names=[np.arange(count) for count in counts],
        points=[each.astype(np.float32) for each in points],
    ).with_meta(
        kinds={
            "before": "image",
            "seg": "mask",
            "prior": "fixed",
            "boxes": "boxes",
            "names": "per_box",
            "points": "keypoints",
        },
        keypoint_pairs=[[1, 2]],
        nodata={"seg": 9},
    )


def detections():
    rng = np.random.default_rng(4)
    targets = [
        {
            "boxes": np.c_[rng.integers(0, 6, (count, 2)), np.full((count, 2), 2)].astype("f4"),
            "labels": np.arange(count),
            "masks": rng.integers(0, 2, (count, 8, 8), np.uint8),
            "image_id": count,
        }
        for count in (2, 0, 3, 1, 4, 2)
    ]
    kinds = {"target": {"boxes": "boxes_xywh", "labels": "per_box", "masks": "mask"}}
    image = rng.integers(0, 256, (6, 3, 8, 8), np.uint8)
    return arrays(image=image, target=targets).with_meta(kinds=kinds)


def places(names):
    data = arrays(id=np.arange(9), place=np.arange(9) % len(names))
    return data.with_meta(places=names, lookups={"place": "places"})


def table(name, **arguments):
    return fl.source("table", path=INPUTS / "tables" / name, **arguments)


def flowers():
    return {
        "id": list(range(12)),
        "kind": [KINDS[number % 5 // 2] for number in range(12)],
        "width": [number / 4 for number in range(12)],
        "ids": [list(range(1 + number % 3)) for number in range(12)],
    }


def hugging_face():
    import datasets

    return datasets.Dataset.from_dict(flowers()).class_encode_column("kind")


def frame():
    import pandas as pd

    return pd.DataFrame(flowers()).drop(columns="ids")


def arrow_table():
    import pyarrow as pa

    return pa.table(flowers())


def photos(folder="train", **arguments):
    return fl.source("image_folder", path=INPUTS / "photos" / folder, **arguments)


def tiles(folder="north", **arguments):
    return fl.source("landcover", path=INPUTS / "tiles" / folder, **{"patch": 8} | arguments)


def scene(**arguments):
    files = {"images": [[INPUTS / "scene" / "B*.tif"]], "masks": INPUTS / "scene" / "cover.geojson"}
    return fl.source("landcover", **files | {"attribute": "cover", "patch": 8} | arguments)


def words(**arguments):
    settings = {"path": INPUTS / "text" / "a.txt", "seq_len": 3, "eos": "</s>"}
    return fl.source("word_position", **settings | arguments)


def stored(name, **arguments):
    return fl.open(SETS / name, **arguments)


def foreign(**arguments):
    return fl.open(SETS / "foreign" / "part-{0..1}.tar", **arguments)


def tensors():
    import torch

    dataset = torch.utils.data.TensorDataset(torch.eye(12), torch.arange(12) % 3)
    return fl.source(dataset, fields=["x", "label"], seed=3)


def in_fours(epoch, rng):
    return [rng.choice(60, 4, replace=False) for _ in range(10)]


def backwards(epoch, rng):
    return np.roll(np.arange(60)[::-1], epoch)


def is_lucky(sample):
    return sample["noise"] % 3 > 0


def windowed(seed):
    return stored("numbers").shuffle(seed, window=1, lanes=2)


def shuffled_pair():
    return [drawn(rows(20)).shuffle(), drawn(rows(7, 100)).shuffle()]


def by_key(pipeline, **options):
    return pipeline.split({"early": 0.6, "late": 0.4}, key="id", **options)["late"]


# Shard sets


def numbers(size, first=0):
    ids = np.arange(first, first + size)
    tokens = [np.arange(1 + number * 3 % 7, dtype=np.int16) + number for number in ids]
    return arrays(id=ids, input_ids=tokens)


def labelled(size, first):
    ids = np.arange(first, first + size)
    data = arrays(id=ids, label=ids % 3)
    return data.with_meta(class_to_idx={name: n for n, name in enumerate(KINDS)})


def plain_values():
    return arrays(
        id=np.arange(3),
        text=["größe", "", "b"],
        blob=[b"\0\1", b"", b"x"],
        note=[{"tags": ["a", None]}, {"tags": []}, {"n": 1.5}],
    )


def compressible():
    """The JPEG pictures are flat, so that every decoder gives them alike."""
    shades = np.arange(4, dtype=np.uint8)[:, None, None, None] * 60
    return arrays(
        image=np.random.default_rng(5).integers(0, 256, (4, 3, 4, 4), np.uint8),
        photo=np.broadcast_to(shades, (4, 3, 8, 8)).copy(),
        x=np.arange(80, dtype=np.float32).reshape(4, 20),
        text=[f"caption {number}" for number in range(4)],
    )


def grow(folder):
    labelled(4, 0).write(folder, 3, append=True)
    labelled(3, 4).write(folder, 3, append=True)
    return labelled(2, 7).with_meta(note="late").write(folder, 3, append=True)


#: Each writes into the folder that it is given, and returns the set.
WRITES = {
    "numbers": lambda to: numbers(16).write(to, 4),
    "plain values": lambda to: plain_values().write(to),
    "kinds": lambda to: annotated().take(3).write(to),
    "nested kinds": lambda to: detections().apply("flip").take(3).write(to),
    "land cover": lambda to: (
        tiles(remap="chesapeake", columns=["shares"]).subset([0, 5, 7, 8, 14, 17]).write(to, 4)
    ),
    "two regions": lambda to: (
        fl.concat([tiles().take(2), tiles("south").take(2)])
        .apply("select", fields=["mask", "tile", "row", "col"])
        .write(to)
    ),
    "squares": lambda to: scene(patch=6, stride=10, block=16).take(8).write(to),
    "photos": lambda to: photos(names=True).write(to, 4),
    "class names": lambda to: fl.source(hugging_face(), columns=["kind"]).take(5).write(to),
    "normalized": lambda to: pictures().apply("normalize", mean=99, std=64).take(2).write(to),
    "words": lambda to: words().apply("select", fields=["word1", "label2"]).take(4).write(to),
    "packed": lambda to: numbers(8).pack("input_ids", 8).take(3).write(to),
    "grown": grow,
    "level 0": lambda to: (
        compressible()
        .apply("select", fields=["image", "x"])
        .write(to, codecs={"image": "png(level=0)", "x": "npy.gz(level=0)"})
    ),
    "compressed": lambda to: compressible().write(
        to, codecs={"image": "png", "photo": "jpg(quality=90)", "x": "npy.zst", "text": "txt.gz"}
    ),
    "copy of compressed": lambda to: stored("compressed").shuffle().write(to),
    "stream": lambda to: fl.stream(counted, size=5).with_meta(note="streamed").write(to, 3),
}
#: Writing it again compares bytes that follow the compressors' versions. Its members stand
#: untouched in "copy of compressed", and "level 0" has the same formats with no such freedom.
NOT_WRITTEN_AGAIN = {"compressed"}

# Pipelines

ORDERS = {
    "mix, changing weights": lambda: fl.mix(shuffled_pair(), {0: [3, 1], 10: [1, 3], 33: [1, 1]}),
    "mix, a part joins later": lambda: fl.mix(shuffled_pair(), {0: [1, 0], 34: [1, 2]}),
    "mix, a rare share": lambda: fl.mix(shuffled_pair(), [99, 1], size=300),
    "mix, windowed parts": lambda: drawn(fl.mix([windowed(1), windowed(2)], [1, 2], size=24)),
    "mix, windowed and changing": lambda: fl.mix(
        [windowed(1), windowed(2)], {0: [3, 1], 40: [1, 3]}
    ),
    "mix, then shuffle": lambda: drawn(fl.mix(shuffled_pair()).shuffle(seed=4)),
    "mix of mixes": lambda: fl.mix([fl.mix(shuffled_pair()), drawn(rows(9, 200)).balance()]),
    "mix with lookups": lambda: fl.mix([places(["x", "y"]), places(["y", "z", "w"])]),
    "concat with lookups": lambda: fl.concat([places(["x", "y"]), places(["y", "z", "w"])]),
    "concat of shuffles": lambda: fl.concat(shuffled_pair()),
    "concat, balanced": lambda: drawn(fl.concat([rows(20), rows(9, 100)]).balance()),
    "concat of sets, windowed": lambda: fl.concat([stored("numbers")] * 2).shuffle(window=2),
    "join": lambda: drawn(fl.join([rows(), arrays(extra=np.arange(60) * 2)]).shuffle()),
    "join on an id": lambda: drawn(
        fl.join([rows(), arrays(id=np.arange(60)[::-1], extra=np.arange(60))], on="id").balance()
    ),
    "join of a set and a table": lambda: fl.join(
        [stored("photos", fields=["image", "file"]), table("files.csv", label="kind")], on="file"
    ).shuffle(),
    "split by a key": lambda: drawn(by_key(rows()).shuffle()),
    "subset": lambda: drawn(rows().subset([5, 3, 3, 59, 0, 8, 13, 21, 34, 55])),
    "subset by booleans": lambda: drawn(rows()).subset(np.arange(60) % 4 == 1).shuffle(),
    "subset after shuffle": lambda: drawn(rows().shuffle(seed=3).subset(np.arange(12))),
    "sample by a field": lambda: drawn(rows()).sample("weight"),
    "sample by an array": lambda: drawn(rows().sample(np.arange(60) % 4 / 3, 100, seed=5)),
    "sample, windowed": lambda: drawn(stored("numbers").sample("id", 24, window=1, lanes=2)),
    "reorder in batches": lambda: drawn(rows()).reorder(in_fours, seed=2),
    "reorder with a size": lambda: drawn(rows().reorder(backwards, size=60)),
    "repeat_each": lambda: drawn(rows().shuffle()).repeat_each(3),
    "repeat_each after balance": lambda: drawn(rows().balance(size=20).repeat_each(2)),
    "redraw with a seed": lambda: drawn(rows()).redraw(is_lucky, seed=3, max_tries=99),
    "balance by shares": lambda: drawn(rows()).balance("shares"),
    "balance by capped shares": lambda: rows().balance("shares", "sqrt", 90, max_repeats=3),
    "balance, capped": lambda: rows().balance("label", [1, 2, 3], max_repeats=2),
    "balance by several classes, capped": lambda: rows().balance(
        "has", max_repeats=4, background=0
    ),
    "balance with background": lambda: drawn(rows().balance("has", background=0.25)),
    "balance by lists of labels": lambda: rows().balance("tags", background=0.1),
    "balance by several fields": lambda: drawn(rows()).balance(["site", "label"]),
    "balance by a field and classes": lambda: rows().balance(["label", "has"], background=0),
    "balance by class names": lambda: labelled(30, 0).balance(weights={"rose": 3, "iris": 1}),
    "balance, rare shares": lambda: drawn(rows(200).balance("id", seed=1)),
    "with_meta": lambda: drawn(rows().with_meta(note="a", more={"b": [1, None]}).shuffle()),
    "cache with a budget": lambda: drawings().cache("1MB").shuffle().apply("flip"),
    "pack": lambda: documents().pack("input_ids", 16),
    "pack, joined": lambda: documents().pack("input_ids", 16, whole=False, seed=3).shuffle(),
    "pack of two fields": lambda: (
        documents()
        .pack(["input_ids", "learn"], 24, pad={"input_ids": 99, "learn": 0}, lengths="tokens")
        .apply("causal_labels", mask="learn")
    ),
    "pack, windowed": lambda: stored("numbers").pack("input_ids", 8).shuffle(window=1, lanes=2),
    "mix of packs": lambda: fl.mix(
        [each.pack("input_ids", 12).shuffle() for each in (documents(), documents().take(20))],
        [3, 1],
    ).apply("causal_labels"),
    "bucket": lambda: drawn(documents().shuffle(seed=1).bucket("input_ids", 4, pool=3)),
    "bucket by numbers": lambda: documents().bucket("seconds", 4, seed=2),
    "bucket, windowed": lambda: windowed(1).bucket("input_ids", 4, pool=2),
    "tracks": lambda: drawn(rows(30).tracks(4)),
    "tracks of packs": lambda: documents().pack("input_ids", 8, whole=False).tracks(4),
}


SOURCES = {
    "arrays in an npz": lambda: fl.source("arrays", path=INPUTS / "arrays" / "all.npz").shuffle(),
    "arrays in a folder": lambda: fl.source("arrays", path=INPUTS / "arrays" / "npy").balance(),
    "gaussian, dense labels": lambda: fl.source(
        "gaussian", size=20, shape=(2, 4), label_shape=(4,), kind="separable", dtype="float64"
    ),
    "gaussian, weighted": lambda: fl.source("gaussian", size=20, class_weights=[9, 1]).balance(),
    "svrt, some problems": lambda: fl.source("svrt", problem=[2, 5], size=10).shuffle(),
    "torch dataset": lambda: tensors().balance().map(noisy),
    "csv": lambda: table("flowers.csv", label="kind").balance(),
    "csv with classes": lambda: table(
        "flowers.csv", label="kind", classes=["tulip", "daisy", "rose", "iris"], columns=["id"]
    ).shuffle(),
    "csv with options": lambda: table(
        "german.csv", header=2, decimal=",", encoding="cp1252", dtypes={"zip": "str"}
    ).shuffle(),
    "csv without a header": lambda: table("bare.tsv.gz", header=["id", "kind"]).shuffle(),
    "csv of files": lambda: table(
        "files.csv", label="kind", files={"image": "../photos/train/{file}"}, as_rgb=True
    ).shuffle(),
    "csv splits": lambda: table("splits", split="test", label="kind").shuffle(),
    "jsonl": lambda: drawn(table("flowers.jsonl").shuffle()),
    "parquet": lambda: drawn(table("flowers.parquet", label="kind").balance()),
    "parquet, padded": lambda: table("flowers.parquet").shuffle().apply("pad", field="ids"),
    "Dataset": lambda: drawn(fl.source(hugging_face()).shuffle()),
    "Dataset with a label": lambda: drawn(fl.source(hugging_face(), label="kind").balance()),
    "DataFrame": lambda: drawn(fl.source(frame(), label="kind").balance()),
    "Arrow table": lambda: drawn(fl.source(arrow_table()).shuffle()),
    "image_folder with names": lambda: photos(names=True).shuffle().apply("flip"),
    "image_folder, as stored": lambda: photos(as_rgb=False, exif=False).shuffle(),
    "image_folder, a split": lambda: photos("", split="valid").repeat(4).shuffle(),
    "image_folder with classes": lambda: photos("val", classes=list(KINDS)).repeat(4),
    "shards, some fields": lambda: stored("numbers", fields=["__key__", "id"]).shuffle(),
    "shards, unverified": lambda: drawn(stored("numbers", verify=False).shuffle()),
    "shards, one tar": lambda: fl.open(SETS / "numbers" / "shard-000002.tar").shuffle(),
    "shards, version 1": lambda: drawn(stored("grown", version=1).shuffle()),
    "shards, version 2": lambda: drawn(stored("grown", version=2).balance()),
    "shards, grown and split by a key": lambda: by_key(stored("grown"), seed=1).repeat(4),
    "foreign tars": lambda: foreign(masks=["png"]).shuffle(),
    "foreign tars, own decoder": lambda: foreign(masks=[], decode={"txt": len}).shuffle(),
    "foreign tars, renamed": lambda: (
        foreign(masks=["png"]).apply("rename", png="mask", cls="label").balance()
    ),
    "words": lambda: words().shuffle(),
    "words of a folder": lambda: words(path=INPUTS / "text", eos=None, seed=3).shuffle(),
    "words, few": lambda: words(vocab_size=9, one_hot=True),
    "words, given": lambda: words(
        vocab=["<unk>", "</s>", "the", "a", "cat", "dog", "sat", "on"],
        table=np.array([[3, 1, 4], [0, -1, 2], [7, 6, 5]]),
    ).shuffle(),
    "words, every token": lambda: words(across_lines=True, tail="pad").tracks(4),
    "words, from shards": lambda: stored("words").apply("one_hot", field="label2", classes=4),
}

COVER = {1: ["forest", "shrub"], 2: "water"}

LAND_COVER = {
    "tiles": lambda: tiles().shuffle().apply("dihedral"),
    "tiles, remapped": lambda: tiles(remap="chesapeake", coarse_remap="nlcd").balance("shares"),
    "tiles, by coarse shares": lambda: tiles(stride=4).balance("coarse_shares", max_repeats=3),
    "tiles, named classes": lambda: tiles(
        remap={1: 1, 2: 2, 3: 2, 4: 3, 5: 3, 6: 3, 15: 0}, class_names=["none", "a", "b", "c"]
    ).balance("shares", {"a": 1, "c": 2}),
    "tiles, a known scheme": lambda: tiles(class_names="chesapeake", bands=[3, 0]).shuffle(),
    "tiles, own no data": lambda: tiles(nodata=255, coarse_nodata=254).apply(
        "random_crop", size=8, padding=2
    ),
    "tiles, with columns": lambda: tiles(columns=["shares", "classes", "labelled"]).shuffle(),
    "tiles, every offset": lambda: tiles(stride=1).shuffle(window=1, lanes=2),
    "tiles, in squares": lambda: tiles(patch=4, block=8).shuffle(window=2, lanes=2),
    "tiles, valid only": lambda: tiles(image_nodata=0, min_valid=0.9).shuffle(),
    "tiles, a region": lambda: tiles(patch=4, roi=(500_002, 3_999_986, 500_018, 4_000_000)),
    "tiles, listed": lambda: fl.source(
        "landcover",
        images=[INPUTS / "tiles" / "north" / f"{name}_NAIP.tif" for name in "ab"],
        masks=[INPUTS / "tiles" / "north" / "a_LandCover.tif", None],
        coarse=[INPUTS / "tiles" / "north" / f"{name}_NLCD.tif" for name in "ab"],
        patch=8,
    ).shuffle(),
    "tiles, weighted": lambda: tiles(remap="chesapeake").apply("weight_map", edge=1).apply("flip"),
    "concat of regions": lambda: fl.concat([tiles(), tiles("south")]).shuffle(),
    "concat of regions, balanced": lambda: fl.concat([tiles("south"), tiles()]).balance("shares"),
    "mix of regions": lambda: fl.mix([tiles().shuffle(), tiles("south").shuffle()], [1, 2]),
    "polygons": lambda: scene(stride=4, block=16).balance("shares").apply("dihedral"),
    "polygons, merged classes": lambda: scene(class_names=COVER).shuffle(),
    "polygons, numbered": lambda: scene(attribute="code", nodata=255).shuffle(),
    "polygons, one class": lambda: scene(attribute=False, bands=[1]).shuffle(),
    "polygons as a region": lambda: scene(patch=4, roi=INPUTS / "scene" / "cover.geojson"),
    "scene, scaled": lambda: scene(scaled=True).shuffle(),
    "stored patches, balanced": lambda: stored("land cover").balance("shares").apply("dihedral"),
    "stored patches, padded": lambda: stored("land cover").apply("random_crop", size=8, padding=3),
    "stored and fresh patches": lambda: fl.concat(
        [stored("land cover"), tiles("south", remap="chesapeake", columns=["shares"])]
    ).shuffle(),
}


def chain(source, *stages):
    """Each stage is a name, or a dict of its name and arguments."""

    def build():
        pipeline = source()
        for stage in stages:
            arguments = {"name": stage} if isinstance(stage, str) else dict(stage)
            pipeline = pipeline.apply(arguments.pop("name"), **arguments)
        return pipeline

    return build


def stage(name, /, **arguments):
    return {"name": name, **arguments}


CROP = stage("random_crop", size=6, padding=2)
TURN = stage("affine", degrees=30, translate=0.2, scale=(0.8, 1.2), shear=10, shear_y=5)

STAGES = {
    "kinds, cropped and flipped": chain(annotated, CROP, "flip"),
    "kinds, centred": chain(annotated, stage("center_crop", size=(4, 6))),
    "kinds, dihedral": chain(annotated, "dihedral"),
    "kinds, own fills": chain(annotated, CROP | {"fill": 7, "mask_fill": 5}),
    "kinds, renamed": chain(annotated, stage("rename", boxes="found", before="then"), CROP, "flip"),
    "kinds, selected": chain(annotated, stage("select", fields=["image", "seg"]), CROP),
    "kinds, stored": chain(lambda: stored("kinds").repeat(3), CROP, "flip"),
    "kinds, jittered": chain(annotated, stage("color_jitter", brightness=0.4), "flip"),
    "nested kinds": chain(detections, stage("random_crop", size=4), "flip"),
    "nested kinds, renamed": chain(detections, stage("rename", target="y"), "dihedral"),
    "nested kinds, stored": chain(lambda: stored("nested kinds").repeat(3), CROP, "dihedral"),
    "no data fills a mask": chain(lambda: pictures().with_meta(nodata={"mask": 255}), CROP),
    "no data has no weight": chain(lambda: pictures().with_meta(nodata={"mask": 3}), "weight_map"),
    "named fields": chain(
        pictures, stage("rename", image="x", mask="seg"), CROP | {"field": "x", "masks": ["seg"]}
    ),
    "two names swapped": chain(pictures, stage("rename", id="label", label="id"), "flip"),
    "a stage twice": chain(pictures, "flip", CROP, "flip", CROP),
    "uint16 bands": chain(lambda: pictures(np.uint16, 5), CROP, "dihedral", "band_jitter"),
    "float bands": chain(lambda: pictures(np.float32, 4), stage("gaussian_noise", std=0.5), "flip"),
    "erase with noise": chain(pictures, stage("erase", p=1, scale=(0.1, 0.5), value="random")),
    "multiview, no mirrors": chain(pictures, stage("multiview", size=(4, 6), mirrors=False)),
    "one_hot, ignoring": chain(
        pictures, stage("one_hot", field="mask", classes=3, ignore=[3], dtype="uint8")
    ),
    "cast of two fields": chain(pictures, stage("cast", dtype="int32", field=["image", "mask"])),
    "to_pil after a crop": chain(pictures, CROP, "to_pil"),
    "on the device": chain(
        pictures,
        stage("normalize", mean=0.5, std=0.25, scale=1 / 256, on_device=True),
        stage("one_hot", classes=3, on_device=True),
    ),
    "pad, then causal_labels": chain(documents, stage("pad", field="input_ids"), "causal_labels"),
    "pad on the left, then causal_labels": chain(
        documents, stage("pad", field="input_ids", length=20, value=7, side="left"), "causal_labels"
    ),
    "bucket, pad and causal_labels": chain(
        lambda: documents().shuffle().bucket("input_ids", 4),
        stage("pad", field="input_ids", attention_mask=True),
        "causal_labels",
    ),
    "stored packs, then causal_labels": chain(lambda: stored("packed").repeat(3), "causal_labels"),
    "label_intervals, tuned": chain(
        lambda: rows(8),
        stage(
            "label_intervals",
            means=INPUTS / "intervals" / "means.txt",
            deviations=INPUTS / "intervals" / "deviations.txt",
            tune=True,
        ),
    ),
}

RECIPES = {
    "recipe": lambda: fl.load(INPUTS / "recipes" / "photos.toml"),
    "recipe with overrides": lambda: fl.load(
        INPUTS / "recipes" / "photos.toml", names=True, **{"balance.size": 9}
    ),
    "recipe of methods": lambda: fl.load(INPUTS / "recipes" / "methods.toml"),
    "recipe of a mix": lambda: fl.load(INPUTS / "recipes" / "mix.toml"),
    "recipe of a join": lambda: fl.load(INPUTS / "recipes" / "join.toml"),
    "recipe of land cover": lambda: fl.load(INPUTS / "recipes" / "landcover.toml"),
}

LEVEL, ROUNDING = 1, 1e-5
IMAGE = {"image": LEVEL}
MOVED = {"image": LEVEL, "before": LEVEL, "boxes": ROUNDING, "points": ROUNDING}
MEASURED = {"image": ROUNDING}
MIXED = {"image": LEVEL, "label": ROUNDING}


def classified():
    return pictures().apply("select", fields=["image", "label"])


#: Each pipeline, and how far its fields may move. Those that are not named may not.
INEXACT = {
    "resize, bicubic": (chain(pictures, stage("resize", size=5, interpolation="bicubic")), IMAGE),
    "resize of files": (chain(photos, stage("resize", size=(3, 5))), IMAGE),
    "resized crop, fused": (
        chain(
            pictures,
            stage("random_resized_crop", size=4, scale=(0.3, 1), interpolation="bicubic"),
            "flip",
            stage("normalize", mean=100, std=64),
        ),
        {"image": LEVEL / 64 + ROUNDING},
    ),
    "affine": (chain(pictures, TURN | {"fill": 9, "mask_fill": 7}), IMAGE),
    "kinds, resized": (chain(annotated, stage("resize", size=(4, 6))), MOVED),
    "kinds, in a resized crop": (chain(annotated, stage("random_resized_crop", size=4)), MOVED),
    "kinds, turned": (chain(annotated, TURN, "flip"), MOVED),
    "kinds, rand_augment": (chain(annotated, stage("rand_augment", num_ops=1)), MOVED),
    "rand_augment": (chain(pictures, stage("rand_augment", num_ops=3, magnitude=20)), IMAGE),
    "trivial_augment": (chain(pictures, stage("trivial_augment", interpolation="bilinear")), IMAGE),
    "mixup": (chain(classified, stage("mixup", classes=3, smoothing=0.1, distance=2)), MIXED),
    "mixup and cutmix": (chain(classified, stage("mixup", cutmix=1, p=0.8, classes=3)), MIXED),
    "mixup, unshuffled": (
        chain(photos, stage("center_crop", size=4), stage("mixup", alpha=0, cutmix=1)),
        MIXED,
    ),
    "normalize, measured": (
        chain(pictures, stage("center_crop", size=2), stage("normalize", per_channel=False)),
        MEASURED,
    ),
    "normalize, measured with no data": (
        chain(lambda: tiles(image_nodata=0), "normalize", stage("center_crop", size=2)),
        MEASURED,
    ),
    "normalize, measured on stored no data": (
        chain(lambda: stored("squares"), "normalize", stage("center_crop", size=2)),
        MEASURED,
    ),
    "normalize, measured on some vectors": (
        chain(rows, stage("normalize", field="shares", max_samples=25)),
        {"shares": ROUNDING},
    ),
}

HALVES = {"train": 0.6, "valid": 0.4}

#: Each gives the parts of one call. A state of "train" holds for the others too.
SPLITS = {
    "by a text key": lambda: rows().split(HALVES, key="site", seed=2),
    "by counts": lambda: rows().split({"train": 40, "valid": 12, "test": 8}),
    "stratified and grouped": lambda: rows().split(HALVES, stratify="label", group="site"),
    "after a seeded stage": lambda: drawings().apply("flip", seed=5).split(HALVES),
    "of a concat": lambda: fl.concat([rows(20), rows(9, 100)]).split(HALVES),
    "of a join": lambda: fl.join([rows(), arrays(extra=np.arange(60))]).split(HALVES),
    "of a table": lambda: table("flowers.csv", label="kind").split(HALVES, stratify="label"),
    "of a Dataset": lambda: fl.source(hugging_face()).split(HALVES),
    "of photos": lambda: photos().split(HALVES),
    "of words": lambda: words(across_lines=True).split(HALVES),
    "of words, by a key": lambda: words().split(HALVES, key="sequence"),
    "of tiles": lambda: tiles(stride=4).split(HALVES),
    "of squares": lambda: scene(stride=4, block=16).split(HALVES),
    "of regions": lambda: fl.concat([tiles(), tiles("south")]).split(HALVES),
    "of stored tiles": lambda: stored("land cover").split(HALVES),
    "of stored squares": lambda: stored("squares").split(HALVES),
    "of a grown set": lambda: stored("grown").split(HALVES),
    "of a recipe": lambda: fl.load(INPUTS / "recipes" / "split.toml"),
}


def chats():
    tokens = [np.arange(1, 3 + number % 5) for number in range(20)]
    return arrays(input_ids=tokens, labels=[np.where(each > 1, each, -100) for each in tokens])


#: Their values have been corrected since, and their runs go on with the old ones.
CORRECTED = {
    "draws of a subset with repeats": lambda: (
        drawn(rows(4)).subset([0, 0, 1, 1, 2, 2, 3, 3]).sample([1] * 8, size=24)
    ),
    "nested concats of one pipeline": lambda: fl.concat([fl.concat([drawn(rows(2))] * 2)] * 2),
    "pack, labels left out": lambda: chats().pack("input_ids", 8).shuffle(),
    "normalize, a held-out part": lambda: (
        by_key(rows()).apply("normalize", field="label").apply("cast", field="label", dtype="int8")
    ),
    "labels of NaN": lambda: fl.source(
        "landcover", images=INPUTS / "gaps" / "a.tif", masks=INPUTS / "gaps" / "b.tif", patch=4
    ).balance("shares"),
    "foreign tars by a wids index": lambda: fl.open(
        INPUTS / "wids" / "list.json", masks=[]
    ).shuffle(),
    "words of validation": lambda: words(path=INPUTS / "corpus" / "valid.txt", across_lines=True),
    "photos of validation": lambda: photos("val").repeat(4).shuffle(),
    "table of a test": lambda: table("../corpus/test.csv", label="kind").repeat(4).shuffle(),
}

PIPELINES = {
    **CORRECTED,
    **ORDERS,
    **SOURCES,
    **LAND_COVER,
    **STAGES,
    **RECIPES,
    **{name: build for name, (build, _) in INEXACT.items()},
    **{f"set {name}": lambda name=name: stored(name) for name in WRITES},
    **{f"set {name}, shuffled": lambda name=name: stored(name).shuffle(1) for name in WRITES},
}
TOLERANCES = {name: tolerances for name, (_, tolerances) in INEXACT.items()}

#: Loaders that keep their place in another way.
LOADERS = {
    "steps": lambda **ranks: drawn(rows(10).shuffle()).loader(2, steps=4, **ranks),
    "padded tail": lambda **ranks: drawn(rows(9).shuffle()).loader(2, tail="pad", **ranks),
    "dropped tail": lambda **ranks: drawn(rows(11).shuffle()).loader(2, tail="drop", **ranks),
}

# Streams and maps


def counted(rank, world_size, epoch, size=40):
    for number in range(rank, size, world_size):
        yield {"id": number + 100 * epoch, "label": int(number % 5 == 0)}


def picture_samples():
    yield from annotated().repeat(4)


class Resumable:
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < 30:
            self.next += 1
            yield {"id": self.next}
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def keyed(batch, keys):
    return {**batch, "key": keys}


STREAMS = {
    "own ranks": lambda: fl.stream(counted, size=14).map(noisy),
    "own state": lambda: fl.stream(Resumable, partitioned=False).map(noisy),
    "tuples": lambda: fl.stream(
        [(n, n % 3) for n in range(30)], fields=["id", "label"], partitioned=False
    ).balance(),
    "partitioned": lambda: fl.stream([{"id": n} for n in range(9)], partitioned=True).map(noisy),
    "map_batch": lambda: fl.stream(counted).shuffle(buffer=5).map_batch(keyed, seed=4),
    "filter with a seed": lambda: fl.stream(counted).map(noisy, seed=1).filter(is_lucky, seed=2),
    "kinds": chain(
        lambda: fl.stream(picture_samples, partitioned=False).with_meta(**annotated().meta),
        CROP,
        "flip",
    ),
}


def scores(batch):
    """They differ from patch to patch, and their sums are exact."""
    return batch["image"].float() + batch["col"][:, None, None, None]


#: The patches, the values of a batch, and the options of ``stitch``.
MAPS = {
    "averaged": (lambda: tiles(stride=4), scores, {}),
    "highest scores": (lambda: scene(stride=4), scores, {"argmax": True}),
    "deepest classes": (
        lambda: tiles(stride=6),
        lambda batch: batch["mask"] + batch["col"][:, None, None].byte(),
        {},
    ),
    "with gaps": (lambda: tiles("south", patch=4, stride=6), scores, {"nodata": -1}),
}

# What is looked at

RANKS = {"rank": 1, "world_size": 2, "workers": 0}
#: A longer entry of ``meta``, as JSON, is recorded by its hash.
LONGEST_ENTRY = 1500
#: Enough for ``following``, even if each has one batch.
PASSES = 10


def without_wkt(text):
    """How a CRS is spelled out follows PROJ's version, and its code does not."""
    return re.sub(r'PROJCS\[(?:[^"\\]|\\.)*?(\d+)\\"\]\]"', r'EPSG:\1"', text)


def described(data):
    meta = json.loads(without_wkt(json.dumps(data.meta, sort_keys=True)))
    description = {
        "repr": repr(data),
        "fields": [f"{name} {each.dtype} {each.shape}" for name, each in data.fields.items()],
        "meta": {
            name: entry if len(json.dumps(entry)) <= LONGEST_ENTRY else f"sha {sha(entry)}"
            for name, entry in meta.items()
        },
    }
    if isinstance(data, fl.Pipeline):
        description["blocks"] = data.blocks and [int(size) for size in data.blocks]
    return description


def seen(batches, near=()):
    """A digest of each field, and the values of those that only have to be near."""
    digests, values = {}, {}
    for name in batches[0]:
        columns = [batch[name] for batch in batches]
        if name in near:
            rows = [np.asarray(row) for column in columns for row in column]
            values[name] = np.concatenate([row.ravel() for row in rows])
            columns = [[row.dtype.name, row.shape] for row in rows]
        digests[name] = sha(spelled(columns))
    return digests, values


def samples_of(data, near=()):
    """Up to two epochs, the second a later one."""
    if isinstance(data, fl.Stream):
        return seen(list(data), near)
    start = np.arange(min(len(data), 4 if near else 300))
    return seen([data.read(start), data.read(start + 3 * len(data))], near)


def new_loader(data):
    steps = {"steps": 3} if isinstance(data, fl.Stream) else {}
    return with_filler(data.loader(2, **RANKS, **steps))


def state_of(loader):
    return json.loads(json.dumps(loader.state_dict()))


def following(passes, near=()):
    """What the next batches hold, which reach into later passes unless the first is long."""
    batches = itertools.chain.from_iterable(passes)
    return seen(list(itertools.islice(batches, 3 if near else 10)), near)


def stitched(name, folder):
    build, values_of, options = MAPS[name]
    patches = build()
    several = len(patches.meta["tiles"]) > 1
    with fl.stitch(patches, folder if several else folder / "map.tif", **options) as maps:
        for batch in patches.loader(5, workers=0):
            maps.add(batch, values_of(batch))
    found = {}
    for file in sorted(folder.glob("*.tif")):
        with rasterio.open(file) as map_:
            place = f"{map_.crs.to_epsg()} {tuple(map_.transform)[:6]}"
            found[file.name] = f"{place} no data {map_.nodata} {spelled(map_.read())}"
    return found


def read_records():
    lines = RECORDS.read_text().splitlines() if RECORDS.exists() else []
    return dict(map(json.loads, lines))


# Recording

#: Of the release's ``feedline`` package, since its version number alone does not tell it.
RELEASE_DIGEST = "ec7bca110f7d0dc1"

RECIPE_FILES = {
    "photos.toml": """
source = { name = "image_folder", path = "../photos/train" }
stages = [{ name = "balance", size = 12 }, { name = "random_crop", size = 4 }, "flip"]
""",
    "split.toml": """
source = { name = "table", path = "../tables/flowers.csv", label = "kind" }
stages = [{ name = "split", fractions = { train = 0.6, valid = 0.4 }, seed = 1 }]
""",
    "methods.toml": """
source = { name = "shards", path = "../../sets/numbers" }
stages = [
    { name = "where", field = "id", min = 2, max = 14 },
    { name = "subset", indices = [9, 8, 7, 6, 5, 4, 3, 1] },
    "cache",
    { name = "with_meta", note = "from a recipe" },
    { name = "sample", weights = "id", size = 12 },
    { name = "repeat_each", k = 2 },
    { name = "take", n = 20 },
    { name = "repeat", k = 2 },
    { name = "pad", field = "input_ids", length = 8 },
]
""",
    "mix.toml": """
[source]
name = "mix"
weights = { 0 = [3, 1], 30 = [1, 3] }
parts = ["photos.toml", "photos.toml"]
""",
    "join.toml": """
stages = [{ name = "shuffle", seed = 3 }]

[source]
name = "join"
on = "file"
parts = [
    { source = { name = "shards", path = "../../sets/photos", fields = ["image", "file"] } },
    { source = { name = "table", path = "../tables/files.csv" } },
]
""",
    "landcover.toml": """
stages = [{ name = "balance", by = "shares", size = 20 }, "dihedral"]

[source]
name = "concat"
parts = [
    { source = { name = "landcover", path = "../tiles/north", patch = 8, remap = "chesapeake" } },
    { source = { name = "landcover", path = "../tiles/south", patch = 8, remap = "chesapeake" } },
]
""",
}


def make_recipes(folder):
    for name, text in RECIPE_FILES.items():
        (folder / name).write_text(text.lstrip())


def make_arrays(folder):
    columns = {"id": np.arange(12), "label": np.arange(12) // 8, "x": np.eye(12, 3, dtype="f4")}
    np.savez(folder / "all.npz", **columns)
    (folder / "npy").mkdir()
    for name, column in columns.items():
        np.save(folder / "npy" / f"{name}.npy", column)


def photo_files():
    return [f"{KINDS[number % 5 // 2]}/{number}.png" for number in range(7)]


def make_photos(folder):
    rng = np.random.default_rng(7)
    files = [f"train/{file}" for file in photo_files()] + ["val/iris/7.png", "val/tulip/8.png"]
    for number, file in enumerate(files):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (5 + number % 2, 6, 3), np.uint8)
        exif = Image.Exif()
        exif[0x0112] = 6  # Stored on its side.
        picture = Image.fromarray(pixels[..., 0] if number == 2 else pixels)
        picture.save(folder / file, **({"exif": exif} if number == 3 else {}))


def make_tables(folder):
    import pyarrow.parquet

    frame().to_csv(folder / "flowers.csv", index=False)
    pyarrow.parquet.write_table(arrow_table(), folder / "flowers.parquet", row_group_size=5)
    notes = [
        {"id": n, "ids": [n] * (n % 3 + 1), "text": f"größe {n}", "more": {"a": n or None}}
        for n in range(12)
    ]
    (folder / "flowers.jsonl").write_text("".join(json.dumps(note) + "\n" for note in notes))
    german = "".join(f"{1000 + n};1.00{n},5;Köln {n};{'NA' if n == 4 else n}\n" for n in range(9))
    (folder / "german.csv").write_text(f"Preise\nzip;preis;ort;zahl\n{german}", encoding="cp1252")
    bare = "".join(f"{number:03d}\t{KINDS[number % 3]}\n" for number in range(9))
    (folder / "bare.tsv.gz").write_bytes(gzip.compress(bare.encode(), mtime=0))
    named = "".join(f"{file},{file.split('/')[0]}\n" for file in photo_files()[::-1])
    (folder / "files.csv").write_text(f"file,kind\n{named}")
    (folder / "splits").mkdir()
    frame().to_csv(folder / "splits" / "train.csv", index=False)
    frame().query("kind != 'iris'").to_csv(folder / "splits" / "test.csv", index=False)


def make_text(folder):
    rng = np.random.default_rng(8)
    known = ["the", "the", "a", "cat", "dog", "sat", "on", "mat", "größe", "ran"]
    for name, count in {"a.txt": 14, "b.txt": 4}.items():
        lines = [" ".join(rng.choice(known, number % 7)) for number in range(count)]
        (folder / name).write_text("\n".join(lines) + "\n")


def make_intervals(folder):
    rng = np.random.default_rng(9)
    np.savetxt(folder / "means.txt", rng.dirichlet([1] * 4, 22), "%.2f")
    np.savetxt(folder / "deviations.txt", rng.random((22, 4)) / 4, "%.2f")


def make_tiles(folder):
    rng = np.random.default_rng(10)
    for number, base in enumerate(["north/a", "north/b", "north/c", "south/d"]):
        origin = (geodata.ORIGIN[0] + 100 * number, geodata.ORIGIN[1])
        image = rng.integers(1, 256, (4, 16, 20), np.uint8)
        image[:, :5, :6] = 0
        fine = (
            rng.choice(np.uint8([1, 2, 2, 2, 3, 3, 4, 5, 6, 15]), (4, 5)).repeat(4, 0).repeat(4, 1)
        )
        coarse = rng.choice(np.uint8([11, 21, 41, 82]), (4, 5))
        geodata.write(folder / f"{base}_NAIP.tif", image, origin)
        geodata.write(folder / f"{base}_LandCover.tif", fine, origin)
        geodata.write(folder / f"{base}_NLCD.tif", coarse, origin, pixel=4)


def make_scene(folder):
    rng = np.random.default_rng(11)
    for name, pixel in {"B2.tif": 1, "B3.tif": 2}.items():
        band = rng.integers(1, 4000, (32 // pixel, 32 // pixel), np.uint16)
        band[: 4 // pixel] = 0
        with rasterio.open(geodata.write(folder / name, band, pixel=pixel, nodata=0), "r+") as file:
            file.scales, file.offsets = [0.5], [-8]
    boxes = [(0, 0, 20, 14), (10, 10, 32, 26), (2, 22, 9, 30)]
    shapes = [geodata.over_pixels(*box) for box in boxes]
    columns = {"cover": ["forest", "shrub", "water"], "code": [4, 5, 1]}
    geodata.write_polygons(folder / "cover.geojson", shapes, columns)


def make_foreign(folder):
    for part in range(2):
        with tarfile.open(folder / f"part-{part}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(3 * part, 3 * part + 3):
                mask = Image.fromarray(np.uint8([[number, 1], [2, 0]]))
                mask.putpalette(range(30))
                mask.save(file := io.BytesIO(), "png")
                members = {"png": file.getvalue(), "cls": b"%d" % (number // 4), "txt": b"caption"}
                for suffix, content in members.items():
                    info = tarfile.TarInfo(f"{number:03d}.{suffix}")
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))
    command = [sys.executable, "-P", "-m", "feedline", "index", folder / "part-{0..1}.tar"]
    subprocess.run(command, check=True)


def make_manual(folder):
    for page, blocks in manual_in(Path(fl.__file__).parents[1]).items():
        (folder / page).parent.mkdir(parents=True, exist_ok=True)
        (folder / page).write_text("\n".join(f"```{kind}\n{code}```\n" for kind, code in blocks))


def make_gaps(folder):
    labels = (np.arange(256).reshape(16, 16) // 40 % 3).astype(np.float32)
    labels[:6, :6] = np.nan
    geodata.write(folder / "a.tif", np.arange(256, dtype=np.uint8).reshape(16, 16))
    geodata.write(folder / "b.tif", labels, nodata=np.nan)


def make_corpus(folder):
    (folder / "train.txt").write_text("the cat sat on the mat\n" * 9)
    (folder / "valid.txt").write_text("a cat and a dog sat on a mat\n" * 9)
    (folder / "train.csv").write_text("id,kind\n0,iris\n1,rose\n2,tulip\n")
    (folder / "test.csv").write_text("id,kind\n3,iris\n4,tulip\n5,tulip\n")


def make_wids(folder):
    urls = [f"../../sets/foreign/part-{number}.tar" for number in range(2)]
    listed = [{"url": url, "nsamples": len(fl.open(INPUTS / url[3:], masks=[]))} for url in urls]
    (folder / "list.json").write_text(json.dumps({"wids_version": 1, "shardlist": listed}))


FOLDERS = {
    INPUTS / "wids": make_wids,
    INPUTS / "gaps": make_gaps,
    INPUTS / "corpus": make_corpus,
    INPUTS / "arrays": make_arrays,
    INPUTS / "intervals": make_intervals,
    INPUTS / "photos": make_photos,
    INPUTS / "recipes": make_recipes,
    INPUTS / "scene": make_scene,
    INPUTS / "tables": make_tables,
    INPUTS / "text": make_text,
    INPUTS / "tiles": make_tiles,
    SETS / "foreign": make_foreign,
    **{SETS / name: write for name, write in WRITES.items()},
    STORED / "manual": make_manual,
    STORED / "training part": lambda to: rows(20).split(HALVES)["train"].write(to),
}


def record_run(loader, near=()):
    """A state from after a step of the second pass, and what the same loader went on to give."""
    list(loader)
    batches = iter(loader)
    next(batches)
    state = state_of(loader)
    digests, values = following([batches, *[loader] * PASSES], near)
    return {"state": state, "following": digests}, values


def record_data(build, near=()):
    samples, values = samples_of(build(), near)
    run, later_values = record_run(new_loader(build()), near)
    record = {**described(build()), "samples": samples, **run}
    return record, {"samples": values, "following": later_values}


def record_split(build):
    parts = build()
    run, _ = record_run(new_loader(parts["train"].shuffle()))
    return {"parts": {name: samples_of(part)[0] for name, part in parts.items()}, **run}, {}


def record_map(name):
    with tempfile.TemporaryDirectory() as folder:
        return stitched(name, Path(folder)), {}


def recorders():
    """For the name of each record, what gives it and its near values."""
    for name, build in PIPELINES.items():
        yield f"pipeline: {name}", record_data, (build, TOLERANCES.get(name, ()))
    for name, build in STREAMS.items():
        yield f"stream: {name}", record_data, (build,)
    for name, build in SPLITS.items():
        yield f"split: {name}", record_split, (build,)
    for name, build in LOADERS.items():
        yield f"loader: {name}", lambda build: (record_run(build(**RANKS))[0], {}), (build,)
    for name in MAPS:
        yield f"map: {name}", record_map, (name,)


def add_record(name, record, near_values):
    with zipfile.ZipFile(NEAR_ARRAYS, "a", zipfile.ZIP_DEFLATED) as archive:
        for part, fields in near_values.items():
            for field, values in fields.items():
                with archive.open(f"{name}/{part}/{field}.npy", "w") as file:
                    np.save(file, values)
    with RECORDS.open("a") as file:
        file.write(json.dumps([name, record], separators=(",", ":")) + "\n")


def package_digest():
    package = Path(fl.__file__).parent
    return sha(b"".join(file.read_bytes() for file in sorted(package.rglob("*.py"))))


def main():
    if package_digest() != RELEASE_DIGEST:
        sys.exit(f"{Path(fl.__file__).parent} is not the release 4abc4dd. See {__file__}.")
    # A program that the release warns of is no promise to keep.
    warnings.simplefilter("error", UserWarning)
    folders = {folder: make for folder, make in FOLDERS.items() if not folder.exists()}
    recorded = read_records()
    missing = [each for each in recorders() if each[0] not in recorded]
    if not folders and not missing:
        sys.exit("Everything is recorded already, and no record is ever replaced.")
    for folder, make in folders.items():
        with tempfile.TemporaryDirectory() as scratch:  # So that a failure leaves no half.
            make(Path(scratch))
            shutil.copytree(scratch, folder)
    for name, record, arguments in missing:
        add_record(name, *record(*arguments))
        print("Recorded", name)


if __name__ == "__main__":
    main()
