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
        return (*counts, multiprocessing.active_children()), memory

    shards = fl.source("gaussian", size=400, shape=2**15).write(tmp_path, 50)
    loader, history = shards.shuffle().loader(32, workers=2, processes=processes), []
    for _ in range(35):
        for _ in loader:
            break
        history.append(held())
    assert history[4][0] == history[-1][0]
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
