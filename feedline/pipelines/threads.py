"""How many threads a pipeline gets, and running its reads on them."""

import collections
import dataclasses
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from feedline.contract.request import PLAIN, Request
from feedline.contract.traits import RunTraits
from feedline.core.checking import whole_number
from feedline.core.machine import default_threads

Job = TypeVar("Job")
Result = TypeVar("Result")


def thread_count(code: RunTraits, workers: int | None) -> int:
    """By default, code that is not thread-safe stays on the caller's thread."""
    if workers is None:
        return default_threads() if code.thread_safe else 0
    if whole_number("workers", workers, least=0) and code.seeds_globals:
        warnings.warn(
            f"workers={workers} is not used: this pipeline seeds the global generators, which "
            "threads share with the model. A loader can use processes=True.",
            stacklevel=4,
        )
        return 0
    return int(workers)


@contextmanager
def shared_request(code: RunTraits, threads: int, request: Request = PLAIN) -> Iterator[Request]:
    """The request for several threads, which sends code that is not thread-safe to a single one."""
    if threads <= 1 or code.thread_safe:
        yield request
        return
    serial = ThreadPoolExecutor(1, thread_name_prefix="feedline-serial")
    try:
        yield dataclasses.replace(request, run_serial=functools.partial(_run_on, serial))
    finally:
        shut_down(serial)


def _run_on(pool: ThreadPoolExecutor, call: Callable[[], Any]) -> Any:
    return pool.submit(call).result()


def jobs_under_way(threads: int) -> int:
    """The most jobs that ``in_order`` has begun and not yet handed over."""
    return 2 * threads + 1


def in_order(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    threads: int,
    abort: Callable[[], object] | None = None,
) -> Generator[Result, None, None]:
    """Results in the order of their jobs, worked out a bounded way ahead.

    ``abort`` is called if the results are abandoned, before waiting for the threads.
    """
    if not threads:
        yield from map(work, jobs)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="feedline-worker")
    queue: collections.deque[Future[Result]] = collections.deque()
    try:
        for job in jobs:
            queue.append(pool.submit(work, job))
            if len(queue) >= jobs_under_way(threads):
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    except BaseException:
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
