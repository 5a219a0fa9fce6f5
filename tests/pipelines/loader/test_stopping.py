"""A stalled download holds up no thread or worker whose result is no longer wanted."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import feedline as fl
from tests.support import numbered
from tests.support.servers import web_server

# Far below the deadline that the readers are given, which is all that could end them otherwise.
PATIENCE_SECONDS = 60
READER = """
import os, signal, sys, threading, feedline as fl
signal.signal(signal.SIGINT, signal.default_int_handler)
# Python drops an interrupt that lands in a finaliser, as while kernels load. One presses again.
def press_again(dropped):
    if dropped.exc_type is KeyboardInterrupt:
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
sys.unraisablehook = press_again
shards = fl.open(sys.argv[1], timeout=3600)
{}
"""
JOBS = {
    "no workers": "list(shards.loader(10, workers=0))",
    "threads": "list(shards.loader(10, workers=2))",
    "processes": "list(shards.loader(10, workers=2, processes=True))",
    "ranges": "list(fl.open(sys.argv[1], fetch='ranges', timeout=3600).loader(10))",
    "column": "shards.map(dict, thread_safe=True).column('id')",
    "write": "shards.write(sys.argv[2], 20, workers=2)",
    "verify": "fl.verify(sys.argv[1], timeout=3600)",
}


@pytest.fixture
def server(tmp_path):
    def fault(name):
        if name == "shard-000003.tar":
            server.stalled.set()
            return "stall"

    numbered(800).write(tmp_path / "set", 100)
    with web_server(tmp_path / "set") as server:
        server.fault, server.stalled = fault, threading.Event()
        yield server


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "sent"), [*((job, signal.SIGINT) for job in JOBS), ("processes", signal.SIGTERM)]
)
def test_a_signal_ends_the_program_and_its_workers(server, job, sent, tmp_path):
    command = [sys.executable, "-c", READER.format(JOBS[job]), server.url, tmp_path / "copy"]
    reader = subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True)
    try:
        assert server.stalled.wait(200)
        time.sleep(1)  # The stall is met by looking ahead, before the reading gets there.
        reader.send_signal(sent)
        # Workers hold the pipe too, so it ends only when the last of them has.
        _, said = reader.communicate(timeout=PATIENCE_SECONDS)
        # Python exits with 1, not by the signal, if a thread runs eval() after the interrupt.
        is_interrupted = reader.returncode == 1 and "KeyboardInterrupt" in said.decode().split()
        assert reader.returncode == -sent or is_interrupted, said.decode()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(reader.pid, signal.SIGKILL)


@pytest.mark.parametrize("workers", [0, 2])
def test_break_ends_the_threads(server, workers):
    before = set(threading.enumerate())
    for step, _ in enumerate(fl.open(server.url, timeout=3600).loader(10, workers=workers)):
        # The first look ahead asks for the stalled shard, which begins at step 30. One read
        # takes up to 20 steps, so a later step than this may itself have to wait for it.
        if step == 10:
            assert server.stalled.wait(PATIENCE_SECONDS)
            ours = {t for t in set(threading.enumerate()) - before if "feedline" in t.name}
            break
    for thread in ours:
        thread.join(PATIENCE_SECONDS)
    assert {thread.is_alive() for thread in ours} == {False}
