"""Nothing cached or mapped is trusted blindly, also on shared machines."""

import errno
import fcntl
import json
import os
import pickle
import shutil

import numpy as np
import pytest

import feedline as fl
from feedline.storage.cache import page_cache
from feedline.storage.cache.disk_cache import DiskCache
from feedline.storage.cache.page_cache import map_file
from tests.support import ROOT, numbered, python, whole
from tests.support.faults import SCENES

needs_probe = pytest.mark.skipif(not page_cache.page_probe()[0], reason="needs Linux 5.14")


@pytest.mark.slow
@needs_probe
def test_a_quick_part_of_the_fault_suite():
    lines = python("-m", "tests.support.faults", 30 * len(SCENES), cwd=ROOT).stdout.splitlines()
    counts = [json.loads(line) for line in lines]
    assert [each.get("right", 0) + each.get("refused", 0) for each in counts] == [30] * len(SCENES)


def fill(cache, count, size):
    for number in range(count):
        cache.get(str(number), lambda file: file.write(bytes(size)), size)


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [10**9, 200_000])
def test_adding_an_entry_seldom_scans_the_cache(capacity, monkeypatch):
    scans, scan = [], DiskCache.entries
    monkeypatch.setattr(DiskCache, "entries", lambda self: scans.append(1) or scan(self))
    fill(cache := DiskCache("shards", size=capacity), 1000, 1000)
    assert len(scans) < 100
    assert sum(status.st_size for _, status in cache.entries()) <= capacity


def test_eviction_where_an_exclusive_lock_needs_a_writable_file(monkeypatch):
    def as_on_nfs(file, how, flock=fcntl.flock):
        if how & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    fill(cache := DiskCache("tiles", size=3500), 20, 1000)
    assert len(cache.entries()) == 3
    cache.shrink(0)
    assert cache.entries() == []


def test_a_file_is_not_taken_for_resident_when_the_system_says_so_of_every_page(
    tmp_path, monkeypatch
):
    class AnotherUsers:
        @staticmethod
        def mincore(address, length, flag):
            flag[0] = 1
            return 0

    (tmp_path / "a").write_bytes(bytes(10**5))
    data = map_file(tmp_path / "a")
    assert page_cache.is_resident(data)
    monkeypatch.setattr(page_cache, "_libc", AnotherUsers)
    assert not page_cache.is_resident(data)


def constant(value):
    return fl.source("arrays", data={"x": np.full((80, 400), value)})


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_set_that_is_copied_over_under_a_reader(tmp_path, on_error):
    constant(1).write(tmp_path / "new", 10)
    whole(shards := constant(0).write(tmp_path / "set", 10))
    shutil.copytree(tmp_path / "new", tmp_path / "set", dirs_exist_ok=True)
    with pytest.raises(fl.ShardError, match="overwritten.*Open the set again"):
        next(iter(shards.loader(8, on_error=on_error)))


@pytest.mark.parametrize("rows", [3, 800])
@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_an_array_file_that_is_saved_over_under_a_reader(tmp_path, name, rows):
    def save(values):
        np.save(tmp_path / name, values) if name == "x.npy" else np.savez(tmp_path / name, x=values)

    save(np.zeros((800, 300)))
    arrays = fl.source("arrays", path=tmp_path / name)
    pickled = pickle.dumps(arrays)
    save(np.ones((rows, 300)))
    for read in (lambda: arrays[799], lambda: arrays.column("x"), lambda: pickle.loads(pickled)):
        with pytest.raises(fl.FeedlineError, match="since it was opened. Open it again"):
            read()


def test_an_array_file_that_is_replaced_by_renaming_is_read_as_it_was(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5)), np.save(tmp_path / "new.npy", np.zeros(2))
    arrays = fl.source("arrays", path=tmp_path / "x.npy")
    (tmp_path / "new.npy").replace(tmp_path / "x.npy")
    assert whole(arrays)["x"].tolist() == [0, 1, 2, 3, 4]


def test_records_that_move_under_a_reader_are_noticed_and_a_touch_is_harmless(tmp_path):
    whole(shards := numbered(20).apply("select", fields="id").write(tmp_path))
    sidecar, reader = tmp_path / "shard-000000.idx", shards._node.adapter.source._reader
    os.utime(sidecar, (1, 1))
    reader._next_watch = 0
    assert shards[3] == {"id": 3}
    records = reader.files.sidecar(0).members.tobytes()
    sidecar.write_bytes(sidecar.read_bytes().replace(records, records[16:] + records[:16]))
    reader._next_watch = 0
    with pytest.raises(fl.ShardError, match=r"\.idx has been overwritten"):
        shards[3]
