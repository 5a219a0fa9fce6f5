"""How many threads a pipeline gets, and running its reads on them."""

import collections
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from feedline.core.checking import whole_number
from feedline.core.machine import default_threads
from feedline.pipelines.nodes.node import Request

Job = TypeVar("Job")
Result = TypeVar("Result")


class Part(Protocol):
    """A node of a pipeline, or a step of a stream."""

    @property
    def thread_safe(self) -> bool: ...

    @property
    def seeds_globals(self) -> bool: ...


def thread_count(parts: Iterable[Part], workers: int | None) -> int:
    """By default, code that is not thread-safe stays on the caller's thread."""
    parts = list(parts)
    if workers is None:
        return default_threads() if all(each.thread_safe for each in parts) else 0
    if whole_number("workers", workers, least=0) and any(each.seeds_globals for each in parts):
        warnings.warn(
            f"workers={workers} is not used: this pipeline seeds the global generators, which "
            "threads share with the model. A loader can use processes=True.",
            stacklevel=4,
        )
        return 0
    return int(workers)


@contextmanager
def shared_request(
    parts: Iterable[Part], threads: int, for_storage: bool = False
) -> Iterator[Request]:
    """A request for several threads, which sends code that is not thread-safe to a single one."""
    if threads <= 1 or all(each.thread_safe for each in parts):
        yield Request(for_storage)
        return
    serial = ThreadPoolExecutor(1, thread_name_prefix="feedline-serial")
    try:
        yield Request(for_storage, functools.partial(_run_on, serial))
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
