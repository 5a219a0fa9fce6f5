import json
import shutil

import pytest

import feedline as fl
from feedline.shards.reading import mapped, reader
from tests.support import assert_same, contents, whole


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
