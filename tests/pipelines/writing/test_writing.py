import ctypes
import json
import os
import tarfile

import numpy as np
import pytest

import feedline as fl
from feedline.kernels.crc32c import crc32c
from feedline.storage.cache import page_cache
from tests.support import assert_same, contents, epoch, numbered, whole, with_noise


def augmented():
    return fl.source("gaussian", size=500, shape=300).map(with_noise, thread_safe=True).balance()


def test_the_bytes_are_the_same_however_they_are_written(tmp_path):
    for run, workers in enumerate([0, 0, 1, 3]):
        shards = augmented().write(tmp_path / str(run), 64, workers=workers)
        assert contents(tmp_path / str(run)) == contents(tmp_path / "0")
    assert shards.blocks == [64] * 7 + [52]
    assert_same(whole(shards), whole(augmented()))


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int32", "uint64", "float16", "float64", "complex64"]
)
@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 700)])
@pytest.mark.parametrize("verify", [True, False])
def test_arrays_come_back_exactly(dtype, shape, verify, tmp_path):
    values = np.random.default_rng(0).integers(-99, 99, (9, *shape)).astype(dtype)
    fl.source("arrays", data={"x": values}).write(tmp_path, 4)
    shards, order = fl.open(tmp_path, verify=verify), [8, 0, 3, 4, 4]
    assert_same(shards.read(order), {"x": values[order]})
    assert_same(shards.column("x"), values)


@pytest.mark.parametrize(
    ("codec", "values"),
    [
        ("cls", np.array([0, -1, 2**63 - 1, -(2**63)])),
        ("npy.zst", np.arange(24.0).reshape(2, 3, 4)),
        ("txt.gz", ["", "één"]),
        ("json.zst", [{"a": 1}, {"b": [1, "x"]}]),
        ("png", np.arange(24, dtype=np.uint8).reshape(2, 3, 4)),
        ("png", np.arange(96, dtype=np.uint8).reshape(2, 4, 3, 4)),
        ("png", np.arange(24, dtype=np.uint16).reshape(2, 1, 3, 4) * 2500),
    ],
)
def test_codecs_lose_nothing(codec, values, tmp_path):
    shards = fl.source("arrays", data={"v": values}).write(tmp_path, codecs={"v": codec})
    assert f"000000001.v.{codec}\0".encode() in (tmp_path / "shard-000000.tar").read_bytes()
    assert_same(whole(shards)["v"], values)


def test_jpeg_is_close(tmp_path):
    ramp = np.broadcast_to(np.arange(64, dtype=np.uint8) * 3, (1, 3, 16, 64))
    image = fl.source("arrays", data={"v": ramp}).write(tmp_path, codecs={"v": "jpg"})[0]["v"]
    np.testing.assert_allclose(image.astype(int), ramp[0], atol=2)


def test_shapes_may_differ_between_shards(tmp_path):
    values = [np.full(1 + index // 2, index) for index in range(6)]
    shards = fl.source("arrays", data={"v": values}).write(tmp_path, 2)
    assert_same(whole(shards)["v"], values)
    assert_same(shards.column("v"), values)


@pytest.mark.parametrize(
    ("columns", "codecs", "message"),
    [
        ({"x": [1.5]}, {"y": "npy"}, "unknown field 'y'"),
        ({"x": [1.5]}, {"x": "npz"}, "unknown codec 'npz'. Did you mean 'npy'"),
        ({"x": [1.5]}, {"x": "cls"}, "'x' cannot be stored as cls"),
        ({"x": np.zeros((1, 2, 2))}, {"x": "png"}, "PNG cannot hold"),
        ({"x": [object()]}, {}, "cannot be stored as json"),
        ({"../x": [1]}, {}, "cannot name a tar member"),
        ({"x": [1], "X": [1]}, {}, "differ only in case"),
        ({"x" * 99: [1]}, {}, "longer than 100 bytes"),
    ],
)
def test_what_cannot_be_stored_is_refused(columns, codecs, message, tmp_path):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.source("arrays", data=columns).write(tmp_path / "set", codecs=codecs)
    assert not (tmp_path / "set").exists()


class Interruptible:
    """Stands for a database, which may fail or change between runs."""

    fingerprint = "edition 1"

    def __init__(self, fails_at=None, offset=0):
        self.fails_at, self.offset, self.reads = fails_at, offset, 0

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.reads += 1
        if index == self.fails_at:
            raise ConnectionError("gone")
        return {"id": index + self.offset}


def broken_write(folder):
    with pytest.raises(fl.SampleError, match="position 850"):
        fl.source(Interruptible(850)).write(folder, 200)


def test_a_broken_write_cannot_be_opened_and_continues(tmp_path):
    broken_write(tmp_path / "set")
    with pytest.raises(fl.ShardError, match="unfinished"):
        fl.open(tmp_path / "set")
    source = Interruptible()
    fl.source(source).write(tmp_path / "set", 200)
    assert source.reads < 400
    fl.source(Interruptible()).write(tmp_path / "unbroken", 200)
    assert contents(tmp_path / "set") == contents(tmp_path / "unbroken")


def test_continuing_with_changed_data_is_refused(tmp_path):
    broken_write(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(fl.ShardError, match="field 'id' of sample 0 differs"):
        fl.source(Interruptible(offset=1)).write(tmp_path, 200)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "overwrite"),
    [("thesis.txt", False), ("shard-000000.tar", True), ("index.json", True)],
)
def test_other_peoples_files_are_refused_and_untouched(name, overwrite, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(fl.ShardError, match=f"no part of a Feedline shard set .{name}"):
        numbered(3).write(tmp_path, overwrite=overwrite)
    assert contents(tmp_path) == {name: b"{}"}


def test_overwrite_replaces_only_the_sets_own_files(tmp_path):
    numbered(30).write(tmp_path, 10)
    before = contents(tmp_path)
    with pytest.raises(fl.ShardError, match="different shard set.*overwrite=True"):
        numbered(5).write(tmp_path)
    assert contents(tmp_path) == before
    (tmp_path / "notes.txt").write_text("mine")
    assert epoch(numbered(5).write(tmp_path, overwrite=True)) == [0, 1, 2, 3, 4]
    assert [*contents(tmp_path)] == [
        "index.json", "notes.txt", "shard-000000.idx", "shard-000000.tar",
    ]  # fmt: skip


def test_the_set_being_read_is_never_overwritten(tmp_path):
    shards = numbered(5).write(tmp_path / "set")
    (tmp_path / "link").symlink_to(tmp_path / "set")
    with pytest.raises(fl.ShardError, match="this pipeline reads"):
        fl.concat([numbered(2), shards.shuffle()]).write(tmp_path / "link", overwrite=True)
    assert epoch(fl.open(tmp_path / "set")) == [0, 1, 2, 3, 4]


def test_a_copy_elsewhere_has_the_same_order(tmp_path):
    first, second = (numbered(50).write(tmp_path / name) for name in "ab")
    assert epoch(first.shuffle()) == epoch(second.shuffle())


def test_whole_numbers_among_fractions_are_stored_alike_in_any_chunk(tmp_path):
    source = numbered(600).map(lambda sample: {"weight": 1 if sample["id"] else 0.5})
    shards = source.write(tmp_path, 300)
    assert_same(shards.read([599])["weight"], np.array([1.0]))
    assert_same(shards.column("weight"), np.array([0.5] + [1.0] * 599))


def test_a_fraction_after_whole_numbers_is_refused(tmp_path):
    source = numbered(600).map(lambda sample: {"weight": 0.5 if sample["id"] == 400 else 1})
    with pytest.raises(fl.SampleError, match="position 400.*cannot be stored as cls"):
        source.write(tmp_path)


@pytest.mark.parametrize(("first", "later"), [(np.float32(0.1), 0.1), (np.uint8(7), 300)])
def test_numbers_that_the_first_dtype_cannot_hold_are_kept(first, later, tmp_path):
    both = fl.concat([fl.source([{"n": first}] * 100), fl.source([{"n": later}] * 50)])
    assert both.write(tmp_path).column("n").tolist() == [first.item()] * 100 + [later] * 50


def test_json_numbers_do_not_follow_the_clock(tmp_path, monkeypatch):
    source = fl.source([{"v": None if n % 300 == 0 else n % 2 / 2 or 1} for n in range(1000)])
    source.write(tmp_path / "quick")
    monkeypatch.setattr("feedline.shards.writing.planning._CHUNK_SECONDS", 0)
    source.write(tmp_path / "slow")
    source.write(tmp_path / "quick")
    assert contents(tmp_path / "slow") == contents(tmp_path / "quick")


def test_arrays_among_empty_lists_stay_arrays(tmp_path):
    samples = [{"boxes": np.ones((n % 3, 4), np.float32) if n % 3 else []} for n in range(50)]
    assert_same(list(fl.source(samples).write(tmp_path, 20)), samples)


def test_other_settings_are_named_when_the_pipeline_is_the_same(tmp_path):
    numbered(30).write(tmp_path, 10)
    with pytest.raises(fl.ShardError, match="samples_per_shard"):
        numbered(30).write(tmp_path, 15)
    with pytest.raises(fl.UsageError, match="takes a dict"):
        numbered(30).write(tmp_path, codecs="png")


def test_a_pattern_over_our_own_tars_keeps_what_the_set_knows(tmp_path):
    source = numbered(20, inputIds=np.arange(20, dtype=np.int16)).repeat(4)
    shards = source.write(tmp_path, 20)
    matched = fl.open(tmp_path / "*.tar")
    assert matched.loader(1).state_dict() == shards.loader(1).state_dict()
    some = fl.open(tmp_path / "shard-{000001..000002}.tar", fields=["__key__", "inputIds", "id"])
    assert_same(whole(some)["inputIds"], whole(source)["inputIds"][20:60])
    assert some[0]["__key__"] == "000000020"
    left, right = ({s["id"] for s in part} for part in some.split({"a": 0.5, "b": 0.5}).values())
    assert (len(left), len(right), left & right) == (10, 10, set())
    with pytest.raises(fl.ShardError, match="shard-000004.tar is no part"):
        fl.open(tmp_path / "shard-{000003..000004}.tar")
    source.write(tmp_path / "other", 20)
    with pytest.raises(fl.ShardError, match="each folder by itself"):
        fl.open(tmp_path / "**" / "*.tar")


def test_a_pattern_does_not_open_a_broken_write(tmp_path):
    broken_write(tmp_path)
    with pytest.raises(fl.ShardError, match="unfinished"):
        fl.open(tmp_path / "*.tar")


@pytest.mark.parametrize("shape", [2000, 2100])
def test_tars_are_written_in_whole_pieces_and_survive_short_writes(shape, tmp_path, monkeypatch):
    source, ends, write = fl.source("gaussian", size=900, shape=shape), [], page_cache._write_runs

    def noting(descriptor, runs):
        count = write(descriptor, runs)
        ends.append(os.lseek(descriptor, 0, os.SEEK_CUR))
        return count

    def short(descriptor, runs):
        return os.write(
            descriptor, b"".join(ctypes.string_at(*each) for each in runs.tolist())[:300_001]
        )

    monkeypatch.setattr(page_cache, "_write_runs", noting)
    assert_same(whole(source.write(tmp_path / "whole")), whole(source))
    assert len(ends) > 1  # How many depends on the sizes of the reads, which follow their speed.
    assert not any(end % 2**21 for end in ends[:-1])
    monkeypatch.setattr(page_cache, "_write_runs", short)
    source.write(tmp_path / "short")
    assert contents(tmp_path / "short") == contents(tmp_path / "whole")


@pytest.mark.kernels
def test_large_members_give_the_tar_and_the_checksum_that_others_would(tmp_path):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 511, 512, 8191, 8192, 8193, 2**21, *rng.integers(0, 40_000, 1200)]
    values = {name: [rng.bytes(size) for size in rng.permutation(sizes)] for name in "ab"}
    fl.source("arrays", data=values).write(tmp_path, len(sizes))
    (entry,) = json.loads((tmp_path / "index.json").read_text())["shardlist"]
    with tarfile.open(tmp_path / entry["url"]) as tar:
        found = [tar.extractfile(member).read() for member in tar]
    assert found == [each for pair in zip(*values.values(), strict=True) for each in pair]
    assert entry["crc32c"] == crc32c((tmp_path / entry["url"]).read_bytes())


@pytest.mark.parametrize("kind", ["source", "map_batch"])
def test_code_that_reuses_its_buffer_is_written_exactly(kind, tmp_path):
    room = np.empty((500, 20_000), np.uint8)

    def rows(indices):
        room[: len(indices)] = indices[:, None] % 256
        return {"x": room[: len(indices)]}

    class Reusing:
        def __len__(self):
            return len(room)

        def read(self, indices):
            return rows(indices)

    numbers = fl.source("arrays", data={"n": np.arange(len(room))})
    pipeline = (
        fl.source(Reusing()) if kind == "source" else numbers.map_batch(lambda b: rows(b["n"]))
    )
    found = whole(pipeline.write(tmp_path, workers=0))["x"]
    assert (found == np.arange(len(room))[:, None] % 256).all()


@pytest.mark.parametrize("width", [768, 1600, 1601])
def test_a_read_that_outgrows_the_caches_is_exact(width, tmp_path):
    rng = np.random.default_rng(0)
    columns = {"x": rng.integers(0, 256, (50, width), np.uint8), "y": rng.random((50, 3))}
    indices = rng.integers(0, 50, 10_000)
    found = fl.source("arrays", data=columns).write(tmp_path).read(indices)
    assert_same(found, {name: column[indices] for name, column in columns.items()})
