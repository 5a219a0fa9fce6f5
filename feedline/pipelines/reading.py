"""Reading a whole pipeline, as its users, the loader and the writer do."""

import collections
import functools
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import numpy as np

from feedline.core.batch import Batch, Indices, byte_count
from feedline.core.errors import SampleError, whole_number
from feedline.core.machine import default_threads
from feedline.pipelines.nodes.node import PLAIN, Node, Request
from feedline.pipelines.ordering.permutation import shuffled

Job = TypeVar("Job")
Result = TypeVar("Result")

_CHUNK_BYTES = 4 * 2**20
_FIRST_CHUNK = 16
_LONGEST_CHUNK = 4096
_CHUNK_SECONDS = 0.25


def read_at(node: Node, positions: Indices, request: Request = PLAIN) -> Batch:
    """A failure gets its position here: the stage that failed knows only its own numbering."""
    try:
        return node.read(positions, request)
    except SampleError as error:
        error.position = int(positions[error.row or 0])
        raise


def thread_count(parts: Iterable[Any], workers: int | None) -> int:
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
    parts: Iterable[Any], threads: int, for_storage: bool = False
) -> Iterator[Request]:
    """A request for several threads, which sends code that is not thread-safe to a single one."""
    if threads <= 1 or all(each.thread_safe for each in parts):
        yield Request(for_storage)
        return
    serial = ThreadPoolExecutor(1, thread_name_prefix="feedline-serial")
    try:
        yield Request(for_storage, functools.partial(_run_on, serial))
    finally:
        _shut_down(serial)


def _run_on(pool: ThreadPoolExecutor, call: Callable[[], Any]) -> Any:
    return pool.submit(call).result()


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
            if len(queue) > 2 * threads:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        if abort:
            abort()
        raise
    finally:
        _shut_down(pool)


def _shut_down(pool: ThreadPoolExecutor) -> None:
    # The collector may close an abandoned pass on a worker, which cannot wait for itself.
    on_worker = threading.current_thread().name.startswith("feedline-")
    pool.shutdown(wait=not (on_worker or sys.is_finalizing()), cancel_futures=True)


def read_in_chunks(node: Node, positions: Indices | range, fixed: bool = False) -> Iterator[Batch]:
    """Some positions in order, a few megabytes at a time, on threads where that is safe.

    With ``fixed`` the chunks follow from the data alone; otherwise slow reads get short ones.
    """
    batch = read_at(node, np.asarray(positions[:_FIRST_CHUNK]))
    longest = max(1, min(_CHUNK_BYTES * _FIRST_CHUNK // max(1, byte_count(batch)), _LONGEST_CHUNK))
    length = min(longest, 4 * _FIRST_CHUNK)
    yield batch

    def chunks() -> Iterator[Indices]:
        start = _FIRST_CHUNK
        while start < len(positions):
            part = positions[start : start + length]
            start += len(part)
            yield np.arange(part.start, part.stop) if isinstance(part, range) else part

    def read(chunk: Indices) -> Batch:
        nonlocal length
        began, batch = time.perf_counter(), read_at(node, chunk)
        if not fixed and time.perf_counter() - began < _CHUNK_SECONDS:
            length = min(2 * len(chunk), longest)
        return batch

    with closing(in_order(read, chunks(), thread_count(node.running(), None))) as batches:
        yield from batches


class NodeUpstream:
    """A node as a stage's ``prepare`` sees it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.meta = node.meta

    def batches(self, most_samples: int) -> Iterator[Batch]:
        size = self._node.size
        positions = np.arange(min(most_samples, size))
        # The start of a random order is a fair sample already, and keeps to its windows.
        if most_samples < size and not self._node.in_random_order:
            positions = np.sort(shuffled(positions, size, np.uint64(0)))
        return read_in_chunks(self._node, positions, fixed=True)
