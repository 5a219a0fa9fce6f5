"""Keeping hundreds of requests in flight, on threads that do nothing but wait for them."""

import collections
import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from feedline.core.runtime.locks import Lock
from feedline.core.runtime.parallel import POLL_SECONDS, check_stopped, stoppable

#: In one process. At 30 ms a request that is 8,500 a second, and well within the limit on files.
MOST_IN_FLIGHT = 256
_IDLE_SECONDS = 1


class Job(NamedTuple):
    work: Callable[[], object]
    #: How much of MOST_IN_FLIGHT it takes up.
    weight: int


class _Threads:
    """Daemons, unlike those of an executor, so that a stalled request never delays the exit."""

    def __init__(self) -> None:
        self._waiting: collections.deque[Job] = collections.deque()
        self._admitted: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._load = self._idle = 0
        self._lock = Lock()

    def submit(self, jobs: Sequence[Job], is_urgent: bool) -> None:
        with self._lock:
            (self._waiting.extendleft if is_urgent else self._waiting.extend)(jobs)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._load + self._waiting[0].weight <= MOST_IN_FLIGHT:
            self._admitted.put(job := self._waiting.popleft())
            self._load += job.weight
            if self._idle:
                self._idle -= 1
            else:
                threading.Thread(target=self._serve, name="feedline-request", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                work, weight = self._admitted.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._idle and self._admitted.empty():
                        self._idle -= 1
                        return
                continue
            work()
            del work  # It holds what was fetched.
            with self._lock:
                self._load, self._idle = self._load - weight, self._idle + 1
                self._admit()


_threads: dict[int, _Threads] = collections.defaultdict(_Threads)


def run_together(jobs: Sequence[Job], is_urgent: bool = False) -> None:
    """Wait for all. The first failure is raised at once, and stops the others."""
    if not jobs:
        return
    failures: list[BaseException] = []
    ended, left = threading.Event(), iter(range(len(jobs) - 1, -1, -1))

    def attempt(work: Callable[[], object]) -> None:
        try:
            check_stopped()
            work()
        except BaseException as error:
            failures.append(error)
        if failures or not next(left):
            ended.set()

    run = stoppable(attempt, ended)
    ours = [Job(functools.partial(run, job.work), job.weight) for job in jobs]
    try:
        _threads[os.getpid()].submit(ours, is_urgent)
        while not ended.wait(POLL_SECONDS):
            check_stopped()
    finally:
        ended.set()
    if failures:
        raise failures[0]
