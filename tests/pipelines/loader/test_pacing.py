"""Choosing between threads and the caller's own thread, on made-up timings."""

import itertools
import threading

import pytest

from feedline.pipelines.loader import prefetch
from feedline.pipelines.loader.prefetch import Pacer
from feedline.pipelines.plan import reading
from tests.support import numbered


def seconds_a_read(pacer, on_threads, inline, busy_cores, reads=6000):
    total = 0
    for _ in range(reads):
        seconds = on_threads if pacer.uses_threads else inline
        pacer.note(4, seconds, seconds * (busy_cores if pacer.uses_threads else 1))
        total += seconds
    return total / reads


@pytest.mark.parametrize("on_threads", [0.004, 0.007, 0.009, 0.012, 0.016])
def test_it_comes_near_the_better_way(on_threads):
    found = seconds_a_read(Pacer(), on_threads, 0.008, busy_cores=1.2)
    assert found < 1.03 * min(on_threads, 0.008)


@pytest.mark.parametrize("busy_cores", [0.1, 1.9])
def test_threads_that_wait_or_pay_off_are_never_interrupted(busy_cores):
    assert seconds_a_read(Pacer(), 1, 100, busy_cores) == 1


def test_a_core_that_is_taken_for_a_moment_starts_no_trial():
    pacer = Pacer()
    for busy_cores in [1.9, 1.9, 1.1] * 20:
        assert seconds_a_read(pacer, 1, 100, busy_cores, reads=12) == 1


def test_threads_return_when_training_begins():
    pacer = Pacer()
    seconds_a_read(pacer, 0.016, 0.008, busy_cores=1)
    assert seconds_a_read(pacer, 0.02, 0.028, busy_cores=0.4) < 1.05 * 0.02


def test_a_pass_loses_nothing_when_the_way_changes(monkeypatch):
    class Fickle(Pacer):
        turns = itertools.cycle([True] * 3 + [False] * 2)

        def begin(self, *sizes):
            pass

        def note(self, *timings):
            self.uses_threads = next(self.turns)

    monkeypatch.setattr(prefetch, "Pacer", Fickle)
    monkeypatch.setattr(prefetch, "_LIGHT_SECONDS", 0)
    monkeypatch.setattr(prefetch, "_MOST_STEPS", 2)
    ways = set()

    def look(sample):
        ways.add(threading.current_thread() is threading.main_thread())
        return sample

    loader = numbered(200).map(look, thread_safe=True).loader(2)
    assert [index for batch in loader for index in batch["id"].tolist()] == list(range(200))
    assert ways == {True, False}


def test_a_slow_start_is_not_held_against_threads():
    pacer = Pacer()
    seconds_a_read(pacer, 1, 1, busy_cores=1, reads=24)
    assert seconds_a_read(pacer, 0.005, 0.008, busy_cores=1.4, reads=300) < 1.1 * 0.005


@pytest.mark.parametrize(
    ("steps", "seconds", "ways"),
    [
        (40, [0.002, 0.0001, 0.0001], [False, False, False, False]),
        (40, [0.002, 0.002, 0.0001], [False, False, True, True]),
        (40, [0.05, 0.0001], [False, True, True]),
        (100_000, [0.0001], [False, True]),
        (8, [0.0001], [True, True]),
    ],
)
def test_only_quick_steps_of_a_short_pass_begin_without_threads(steps, seconds, ways):
    pacer = Pacer()
    pacer.begin(steps, 2)
    found = [pacer.uses_threads]
    for each in seconds:
        pacer.guess(each, steps)
        found.append(pacer.uses_threads)
    assert found == ways


@pytest.mark.parametrize(
    ("cores", "gibibytes", "workers", "threads"),
    [(64, 64, None, 32), (20, 64, None, 20), (64, 2, None, 16), (64, 0, None, 8), (64, 64, 3, 3)],
)
def test_threads_grow_as_far_as_cores_and_memory_allow(
    cores, gibibytes, workers, threads, monkeypatch
):
    for module in (prefetch, reading):
        monkeypatch.setattr(module, "default_threads", lambda most=8: min(cores, most))
    monkeypatch.setattr(prefetch, "memory_share", lambda: gibibytes * 2**30)
    monkeypatch.setattr(prefetch, "_MOST_STEPS", 1)
    monkeypatch.setattr(prefetch, "_LIGHT_SECONDS", 0)
    monkeypatch.setattr(prefetch, "_QUICK_STEP_SECONDS", 0)
    asked, in_order = set(), prefetch.in_order

    def noting(work, jobs, threads, abort):
        asked.add(threads)
        return in_order(work, jobs, threads, abort)

    monkeypatch.setattr(prefetch, "in_order", noting)
    loader = numbered(200).loader(2, workers=workers)
    assert [index for batch in loader for index in batch["id"].tolist()] == list(range(200))
    assert max(asked) == threads
