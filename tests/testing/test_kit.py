"""Every built-in passes the author's checks, and each kind of broken plugin fails them."""

import itertools
import threading
import time

import numpy as np
import pytest

import feedline as fl
from feedline.contract.registry import registry
from feedline.testing import check_codec, check_source, check_stage
from tests.support import numbered
from tests.support.plugins import Doubles, Squares, claiming


def names(kind):
    return {entry.name for entry in registry().entries(kind) if entry.package == "feedline"}


def test_built_in_sources(data, tmp_path):
    numbered(50).write(tmp_path, 20)
    arguments = {
        "arrays": {"data": {"x": np.eye(40), "word": ["a", "b"] * 20}},
        "gaussian": {"size": 10**12},
        "image_folder": {"path": data / "imagefolder"},
        "landcover": {"path": data / "landcover" / "naip_1m", "patch": 64},
        "shards": {"path": tmp_path},
        "svrt": {"problem": "all"},
        "table": {"path": data / "tabular" / "hf" / "chat_dataset_tokenized_sequence.parquet"},
        "word_position": {"path": data / "text" / "wikitext-2" / "valid.txt"},
    }
    assert arguments.keys() == names("source")
    for name, given in arguments.items():
        check_source(name, **given)


def test_built_in_stages(data):
    sized = ("center_crop", "multiview", "random_crop", "random_resized_crop", "resize")
    tables = {
        "means": data / "tables" / "nlcd_mu.txt",
        "deviations": data / "tables" / "nlcd_sigma.txt",
    }
    arguments = dict.fromkeys(sized, {"size": 20}) | {  # noqa: RUF024
        "affine": {"degrees": 30},
        "cast": {"dtype": "float32"},
        "color_jitter": {"contrast": 0.5, "hue": 0.1},
        "gaussian_noise": {"std": 3},
        "label_intervals": tables,
        "one_hot": {"classes": 3},
        "pad": {"field": "mask"},
        "rename": {"label": "y"},
        "select": {"fields": "image"},
    }
    assert len(names("stage")) == 30
    check_stage(
        "mixup",
        {"image": np.arange(96.0, dtype="f4").reshape(24, 2, 2), "label": np.arange(24)},
        classes=24,
    )
    check_stage("causal_labels", {"input_ids": [np.arange(size + 1) for size in range(24)]})
    for name in names("stage") - {"mixup", "causal_labels", "decode_audio", "decode_video"}:
        check_stage(name, **arguments.get(name, {}))


def test_built_in_codecs():
    image = np.arange(48, dtype=np.uint8).reshape(3, 4, 4)
    values = dict.fromkeys(("bin", "gz", "zst"), b"data") | dict.fromkeys(
        ("npy", "png", "jpg"), image
    )
    values |= {"cls": -7, "json": {"a": [1]}, "txt": "é", "tree": {"a": (image, b"")}}
    assert values.keys() == names("codec")
    for name, value in values.items():
        check_codec(name, [value], lossy=name == "jpg")


def broken(**members):
    return type("Broken", (Squares,), members)


def racing(self, index):
    self.place = index
    time.sleep(0.001)
    return {"x": self.place}


BROKEN_SOURCES = {
    "reading": broken(__getitem__=lambda self, i: {"x": 1 / (i - 99)}),
    "schema": broken(__getitem__=lambda self, i: {"x": np.float32(i) if i % 2 else i}),
    "read order": broken(
        count=itertools.count(), __getitem__=lambda self, i: {"x": next(self.count)}
    ),
    "new instance": lambda: [{"x": x} for x in np.random.default_rng().random(9)],
    "batch size": broken(read=lambda self, rows: {"x": rows - rows.mean()}),
    "mutation": broken(
        returns_copies=True, x=np.ones(99), read=lambda self, rows: {"x": self.x[: len(rows)]}
    ),
    "threads": broken(thread_safe=True, __getitem__=racing),
    "pickling": broken(lock=threading.Lock()),
    "columns": broken(column=lambda self, name: np.zeros(100, int)),
}


@pytest.mark.parametrize("check", BROKEN_SOURCES)
def test_broken_sources(check, plugin):
    plugin(sources={"broken": BROKEN_SOURCES[check]})
    with pytest.raises(AssertionError, match=f"- {check}: .*Fix: "):
        check_source("broken")


def in_place(batch, keys):
    batch["image"] //= 2
    return batch


SCRATCH, LOCK, CALLS = {}, threading.Lock(), itertools.count()
BROKEN_STAGES = {
    "calling": lambda batch, keys: {"label": batch["label"][:1]},
    "schema": lambda batch, keys: {"x": keys if keys[0] % 2 else keys * 1.0},
    "order": lambda batch, keys: {"x": [next(CALLS) for _ in keys]},
    "batch size": lambda batch, keys: {"x": np.random.default_rng(keys[0]).random(len(keys))},
    "randomness": claiming(lambda batch, keys: {"x": keys}, random=False),
    "mutation": in_place,
    "threads": claiming(
        lambda b, keys: SCRATCH.update(x=keys) or time.sleep(0.001) or SCRATCH, thread_safe=True
    ),
    "pickling": lambda batch, keys: LOCK and batch,
}


@pytest.mark.parametrize("check", BROKEN_STAGES)
def test_broken_stages(check):
    with pytest.raises(AssertionError, match=f"- {check}: .*Fix: "):
        check_stage(lambda: BROKEN_STAGES[check])


@pytest.mark.parametrize(
    ("check", "encode"),
    [
        ("encoding", str),
        ("round trip", lambda value: value[:1].tobytes()),
        ("repeating", lambda value: value.tobytes() + time.time_ns().to_bytes(8)),
        ("mutation", lambda value: value.sort() or value.tobytes()),
    ],
)
def test_broken_codecs(check, encode):
    codec = type(
        "Broken", (), {"encode": staticmethod(encode), "decode": staticmethod(np.frombuffer)}
    )
    with pytest.raises(AssertionError, match=f"- {check}: .*Fix: "):
        check_codec(codec, [np.array([2.0, 1.0])])


class AsDouble:
    def encode(self, value):
        return np.float64(value).tobytes()

    def decode(self, data):
        return float(np.frombuffer(data)[0])


def test_a_codec_that_rounds_large_whole_numbers():
    check_codec(AsDouble, [2**53, 0.1])
    with pytest.raises(AssertionError, match="round trip: Value 1 comes back changed"):
        check_codec(AsDouble, [2**53, 2**53 + 1])


def test_a_whole_pipeline_can_be_checked():
    check_source(fl.source(Squares).balance().map(lambda sample, rng: {"x": rng.random()}))
    check_source(fl.source(Squares).map(lambda sample: {"x": np.random.random()}))
    own = np.random.default_rng(0)
    with pytest.raises(AssertionError, match="read order"):
        check_source(fl.source(Squares).map(lambda sample: {"x": own.random()}))


def test_a_stage_that_draws_for_a_whole_batch():
    with pytest.raises(AssertionError, match="draws from np.random for a whole batch"):
        check_stage(lambda: lambda batch, keys: {"x": np.random.random(len(keys))})


def test_a_field_that_follows_the_others_asked_for():
    def read(self, indices, fields=None):
        return {"x": indices + bool(fields), "label": indices}

    with pytest.raises(AssertionError, match="- fields: Field 'x' differs when 'x' is read alone"):
        check_source(broken(read=read, __getitem__=None))


def test_a_pass_that_differs_from_its_stages(plugin):
    def add():
        return claiming(
            lambda batch, keys: {**batch, "id": batch["id"] + 1},
            feedline_part=1,
            feedline_fuse=lambda earlier: lambda batch, keys: {**batch, "id": batch["id"] + 1},
        )

    plugin(stages={"add": add})
    with pytest.raises(AssertionError, match="- fusion: .*Fix: "):
        check_source(numbered(9).apply("add").apply("add"))
    with pytest.raises(AssertionError, match="- fusion: .*Fix: "):
        check_stage("add", numbered(9))


def test_a_codec_is_checked_with_its_arguments():
    check_codec("png(level=1)", [np.zeros((3, 4, 4), np.uint8)])
    with pytest.raises(fl.UsageError, match="less than or equal to 9"):
        check_codec("png(level=10)", [np.zeros((3, 4, 4), np.uint8)])


@pytest.mark.parametrize(
    ("check", "members"),
    [
        ("batches", {"encode_batch": lambda self, column: [b""] * len(column)}),
        ("batches", {"decode_batch": lambda self, members: np.zeros((len(members), 2))}),
        ("batches", {"returns_copies": True}),
        ("claims", {"feedline_lossy": True, "encode": lambda self, value: bytes(16)}),
    ],
)
def test_broken_traits_of_codecs(check, members):
    check_codec(Doubles, [np.array([2.0, 1.0])])
    with pytest.raises(AssertionError, match=f"- {check}: .*Fix: "):
        check_codec(type("Broken", (Doubles,), members), [np.array([2.0, 1.0])])
