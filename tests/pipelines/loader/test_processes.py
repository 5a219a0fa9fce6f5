import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import feedline as fl
from tests.support import numbered, python

SCRIPT = """
import sys, feedline as fl

class Words:
    def __len__(self): return 50
    def __getitem__(self, index): return {"word": "ab" * index}

class Backwards:
    def encode(self, value): return value[::-1].encode()
    def decode(self, data): return data.decode()[::-1]

if __name__ == "__main__":
    class Plugin:
        feedline_sources = staticmethod(fl.hookimpl(lambda: {"words": Words}))
        feedline_codecs = staticmethod(fl.hookimpl(lambda: {"rev": Backwards}))
    fl.register(Plugin())
    fl.source("words").write(sys.argv[1], codecs={"word": "rev"})
    both = fl.concat([fl.source("words"), fl.open(sys.argv[1])]).shuffle()
    pipeline = both.map(lambda sample, rng: {**sample, "noise": rng.random()})
    for processes in ("fork", "spawn", "forkserver", False):
        with pipeline.loader(7, workers=2, processes=processes) as loader:
            print([(b["word"], b["noise"].tolist()) for _ in range(2) for b in loader])
"""


@pytest.mark.slow
def test_every_start_method_gives_the_same_batches(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    lines = python(tmp_path / "script.py", tmp_path / "set").stdout.splitlines()
    assert lines == [lines[-1]] * 4


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_an_error_in_a_worker_keeps_its_place_and_cause(start_method):
    pipeline = numbered(50).map(lambda sample: {"x": 1 / int(sample["id"] - 33)})
    with pytest.raises(fl.SampleError, match="position 33") as caught:
        list(pipeline.loader(4, workers=1, processes=start_method))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "in <lambda>" in caught.value.__cause__.__notes__[0]
    assert "test_processes.py" in caught.value.__cause__.__notes__[0]


def test_a_dead_worker_raises():
    pipeline = numbered(50).map(lambda s: os.kill(os.getpid(), 9) if s["id"] == 33 else s)
    with pytest.raises(fl.FeedlineError, match="killed by SIGKILL"):
        list(pipeline.loader(4, workers=2, processes=True))
    assert not multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.parametrize("processes", [False, "fork"])
def test_thirty_abandoned_epochs_leave_nothing(processes, tmp_path):
    def held():
        gc.collect()
        with open("/proc/self/status") as status:
            memory = next(int(line.split()[1]) for line in status if line.startswith("RssAnon"))
        counts = threading.active_count(), len(os.listdir("/proc/self/fd"))
        return (*counts, len(multiprocessing.active_children())), memory

    shards = fl.source("gaussian", size=400, shape=2**15).write(tmp_path, 50)
    loader, history = shards.shuffle().loader(32, workers=2, processes=processes), []
    for _ in range(35):
        for _ in loader:
            break
        history.append(held())
    # What earlier tests have left may end meanwhile.
    assert all(late <= early for early, late in zip(history[4][0], history[-1][0], strict=True))
    assert history[-1][1] - history[4][1] < 60_000  # kB; an epoch's first reads are 20 MB.


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_parent(how):
    code = """
import os, signal, time, feedline as fl
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
slow = fl.source("gaussian").map(lambda sample: time.sleep(0.01) or {"pid": os.getpid()})
for batch in slow.loader(1, workers=2, processes=True):
    print(int(batch["pid"]), flush=True)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as parent:
        workers = {parent.stdout.readline() for _ in range(10)}
        time.sleep(0.1)
        os.killpg(parent.pid, how) if how == signal.SIGINT else parent.kill()
        _, errors = parent.communicate(
            timeout=60
        )  # Which ends only when no worker holds the pipes.
    assert len(workers) == 2
    assert errors.count("Traceback") == (how == signal.SIGINT)


SETTINGS = dict.fromkeys(range(1000)) | {"gain": 1}


def amplified(sample):
    return {"x": sample["id"] * SETTINGS["gain"], "process": os.getpid()}


def test_workers_are_kept_until_what_they_use_has_changed(monkeypatch):
    with numbered(4).map(amplified).loader(4, workers=1, processes=True) as loader:
        (first,), (second,) = loader, loader
        monkeypatch.setitem(SETTINGS, "gain", 2)
        (third,) = loader
    assert first["process"][0] == second["process"][0]
    assert third["x"].tolist() == [0, 2, 4, 6]


def test_a_dataset_that_is_told_its_epoch_tells_the_workers():
    class Curriculum(list):
        level = 0

        def __getitem__(self, index):
            return {"level": self.level}

    dataset = Curriculum([0])
    with fl.source(dataset).loader(1, workers=1, processes=True) as loader:
        for dataset.level in range(3):
            assert [int(batch["level"]) for batch in loader] == [dataset.level]


@pytest.mark.parametrize(
    ("options", "warnings"), [({}, 1), ({"workers": 0}, 0), ({"processes": True}, 0)]
)
def test_a_loop_that_waits_is_told_once(options, warnings, monkeypatch, recwarn):
    monkeypatch.setattr("feedline.pipelines.loader.loader._LONG_WAIT", 0)
    monkeypatch.setattr("feedline.pipelines.plan.reading.default_threads", lambda: 2)
    with numbered(6).map(lambda s: time.sleep(0.02) or s).loader(1, **options) as loader:
        list(loader), list(loader)
    assert sum("processes=True" in str(each.message) for each in recwarn) == warnings
