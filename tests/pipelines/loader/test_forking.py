"""A worker process starts in working order, whatever its parent's other threads are doing."""

import os
import re
import threading
import time
from contextlib import contextmanager

import numba
import pytest

import feedline as fl
from feedline.core.runtime.locks import Lock, cached_property
from tests.support import ROOT, numbered

pytestmark = pytest.mark.timeout(120)


class Gate:
    """Stops the first other thread of this process that comes by."""

    def __init__(self):
        self.entered, self.opened, self.process = threading.Event(), threading.Event(), os.getpid()

    def stop_here(self):
        is_other_thread = threading.current_thread() is not threading.main_thread()
        if is_other_thread and os.getpid() == self.process and not self.entered.is_set():
            self.entered.set()
            self.opened.wait()

    @contextmanager
    def holding(self, work):
        thread = threading.Thread(target=work)
        thread.start()
        self.entered.wait()
        try:
            yield
        finally:
            self.opened.set()
            thread.join()


def ids_from_processes(pipeline):
    with pipeline.loader(2, workers=2, processes="fork") as loader:
        return [number for batch in loader for number in batch["id"].tolist()]


def test_while_a_thread_is_in_a_codec(plugin, tmp_path):
    gate = Gate()

    class Slow:
        feedline_lossy = True  # Or the write would decode, to check.

        def encode(self, value):
            return value.encode()

        def decode(self, data):
            gate.stop_here()
            return data.decode()

    plugin(codecs={"slow": Slow})
    shards = numbered(6, text=list("abcdef")).write(tmp_path, codecs={"text": "slow"})
    with gate.holding(lambda: list(shards.loader(2, workers=0))):
        assert ids_from_processes(shards) == list(range(6))


@pytest.mark.parametrize("seed_globals", [False, True])
def test_while_a_thread_is_in_a_function(seed_globals):
    gate = Gate()
    mapped = numbered(6).map(lambda sample: gate.stop_here() or sample, seed_globals=seed_globals)
    with gate.holding(lambda: mapped[0]):
        assert ids_from_processes(mapped) == list(range(6))


def test_while_a_thread_computes_a_cached_property():
    gate = Gate()

    class Lazy:
        thread_safe = True

        @cached_property
        def first(self):
            gate.stop_here()
            return 0

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return {"id": self.first + index}

    source = fl.source(Lazy())
    with gate.holding(lambda: source[0]):
        assert ids_from_processes(source) == list(range(6))


def test_while_a_thread_compiles():
    compiling = threading.Event()

    def compile_slowly():
        with numba.core.compiler_lock.global_compiler_lock:
            compiling.set()
            time.sleep(0.5)

    pipeline = numbered(6).map(lambda sample: {"id": numba.njit(lambda x: x)(sample["id"])})
    with pipeline.loader(6, workers=1, processes="fork") as loader:
        (thread := threading.Thread(target=compile_slowly)).start()
        compiling.wait()
        assert next(iter(loader))["id"].tolist() == list(range(6))
    thread.join()


def test_the_forking_thread_keeps_its_own_locks():
    lock = Lock()
    with lock:
        child = os.fork()
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_every_lock_is_one_that_survives_a_fork():
    unsafe = re.compile(r"threading\.(R?Lock|Condition|Semaphore)|functools\.cached_property")
    files = (ROOT / "feedline").rglob("*.py")
    assert {path.name for path in files if unsafe.search(path.read_text())} == {
        "locks.py",
        "terminal.py",
    }
