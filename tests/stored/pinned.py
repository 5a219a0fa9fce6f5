"""A wide set of pipelines, and what is recorded of each.

``format-1/results.json`` and ``resampled.npz`` hold what ae291b4 gave for them. Nothing here
may use more than that release's public names.
"""

import functools
import hashlib
import io
import json
import re
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

import feedline as fl


def table():
    rng = np.random.default_rng(0)
    ids = np.arange(60)
    columns = {
        "id": ids,
        "label": np.where(ids % 2, ids // 2 % 4, 0),
        "image": rng.integers(0, 256, (60, 3, 12, 12), np.uint8),
        "mask": rng.integers(0, 4, (60, 12, 12), np.uint8),
        "has": rng.random((60, 3)) < 0.4,
        "owner": [f"owner {number // 4}" for number in ids],
        "words": [rng.integers(0, 99, 1 + number % 5, np.uint16) for number in ids],
        "note": [{"number": int(number), "tags": ["a", None]} for number in ids],
        "blob": [bytes([number] * (number % 3)) for number in ids],
    }
    return fl.source("arrays", data=columns)


def own_set(folder):
    return table().write(folder / "own", 16)


def foreign_tars(folder):
    for part in range(3):
        with tarfile.open(folder / f"part-{part}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(10 * part, 10 * part + 10):
                np.save(array := io.BytesIO(), np.full(1 + number % 2, number, np.int16))
                members = {
                    "x.npy": array.getvalue(),
                    "cls": b"%d" % (number % 3),
                    "txt": b"caption %d" % number,
                    "json": b'{"n": %d}' % number,
                }
                for suffix, content in members.items():
                    info = tarfile.TarInfo(f"{number:03d}.{suffix}")
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))
    return fl.open(folder / "part-{0..2}.tar")


def picture_folder(folder):
    rng = np.random.default_rng(0)
    for number in range(12):
        path = folder / "pictures" / "abc"[number % 5 // 2] / f"{number}.ppm"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (6 + number % 2, 8, 3), np.uint8)).save(path)
    return fl.source("image_folder", path=folder / "pictures")


def noisy(sample, rng):
    return {**sample, "noise": int(rng.integers(2**62))}


def below(sample, bound):
    return sample["id"] < bound


class Rows:
    """Its arguments are named like secrets, but decide the data."""

    def __init__(self, eos_token="</s>", max_tokens=3, key="a", shard_token="none"):
        self.text = f"{eos_token} {max_tokens} {key} {shard_token}"

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {"id": index, "text": self.text}


class Overlapping(list):
    split_group = "scene"
    blocks = [10, 10, 10]
    fingerprint = "first edition"


def halves(pipeline, **options):
    return pipeline.split({"a": 0.6, "b": 0.4}, **options)["b"]


def staged(name, **arguments):
    return lambda folder: table().shuffle(seed=2).apply(name, **arguments)


def seeded_globally(sample):
    return {**sample, "noise": int(np.random.randint(2**31))}


#: Each takes an empty folder.
PIPELINES = {
    "arrays": lambda folder: table(),
    "gaussian": lambda folder: fl.source("gaussian", size=50, shape=(2, 3), classes=3).shuffle(),
    "gaussian images": lambda folder: fl.source(
        "gaussian", size=50, as_image=True, kind="separable", unique=9, one_hot=True, seed=4
    ),
    "svrt": lambda folder: fl.source("svrt", problem="all", size=46, seed=1).balance(),
    "image_folder": lambda folder: halves(picture_folder(folder)).balance(),
    "object": lambda folder: halves(fl.source(Overlapping({"scene": n // 5} for n in range(30)))),
    "class": lambda folder: fl.source(Rows, eos_token="<end>", max_tokens=9, key="b").shuffle(),
    "own set": lambda folder: own_set(folder).shuffle(),
    "own set, split": lambda folder: halves(own_set(folder)),
    "own set, some tars": lambda folder: (
        own_set(folder)
        and halves(fl.open(folder / "own" / "shard-00000{1..2}.tar", fields=["__key__", "id"]))
    ),
    "copies, split": lambda folder: halves(table().balance(size=90).write(folder / "set", 40)),
    "foreign": lambda folder: foreign_tars(folder).shuffle(),
    "foreign, split": lambda folder: halves(foreign_tars(folder)),
    "foreign, balanced": lambda folder: foreign_tars(folder).balance("cls", window=1, lanes=2),
    "shuffle": lambda folder: table().shuffle(seed=7).map(noisy),
    "windowed shuffle": lambda folder: own_set(folder).shuffle(window=2, lanes=2),
    "balance": lambda folder: table().map(noisy).balance(weights={0: 1, 2: 3}, size=80),
    "balance by text": lambda folder: table().shuffle(seed=1).balance("owner", "sqrt"),
    # With the changelog's upgrade step.
    "balance by several classes": lambda folder: table().map(noisy).balance("has", background=0),
    "windowed balance": lambda folder: own_set(folder).balance(window=1, lanes=2),
    "mix": lambda folder: fl.mix([table().shuffle().map(noisy)] * 2, [3, 1], size=70),
    "concat": lambda folder: fl.concat([table().apply("flip").apply("dihedral")] * 2).shuffle(),
    "split": lambda folder: halves(table(), seed=3).map(noisy),
    "split, stratified": lambda folder: halves(table(), stratify="label"),
    "split, grouped": lambda folder: halves(table(), group="owner"),
    "where": lambda folder: table().shuffle().map(noisy).where("label", lambda label: label > 0),
    "where after fused stages": lambda folder: (
        table().shuffle().apply("flip").apply("dihedral").where("id", lambda ids: ids % 3 == 0)
    ),
    "redraw": lambda folder: table().apply("flip").redraw(functools.partial(below, bound=20)),
    "take and repeat": lambda folder: table().shuffle().take(9).repeat(3).map(noisy),
    "cache": lambda folder: table().cache().shuffle().map(noisy),
    "map_batch": lambda folder: table().map_batch(lambda batch, keys: {**batch, "key": keys}),
    "seed_globals": lambda folder: table().map(seeded_globally, seed_globals=True, seed=5),
    "band_jitter": staged("band_jitter"),
    "cast": staged("cast", dtype="float16", scale=0.5),
    "center_crop": staged("center_crop", size=(5, 8)),
    "color_jitter": staged("color_jitter", brightness=0.3, contrast=0.2, saturation=0.4, hue=0.1),
    "dihedral": staged("dihedral"),
    "erase": staged("erase", value=7),
    "flip": staged("flip", p=0.7, seed=3),
    "gaussian_noise": staged("gaussian_noise", std=4),
    "multiview": staged("multiview", size=6),
    "normalize": staged("normalize", mean=[1, 2, 3], std=5),
    "one_hot": staged("one_hot", classes=4, field=["label", "mask"], axis=0),
    "pad": staged("pad", field="words", length=4, truncate=True),
    "random_crop": staged("random_crop", size=10, padding=2, padding_mode="reflect"),
    "rename": staged("rename", image="x", label="y"),
    "select": staged("select", fields=["label", "id"]),
    "to_pil": staged("to_pil"),
    "weight_map": staged("weight_map", edge=2, edge_weight=0.5),
    "fused stages": lambda folder: (
        table()
        .apply("random_crop", size=12, padding=3)
        .apply("flip")
        .apply("normalize", mean=100, std=64)
    ),
}


def tiles(data, **arguments):
    return fl.source("landcover", path=data / "landcover" / "naip_1m", patch=128, **arguments)


#: Each takes the folder of real files.
ON_REAL_FILES = {
    "landcover": lambda data: tiles(data, stride=100).shuffle(window=2, lanes=2),
    "landcover, split": lambda data: halves(tiles(data)),
    "landcover, named remaps": lambda data: halves(
        tiles(data, remap="chesapeake", coarse_remap="nlcd")
    ).balance("classes"),
    "landcover, own remap": lambda data: (
        tiles(data, remap={code: code // 2 for code in range(16)}, columns=["shares"])
        .apply("dihedral")
        .balance("coarse_classes")
    ),
    "landcover, remap file": lambda data: halves(
        tiles(data, remap=data / "tables" / "cheaseapeake_to_hr_labels.txt"), group=False
    ),
    "label_intervals": lambda data: table().apply(
        "label_intervals",
        means=data / "tables" / "nlcd_mu.txt",
        deviations=data / "tables" / "nlcd_sigma.txt",
    ),
    "word_position": lambda data: fl.source(
        "word_position", path=data / "text" / "wikitext-2" / "valid.txt", eos="</s>", seq_len=8
    ).shuffle(),
    "photos": lambda data: (
        halves(fl.source("image_folder", path=data / "imagefolder"), stratify="label")
        .shuffle()
        .map(lambda sample: {"label": sample["label"], "shape": sample["image"].shape})
    ),
    "real tars": lambda data: halves(fl.open(data / "webdataset" / "sample.tgz")).shuffle(),
}

#: Their pixels may move by one level, so they are stored whole.
RESAMPLED = {
    "resize": lambda: table().apply("resize", size=(5, 7)),
    "random_resized_crop": lambda: table().apply("random_resized_crop", size=6).apply("flip"),
}


def counted(size=40):
    return ({"id": number, "label": int(number % 5 == 0)} for number in range(size))


STREAMS = {
    "plain": lambda: fl.stream(counted, size=30, partitioned=False).map(noisy),
    "filter": lambda: fl.stream(counted, partitioned=False).filter(
        lambda sample, rng: rng.random() < 0.7
    ),
    "shuffle": lambda: fl.stream(counted, partitioned=False).shuffle(buffer=8, seed=2).map(noisy),
    "balance": lambda: fl.stream(counted, size=99, partitioned=False).balance(weights={0: 2, 1: 1}),
}

#: Each takes an empty folder, and writes a set whose bytes follow no library's version.
WRITES = {
    "table": own_set,
    "balanced": lambda folder: table().apply("flip").balance().write(folder / "own", 25),
    "copy": lambda folder: table().write(folder / "first", 7).shuffle().write(folder / "own"),
    "copy of foreign tars": lambda folder: foreign_tars(folder).write(folder / "own", 12),
    "mixed numbers": lambda folder: (
        table().map(lambda s: {"w": 0.5 if s["id"] % 9 == 0 else 1}).write(folder / "own", 16)
    ),
    "stream": lambda folder: STREAMS["shuffle"]().write(folder / "own", 16),
}


def spelled(value):
    """Types, dtypes, shapes, the order of fields and every bit."""
    if isinstance(value, dict):
        return [[name, spelled(item)] for name, item in value.items()]
    if isinstance(value, list):
        return [spelled(item) for item in value]
    if hasattr(value, "__array_interface__") or hasattr(value, "numpy"):
        array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        return [type(value).__name__, array.dtype.name, array.shape, sha(array.tobytes())]
    return repr(value)


def sha(content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def positions_of(pipeline):
    start = np.arange(min(len(pipeline), 48))
    return np.concatenate([start, start + 3 * len(pipeline)])


def with_filler(loader):
    """The records are of one rank, from when a short last step had filler and borrowed nothing.

    That it deals the very same positions is tested in ``test_epochs``.
    """
    loader._discounts_filler = True
    return loader


def second_rank(data, **options):
    loader = with_filler(data.loader(2, rank=1, world_size=2, workers=0, **options))
    batches = iter(loader)
    next(batches)
    state = json.loads(json.dumps(loader.state_dict()))
    # Weights and contents are noted after the text of its order.
    state["fingerprint"] = state["fingerprint"].partition("\n")[0]
    # It is compared with the state that was stored, which says the same under the number 1.
    state["version"] = 1
    return {"state": state, "next batch": sha(spelled(next(batches)))}


LATER_META = ("lookups", "legends", "patch")


def steps_shown(pipeline):
    """The repr, without the fields before its steps or land cover's remaps after them."""
    text = re.sub(r"samples \(.*?\):", "samples:", repr(pipeline), count=1)
    text = text.replace(", background=0)", ")")
    return re.sub(r" \[(coarse_)?remap=.*\]>$", ">", text)


def record_pipeline(pipeline):
    batch = pipeline.read(positions_of(pipeline))
    return {
        "repr": steps_shown(pipeline),
        "blocks": sha(pipeline.blocks),
        "meta": sha({n: each for n, each in pipeline.meta.items() if n not in LATER_META}),
        "fields": {name: sha(spelled(column)) for name, column in batch.items()},
        "order of fields": " ".join(batch),
        **second_rank(pipeline),
    }


def record_stream(stream):
    return {"samples": sha(spelled(list(stream))), **second_rank(stream, steps=3)}


def record_set(folder):
    index = json.loads((folder / "own" / "index.json").read_text())
    del index["feedline"]["written_by"]
    files = sorted((folder / "own").glob("shard-*"))
    return {"index": sha(index), **{file.name: sha(file.read_bytes()) for file in files}}


def measured_statistics():
    source = fl.source("gaussian", size=700, shape=(3, 40, 40), kind="separable", seed=0)
    return source.apply("normalize", max_samples=500).meta["normalize"]


class Remote:
    """As a source that needs credentials."""

    def __init__(self, size: int = 24, hf_token: str = "", aws_secret_access_key: str = ""):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"id": index}


def fetched(sample, token):
    return {**sample, "fetched": True}


def allowed(sample, token):
    return sample["id"] % 3 > 0


#: That release took these secrets for part of the pipeline. Each takes the secret.
WITH_SECRETS = {
    "source": lambda secret: fl.source(Remote, hf_token=secret).shuffle().map(noisy),
    "split in a mix": lambda secret: fl.mix(
        [halves(fl.source(Remote, aws_secret_access_key=secret)), fl.source(Remote).take(5)]
    ).map(noisy),
    "partial": lambda secret: (
        fl.source(Remote)
        .map(functools.partial(fetched, token=secret))
        .redraw(functools.partial(allowed, token=secret))
    ),
    "doubtful name": lambda secret: (
        fl.source(Rows, shard_token=secret).shuffle().apply("select", fields="id")
    ),
}
SECRET = "not-a-real-secret"


def secret_stream(secret):
    def records(hf_token):
        return counted(24)

    return fl.stream(records, hf_token=secret).shuffle(buffer=6)


def targets(folder):
    return fl.source([{"target": {"boxes": np.ones((n % 3, 4), np.float32)}} for n in range(4)])


STORED = Path(__file__).parent / "format-1"
RESULTS = json.loads((STORED / "results.json").read_text())
#: ``format-1/begun`` holds the first shard of each, as that release wrote it.
BEGUN = {
    "flipped": lambda folder: fl.source("svrt", size=3).apply("center_crop", size=16).apply("flip"),
    "nested": targets,
    "source": lambda folder: WITH_SECRETS["source"](SECRET).take(4),
    "partial": lambda folder: WITH_SECRETS["partial"](SECRET).take(4),
    "tuples": lambda folder: fl.source([{"v": {"size": (n, 2) if n else 0}} for n in range(4)]),
    "tuples-as-json": lambda folder: fl.source([{"v": {"size": (n, 2)}} for n in range(4)]),
    "pictures-again": lambda folder: fl.open(STORED / "pictures").shuffle(),
}
BEGUN_CODECS = {"tuples-as-json": {"v": "json"}, "pictures-again": {"image": "npy"}}


def unlabelled_test_folder(folder):
    for number, name in enumerate(["train/cat", "train/cat", "train/pig", "test/images"]):
        (folder / "in" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 3), (number, 9, 9)).save(folder / "in" / name / f"{number}.bmp")
    return fl.source("image_folder", path=folder / "in", split="train").shuffle()


def small_dataset(folder):
    import datasets

    return fl.source(datasets.Dataset.from_dict({"x": [0.5, 1.5, 2.5], "n": [[1], [2, 3], [4]]}))


def rare_classes(folder):
    columns = {"id": np.arange(300), "label": np.arange(300) % 100}
    return fl.source("arrays", data=columns).balance().take(4)


def windowed_parts(folder):
    shards = fl.open(STORED / "set", fields=["id"])
    return fl.mix([shards.shuffle(seed, window=1, lanes=2) for seed in (1, 2)], size=6)


#: ``stored/format-1/finished`` holds each as that release wrote it, with two samples a shard.
FINISHED = BEGUN | {
    "folder": unlabelled_test_folder,
    "dataset": small_dataset,
    "rare": rare_classes,
    "windowed": windowed_parts,
    "lossy": lambda folder: table().take(3).apply("select", fields=["image", "mask", "words"]),
    "stream": lambda folder: fl.stream([{"x": np.full(99, n), "n": n} for n in range(5)]),
}
FINISHED_CODECS = BEGUN_CODECS | {
    "lossy": {"image": "jpg", "mask": "png", "words": "npy.gz"},
    "stream": {"x": "npy.gz"},
}
