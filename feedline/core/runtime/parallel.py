"""Running jobs on threads, with their results in order, and telling them to stop.

Whatever may wait for long, on a store or a lock, waits through this module.
"""

import collections
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from feedline.core.runtime.machine import default_threads
from feedline.core.runtime.traffic import current_traffic
from feedline.core.terminal import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

#: How often a wait looks up.
POLL_SECONDS = 0.05
_CROWD_POLLS_A_SECOND, _LONGEST_POLL_SECONDS = 320, 1

_events: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar(
    "stopping", default=()
)


class Stopped(BaseException):
    """Like KeyboardInterrupt, it is no Exception: nothing may take it for a bad sample."""


def stoppable(work: Callable[..., Result], *events: threading.Event) -> Callable[..., Result]:
    """For another thread. It is stopped by these events, and by whatever stops this thread."""
    inherited, traffic = (*_events.get(), *events), current_traffic.get()

    def run(*arguments: Any) -> Result:
        token, counted = _events.set(inherited), current_traffic.set(traffic)
        try:
            return work(*arguments)
        finally:
            _events.reset(token)
            current_traffic.reset(counted)

    return run


def check_stopped() -> None:
    events = _events.get()
    # At exit Python waits for workers before any handler of ours would run.
    is_exiting = getattr(threading, "_SHUTTING_DOWN", False)
    if events and (is_exiting or any(event.is_set() for event in events)):
        raise Stopped


def crowd_poll_seconds() -> float:
    """How often a wait looks up that hundreds of threads may be in at once.

    Each look takes the GIL, so on busy cores they would starve the thread that they wait for.
    """
    shared = threading.active_count() / _CROWD_POLLS_A_SECOND
    return min(max(shared, POLL_SECONDS), _LONGEST_POLL_SECONDS)


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, crowd_poll_seconds()))
        check_stopped()


def for_each(
    what: str, work: Callable[[Item], Result], items: Sequence[Item], threads: int | None = None
) -> list[Result]:
    """The results in order, from several threads and with progress. The first failure ends it."""
    results, stopping = [], threading.Event()
    pool = ThreadPoolExecutor(threads or default_threads(), thread_name_prefix="feedline-files")
    try:
        with progress(what, len(items)) as advance:
            run = stoppable(work, stopping)
            for result in _one_by_one(run, items) if threads == 1 else pool.map(run, items):
                results.append(result)
                advance(1)
        return results
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)


def _one_by_one(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Unlike ``map``, it does not end in silence if the work raises StopIteration."""
    return (work(item) for item in items)


def jobs_under_way(threads: int) -> int:
    """The most jobs that ``in_order`` has begun and not yet handed over."""
    return 2 * threads + 1


def in_order(
    work: Callable[[Item], Result],
    jobs: Iterable[Item],
    threads: int,
    abort: Callable[[], object] | None = None,
) -> Generator[Result, None, None]:
    """Results in the order of their jobs, worked out a bounded way ahead.

    ``abort`` is called if the results are abandoned, before waiting for the threads.
    """
    if not threads:
        yield from _one_by_one(work, jobs)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="feedline-worker")
    work = stoppable(work, stopping := threading.Event())
    queue: collections.deque[Future[Result]] = collections.deque()
    try:
        for job in jobs:
            queue.append(pool.submit(work, job))
            if len(queue) >= jobs_under_way(threads):
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    except BaseException:
        stopping.set()
        pool.shutdown(wait=False, cancel_futures=True)
        if abort:
            abort()
        raise
    finally:
        shut_down(pool)


def shut_down(pool: ThreadPoolExecutor) -> None:
    # The collector may close an abandoned pass on a worker, which cannot wait for itself.
    on_worker = threading.current_thread().name.startswith("feedline-")
    pool.shutdown(wait=not (on_worker or sys.is_finalizing()), cancel_futures=True)
