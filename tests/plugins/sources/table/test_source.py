"""Tables give what pyarrow gives, directly and through shards."""

import datetime
import decimal
import gzip
import json
import lzma
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.plugins.sources.table import columnar, json_lines
from feedline.testing import check_source
from tests.support import assert_same, feedline, put, seeded, whole
from tests.support.servers import s3_bucket, web_server
from tests.support.tables import FLOWERS, as_python, save, table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def by_pyarrow(path):
    if path.is_dir():
        return pa.ipc.open_stream(next(path.glob("*.arrow"))).read_all()
    return pyarrow.json.read_json(path) if path.suffix == ".jsonl" else pq.read_table(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "gsm8k_test.jsonl",
        "hf/chat_dataset_tokenized_largelist.parquet",
        "hf/chat_dataset_tokenized_sequence.parquet",
        "hf/kzgov_save_to_disk",
        "parquet/alltypes_tiny_pages.parquet",
        "parquet/list_columns.parquet",
    ],
)
def test_real_files(data, name, tmp_path):
    expected, source = by_pyarrow(data / "tabular" / name), table(data / "tabular" / name)
    for pipeline in (source, source.write(tmp_path)):
        assert as_python(pipeline) == expected.to_pylist()
    assert_same(whole(fl.open(tmp_path)), whole(source))
    for field in expected.schema:
        kind = getattr(field.type, "value_type", field.type)
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            assert source[0][field.name].dtype == kind.to_pandas_dtype()
    assert sum(len(batch["__valid__"]) for batch in source.shuffle().loader(64)) == len(expected)


NUMBERS = st.sampled_from([pa.int8(), pa.uint16(), pa.int64(), pa.float32()])
LISTS = st.sampled_from([pa.list_, pa.large_list, lambda kind: pa.list_(kind, 3), None])


@seeded
@given(NUMBERS, LISTS, st.booleans(), st.lists(st.integers(0, 9), min_size=1), st.randoms())
def test_any_rows_of_sliced_chunks(number, listed, has_nulls, lengths, random):
    kind = listed(number) if listed else number

    def cell():
        length = getattr(kind, "list_size", random.randrange(4))
        numbers = [random.randrange(100) for _ in range(length + 1)]
        return None if has_nulls and numbers[0] < 20 else numbers[1:] if listed else numbers[0]

    chunks = [pa.array([cell() for _ in range(n + 3)], kind).slice(2, n) for n in [1, *lengths]]
    column = pa.chunked_array(chunks)
    rows = [random.randrange(len(column)) for _ in range(20)]
    values = fl.source(pa.table({"x": column})).read(rows)["x"]
    assert as_python(values) == column.take(rows).to_pylist()
    assert {value.dtype for value in values if value is not None} <= {
        np.dtype(number.to_pandas_dtype())
    }


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "feather"])
def test_a_file_a_folder_a_glob_a_list_and_a_url(suffix, tmp_path):
    folder = tmp_path / "my [1] files"
    files = [save(FLOWERS.slice(2 * n, 2), folder / f"part-{n}.{suffix}") for n in (0, 1)]
    put(folder / "__MACOSX" / f"part-2.{suffix}", b"junk")
    with web_server(folder) as server:
        urls = [f"{server.url}/{file.name}" for file in files]
        for path in (folder, f"{tmp_path}/my*/**/*.{suffix}", files, urls):
            source = table(path)
            assert as_python(pickle.loads(pickle.dumps(source))) == FLOWERS.to_pylist()
            assert ids(source.shuffle()) == ids(table(files).shuffle())
    check_source("table", path=files)


def ids(pipeline):
    return list(whole(pipeline)["id"])


@pytest.mark.slow
def test_on_s3(tmp_path):
    with s3_bucket() as (url, options, system):
        for split, start in (("train", 0), ("test", 2)):
            file = save(FLOWERS.slice(start, 2), tmp_path / "a.parquet")
            system.pipe_file(f"{url}/set/data/{split}-00000-of-00001.parquet", file.read_bytes())
        assert ids(table(f"{url}/set", split="test", storage_options=options)) == ["c3", "d4"]
        assert len(table(f"{url}/set/data/*.parquet", storage_options=options)) == 4
        for folder in ("out.parquet", "run[1]"):
            system.call_s3(
                "put_object", Bucket=url[5:], Key=f"{folder}/a.parquet", Body=file.read_bytes()
            )
            system.invalidate_cache()
            for path in (folder, f"{folder}/a.parquet"):
                assert ids(table(f"{url}/{path}", storage_options=options)) == ["c3", "d4"]


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("xz", lzma.compress)])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_compressed_text(name, suffix, compress, tmp_path):
    content = compress(save(FLOWERS, tmp_path / name).read_bytes())
    assert as_python(table(put(tmp_path / f"{name}.{suffix}", content))) == FLOWERS.to_pylist()
    with pytest.raises(fl.UsageError, match="damaged"):
        table(put(tmp_path / f"cut.{name}.{suffix}", content[:-9]))


def test_columns_and_label(tmp_path):
    source = table(save(FLOWERS, tmp_path / "a.csv"), columns=["petals"], label="Species")
    for pipeline in (source, source.write(tmp_path / "set")):
        assert_same(whole(pipeline), {"petals": [5, 3, 7, 6], "label": [1, 0, 1, 2]})
        assert pipeline.meta == {"class_to_idx": {"iris": 0, "rose": 1, "tulip": 2}}
    assert set(source.balance(weights={"iris": 1}).column("petals")) == {3}


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["7", "2", "7"], [7, 2, 7]),
        (["1.0", "0.0"], [1, 0]),
        (["-1", "1", "10", "2"], [0, 1, 3, 2]),
        (["True", "false"], [1, 0]),
        (["caf\u00e9", "cafe\u0301", " tea "], [0, 0, 1]),
        (["02", "01"], [1, 0]),
        (["NA", "DE"], [1, 0]),
    ],
)
def test_how_classes_are_numbered(cells, labels, tmp_path):
    path = put(tmp_path / "a.csv", "n,y\n" + "".join(f"1,{cell}\n" for cell in cells))
    assert_same(table(path, label="y").column("label"), labels)


def test_splits_are_never_merged_and_share_their_classes(tmp_path):
    save(FLOWERS.slice(0, 3), tmp_path / "train.csv"), save(FLOWERS.slice(2), tmp_path / "val.csv")
    with pytest.raises(fl.UsageError, match="several splits.*split="):
        table(tmp_path)
    valid = table(tmp_path, split="validation", label="species")
    assert valid.column("label").tolist() == [1, 2]
    listed = table(tmp_path / "val.csv", label="species", classes=["tulip", "iris", "rose"])
    assert listed.column("label").tolist() == [2, 0]


def test_balance_and_split_convert_one_column(tmp_path, monkeypatch):
    converted, batches = [], columnar._batches_of
    monkeypatch.setattr(columnar, "_batches_of", lambda r, n: converted.append(n) or batches(r, n))
    source = table(save(FLOWERS, tmp_path / "a.parquet"), label="species")
    source.split({"a": 0.5, "b": 0.5})["a"].balance()
    assert converted == ["species"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_the_fingerprint_follows_the_content(suffix, tmp_path):
    path = save(FLOWERS, tmp_path / f"a.{suffix}")
    state = table(path).loader(2).state_dict()
    table(shutil.copy(path, tmp_path / f"b.{suffix}"), columns="id").loader(2).load_state_dict(
        state
    )
    opened = table(path)
    save(FLOWERS.set_column(2, "petals", [[5, 3, 7, 8]]), path)
    with pytest.raises(fl.CheckpointError, match="source differs"):
        table(path).loader(2).load_state_dict(state)
    # Text is parsed when it is opened, and Parquet when it is read.
    if suffix != "parquet":
        assert opened.column("petals").tolist() == [5, 3, 7, 6]
    for stale in [pickle.loads(pickle.dumps(opened)), *[opened] * (suffix == "parquet")]:
        with pytest.raises(fl.FeedlineError, match="changed since it was opened"):
            whole(stale)


def test_json_values_stay_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_CHUNK_CHARACTERS", 1)
    rows = [
        {"day": "2024-01-02", "hash": 2**64 - 1, "any": 5, "x": 1, "box": {"a": 1}, "ids": []},
        {"day": "2024-01-03", "hash": 1, "any": "five", "x": 2.5, "box": {"a": 2}, "ids": [1]},
        {"day": "\u2028\0", "hash": 2, "any": [True], "x": None, "box": None, "ids": [2, 3]},
    ]
    text = "\n \n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    source = table(put(tmp_path / "a.jsonl", text))
    assert as_python(source) == as_python(source.write(tmp_path / "set")) == rows
    assert source[0]["ids"].dtype == np.int64


def test_dates_and_decimals_survive_shards(tmp_path):
    moment = datetime.datetime(2024, 1, 2, 3, 4, 5, 6, datetime.UTC)
    row = {"moment": moment, "day": moment.date(), "time": moment.time()}
    row |= {"span": datetime.timedelta(1, 2, 3), "price": decimal.Decimal("1.10")}
    assert fl.source(pa.Table.from_pylist([row])).write(tmp_path)[0] == row


@pytest.mark.parametrize(
    ("name", "content", "arguments", "message"),
    [
        ("a.csv", "x,y\n1,a\n2,\n", {"label": "y"}, r"row 2 of .*a\.csv, column 'y', has an empty"),
        ("a.csv", "x,y\n1,a\n", {"label": "z"}, r"'z'.*a\.csv.*x, y"),
        ("a.csv", "x,y\n1,a\n", {"columns": ["z"]}, r"'z'.*a\.csv.*x, y"),
        ("a.csv", "x,y\n1,a\n", {"label": "y", "classes": ["b"]}, "'a', which is not in classes="),
        ("a.csv", "x,y\n1,0.5\n", {"label": "y"}, "0.5, which is no class"),
        ("a.csv", "label,y\n1,a\n", {"label": "y"}, "column 'label'.*would hide"),
        ("a.csv", "x,y\n", {}, "no rows"),
        ("a.csv", "", {}, "is empty"),
        ("a.jsonl", '{"x": 1}\n\n{"x": 2,}\n', {}, r"a\.jsonl, line 3, is not valid JSON"),
        ("a.jsonl", '{"x": 1}\n7\n', {}, "line 2, holds no object"),
        ("a.jsonl", '{"x": 1}\n', {"delimiter": ";"}, "delimiter= is for CSV"),
        ("a.parquet", b"PAR1 cut", {}, r"a\.parquet is damaged"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", {}, "git lfs pull"),
        ("a.xlsx", b"PK\3\4", {}, "is a spreadsheet.*Save it as CSV"),
        ("a.npy", b"\x93NUMPY", {}, "NumPy file, not a table.*'arrays'"),
    ],
)
def test_faults_are_named(name, content, arguments, message, tmp_path):
    with pytest.raises(fl.UsageError, match=message):
        table(put(tmp_path / name, content), **arguments)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_column_that_one_file_lacks(suffix, tmp_path):
    save(FLOWERS, tmp_path / f"a.{suffix}")
    save(FLOWERS.drop_columns("width"), tmp_path / f"b.{suffix}")
    with pytest.raises(fl.UsageError, match=rf"b\.{suffix} has no column 'width'.*columns="):
        table(tmp_path)
    assert len(table(tmp_path, columns="id")) == 8


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet", "feather"])
def test_other_readers_name_the_call_that_reads_a_table(suffix, tmp_path):
    path = save(FLOWERS, tmp_path / f"a.{suffix}")
    for place in (path, tmp_path, f"{tmp_path}/*"):
        for source in ("shards", "arrays", "image_folder")[: 1 if "*" in str(place) else 3]:
            with pytest.raises(fl.FeedlineError, match=r"fl\.source\('table'") as caught:
                fl.source(source, path=place)
            assert "damaged" not in str(caught.value)


@pytest.mark.slow
def test_recipes_and_the_command_line(tmp_path):
    path = save(FLOWERS, tmp_path / "a.csv")
    recipe = put(tmp_path / "a.toml", '[source]\nname = "table"\npath = "a.csv"\nlabel = "species"')
    assert fl.load(recipe).column("label").tolist() == [1, 0, 1, 2]
    assert "tulip" in feedline("info", path, "label=species").stdout


def test_a_remote_table_that_changes_after_its_copy_was_evicted(tmp_path):
    with web_server(save(pa.table({"x": [1]}), tmp_path / "a.parquet").parent) as server:
        opened = table(f"{server.url}/a.parquet")
        save(pa.table({"x": [2, 3]}), tmp_path / "a.parquet")
        opened._node.adapter.source._cache.shrink(0)
        with pytest.raises(fl.FeedlineError, match="changed since it was opened"):
            opened[0]
        assert table(f"{server.url}/a.parquet")[0]["x"] == 2
