"""A folder gives the rows that the library which wrote it reads back."""

import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import feedline as fl
from tests.support import as_released, put, whole
from tests.support.tables import as_python, save, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = pa.table(
    {
        "id": range(24),
        "year": [2020 + n % 3 for n in range(24)],
        "city": [["a b", "c/d", "é", "test"][n % 4] for n in range(24)],
        "score": [n + 0.5 for n in range(24)],
    }
)


def rows_in(path, **arguments):
    return as_python(table(path, **arguments))


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.mark.parametrize("form", ["parquet", "arrow", "csv"])
@pytest.mark.parametrize("by", [None, ["year"], ["city"], ["year", "city"]])
def test_what_pyarrow_writes(form, by, tmp_path):
    parted = {"partitioning": by, "partitioning_flavor": "hive"} if by else {}
    ds.write_dataset(
        ROWS, tmp_path, format=form, max_rows_per_file=2, max_rows_per_group=2, **parted
    )
    theirs = ds.dataset(tmp_path, format=form, partitioning="hive").to_table().to_pylist()
    assert by_id(rows_in(tmp_path)) == by_id(theirs) == ROWS.to_pylist()


def test_a_partition_that_is_null_and_one_as_label(tmp_path):
    rows = pa.table({"id": [0, 1, 2], "kind": ["b", "a", "b"], "year": [1, None, 2]})
    pq.write_to_dataset(rows, tmp_path, partition_cols=["kind", "year"])
    assert by_id(rows_in(tmp_path)) == rows.to_pylist()
    assert [row["label"] for row in by_id(rows_in(tmp_path, label="kind"))] == [1, 0, 1]


BY_PANDAS = {
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "parted.parquet": lambda frame, path: frame.to_parquet(path, partition_cols=["year", "city"]),
    "a.feather": lambda frame, path: frame.to_feather(path),
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    **{
        f"{orient}.json": lambda frame, path: frame.to_json(path, orient=path.stem, index=None)
        for orient in ("records", "columns", "index", "split")
    },
    "table.json": lambda frame, path: frame.to_json(path, orient="table", index=False),
}


@pytest.mark.parametrize("name", BY_PANDAS)
def test_what_pandas_writes(name, tmp_path):
    BY_PANDAS[name](ROWS.to_pandas(), tmp_path / name)
    assert by_id(rows_in(tmp_path / name)) == by_id(rows_in(tmp_path)) == ROWS.to_pylist()


def splits(*names):
    parts = {name: datasets.Dataset(ROWS.slice(4 * n, 4)) for n, name in enumerate(names)}
    return datasets.DatasetDict(parts)


@pytest.mark.parametrize("shards", [1, 3])
def test_what_save_to_disk_writes(shards, tmp_path):
    parts = splits("train", "auxiliary_train", "dev", "validation", "test_hard", "other")
    parts.save_to_disk(tmp_path, num_shards=dict.fromkeys(parts, shards))
    for name, theirs in datasets.load_from_disk(tmp_path).items():
        assert rows_in(tmp_path, split=name) == rows_in(tmp_path / name) == theirs.to_list()
    with pytest.raises(fl.UsageError, match="no files of the split 'test'"):
        table(tmp_path, split="test")


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["parquet", "csv", "json"])
@pytest.mark.parametrize(
    "layout",
    [
        "{split}",
        "data/{split}-0000{n}-of-00002",
        "{split}/part{n}",
        "data/{split}/{n}",
        "my_{split}_file",
        "{split}_{n}",
    ],
)
def test_what_load_dataset_reads(layout, writer, tmp_path):
    folder, count = tmp_path / "repository", 1 + ("{n}" in layout)
    for split, rows in splits("train", "validation", "test").items():
        for n in range(count):
            name = f"{layout.format(split=split, n=n)}.{writer.replace('json', 'jsonl')}"
            getattr(rows.shard(count, n), f"to_{writer}")(put(folder / name, ""))
    put(folder / "README.md", "# Data")
    put(folder / "LICENSE", "Free")
    loaded = datasets.load_dataset(str(folder), cache_dir=tmp_path / "cache")
    assert len(loaded) == 3
    for split, theirs in loaded.items():
        assert rows_in(folder, split=split) == theirs.to_list()


def folder_of(folder, *names):
    for name in names:
        save(pa.table({"file": [name], "id": [0]}), folder / name)
    return folder


@pytest.mark.parametrize(
    ("split", "own", "others"),
    [
        ("train", ["train.csv"], ["auxiliary_train.csv", "test.csv", "pretrain.csv"]),
        ("train", ["train/a.csv", "train/test_tubes.csv"], ["test/train_stations.csv"]),
        ("test", ["test.csv"], ["test_hard.csv", "train.csv"]),
        ("test_hard", ["test_hard.csv"], ["test.csv", "train.csv"]),
        ("validation", ["validation.csv"], ["dev.csv", "train.csv"]),
        ("validation", ["dev.csv"], ["train.csv"]),
        ("train", ["train_test_split/train.csv"], ["train_test_split/test.csv"]),
        ("train", ["fraudTrain.csv"], ["fraudTest.csv"]),
        ("test", ["testset.csv"], ["trainset.csv"]),
        ("train", ["train.csv"], ["train_10.csv", "test.csv"]),
        ("train", ["train-00000-of-00001.csv"], ["train_10-00000-of-00001.csv"]),
        ("train", ["c4-train.00000-of-00002.csv", "c4-train.00001-of-00002.csv"], ["c4-val.csv"]),
        ("train_fold0", ["train_fold0.csv"], ["train_fold1.csv", "val_fold0.csv"]),
        ("train", ["split=train/a.csv"], ["split=test/a.csv"]),
        (None, ["a.parquet"], ["_temporary/0/a.parquet", "_metadata.parquet", ".a.parquet"]),
    ],
)
def test_which_files_a_split_has(split, own, others, tmp_path):
    assert whole(table(folder_of(tmp_path, *own, *others), split=split))["file"] == own


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["en/train.csv", "fr/train.csv", "en/test.csv"], "several configurations.*en.*fr"),
        (["auxiliary_train.csv", "test.csv"], "no files of the split 'train'"),
        (["train_fold0.csv", "train_fold_1.csv", "val_fold0.csv"], "Its splits.*train_fold_1"),
        (["train/a.parquet", "_delta_log/0.json"], "Delta"),
    ],
)
def test_what_is_ambiguous_is_refused(names, message, tmp_path):
    with pytest.raises(fl.UsageError, match=message):
        table(folder_of(tmp_path, *names), split="train")


@pytest.mark.parametrize(
    ("trained", "gap"), [([0, 1, 2], -1), (["a", "b", "c"], "?"), ([0, 1, 2], "?")]
)
def test_a_test_split_without_labels_shifts_none(trained, gap, tmp_path):
    save(pa.table({"y": trained}), tmp_path / "train.csv")
    save(pa.table({"y": [gap, gap]}), tmp_path / "test.csv")
    train, test = (table(tmp_path, split=split, label="y") for split in ("train", "test"))
    assert train.column("label").tolist() == [0, 1, 2]
    assert test.column("label").tolist() == [-1, -1]
    assert train.meta["class_to_idx"] == test.meta["class_to_idx"]
    assert len(as_released(train, "4abc4dd").meta["class_to_idx"]) == 4


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("train", "dev_matched"),
        ("train", "holdout"),
        ("KDDTrain+", "KDDTest+"),
        ("trainset", "testset"),
    ],
)
def test_a_held_out_file_has_the_numbers_of_training(trained, held_out, tmp_path):
    save(pa.table({"y": ["a", "b", "c"]}), tmp_path / f"{trained}.csv")
    path = save(pa.table({"y": ["c", "-"]}), tmp_path / f"{held_out}.csv")
    assert table(path, label="y").column("label").tolist() == [2, -1]


def test_a_test_split_whose_class_labels_are_hidden(tmp_path):
    features = datasets.Features({"y": datasets.ClassLabel(names=["b", "a"])})
    parts = {"train": [1, 0], "test": [-1, -1]}
    made = {name: datasets.Dataset.from_dict({"y": y}, features) for name, y in parts.items()}
    datasets.DatasetDict(made).save_to_disk(tmp_path)
    for name, labels in parts.items():
        assert table(tmp_path, split=name, label="y").column("label").tolist() == labels


CARD = """---
configs:
- config_name: years
  data_files:
  - {split: train, path: ["2022.csv", "old/*"]}
  - {split: holdout, path: 2023.csv}
- config_name: one
  data_files: test.csv
- config_name: below
  data_dir: fr
---
"""


@pytest.mark.slow
def test_the_configurations_that_a_readme_declares(tmp_path):
    names = ["2022.csv", "2023.csv", "old/a.csv", "test.csv", "fr/train.csv", "fr/test.csv"]
    put((folder := folder_of(tmp_path / "repository", *names)) / "README.md", CARD)
    for config in ("years", "one", "below"):
        for split, theirs in datasets.load_dataset(str(folder), config, cache_dir=tmp_path).items():
            assert rows_in(folder, config=config, split=split) == theirs.to_list()
    with pytest.raises(fl.UsageError, match=r"several configurations.*config="):
        table(folder, split="train")


def test_documents_keep_their_ids_and_chats_their_turns(tmp_path):
    chat = {"id": 4, "messages": [{"role": "user"}, {"role": "assistant"}]}
    assert rows_in(put(tmp_path / "a.json", json.dumps(chat))) == [chat]
    path = put(tmp_path / "b.json", json.dumps({"216": {"x": 1}, "164": {"x": 2}}))
    assert rows_in(path) == [{"index": "216", "x": 1}, {"index": "164", "x": 2}]


def test_minus_one_is_a_class_where_training_has_it(tmp_path):
    for split in ("train", "test"):
        save(pa.table({"y": [-1, 1]}), tmp_path / f"{split}.csv")
    assert table(tmp_path, split="test", label="y").column("label").tolist() == [0, 1]


def test_objects_keep_their_keys_order_and_integers(tmp_path):
    calls = [{"b": 1, "a": {"x": 2}}, {"a": {"y": 2.5}, "c": None}, {}, {"b": 2**70}]
    rows = [{"call": call, "turns": [call, {"role": "user"}]} for call in calls]
    source = table(put(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))))
    for data in (source, source.write(tmp_path / "set")):
        found = [{name: row[name] for name in rows[0]} for row in as_python(data)]
        assert json.dumps(found) == json.dumps(rows)


def test_the_cache_of_objects_follows_the_file(tmp_path):
    lines = (json.dumps({"counts": {f"w{n}": 1}}) for n in range(2000))
    path = put(tmp_path / "a.jsonl", "\n".join(lines))
    assert table(path, cache_dir=tmp_path / "cache")[7] == {"counts": {"w7": 1}}
    kept = sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file())
    assert kept < 3 * path.stat().st_size


@pytest.mark.parametrize("indent", [None, 1])
def test_a_document_with_its_rows_under_a_key(indent, tmp_path):
    rows = ROWS.to_pylist()
    path = put(tmp_path / "a.json", json.dumps({"version": "1", "data": rows}, indent=indent))
    assert rows_in(path) == rows
    put(path, json.dumps({"images": rows, "annotations": rows}, indent=indent))
    with pytest.raises(fl.UsageError, match="unclear what its rows are"):
        table(path)


@pytest.mark.parametrize("depth", [150, 5000])
@pytest.mark.parametrize("pair", ["[]", ('{"a":', "}")])
def test_json_that_is_too_deep(depth, pair, tmp_path):
    with pytest.raises(fl.UsageError, match="nested over 100 levels"):
        table(put(tmp_path / "a.jsonl", f'{{"x": {pair[0] * depth}1{pair[1] * depth}}}'))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 2, 1)])
def test_tensors_keep_their_shape(axes, tmp_path):
    images = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4).transpose(axes)
    rows = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    for source in (fl.source(rows), table(save(rows, tmp_path / "a.parquet"))):
        np.testing.assert_array_equal(whole(source)["x"], images, strict=True)


def test_json_and_audio_are_the_same_from_files_and_objects(tmp_path):
    call, sound = {"tool": "add", "terms": 2}, {"bytes": b"RIFF", "path": "a.wav"}
    features = datasets.Features({"call": datasets.Json(), "audio": datasets.Audio()})
    cells = pa.table({"call": [json.dumps(call)], "audio": [sound]})
    rows = datasets.Dataset(cells.cast(features.arrow_schema))
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "a.parquet")
    for source in (fl.source(rows), table(tmp_path / "saved"), table(tmp_path / "a.parquet")):
        assert source[0] == {"call": call, "audio": sound}


def test_a_state_notices_another_value_of_a_partition(tmp_path):
    put(tmp_path / "y=a" / "0.csv", "x\n1\n2\n")
    state = table(tmp_path).loader(1).state_dict()
    (tmp_path / "y=a").rename(tmp_path / "y=b")
    with pytest.raises(fl.FeedlineError, match="other data"):
        table(tmp_path).loader(1).load_state_dict(state)
