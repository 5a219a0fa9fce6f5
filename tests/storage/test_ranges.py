"""Samples by byte range: the same values as from disk, for about their own bytes."""

import collections
import gzip
import itertools
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import threading
import time
import warnings

import numpy as np
import pytest

import feedline as fl
from feedline.storage.remote import quick_ranges, stores
from tests.support import (
    assert_identical,
    assert_same,
    feedline,
    numbered,
    one_pass,
    rows_of,
    whole,
    with_noise,
)
from tests.support.servers import s3_bucket, web_server
from tests.support.tars import tar_bytes

SHARDS, PER_SHARD = 40, 24
SIZE = SHARDS * PER_SHARD


def source(seed=0):
    rows = np.random.default_rng(seed).integers(0, 256, (SIZE, 8000), np.uint8)
    return numbered(SIZE, x=rows, word=[f"w{n}" * (n % 3) for n in range(SIZE)])


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    source().write(folder := tmp_path_factory.mktemp("served"), PER_SHARD)
    return folder


@pytest.fixture(params=["obstore", "fsspec"])
def client(request, monkeypatch):
    monkeypatch.setattr(quick_ranges, "_is_inherited", request.param == "fsspec")


def fetched(server):
    return sum(server.sent.values())


def machines(server, folder, world_size, chain, batch_size=8):
    """A loader for each rank, each with a cache of its own that holds a twentieth of the set."""
    caches = (folder / f"{world_size}-{rank}" for rank in range(world_size))
    sets = [fl.open(server.url, cache_dir=c, cache_size=server.set_bytes // 20) for c in caches]
    return [chain(s).loader(batch_size, rank=r, world_size=world_size) for r, s in enumerate(sets)]


ORDERS = {
    "shuffle": lambda data: data.shuffle(),
    "balance": lambda data: data.balance(),
    "sample": lambda data: data.sample(np.arange(SIZE) % 7 + 1),
    "evaluation": lambda data: data,
    "views": lambda data: data.shuffle().views({"a": [{"name": "rename", "word": "w"}], "b": []}),
}


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
@pytest.mark.parametrize("order", ORDERS)
def test_four_ranks_then_three_give_a_local_run_for_about_the_sets_bytes(server, order, tmp_path):
    def chain(data):
        return ORDERS[order](data).map(lambda s: {**s, "sum": int(s["x"].sum())}, thread_safe=True)

    def rows(steps):
        return [row for step in steps for batch in step for row in rows_of(batch, ["id", "sum"])]

    before = machines(server, tmp_path, 4, chain)
    seen = rows(itertools.islice(zip(*before, strict=True), 2))
    state = before[0].state_dict()
    for loader in before:
        loader.close()
    for loader in (after := machines(server, tmp_path, 3, chain)):
        loader.load_state_dict(state)
    seen += rows(zip(*after, strict=True))
    assert sorted(seen) == sorted(rows(zip(chain(fl.open(server.folder)).loader(8), strict=True)))

    server.sent.clear()
    one_pass(machines(server, tmp_path / "again", 4, chain))
    assert fetched(server) <= 1.15 * server.set_bytes


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
@pytest.mark.parametrize("parts", [1, 2])
def test_whole_batches_and_parts_fetch_about_what_they_read(server, parts, tmp_path):
    def chain(data):
        data = data.shuffle().expand(
            parts, lambda s, n: s | {"noise": s["x"][n]}, writes="noise", thread_safe=True
        )
        return data.batch("label", size=8)

    steps = zip(*machines(server, tmp_path, 3, chain, None), strict=True)
    found = [rows for step in steps for rows in map(rows_of, step) if rows]
    assert found == [*map(rows_of, chain(fl.open(server.folder)).loader())]
    assert fetched(server) <= 1.15 * parts * server.set_bytes


@pytest.mark.usefixtures("client")
@pytest.mark.parametrize("fields", [None, "word", ["x", "label"]])
def test_reads_equal_those_from_disk(server, fields):
    local, remote = (fl.open(w, fields=fields, fetch="ranges") for w in (server.folder, server.url))
    rng = np.random.default_rng(0)
    for positions in (rng.integers(SIZE, size=50), np.arange(20, 60), [5, 5, 4], [SIZE - 1]):
        assert_identical(remote.read(positions), local.read(positions))
    assert_identical(pickle.loads(pickle.dumps(remote))[7], local[7])


@pytest.mark.parametrize("ranges", [True, False])
def test_a_read_may_take_some_tars_whole_and_others_by_range(server, ranges):
    server.ranges = ranges
    fl.open(server.url, fetch="shards")[30]
    positions = [700, 25, 3, 40, 700]
    assert_identical(fl.open(server.url).read(positions), fl.open(server.folder).read(positions))


def test_foreign_members_that_are_absent_empty_or_zipped(tmp_path):
    members = {"a.txt": b"", "b.txt": b"b", "b.json": b"1", "c.json": b"2"}
    (tmp_path / "0.tar").write_bytes(tar_bytes(members))
    (tmp_path / "1.tar").write_bytes(gzip.compress(tar_bytes(members)))
    feedline("index", tmp_path)
    with web_server(tmp_path) as server:
        remote = fl.open(server.url, fetch="ranges")
        assert_identical(whole(remote), whole(fl.open(tmp_path)))
        with remote.loader(6, processes=True) as loader:
            assert next(iter(loader))["txt"] == ["", "b", None] * 2
        assert server.sent["0.tar"] < 10_240


def test_a_look_fetches_about_what_it_needs(server):
    shard = server.set_bytes / SHARDS
    looks = [
        (lambda data: data[500], 0.1),
        (lambda data: next(iter(data.shuffle().loader(4))), 0.6),
        (lambda data: next(iter(data.shuffle(window=2).loader(4))), 0.9),
        (lambda data: data.fields, 2),
        (lambda data: fl.preview(data, 4), 0.5),
    ]
    for number, (look, shards) in enumerate(looks):
        data = fl.open(server.url, cache_dir=server.folder.parent / f"look{number}")
        server.sent.clear()
        look(data)
        assert 0 < fetched(server) < shards * shard, number


@pytest.mark.parametrize(
    "narrowed",
    [
        lambda url: fl.open(url, fields=["id", "word"]).shuffle(),
        lambda url: fl.open(url).shuffle().apply("select", fields=["id"]),
    ],
)
def test_only_the_wanted_fields_are_fetched(server, narrowed):
    assert len(one_pass([narrowed(server.url).loader(32)])) == SIZE // 32
    assert fetched(server) < server.set_bytes / 10


def test_neighbours_share_a_request(server):
    one_pass([loader := fl.open(server.url, fetch="ranges").loader(96)])
    assert loader.stats.requests < 3 * SHARDS


def test_a_set_that_fits_the_cache_is_downloaded_once_for_training(server):
    loader = fl.open(server.url).shuffle().loader(8)
    one_pass([loader]), one_pass([loader])
    assert server.set_bytes * 0.99 < fetched(server) < 1.1 * server.set_bytes


def test_reads_that_nobody_announces_end_in_the_cache_too(server):
    data = fl.open(server.url)
    for _ in range(2):
        assert sum(1 for _ in data) == SIZE
    assert fetched(server) < 1.2 * server.set_bytes


@pytest.mark.usefixtures("client")
@pytest.mark.parametrize("way", [{"workers": 0}, {"workers": 2}, {"processes": True}])
def test_stats_count_what_the_server_saw(server, way):
    data = fl.open(server.url, fetch="ranges").shuffle().take(200)
    other = data.loader(8)
    server.sent.clear(), server.asked.clear()
    with data.map(with_noise, thread_safe=True).loader(8, **way) as loader:
        found = [batch["x"] for batch in loader]
    assert_same(np.concatenate(found), whole(fl.open(server.folder).shuffle().take(200))["x"])
    assert loader.stats[1:] == (fetched(server), len(server.asked), 0)
    assert fetched(server) < 1.2 * 200 / SIZE * server.set_bytes
    assert other.stats == (0, 0, 0, 0)


@pytest.mark.slow
def test_spawned_workers_are_handed_their_samples(server):
    data = fl.open(server.url, fetch="ranges").shuffle().take(64)
    with data.loader(8, processes="spawn", workers=1) as loader:
        found = np.concatenate([batch["x"] for batch in loader])
    assert_same(found, whole(fl.open(server.folder).shuffle().take(64))["x"])


def test_many_requests_are_in_flight_whatever_the_cores(server):
    together = threading.Barrier(100, timeout=30)
    data = fl.open(server.url, fetch="ranges")
    data.read(np.arange(0, SIZE, PER_SHARD))
    server.fault = lambda name: None if together.wait() >= 0 else 500
    data.read(np.arange(1, 401, 4))
    assert not together.broken


@pytest.mark.usefixtures("client")
@pytest.mark.parametrize("fault", ["cut", "wrong", "whole", 503, 429])
def test_faults_on_the_way_change_no_sample(server, fault):
    data, counts = fl.open(server.url, fetch="ranges").shuffle().take(120), collections.Counter()

    def now_and_then(name):
        counts[name] += 1
        return fault if name.endswith(".tar") and counts[name] == 2 else None

    server.fault = now_and_then
    found = np.concatenate([batch["x"] for batch in data.loader(8)])
    assert_same(found, whole(fl.open(server.folder).shuffle().take(120))["x"])
    # Once a server has ignored a range, each further shard is fetched whole, in one request.
    faults = sum(count >= 2 for name, count in counts.items() if name.endswith(".tar"))
    assert faults > (0 if fault == "whole" else 10)


@pytest.mark.usefixtures("client")
def test_bytes_that_stay_wrong_are_a_damaged_sample_even_unverified(server):
    server.fault = lambda name: "wrong" if name == "shard-000003.tar" else None
    data = fl.open(server.url, fetch="ranges", verify=False)
    with pytest.raises(fl.SampleError, match=r"000000075 in .*shard-000003\.tar is damaged"):
        data.read([0, 75])


@pytest.mark.slow
@pytest.mark.usefixtures("client")
def test_a_stalled_answer_is_asked_for_again_and_a_lasting_stall_is_named(server):
    data, once = fl.open(server.url, fetch="ranges", timeout=2), ["stall"]
    server.fault = lambda name: once.pop() if once and name == "shard-000001.tar" else None
    assert_same(data[30], fl.open(server.folder)[30])
    server.fault = lambda name: "stall" if name == "shard-000002.tar" else None
    with pytest.raises(fl.ShardError, match=r"shard-000002\.tar cannot be reached"):
        one_pass([data.loader(8, on_error="skip")])


@pytest.mark.usefixtures("client")
@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_file_that_is_replaced_in_mid_epoch_is_no_bad_sample(stored, tmp_path, is_foreign):
    def write(seed):
        source(seed).write(folder := tmp_path / f"set{seed}", PER_SHARD)
        for path in folder.glob("*.tar") if is_foreign else folder.iterdir():
            shutil.copy(path, tmp_path / "new")
            os.replace(tmp_path / "new", served / ("x" * is_foreign + path.name))

    (served := tmp_path / "served").mkdir()
    write(0)
    with web_server(served) as server:
        url = f"{server.url}/xshard-{{000000..{SHARDS - 1:06d}}}.tar" if is_foreign else server.url
        with warnings.catch_warnings(action="ignore"):
            data = fl.open(url, fetch="ranges", cache_size=1).shuffle()
        data.read(np.arange(300))
        batches, expected = iter(data.loader(8, on_error="skip")), source(0)
        seen = [next(batches)]
        write(1)
        with pytest.raises(fl.ShardError, match="has changed since it was opened"):
            seen.extend(batches)
    for batch in seen:
        assert_same(batch["x"].numpy(), expected.read(batch["id"].numpy())["x"])


@pytest.mark.filterwarnings("ignore:Skipped a sample")
def test_a_missing_tar_costs_only_its_samples(server):
    server.fault = lambda name: 404 if name == "shard-000002.tar" else None
    loader = fl.open(server.url, fetch="ranges").shuffle().loader(32, on_error="skip")
    found = sorted(index for step in one_pass([loader]) for (index,) in step)
    assert found == [n for n in range(SIZE) if n // PER_SHARD != 2]
    assert server.asked.count("/shard-000002.tar") <= PER_SHARD


def test_without_ranges_an_order_that_would_thrash_is_refused_with_the_cause(server):
    server.ranges = False
    data = fl.open(server.url, cache_size=server.set_bytes // 5)
    with pytest.raises(fl.UsageError, match="window=.*server with byte ranges"):
        next(iter(data.shuffle().loader(8)))
    assert len(one_pass([data.shuffle(window=1, lanes=2).loader(8)])) == SIZE // 8


def test_signed_urls_and_headers_go_out_with_each_range(server):
    data = fl.open(f"{server.url}?s=a%2Fb", storage_options={"headers": {"A": "b"}})
    assert_same(data[100], fl.open(server.folder)[100])
    assert {path.partition("?")[2] for path in server.asked} == {"s=a%2Fb"}


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["given", "in a profile"])
def test_s3_ranges_go_through_obstore_with_the_credentials_of_the_hour(keys, monkeypatch, tmp_path):
    from werkzeug.serving import WSGIRequestHandler

    def save_profile(key):
        text = f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n"
        (tmp_path / "credentials").write_text(text)

    signed, serve = [], WSGIRequestHandler.run_wsgi

    def noting(handler):
        if "Range" in handler.headers and handler.path.endswith(".tar"):
            signed.append(handler.headers["Authorization"].split("=")[1].split("/")[0])
        return serve(handler)

    monkeypatch.setattr(WSGIRequestHandler, "run_wsgi", noting)
    monkeypatch.setattr(stores.RemoteFolder, "read_range", None)
    monkeypatch.delenv("FEEDLINE_TEST_S3", raising=False)
    with s3_bucket() as (url, options, _):
        data = source().take(60)
        data.write(f"{url}/a=b", PER_SHARD, storage_options=options)
        if keys == "in a profile":
            save_profile("from-profile")
            monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
            options = {"profile": "default", "endpoint_url": options["endpoint_url"]}
        remote = fl.open(f"{url}/a=b", storage_options=options, fetch="ranges")
        assert_identical(remote.read([50, 3]), data.read([50, 3]))
        assert {*signed} == {options.get("key", "from-profile")}

        async def renewed(system):
            return "renewed", "dummy", "token"

        monkeypatch.setattr(quick_ranges, "_found_credentials", renewed)
        monkeypatch.setattr(
            quick_ranges.time, "monotonic", (now := time.monotonic) and (lambda: now() + 400)
        )
        assert_identical(remote[30], data[30])
        assert signed[-1] == options.get("key", "renewed")


def test_where_reads_its_field_alone_and_only_once(server):
    for most in (server.set_bytes / 20, 0):
        data = fl.open(server.url, cache_size=1)
        server.sent.clear()
        assert len(data.where("word", lambda words: words == "")) == SIZE // 3
        assert fetched(server) <= most


def test_a_predicate_that_loops_never_holds_a_whole_column(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.pipelines.nodes.select.where.CHUNK_ROWS", 10)
    monkeypatch.setattr("feedline.pipelines.nodes.select.lazy_column.CHUNK_ROWS", 10)
    alive = collections.Counter()

    class Row(dict):
        def __del__(self):
            alive["now"] -= 1

    def decode(data):
        alive["now"] += 1
        alive["most"] = max(alive["most"], alive["now"])
        return Row(json.loads(data))

    notes, words = [{"n": n} for n in range(1000)], ["a", "b"] * 500
    numbered(1000, note=notes, word=words).write(tmp_path / "set", 300)
    data = fl.open(tmp_path / "set", decode={"json": decode})
    assert len(data.where("note", lambda rows: [row["n"] > 9 for row in rows])) == 990
    assert 0 < alive["most"] < 200
    for predicate in (
        lambda word: word == "a",
        lambda word: np.isin(word, ["a"]),
        lambda word: np.strings.startswith(word, "a"),
        lambda word: word.astype("U1") != word[1],
    ):
        assert data.where("word", predicate).column("id").tolist() == [*range(0, 1000, 2)]


@pytest.mark.slow
def test_profile_shows_fetching_apart(server):
    words = "profile", server.url, "fetch=ranges", "--seconds=0.2", "--json"
    report = json.loads(feedline(*words).stdout)
    assert [stage["name"] for stage in report["stages"]] == ["fetching", "source shards"]
    assert report["fetching"]["fetched_bytes"] > 8000


def read_until_killed(url, folder, rank, world_size, state, steps):
    data = fl.open(url, cache_dir=folder / f"{world_size}-{rank}", cache_size=500_000).balance()
    loader, seen = data.loader(24 // world_size, rank=rank, world_size=world_size), []
    state and loader.load_state_dict(state)
    for batch in itertools.islice(batches := iter(loader), steps):
        seen.append([*zip(batch["id"].tolist(), batch["x"].sum(1).tolist(), strict=True)])
    (folder / f"{world_size}-{rank}.json").write_text(json.dumps([seen, loader.state_dict()]))
    assert batches  # Its requests are still in flight.
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_four_processes_are_killed_and_three_go_on(server, tmp_path):
    state, rows = None, []
    for world_size, steps in ((4, 9), (3, None)):
        jobs = [(server.url, tmp_path, r, world_size, state, steps) for r in range(world_size)]
        ranks = [multiprocessing.Process(target=read_until_killed, args=job) for job in jobs]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
        assert {rank.exitcode for rank in ranks} == {-signal.SIGKILL}
        found = [
            json.loads(path.read_text()) for path in sorted(tmp_path.glob(f"{world_size}-*.json"))
        ]
        by_rank, state = [[row for step in seen for row in step] for seen, _ in found], found[0][1]
        rows += [row for together in zip(*by_rank, strict=True) for row in together]
    local = whole(fl.open(server.folder).balance())
    assert rows == np.stack([local["id"], local["x"].sum(1, int)], 1).tolist()
