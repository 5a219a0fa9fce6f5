"""Hugging Face's and pandas' tables, in memory and as the real packages store them."""

import json
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import feedline as fl
from feedline.contract.values.copies import as_array
from tests.support import STORED, assert_same, whole
from tests.support.picture_files import palette_mask, photo

DATASET = STORED / "dataset"


def planes(image):
    return np.atleast_3d(image).transpose(2, 0, 1)


def pets():
    rows = {
        "image": [
            {"bytes": photo(form, number)} for number, form in enumerate(["JPEG", "PNG"] * 3)
        ],
        "grey": [{"bytes": photo("PNG", number)} for number in range(6)],
        "mask": [{"bytes": palette_mask()}] * 6,
        "frames": [[{"bytes": photo("PNG", 1)}] * (number % 3) for number in range(6)],
        "label": [0, 2, 2, 0, -1, 2],
        "tokens": [list(range(number)) for number in range(6)],
    }
    features = {
        "image": datasets.Image(),
        "grey": datasets.Image(mode="L"),
        "mask": datasets.Image(),
        "frames": datasets.List(datasets.Image()),
        "label": datasets.ClassLabel(names=["dog", "bird", "cat"]),
        "tokens": datasets.List(datasets.Value("int32")),
    }
    return datasets.Dataset.from_dict(rows, datasets.Features(features))


@pytest.mark.parametrize("form", ["object", "parquet", "saved", "splits"])
def test_pictures_classes_and_tokens_equal_those_of_datasets(form, tmp_path):
    dataset, path = pets().shuffle(seed=1), tmp_path / "pets"
    if form == "parquet":
        dataset.to_parquet(path / "train-00000-of-00001.parquet")
    elif form == "saved":
        dataset.save_to_disk(path, num_shards=2)
    elif form == "splits":
        datasets.DatasetDict(train=dataset, test=pets().select([0])).save_to_disk(path)
    split = {"split": "train"} if form == "splits" else {}
    arguments = {"data": dataset} if form == "object" else {"path": path, **split}
    source = fl.source("table", **arguments)
    for pipeline in (source, source.write(tmp_path / "set")):
        assert pipeline.meta["class_to_idx"] == {"dog": 0, "bird": 1, "cat": 2}
        for ours, theirs in zip(pipeline, dataset, strict=True):
            for name in ("image", "grey", "mask"):
                assert_same(ours[name], planes(theirs[name]))
            assert_same(
                list(map(as_array, ours["frames"])), [planes(each) for each in theirs["frames"]]
            )
            assert_same(ours["label"], theirs["label"])
            dtype = np.int64 if form == "object" else np.int32
            assert_same(ours["tokens"], np.array(theirs["tokens"], dtype))
    stored = b"".join(file.read_bytes() for file in (tmp_path / "set").glob("*.tar"))
    assert photo("JPEG", 0) in stored
    with pytest.raises(fl.UsageError, match="column 'label', has an empty label"):
        fl.source("table", label="label", **arguments)


def numbers(changed=()):
    labels = [int(number in changed) for number in range(2000)]
    return datasets.Dataset.from_dict({"x": range(2000), "label": labels})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The shards that were")
@pytest.mark.parametrize("form", [None, "torch"])
def test_a_changed_dataset_is_noticed_and_an_equal_one_is_not(form, tmp_path):
    def source(dataset):
        return fl.source(dataset.with_format(form))

    state = source(numbers()).loader(4).state_dict()
    source(numbers()).write(tmp_path)
    equal = numbers().map(dict, new_fingerprint="another", writer_batch_size=7)
    source(equal).loader(4).load_state_dict(state)
    assert len(source(equal).write(tmp_path)) == 2000
    for other in (numbers(changed=[137]), numbers().shuffle(seed=3)):
        with pytest.raises(fl.CheckpointError, match="content or order"):
            source(other).loader(4).load_state_dict(state)
        with pytest.raises(fl.ShardError, match="different shard set"):
            source(other).write(tmp_path)


def test_a_transform_is_applied():
    doubled = numbers().with_transform(lambda batch: {"y": [2 * x for x in batch["x"]]})
    assert fl.source(doubled)[21] == {"y": 42}


def released_dataset():
    pictures = [Image.new("RGB", (2, 2), (number, 0, 0)) for number in range(8)]
    rows = {"image": pictures, "x": np.arange(8, dtype=np.float32), "n": np.ones((8, 2), np.int32)}
    return fl.source(datasets.Dataset.from_dict(rows)).shuffle()


def test_a_state_of_the_first_release_resumes_on_a_dataset(tmp_path):
    saved = json.loads((DATASET / "run.json").read_text())
    loader = released_dataset().loader(2)
    loader.load_state_dict(saved["state"])
    rest = list(loader)
    assert [batch["x"].tolist() for batch in rest] == saved["rest"]
    assert {name: str(column.dtype) for name, column in rest[0].items()} == saved["dtypes"]
    shutil.copytree(DATASET / "begun", tmp_path / "set")
    with pytest.raises(fl.ShardError, match="unfinished"):  # It has no evidence of its content.
        released_dataset().write(tmp_path / "set", 4)


def test_a_data_frame(tmp_path):
    columns = {
        "kind": pd.Categorical(["b", "a", "b"]),
        "text": ["x", None, "z"],
        "score": np.float32([1, np.nan, 3]),
        "count": pd.array([1, None, 3], "Int64"),
        "grid": [np.eye(2) * number for number in range(3)],
    }
    frame = pd.DataFrame(columns, index=[5, 0, 2])
    source = fl.source(frame, label="kind")
    state = source.loader(1).state_dict()
    frame.loc[5, "score"] = 9
    expected = {
        "kind": ["b", "a", "b"],
        "text": ["x", None, "z"],
        "score": columns["score"],
        "count": [1, None, 3],
        "grid": np.array(columns["grid"]),
        "label": np.array([1, 0, 1]),
    }
    assert_same(whole(source), expected)
    assert_same(whole(source.write(tmp_path)), expected)
    with pytest.raises(fl.CheckpointError, match="source differs"):
        fl.source(frame, label="kind").loader(1).load_state_dict(state)
    assert_same(whole(fl.source(frame["score"].iloc[[2, 0]])), {"score": np.float32([3, 9])})
    assert fl.source(pd.Series([4, 5]), fields="x")[1] == {"x": 5}


@pytest.mark.slow
def test_a_dataset_in_spawned_workers():
    loader = fl.source(numbers().select(range(3, 9))).loader(3, processes="spawn", workers=1)
    assert [batch["x"].tolist() for batch in loader] == [[3, 4, 5], [6, 7, 8]]


def test_load_dataset_reads_our_shards(tmp_path):
    source = fl.source("gaussian", size=20, shape=(3, 4, 4), as_image=True)
    source.write(tmp_path / "set", 8, codecs={"image": "png"})
    rows = datasets.load_dataset(
        "webdataset",
        data_files=f"{tmp_path}/set/*.tar",
        split="train",
        cache_dir=str(tmp_path / "hf"),
    )
    assert_same(np.array([planes(row["image.png"]) for row in rows]), whole(source)["image"])
    assert list(rows["label.cls"]) == source.column("label").tolist()


def test_lists_and_pillow_images_in_a_data_frame():
    frame = pd.DataFrame({"ids": [[], [5, 6]], "image": [Image.new("L", (2, 1))] * 2})
    assert_same(fl.source(frame)[0], {"ids": np.zeros(0, int), "image": np.uint8([[[0, 0]]])})


def test_what_is_not_yet_a_plain_dataset_gets_its_remedy():
    with pytest.raises(fl.UsageError, match=r"splits train.*data\['train'\]"):
        fl.source(datasets.DatasetDict(train=numbers()))
    with pytest.raises(fl.UsageError, match=r"takes no label.*with_format\(None\)"):
        fl.source(numbers().with_format("torch"), label="label")
