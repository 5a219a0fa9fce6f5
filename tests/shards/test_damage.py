import json
import shutil

import numpy as np
import pytest

import feedline as fl
from feedline.core import limits
from feedline.shards.reading import mapped, reader
from tests.support import assert_same, contents, epoch, numbered, whole


def source(seed=0):
    return fl.source("gaussian", size=30, shape=500, seed=seed)


@pytest.fixture
def folder(tmp_path):
    source().write(tmp_path / "set", 10)
    return tmp_path / "set"


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize("offset", [512 + 20, 512 + 128, 512 + 2127, 512 * 7])
def test_a_flipped_bit_names_the_shard_and_sample(folder, offset):
    flip(folder / "shard-000001.tar", offset)
    with pytest.raises(fl.ShardError, match=r"000000010 in .*shard-000001\.tar"):
        list(fl.open(folder).shuffle().loader(4))


@pytest.mark.parametrize("name", ["shard-000002.tar", "shard-000002.idx"])
@pytest.mark.parametrize("kept", [0, 10, 600, None])
def test_a_short_or_missing_file_is_named_and_rewritten(folder, name, kept):
    before = contents(folder)
    (folder / name).unlink() if kept is None else (folder / name).write_bytes(before[name][:kept])
    assert name in fl.verify(folder)[0]
    if name.endswith(".idx"):
        with pytest.warns(fl.FeedlineWarning, match="indexed anew"):
            assert_same(whole(fl.open(folder)), whole(source()))
    else:
        with pytest.raises(fl.ShardError, match=name):
            whole(fl.open(folder))
    source().write(folder, 10)
    assert contents(folder) == before


def test_a_shard_from_another_set_is_seen(folder, tmp_path):
    source(seed=1).write(tmp_path / "other", 10)
    for suffix in ("tar", "idx"):
        shutil.copy(tmp_path / "other" / f"shard-000000.{suffix}", folder)
        with pytest.raises(fl.ShardError, match="shard-000000"):
            whole(fl.open(folder))


def test_a_newer_format_says_to_upgrade(folder):
    index = json.loads((folder / "index.json").read_text())
    index["feedline"]["format_version"] += 1
    (folder / "index.json").write_text(json.dumps(index))
    with pytest.raises(fl.ShardError, match="Upgrade Feedline"):
        fl.open(folder)


def test_what_is_not_a_set(folder):
    with pytest.raises(fl.ShardError, match="does not exist"):
        fl.open(folder / "nothing")
    with pytest.raises(fl.ShardError, match="sets inside it: set"):
        fl.open(folder.parent)


def test_open_maps_are_bounded(tmp_path, monkeypatch):
    for module in (mapped, reader):
        monkeypatch.setattr(module, "MOST_OPEN_SHARDS", 4)
    shards = source().write(tmp_path, 1)
    assert_same(whole(shards), whole(source()))
    with open("/proc/self/maps") as maps:
        assert 0 < sum(str(tmp_path) in line for line in maps) <= 2 * 4


@pytest.mark.filterwarnings("ignore:.*indexed anew")
def test_a_set_outlives_another_tools_index_in_place_of_its_sidecars(tmp_path):
    def valid(data, **options):
        return epoch(data.split({"train": 0.5, "valid": 0.5}, **options)["valid"])

    values = numbered(30, note=[{"a": n} if n % 2 else str(n) for n in range(30)])
    for name, data in {"in order": values, "shuffled": values.shuffle()}.items():
        expected = valid(data.write(tmp_path / name, 8))
        for file in (tmp_path / name).glob("*.idx"):
            file.write_text("v1.2 8\n")
        stored = fl.open(tmp_path / name)
        assert_same(whole(stored), whole(data))
        assert_same(stored.column("label"), data.column("label"))
        assert valid(stored, key="id") == valid(data.write(tmp_path / f"{name} 2"), key="id")
        if name == "shuffled":
            with pytest.raises(fl.UsageError, match="cannot tell what.*same write again"):
                valid(stored)
            stored = data.write(tmp_path / name, 8)
        assert valid(stored) == expected


def test_a_sidecar_is_not_rebuilt_from_a_damaged_tar_or_by_a_guess(tmp_path):
    numbered(30).write(tmp_path / "a", 8)
    (tmp_path / "a" / "shard-000001.tar").write_bytes(bytes(1024))
    widths = fl.source([{"x": np.int8(1) if n < 32 else 1000} for n in range(64)])
    widths.write(tmp_path / "b", 32)
    for name in "ab":
        (tmp_path / name / "shard-000001.idx").unlink()
        with pytest.raises(fl.ShardError, match="shard-000001.idx is missing"):
            whole(fl.open(tmp_path / name))


def test_own_tars_without_their_set_read_but_are_not_split_as_strangers(tmp_path):
    numbered(9).repeat(2).write(tmp_path)
    for name in ("index.json", "shard-000000.idx"):
        (tmp_path / name).unlink()
    assert epoch(fl.open(tmp_path)) == [*range(9)] * 2
    with pytest.raises(fl.UsageError, match="Feedline wrote their tars"):
        fl.open(tmp_path).split({"train": 0.5, "valid": 0.5})


@pytest.mark.parametrize("store", ["", "memory:/"])
def test_an_index_beyond_the_limit_is_not_called_damaged(store, folder, monkeypatch):
    source().write(url := f"{store}{folder}", 10)
    size = (folder / "index.json").stat().st_size
    monkeypatch.setattr(limits, "INDEX_BYTES", size)
    assert len(fl.open(url)) == 30
    monkeypatch.setattr(limits, "INDEX_BYTES", size - 1)
    with pytest.raises(fl.ShardError, match=f"larger than {size - 1:,} bytes, the limit"):
        fl.open(url)


def test_what_a_notebook_leaves_does_not_stop_the_same_write(folder):
    (folder / ".ipynb_checkpoints").mkdir()
    assert len(source().write(folder, 10)) == 30
    (folder / ".git").mkdir()
    with pytest.raises(fl.ShardError, match=r"no part of a Feedline shard set \(.*\.git"):
        source().write(folder, 10)
