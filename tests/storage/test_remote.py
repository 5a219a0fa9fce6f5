import json
import multiprocessing
import time
import traceback

import numpy as np
import pytest

import feedline as fl
from tests.support import assert_same, contents, epoch, numbered, rows_of, whole
from tests.support.servers import s3_bucket, web_server
from tests.support.tars import counting, tar_bytes

SHARDS, PER_SHARD = 96, 24


def source(shards=SHARDS):
    return numbered(shards * PER_SHARD, x=np.arange(shards * PER_SHARD * 900).reshape(-1, 900))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    source().write(folder, PER_SHARD)
    return folder


@pytest.fixture(scope="module")
def bucket():
    with s3_bucket() as found:
        yield found


def ids(loader):
    return [index for batch in loader for (index,) in rows_of(batch, ["id"])]


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [True, False])
def test_http_equals_the_folder_and_downloads_once(server, stored, ranges):
    server.ranges = ranges
    options = {"fetch": "shards"} if ranges else {}
    local, fetched = (fl.open(w, **options).balance().take(40) for w in (stored, server.url))
    assert_same(whole(fetched), whole(local))
    server.sent.clear()
    whole(fl.open(server.url).balance().take(40))
    assert list(server.sent) == ["index.json"]


@pytest.mark.slow
def test_a_server_that_cuts_responses_and_answers_503(server):
    rng = np.random.default_rng(0)
    faults = {}

    def fault(name):
        plan = faults.setdefault(
            name, [[503, "cut", 429][n] for n in rng.integers(3, size=rng.integers(3))]
        )
        return plan.pop() if plan else None

    server.fault = fault
    assert sorted(ids(fl.open(server.url).shuffle(window=1).loader(32))) == list(
        range(SHARDS * PER_SHARD)
    )


@pytest.mark.parametrize(
    ("status", "message"), [(404, "is missing"), (403, "is refused"), (503, "cannot be reached")]
)
@pytest.mark.usefixtures("pauses")
def test_errors_name_the_shard_and_hold_no_credentials(server, status, message, cache_dir):
    server.fault = lambda name: status if name == "shard-000001.tar" else None
    url = server.url.replace("://", "://someone:pass" + "word1@") + "?token=s3cr" + "et-token"
    shards = fl.open(url, timeout=4)
    with pytest.raises(fl.ShardError, match=f"shard-000001.tar.*{message}") as caught:
        ids(shards.loader(8))
    shown = [
        *traceback.format_exception(caught.value),
        repr(shards),
        *map(str, cache_dir.rglob("*")),
    ]
    assert not any(secret in text for text in shown for secret in ("password1", "s3cret"))


def test_a_damaged_copy_in_the_cache_is_fetched_again(server, cache_dir):
    expected = fl.open(server.url, fetch="shards")[0]
    (entry,) = (cache_dir / "shards").glob("*.feedline")
    entry.write_bytes(bytes(entry.stat().st_size))
    assert_same(fl.open(server.url)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["shuffle", "balance"])
def test_four_ranks_with_small_caches_download_the_set_about_once(server, stage, tmp_path):
    seen = []
    for rank in range(4):
        shards = fl.open(
            server.url, cache_dir=tmp_path / str(rank), cache_size=server.set_bytes // 8
        )
        seen += ids(getattr(shards, stage)(window=2).loader(8, rank=rank, world_size=4))
        kept = sum(path.stat().st_size for path in (tmp_path / str(rank) / "shards").iterdir())
        assert kept <= server.set_bytes // 6  # Shards in use may pass the size.
    assert sum(server.sent.values()) <= 1.2 * server.set_bytes
    assert sorted(seen) == sorted(epoch(getattr(fl.open(server.folder), stage)(window=2)))


def test_resuming_fetches_only_what_is_still_needed(server):
    pipeline = fl.open(server.url).shuffle(window=1, lanes=2)
    loader = pipeline.loader(8)
    loader.load_state_dict(loader.state_dict() | {"position": 2000, "step": 250})
    needed = {f"shard-{index // PER_SHARD:06d}.tar" for index in ids(loader)}
    assert {
        name for name in server.sent if name.endswith(".tar") and server.sent[name] > 1
    } == needed
    assert len(needed) < 16


def test_shards_download_ahead_of_need(server):
    with fl.open(server.url).loader(4, workers=0) as loader:
        batches, deadline = iter(loader), time.monotonic() + 60
        next(batches), next(batches)
        while "shard-000002.tar" not in server.sent and time.monotonic() < deadline:
            time.sleep(0.01)
    assert "shard-000002.tar" in server.sent
    assert "shard-000020.tar" not in server.sent


def test_an_order_that_cannot_work_is_refused_before_any_download(server):
    shards = fl.open(server.url, cache_size=server.set_bytes // 8, fetch="shards")
    with pytest.raises(fl.UsageError, match="window="):
        next(iter(shards.shuffle().loader(8)))
    assert list(server.sent) == ["index.json"]
    with pytest.warns(UserWarning, match="downloaded by 3 ranks. Use lanes=9"):
        next(iter(fl.open(server.url).shuffle(window=1).loader(8, rank=0, world_size=3)))


def read_epoch(url, cache_size, seed):
    shards = fl.open(url, cache_size=cache_size).take(24 * PER_SHARD)
    batches = shards.shuffle(seed, window=1, lanes=2).loader(8)
    return sorted(int(x[0]) // 900 for batch in batches for x in batch["x"])


@pytest.mark.slow
def test_four_processes_share_a_cache_of_a_few_shards(server, cache_dir):
    (cache_dir / "shards").mkdir()
    mine = cache_dir / "shards" / "thesis.tar"
    abandoned = cache_dir / "shards" / f"{'0' * 32}.feedline.part"
    mine.write_bytes(bytes(10**6)), abandoned.write_bytes(b"half")
    jobs = [(server.url, server.set_bytes // SHARDS * 5, seed) for seed in range(4)]
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert pool.starmap(read_epoch, jobs) == [list(range(24 * PER_SHARD))] * 4
    assert (mine.stat().st_size, abandoned.exists()) == (10**6, False)


def test_eviction_passes_over_a_shard_in_use(server, cache_dir):
    files = fl.open(server.url, cache_size=1)._node.adapter.source._reader.files
    in_use = files.tar(0)
    (first,) = (cache_dir / "shards").glob("*.feedline")
    for number in (1, 2, 3):
        files.tar(number)
    assert (first.exists(), len(list((cache_dir / "shards").glob("*.feedline")))) == (True, 2)
    del in_use
    files.tar(4)
    assert not first.exists()


def test_a_remote_index_cannot_name_local_files(tmp_path):
    (tmp_path / "index.json").write_text(json.dumps({"shardlist": [{"url": f"{tmp_path}/a.tar"}]}))
    with web_server(tmp_path) as server, pytest.raises(fl.ShardError, match="names a local file"):
        fl.open(server.url)


def test_foreign_tars_over_http(tmp_path):
    for number in range(2):
        (tmp_path / f"é {number}.tar").write_bytes(tar_bytes(counting(5 * number, 5 * number + 5)))
    with web_server(tmp_path) as server:
        assert_same(whole(fl.open(f"{server.url}/é {{0..1}}.tar")), whole(fl.open(tmp_path)))


@pytest.mark.slow
def test_s3_write_in_parts_read_verify_and_repair(bucket, tmp_path):
    (url, options, system), data = bucket, source(5)
    url, expected = f"{url}/set", contents(data.write(tmp_path, PER_SHARD) and tmp_path)

    def objects():
        names = (name for name in system.ls(url) if "/.made-" not in name)
        return {name.rpartition("/")[2]: system.cat_file(name) for name in names}

    assert data.write(url, PER_SHARD, part=(1, 2), storage_options=options) is None
    with pytest.raises(fl.ShardError, match="unfinished"):
        fl.open(url, storage_options=options)
    shards = data.write(url, PER_SHARD, part=(0, 2), storage_options=options)
    assert objects() == expected
    assert ids(shards.balance().loader(8, processes=True)) == epoch(fl.open(tmp_path).balance())

    system.pipe_file(
        f"{url}/shard-000003.tar", expected["shard-000003.tar"].replace(b"NUMPY", b"NUMPX")
    )
    (fault,) = fl.verify(url, storage_options=options)
    assert "shard-000003.tar is damaged" in fault
    with pytest.raises(fl.ShardError, match=r"shard-000003\.tar is damaged"):
        whole(fl.open(url, storage_options=options, cache_dir=tmp_path / "other"))
    data.write(url, PER_SHARD, storage_options=options)
    assert objects() == expected
    with pytest.raises(fl.ShardError, match="different shard set"):
        numbered(3).write(url, storage_options=options)
    assert len(numbered(3).write(url, overwrite=True, storage_options=options)) == len(objects())


@pytest.mark.slow
def test_s3_append(bucket):
    url, options = f"{bucket[0]}/grown", {"storage_options": bucket[1]}
    for first in (0, 5, 5, 10):
        data = fl.source("arrays", data={"id": np.arange(first, first + 5)})
        assert epoch(data.write(url, 2, append=True, **options)) == list(range(first + 5))
    assert epoch(fl.open(url, version=2, **options)) == list(range(10))
    assert fl.verify(url, **options) == []


@pytest.mark.slow
def test_s3_foreign_tars(bucket):
    url, options, system = bucket
    for number in range(2):
        system.pipe_file(
            f"{url}/tars/{number}.tar", tar_bytes(counting(5 * number, 5 * number + 5))
        )
    for where in ("tars", "tars/*.tar", "tars/{0,1}.tar"):
        assert whole(fl.open(f"{url}/{where}", storage_options=options))["x"][:, 0].tolist() == [
            *range(10)
        ]
    with pytest.raises(fl.ShardError, match="no shard set"):
        fl.open(f"{url}/nothing", storage_options=options)
