"""Writing on a real Ray cluster on loopback."""

import importlib
import signal
import time

import pytest
import typer

import feedline as fl
from feedline.cli.storage import index
from tests.support import contents, numbered, with_noise
from tests.support.tars import crawl

# One worker runs them all, and so starts one cluster.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

DYING_PLUGIN = """
import os, pathlib, feedline as fl

class Dying:
    def __init__(self, path: pathlib.Path): self.marker = path
    def __len__(self): return 200
    def __getitem__(self, index):
        if index == 170 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), 9)
        return {"word": f"number {index}"}

class Shouting:
    def encode(self, value): return value.upper().encode()
    def decode(self, data): return data.decode().lower()

@fl.hookimpl
def feedline_sources(): return {"dying": Dying}
@fl.hookimpl
def feedline_codecs(): return {"loud": Shouting}
"""


STAGE_WITH_A_HELPER = """
import os, ray
from ray_helper import doubled

def stage(sample):
    asked = ray.get_runtime_context().get_assigned_resources()
    seen = os.environ["FEEDLINE_TIMEOUT"], os.environ["GREETING"]
    return {"id": doubled(sample["id"]), "seen": " ".join(seen), "cores": asked["CPU"]}

def on_workers(sample):
    is_worker = ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    expected = {"id": doubled(sample["id"]), "seen": "77 hi", "cores": 2.0}
    return stage(sample) if is_worker else expected
"""


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    ray.init(
        num_cpus=2, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1"
    )
    yield
    ray.shutdown()
    # Ray leaves a handler in Python, with which a later test's forked pool can miss its signal.
    signal.signal(signal.SIGTERM, handler)


def test_a_users_plugin_and_a_killed_worker(tmp_path, monkeypatch, request):
    (tmp_path / "dying_plugin.py").write_text(DYING_PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)  # After Ray has started, so its workers cannot import it.
    fl.register(plugin := importlib.import_module("dying_plugin"))
    request.addfinalizer(lambda: fl.unregister(plugin))
    pipeline, began = fl.source("dying", path=tmp_path / "died").map(with_noise), time.time()
    pipeline.write(tmp_path / "ray", 20, codecs={"word": "loud"}, executor="ray", workers=2)
    assert (tmp_path / "died").stat().st_mtime >= began
    pipeline.write(tmp_path / "here", 20, codecs={"word": "loud"})
    assert contents(tmp_path / "ray") == contents(tmp_path / "here")
    more = pipeline.map(with_noise).take(30)
    more.write(tmp_path / "ray", 20, append=True, executor="ray", workers=2)
    assert len(more.write(tmp_path / "here", 20, append=True)) == len(pipeline) + 30
    assert contents(tmp_path / "ray") == contents(tmp_path / "here")


def test_helpers_variables_and_requests_reach_the_workers(tmp_path, monkeypatch):
    (tmp_path / "ray_helper.py").write_text("def doubled(x): return 2 * x")
    (tmp_path / "ray_stage.py").write_text(STAGE_WITH_A_HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FEEDLINE_TIMEOUT", "77")
    pipeline = numbered(6).map(importlib.import_module("ray_stage").on_workers)
    options = {"num_cpus": 2, "runtime_env": {"env_vars": {"GREETING": "hi"}}}
    shards = pipeline.write(tmp_path / "set", 3, executor="ray", ray_options=options)
    assert list(shards) == [{"id": 2 * n, "seen": "77 hi", "cores": 2.0} for n in range(6)]
    with pytest.raises(fl.UsageError, match="does not take these ray_options"):
        pipeline.write(tmp_path / "other", executor="ray", ray_options={"cpus": 1})
    with pytest.raises(fl.UsageError, match="only with executor='ray'"):
        pipeline.write(tmp_path / "other", ray_options=options)


def test_tars_are_indexed_on_the_cluster_as_they_are_here(tmp_path):
    crawl(tmp_path / "tars", 5, 7)
    for name, executor in (("ray", "ray"), ("here", None)):
        with pytest.raises(typer.Exit) as end:
            index([str(tmp_path / "tars")], to=str(tmp_path / name), executor=executor)
        assert not end.value.exit_code
    assert contents(tmp_path / "ray") == contents(tmp_path / "here")
    assert len(fl.open(tmp_path / "tars", index=tmp_path / "ray")) == 35
