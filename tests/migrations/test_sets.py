"""A write on a finished set of the first release changes nothing, and only if it is that write."""

import shutil

import numpy as np
import pytest

import feedline as fl
from tests.stored import pinned
from tests.support import STORED, assert_same, contents, whole

WITH_SECRETS = {"source", "partial"}
REORDERED = {"source", "folder", "rare", "windowed", "flipped"}


def write_again(name, folder, per_shard=2, data=None, **options):
    options = {"codecs": pinned.FINISHED_CODECS.get(name)} | options
    return (data or pinned.FINISHED[name](folder.parent)).write(folder, per_shard, **options)


def copy_of(name, tmp_path):
    return shutil.copytree(STORED / "finished" / name, tmp_path / "set")


@pytest.mark.parametrize("name", pinned.FINISHED)
def test_the_same_write_is_a_no_op(name, tmp_path, recwarn):
    folder, stored = copy_of(name, tmp_path), contents(STORED / "finished" / name)
    assert_same(whole(write_again(name, folder)), whole(fl.open(STORED / "finished" / name)))
    changed = {file for file, content in contents(folder).items() if content != stored.get(file)}
    assert changed == ({"index.json"} if name in WITH_SECRETS else set())
    assert any("earlier release" in str(each.message) for each in recwarn) == (name in REORDERED)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"part": (1, 2)}, {"append": True}])
def test_compressed_members_are_known_by_their_values(options, tmp_path):
    folder = shutil.copytree(STORED / "drawings", tmp_path / "set")
    assert len(fl.source("svrt", size=6, seed=0).write(folder, 2, **options)) == 6
    assert contents(folder) == contents(STORED / "drawings")


def test_it_stays_a_no_op_once_the_set_has_grown(tmp_path):
    folder = shutil.copytree(STORED / "drawings", tmp_path / "set")
    assert len(fl.source("svrt", size=6, seed=1).write(folder, 2, append=True)) == 12
    grown = contents(folder)
    for append in (False, True):
        assert len(fl.source("svrt", size=6).write(folder, 2, append=append)) == 6
    assert contents(folder) == grown


OTHER_WRITES = {
    "shard length": ("lossy", {"per_shard": 3}),
    "codec": ("lossy", {"codecs": {"image": "jpg", "mask": "npy", "words": "npy.gz"}}),
    "quality": ("lossy", {"codecs": pinned.FINISHED_CODECS["lossy"] | {"image": "jpg(quality=9)"}}),
    "source": ("flipped", {"data": lambda: pinned.FINISHED["nested"](None)}),
    "a stream's codec": ("stream", {"codecs": {"x": "npy.zst"}}),
    "a stream's last value": (
        "stream",
        {"data": lambda: fl.stream([{"x": np.full(99, n), "n": n % 4} for n in range(5)])},
    ),
    "a stream's length": (
        "stream",
        {"data": lambda: fl.stream([{"x": np.full(99, n), "n": n} for n in range(6)])},
    ),
    "values": (
        "nested",
        {
            "data": lambda: fl.source(
                [{"target": {"boxes": np.zeros((n % 3, 4))}} for n in range(4)]
            )
        },
    ),
}


@pytest.mark.parametrize("change", OTHER_WRITES)
def test_another_write_is_refused(change, tmp_path):
    name, options = OTHER_WRITES[change]
    folder, data = copy_of(name, tmp_path), options.get("data", lambda: None)()
    with pytest.raises(fl.ShardError, match="different shard set"):
        write_again(name, folder, **options | {"data": data})
    assert contents(folder) == contents(STORED / "finished" / name)


def test_damage_that_cannot_be_repaired_in_its_bytes_is_named(tmp_path):
    folder = shutil.copytree(STORED / "drawings", tmp_path / "set")
    (folder / "shard-000001.tar").unlink()
    with pytest.raises(fl.ShardError, match="shard-000001.tar.*earlier release.*overwrite=True"):
        fl.source("svrt", size=6).write(folder, 2)
    assert fl.verify(folder) != []
    fl.source("svrt", size=6).write(folder, 2, overwrite=True)
    assert fl.verify(folder) == []
