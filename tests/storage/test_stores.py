"""Absent, forbidden and unreachable are three things, and nothing stale is served."""

import asyncio
import contextlib
import email.utils
import errno
import gc
import gzip
import json
import logging
import os
import sys
import threading
import time

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import feedline as fl
from feedline.core import limits
from feedline.storage.remote import stores
from feedline.storage.remote.connections import Connections
from feedline.storage.remote.retrying import Retrier
from tests.support import epoch, feedline, numbered, python, whole
from tests.support.servers import web_server
from tests.support.tars import tar_bytes


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    with web_server(tmp_path / "served") as server:
        yield server


def labelled(label):
    return tar_bytes({"0.cls": b"%d" % label})


def label_at(url, **options):
    return int(fl.open(url, **options)[0]["cls"])


def test_collecting_a_file_system_leaves_its_closing_to_the_loop(server):
    (server.folder / "a").write_bytes(b"a")

    def used(connection):
        assert connection.call("cat_file") == b"a"
        return connection.system.loop, connection.system._session

    loop_may_go_on, connections = threading.Event(), Connections({}, 60, only_reads=True)
    loop, session = connections.request(f"{server.url}/a", "a", used)
    loop.call_soon_threadsafe(loop_may_go_on.wait)
    del connections
    gc.collect()
    was_closed_here = session.closed
    loop_may_go_on.set()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
    assert (was_closed_here, session.closed) == (False, True)


@pytest.mark.filterwarnings("ignore:.*Still trying")
@pytest.mark.parametrize("failing", ["index.json", ".idx"])
def test_an_outage_does_not_make_our_set_foreign(server, pauses, failing):
    numbered(20).write(server.folder, 10)
    server.fault = lambda name: 503 if name.endswith(failing) else None
    with pytest.raises(fl.ShardError, match="cannot be reached.*timeout="):
        whole(fl.open(server.url + "/shard-{000000..000001}.tar"))
    assert sum(pauses) == pytest.approx(60, abs=5)


@pytest.mark.filterwarnings("error")
def test_without_access_to_an_index_only_other_tools_tars_are_read(server):
    fl.source([{"x": 1}]).write(server.folder / "own")
    (server.folder / "shard-000000.tar").write_bytes(labelled(1))
    server.fault = lambda name: None if name.endswith(".tar") else 403
    assert label_at(f"{server.url}/shard-000000.tar") == 1
    with pytest.raises(fl.ShardError, match="Feedline wrote .*index.json beside it is refused"):
        fl.open(f"{server.url}/own/shard-000000.tar")


@pytest.mark.parametrize(("status", "message"), [(503, "cannot be reached"), (403, "is refused")])
def test_skipping_does_not_take_a_store_for_bad_samples(server, pauses, status, message):
    numbered(40).write(server.folder, 10)
    loader = fl.open(server.url, timeout=5).loader(8, workers=0, on_error="skip")
    server.fault = lambda name: status
    with pytest.raises(fl.ShardError, match=message):
        next(iter(loader))
    assert len(server.asked) < 60


def test_a_refusal_is_not_tried_again(server):
    server.fault = lambda name: 403
    with pytest.raises(fl.ShardError, match="refused.*credentials"):
        fl.open(f"{server.url}/index.json")
    assert server.asked == ["/index.json"]


@pytest.mark.filterwarnings("ignore:.*Still trying")
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(server, pauses, as_date):
    numbered(4).write(server.folder)
    wait = email.utils.formatdate(time.time() + 30) if as_date else 30
    server.fault = lambda name: None if pauses else (429, {"Retry-After": wait})
    assert len(fl.open(server.url)) == 4
    assert pauses == [pytest.approx(30, abs=5)]


def test_a_wait_beyond_the_deadline_is_refused_at_once(server, pauses):
    server.fault = lambda name: (429, {"Retry-After": 3600})
    with pytest.raises(fl.ShardError, match="asks for a wait of 3600 s"):
        fl.open(server.url)
    assert pauses == []


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_silent_server_gets_one_layer_of_retries(server, scheme, monkeypatch):
    monkeypatch.setenv("FEEDLINE_TIMEOUT", "1")
    server.fault = lambda name: "stall"
    options = {"endpoint_url": server.url, "key": "dummy", "secret": "dummy"}
    url, options = ("s3://bucket/a", options) if scheme == "s3" else (server.url, None)
    with pytest.raises(fl.ShardError, match="cannot be reached"):
        fl.open(url, storage_options=options)
    assert 1 <= len(server.asked) <= 6


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_bad_timeouts(timeout, tmp_path):
    with pytest.raises(fl.UsageError, match="timeout must be a number of seconds"):
        fl.open(tmp_path, timeout=timeout)


def test_a_changed_file_of_the_same_size_is_fetched_again(server):
    for label in (1, 7):
        (server.folder / "a.tar").write_bytes(labelled(label))
        assert label_at(f"{server.url}/a.tar") == label
    server.sent.clear()
    assert (label_at(f"{server.url}/a.tar"), server.sent["a.tar"]) == (7, 0)


def test_without_a_version_nothing_is_kept_between_openings(server):
    server.headers = {"ETag": None}
    for label in (1, 7):
        (server.folder / "a.tar").write_bytes(labelled(label))
        with pytest.warns(UserWarning, match="no version or time"):
            assert label_at(f"{server.url}/a.tar") == label


@pytest.mark.parametrize("fact", ["blob_id", "xet_hash", "generation", "LastModified"])
def test_a_file_is_known_by_whatever_its_store_offers(fact, recwarn):
    class Versioned(MemoryFileSystem):
        protocol, store, pseudo_dirs = "versioned", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("versioned://"))

        def info(self, path, **options):
            info = super().info(path, **options)
            return {name: info[name] for name in ("name", "size", "type")} | {fact: label}

    fsspec.register_implementation("versioned", Versioned, clobber=True)
    for label in (1, 7):
        Versioned().pipe_file("/set/a.tar", labelled(label))
        assert label_at("versioned://set/a.tar") == label
    assert not [each for each in recwarn if "no version" in str(each.message)]


@pytest.mark.slow
def test_a_republished_index_reaches_a_reader_that_cached_the_old_one(server):
    tar, url = server.folder / "a.tar", f"{server.url}/a.tar"
    tar.write_bytes(labelled(1)), feedline("index", tar), tar.write_bytes(labelled(7))
    with pytest.raises(fl.ShardError, match="feedline index"):
        label_at(url)
    feedline("index", tar)
    assert label_at(url) == 7


@pytest.mark.filterwarnings("ignore:Access to")
@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize("path", ["/o/a.tar?as=inline%3B+name*%3D%27%27a&s=%2F", "/o%2Fa.tar?a=1"])
def test_signed_urls_go_out_byte_for_byte(server, path, redirected):
    (server.folder / "o").mkdir()
    (server.folder / "o" / "a.tar").write_bytes(labelled(1))

    def fault(name):
        if name == "go.tar":
            return 302, {"Location": server.url + path}
        return None if name == "o/a.tar" else 403

    server.fault = fault
    assert label_at(server.url + ("/go.tar" if redirected else path)) == 1
    assert {asked for asked in server.asked if asked.partition("?")[0].endswith("a.tar")} == {path}


@pytest.mark.parametrize("headers", [{"Content-Length": None}, {"Content-Encoding": "gzip"}])
def test_servers_that_give_no_length(server, headers):
    is_zipped = "Content-Encoding" in headers
    (server.folder / "a.tar").write_bytes(gzip.compress(labelled(1)) if is_zipped else labelled(1))
    server.headers = headers
    assert label_at(f"{server.url}/a.tar") == 1


def test_our_set_on_a_server_that_gives_no_length(server):
    numbered(20).write(server.folder, 10)
    server.headers = {"Content-Length": None}
    assert (epoch(fl.open(server.url)), fl.verify(server.url)) == (list(range(20)), [])


@contextlib.contextmanager
def ftp_server(folder):
    from pyftpdlib import authorizers, handlers, ioloop, servers

    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())
    (users := authorizers.DummyAuthorizer()).add_anonymous(str(folder))
    handler = type("Handler", (handlers.FTPHandler,), {"authorizer": users})
    server, closing = servers.FTPServer(("127.0.0.1", 0), handler, ioloop.IOLoop()), []

    def serve():
        while not closing:
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    threading.Thread(target=serve, daemon=True).start()
    yield f"ftp://anonymous:x@127.0.0.1:{server.address[1]}"
    closing.append(True)


def test_each_host_has_its_own_connection(tmp_path):
    for label in (1, 2):
        (tmp_path / str(label)).mkdir()
        (tmp_path / str(label) / "a.tar").write_bytes(labelled(label))
    with ftp_server(tmp_path / "1") as first, ftp_server(tmp_path / "2") as second:
        assert epoch(fl.open([f"{first}/a.tar", f"{second}/a.tar"]), field="cls") == [1, 2]


@pytest.mark.parametrize("marker", ["/marked", "/marked/"])
def test_a_folder_marker_is_no_file(marker, monkeypatch):
    listing = MemoryFileSystem.ls

    def with_marker(self, path, **options):
        with contextlib.suppress(FileNotFoundError):
            return [{"name": marker, "size": 0, "type": "file"}, *listing(self, path, **options)]
        return []

    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "ls", with_marker)
    assert epoch(numbered(6).write("memory://marked")) == list(range(6))


def test_the_largest_shard_fits_the_parts_that_s3_takes():
    part = stores.part_bytes(limits.SHARD_BYTES)
    assert limits.SHARD_BYTES / part <= 10_000
    assert 5 * 2**20 <= stores.part_bytes(1) <= part <= 5 * 2**30


def test_a_missing_aws_profile_is_no_outage(monkeypatch, tmp_path, pauses):
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    options = {"profile": "research", "endpoint_url": "http://127.0.0.1:9"}
    with pytest.raises(fl.ShardError, match="ProfileNotFound.*credentials"):
        fl.open("s3://bucket/train", storage_options=options)
    assert pauses == []


def test_a_store_that_takes_no_files_is_not_unreachable(monkeypatch, pauses):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(MemoryFileSystem, "_open", refuse)
    with pytest.raises(fl.ShardError, match="Read-only.*takes files"):
        numbered(3).write("memory://read-only")
    assert pauses == []


@pytest.mark.parametrize(
    ("code", "is_retried"),
    [("Throttling", 1), ("BadDigest", 1), ("XAmzContentSHA256Mismatch", 1), ("InvalidToken", 0)],
)
def test_s3s_bad_requests_that_may_pass_are_tried_again(code, is_retried, pauses):
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    def attempt(deadline):
        if not pauses:
            answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": 400}}
            raise translate_boto_error(ClientError(answer, "PutObject"))

    with contextlib.nullcontext() if is_retried else pytest.raises(fl.ShardError, match="refused"):
        Retrier(60, {}).run("s3://bucket/a", "a", attempt)
    assert len(pauses) == is_retried


def test_objects_that_google_unzips_on_their_way_are_sound(monkeypatch, tmp_path):
    class Transcoding(MemoryFileSystem):
        """As gcsfs shows what ``gsutil cp -Z`` has uploaded."""

        protocol, store, pseudo_dirs = "gs", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

        def info(self, path, **options):
            info = super().info(path, **options)
            return info | {"size": info["size"] // 9, "contentEncoding": "gzip"}

        def cat_file(self, path, start=None, end=None, **options):
            return super().cat_file(path)

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Transcoding)
    numbered(20).write(tmp_path / "set", 10)
    for path in (tmp_path / "set").iterdir():
        Transcoding().pipe_file(f"/b/set/{path.name}", path.read_bytes())
    Transcoding().pipe_file("/b/a.tar", labelled(7))
    assert label_at("gs://b/a.tar") == 7
    assert epoch(fl.open("gs://b/set").balance()) == epoch(fl.open(tmp_path / "set").balance())
    assert fl.verify("gs://b/set") == []


def test_a_cache_without_locks_is_not_called_full(server, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    (server.folder / "a.tar").write_bytes(labelled(1))
    monkeypatch.setattr("fcntl.flock", refuse)
    with pytest.raises(fl.ShardError, match="no working locks.*cache_dir="):
        label_at(f"{server.url}/a.tar")


@pytest.mark.slow
def test_the_hub_is_not_asked_about_each_tar(server, tmp_path):
    (repository := server.folder / "datasets/some/set/resolve/main").mkdir(parents=True)
    rows = []
    for number in range(60):
        (repository / f"{number:02d}.tar").write_bytes(data := labelled(number))
        rows.append({"type": "file", "path": f"{number:02d}.tar", "size": len(data), "oid": "1"})
    (server.folder / "tree").write_text(json.dumps(rows))
    (server.folder / "about").write_text(json.dumps({"id": "some/set", "sha": "0" * 40}))

    def api(name):
        if name.startswith("api/"):
            return 307, {"Location": "/tree" if "/tree/" in name else "/about"}
        return None

    server.fault = api
    hub = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
    opening = "fl.open('hf://datasets/some/set/*.tar', storage_options={'token': False})"
    for most in (40, 10):
        server.asked.clear()
        assert (
            python("-c", f"import feedline as fl; print(len({opening}))", env=hub).stdout == "60\n"
        )
        assert 0 < sum(path.startswith("/api/") for path in server.asked) < most
