"""Other people's tars at scale: quick to open, dirty, and written anew."""

import io
import json
import shutil
import tarfile
import warnings

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from tests.support import (
    ROOT,
    STORED,
    assert_identical,
    contents,
    feedline,
    numbered,
    one_pass,
    whole,
)
from tests.support.pages import manual_in, run_page
from tests.support.servers import s3_bucket, web_server
from tests.support.tars import crawl, make

TARS, PER_TAR = 12, 10


@pytest.fixture
def server(tmp_path):
    (folder := tmp_path / "served").mkdir()
    with web_server(folder) as server:
        server.tars = f"{server.url}/{{00000..{TARS - 1:05d}}}.tar"
        yield server


def downloaded(server):
    return sum(size for name, size in server.sent.items() if name.endswith(".tar"))


def captions(data, **options):
    (loader := data.shuffle(window=1, lanes=2).loader(4, **options)).set_epoch(0)
    return [batch["txt"] for batch in loader]


def state_counts(folder, tool):
    """Gives what to open, after the folder's URL."""
    names = sorted(path.name for path in folder.glob("*.tar"))
    for path in folder.glob("*_stats.json") if tool != "img2dataset" else ():
        path.unlink()
    documents = {
        "open_clip": ("sizes.json", dict.fromkeys(names, PER_TAR)),
        "timm": (
            "_info.json",
            {"splits": {"train": {"filenames": names, "shard_lengths": [PER_TAR] * TARS}}},
        ),
        "wids": ("list.json", {"shardlist": [{"url": n, "nsamples": PER_TAR} for n in names]}),
    }
    if tool in documents:
        (folder / documents[tool][0]).write_text(json.dumps(documents[tool][1]))
    return "/list.json" if tool == "wids" else f"/{{00000..{TARS - 1:05d}}}.tar"


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
@pytest.mark.parametrize("tool", ["img2dataset", "open_clip", "timm", "wids"])
def test_counted_tars_are_indexed_as_they_arrive_and_give_a_local_run(server, tool):
    size = crawl(server.folder, TARS, PER_TAR)
    name = state_counts(server.folder, tool)
    remote, local = fl.open(server.url + name), fl.open(f"{server.folder}{name}")
    assert (len(remote), downloaded(server)) == (TARS * PER_TAR, size / TARS)
    assert captions(remote) == captions(local)
    assert downloaded(server) == size
    assert_identical(whole(remote), whole(local))
    assert remote.loader(2).state_dict() == local.loader(2).state_dict()


@pytest.mark.slow
def test_a_thousand_tars(server, tmp_path):
    size, url = crawl(server.folder, 1000, 8, side=64), f"{server.url}/{{00000..00999}}.tar"
    loader = fl.open(url).shuffle(window=2).loader(64)
    first = next(iter(loader))
    assert sum(server.sent.values()) < 0.03 * size

    feedline("index", server.folder)
    server.asked.clear()
    indexed = fl.open(url, cache_dir=tmp_path / "other").shuffle(window=2).loader(64)
    assert len(server.asked) < 10
    assert next(iter(indexed))["txt"] == first["txt"]
    indexed.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("count", [9, 11])
def test_a_wrong_count_is_named_and_never_skipped(server, count):
    crawl(server.folder, TARS, PER_TAR)
    (server.folder / "00007_stats.json").write_text(json.dumps({"successes": count}))
    with pytest.raises(
        fl.ShardError, match=rf"00007\.tar has 10 samples, but the counts .* {count}"
    ):
        captions(fl.open(server.tars), on_error="skip")
    assert len(fl.open(server.folder)) == TARS * PER_TAR


def test_a_late_tar_may_lack_a_field_but_not_bring_one(server):
    crawl(server.folder, TARS, PER_TAR)
    make(server.folder / "00003.tar", {f"{n}.txt": b"alone" for n in range(PER_TAR)})
    assert fl.open(server.tars)[30] == {"jpg": None, "json": None, "txt": "alone"}
    members = {f"{n}.{suffix}": b"1" for n in range(PER_TAR) for suffix in ("txt", "cls")}
    make(server.folder / "00004.tar", members)
    with pytest.raises(fl.ShardError, match="end in 'cls'.*feedline index"):
        fl.open(server.tars)[40]
    assert fl.open(server.tars, fields="txt")[40] == {"txt": "1"}


def test_what_needs_every_tar_says_so_once(server):
    crawl(server.folder, 40, 2)
    url = f"{server.url}/{{00000..00039}}.tar"
    with pytest.warns(fl.FeedlineWarning, match="downloads all 39 tars.*feedline index"):
        one_pass([fl.open(url, cache_size=1).shuffle().loader(8)])
    for path in server.folder.glob("*_stats.json"):
        path.unlink()
    with pytest.warns(fl.FeedlineWarning, match="Opening downloads all 40 tars.*feedline index"):
        fl.open(url, cache_dir=server.folder / "other")
    server.asked.clear()
    with warnings.catch_warnings(action="error"):
        fl.open(url, cache_dir=server.folder / "other")
    assert len(server.asked) < 40 + 10


@pytest.mark.slow
def test_indexing_in_parts_to_another_place(server, tmp_path):
    crawl(server.folder, TARS, PER_TAR)
    refused = feedline("index", server.tars, check=False).stderr
    assert "can only be read" in " ".join(refused.split())
    assert not downloaded(server)
    for part in (2, 0, 1):
        with pytest.raises(fl.ShardError, match="feedline-index.json is missing"):
            fl.open(server.tars, index=tmp_path / "parts")
        feedline("index", server.tars, "--to", tmp_path / "parts", "--part", f"{part}/3")
    feedline("index", server.tars, "--to", tmp_path / "whole")
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")

    server.asked.clear()
    data = fl.open(server.tars, index=tmp_path / "parts", cache_dir=tmp_path / "new")
    assert len(fl.open(server.url, index=tmp_path / "parts")) == len(data)
    assert not [path for path in server.asked if ".tar" in path]
    assert_identical(data[77], fl.open(server.folder)[77])
    other = feedline("index", server.folder, "--to", tmp_path / "whole", check=False)
    assert "holds the indexes of" in " ".join(other.stderr.split())


@pytest.mark.slow
def test_an_s3_folder_is_listed_and_no_tar_is_looked_at(tmp_path, monkeypatch):
    crawl(tmp_path / "tars", TARS, PER_TAR)
    with s3_bucket() as (url, options, system):
        system.put(str(tmp_path / "tars"), f"{url}/tars", recursive=True)
        for where in ("tars", "tars/*.tar", f"tars/{{00000..{TARS - 1:05d}}}.tar"):
            fl.open(f"{url}/{where}", storage_options=options)
            traffic = fl.source("gaussian").loader(1)._traffic
            data = traffic.counted(lambda w=where: fl.open(f"{url}/{w}", storage_options=options))
            assert (len(data), traffic.requests < 6) == (TARS * PER_TAR, True), traffic


def test_a_manifest_that_is_out_of_date_or_damaged_gives_no_wrong_sample(server):
    crawl(server.folder, 3, PER_TAR)
    feedline("index", server.folder)
    tar, manifest = server.folder / "00001.tar", server.folder / "feedline-index.json"
    tar.write_bytes(tar.read_bytes().replace(b"number 15", b"NUMBER 15"))
    for where in (server.folder, server.url):
        with pytest.raises(fl.ShardError, match="feedline index"):
            fl.open(where)[15]
    feedline("index", tar)
    assert [fl.open(w)[15]["txt"] for w in (server.folder, server.url)] == ["picture NUMBER 15"] * 2
    assert len(fl.open(server.url)) == 3 * PER_TAR
    manifest.write_text(manifest.read_text().replace('"nsamples":10', '"nsamples":11', 1))
    with pytest.raises(fl.ShardError, match="feedline-index.json is damaged"):
        fl.open(server.folder)


@pytest.mark.filterwarnings("ignore:Skipped a sample")
@pytest.mark.parametrize("is_indexed", [False, True])
def test_an_epoch_with_broken_pictures_fetches_each_tar_once(server, is_indexed):
    size = crawl(server.folder, 30, 50, is_broken=lambda number: number % 100 == 7)
    is_indexed and feedline("index", server.folder)
    data = fl.open(f"{server.url}/{{00000..00029}}.tar", cache_size=size // 3)
    train = data.shuffle(window=2, lanes=1).apply("resize", field="jpg", size=(8, 8))
    one_pass([loader := train.loader(25, on_error="skip")])
    assert loader.stats.skipped == 15
    assert sum(server.sent.values()) <= 1.15 * size


@pytest.mark.filterwarnings("ignore:Skipped a sample")
def test_substitutes_come_from_the_same_shard_under_any_layout(tmp_path):
    def check(sample):
        assert sample["id"] % 25 != 3
        return sample

    data = numbered(800).write(tmp_path, 50).shuffle(window=2, lanes=4)
    wanted, results = whole(data)["id"], []
    for world_size in (1, 2, 4):
        loaders = [
            data.map(check).loader(8 // world_size, rank=r, world_size=world_size, on_error="skip")
            for r in range(world_size)
        ]
        results.append(np.stack([np.concatenate([b["id"] for b in each]) for each in loaders], 1))
    assert results[0].ravel().tolist() == results[1].ravel().tolist() == results[2].ravel().tolist()
    assert (results[0].ravel() != wanted).sum() == 32
    assert (results[0].ravel() // 50 == wanted // 50).all()


def test_the_default_limit_suits_a_long_dirty_epoch_and_stops_a_broken_one():
    def failing(every):
        data = numbered(30_000).map(lambda s: s if s["id"] % every else 1 / 0, thread_safe=True)
        return data.shuffle().loader(500, on_error="skip")

    with pytest.warns(fl.FeedlineWarning, match="Skipped a sample") as caught:
        one_pass([loader := failing(100)])
    assert (loader.skipped, len(caught)) == (300, 102)
    with warnings.catch_warnings(action="ignore"), pytest.raises(fl.SampleError, match="the first"):
        one_pass([failing(5)])


def test_write_leaves_out_bad_samples_and_lists_them(tmp_path):
    crawl(tmp_path / "old", 3, PER_TAR, is_broken=lambda number: number in (0, 17, 18))
    old = fl.open(tmp_path / "old")
    with pytest.raises(fl.SampleError):
        old.write(tmp_path / "refused")
    for options in ({}, {"part": (0, 2)}, {"part": (1, 2)}):
        with pytest.warns(fl.FeedlineWarning, match="3 of 30 samples are left out"):
            new = old.write(tmp_path / f"{len(options)}", 4, on_error="skip", **options)
    assert contents(tmp_path / "0") == contents(tmp_path / "1")
    assert [row["id"] for row in new.column("json")] == [*range(1, 17), *range(19, 30)]
    assert ["'000000017' in" in line for line in new.meta["left_out"]] == [False, True, False]
    with pytest.raises(fl.SampleError, match="ZeroDivisionError"):
        numbered(40).map(lambda sample: 1 / 0).write(tmp_path / "none", on_error="skip")


@pytest.mark.parametrize("is_own", [False, True])
def test_open_leaves_out_bad_tars_but_none_for_an_outage(server, is_own, pauses):
    numbered(40).write(server.folder, 10) if is_own else crawl(server.folder, 4, PER_TAR)
    tars, url = sorted(server.folder.glob("*.tar")), f"{server.url}/{{00000..00003}}.tar"
    tars[0].unlink(), tars[2].write_bytes(tars[2].read_bytes()[:3000])
    with pytest.warns(fl.FeedlineWarning, match="2 of these tars are left out"):
        data = fl.open(url := server.url if is_own else url, on_error="skip")
    assert len(list(data)) == 20
    assert [
        tars[n].name in line for n, line in zip((0, 2), data.meta["left_out"], strict=True)
    ] == [1, 1]
    server.fault = lambda name: 503 if name == tars[1].name else None
    with pytest.raises(fl.ShardError, match="cannot be reached"):
        fl.open(url, on_error="skip", timeout=2)


def test_a_tar_that_fails_or_changes_beside_a_manifest_is_never_dropped_unseen(server, tmp_path):
    crawl(server.folder, 4, PER_TAR)
    tars = sorted(server.folder.glob("*.tar"))
    tars[0].write_bytes(tars[0].read_bytes()[:3000])
    assert feedline("index", server.folder, check=False).returncode == 1
    with pytest.raises(fl.ShardError, match=r"00000\.tar is damaged"):
        fl.open(server.url)
    tars[1].unlink()
    tars[2].write_bytes(tars[2].read_bytes().replace(b"number 25", b"NUMBER 25"))
    for fetch in ("ranges", "shards"):
        with pytest.warns(fl.FeedlineWarning, match="2 of these tars are left out"):
            data = fl.open(server.url, on_error="skip", fetch=fetch)
        with pytest.raises(fl.ShardError, match=r"00002\.tar differs from its index"):
            one_pass([data.loader(4, on_error="skip")])


def test_looks_and_measurements_survive_a_broken_picture(server):
    crawl(server.folder, 2, 4, is_broken=lambda number: number == 0)
    url = f"{server.url}/{{00000..00001}}.tar"
    sound, dirty = (
        data.apply("normalize", field="jpg").meta["normalize"]
        for data in (fl.open(url).subset(range(1, 8)), fl.open(url))
    )
    assert dirty == sound
    assert "had to be skipped" in feedline("profile", url, "--batch-size=4", "--seconds=0").stderr
    assert fl.open(url).fields["jpg"].shape == (3, 24, 24)
    with pytest.warns(fl.FeedlineWarning, match="leaves out what cannot be read"):
        assert fl.preview(fl.open(url)).info["samples"] == 7


def picture(kind):
    Image.new("RGB", (8, 8), "teal").save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_resharding_keeps_each_members_bytes_and_extension(tmp_path):
    files = {
        "wav": b"RIFF....WAVE",
        "JPEG": picture("JPEG"),
        "jpg": picture("PNG"),
        "photo.webp": picture("WEBP"),
        "json": b'{ "b" : 1.50,  "a": [] }',
        "pkl": b"\x80\x04N.",
        "mp": b"\x93\x01\x02\x03",
    }
    members = {f"{n}.{suffix}": data for n in range(3) for suffix, data in files.items()}
    del members["1.wav"]
    old = fl.open(make(tmp_path / "old.tar", members), masks=[])
    old.write(tmp_path / "new").write(tmp_path / "newer")
    make(tmp_path / "more.tar", {f"9.{suffix}": data for suffix, data in files.items()})
    assert len(fl.open(tmp_path / "more.tar", masks=[]).write(tmp_path / "newer", append=True)) == 4
    for folder in ("new", "newer"):
        assert_identical(fl.open(tmp_path / folder, masks=[]).read([0, 1, 2]), whole(old))
        with tarfile.open(tmp_path / folder / "shard-000000.tar") as tar:
            first = {m.name.rpartition(".")[2]: tar.extractfile(m).read() for m in [*tar][:7]}
        assert first == {s.rpartition(".")[2].lower(): data for s, data in files.items()}
    assert fl.open(tmp_path / "newer", decode={"wav": len})[3]["wav"] == 12


@pytest.mark.parametrize(
    ("labels", "world_size", "is_refused"),
    [
        (np.arange(6400) // 100, 8, True),
        (np.arange(6400) // 100, 1, True),
        (np.arange(6400) // 640, 1, False),
        (np.arange(6400) % 64, 8, False),
        (np.random.default_rng(0).zipf(3.5, 6400), 8, False),
        (np.zeros(6400, int), 8, False),
    ],
)
def test_a_window_over_class_sorted_shards(tmp_path, labels, world_size, is_refused):
    data = fl.source("arrays", data={"label": labels}).write(tmp_path, 100).shuffle(window=2)
    loader = data.loader(64, rank=world_size - 1, world_size=world_size)
    if is_refused:
        with pytest.raises(fl.UsageError, match="sorted by 'label'.*global shuffle"):
            next(iter(loader))
        loader.load_state_dict(loader.state_dict() | {"position": 512, "step": 1})
    assert len(next(iter(loader))["label"]) == 64


@pytest.mark.slow
def test_the_guide_runs_on_a_store(server, tmp_path, monkeypatch, silent):
    monkeypatch.chdir(server.folder)
    crawl(server.folder / "crawl", 4, 25, is_broken=lambda number: number % 50 == 7)
    remote = f'fl.open("{server.url}/crawl", cache_size=1)'
    blocks = manual_in(ROOT)["docs/guides/crawls.md"]
    run_page("crawls", [(kind, code.replace('fl.open("crawl")', remote)) for kind, code in blocks])
    assert len(fl.open("clean")) == 48
    assert downloaded(server)


def test_a_stored_manifest_opens(tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "4abc4dd" / "sets" / "foreign", tmp_path / "tars")
    shutil.copy(STORED / "feedline-index.json", tmp_path / "tars")
    with web_server(tmp_path / "tars") as server:
        data = fl.open(server.url, masks=[])
        assert not [path for path in server.asked if ".tar" in path]
        (tmp_path / "tars" / "feedline-index.json").unlink()
        assert_identical(whole(data), whole(fl.open(tmp_path / "tars", masks=[])))
