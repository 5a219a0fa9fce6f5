"""Reading the steps of a pass, several at once and on threads, and yielding them in order."""

import collections
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from feedline.core.batch import VALID, Batch, byte_count
from feedline.pipelines.loader.steps import Steps
from feedline.pipelines.nodes.node import Node, Request
from feedline.pipelines.reading import read_at, shared_request

# A read should be long enough to hide Python's share of it, and small enough to stay in cache.
_READ_SECONDS = 0.004
_READ_BYTES = 4 * 2**20
_THREAD_NAME = "feedline-loader"


@dataclass
class _Read:
    batches: list[Batch]
    #: Raised once the batches before it have been delivered.
    error: Exception | None = None


class Prefetcher:
    """Remembers from pass to pass how many steps are best read at once."""

    def __init__(self, node: Node, threads: int) -> None:
        self._node = node
        self._threads = threads
        self._may_group = all(each.row_wise for each in node.walk())
        self._steps_at_once = 1

    def batches(self, steps: Steps) -> Generator[Batch, None, None]:
        with shared_request(self._node, self._threads) as request:

            def read(step: int, count: int) -> _Read:
                return self._read(steps, step, count, request)

            spans = self._spans(len(steps))
            reads = self._on_threads(read, spans) if self._threads else (read(*s) for s in spans)
            try:
                for each in reads:
                    yield from each.batches
                    if each.error is not None:
                        raise each.error
            finally:
                reads.close()

    def _spans(self, total: int) -> Iterator[tuple[int, int]]:
        step = 0
        while step < total:
            count = min(self._steps_at_once, total - step)
            yield step, count
            step += count

    def _on_threads(
        self, read: Callable[[int, int], _Read], spans: Iterator[tuple[int, int]]
    ) -> Generator[_Read, None, None]:
        pool = ThreadPoolExecutor(self._threads, thread_name_prefix=_THREAD_NAME)
        queue: collections.deque[Future[_Read]] = collections.deque()
        try:
            for span in spans:
                queue.append(pool.submit(read, *span))
                if len(queue) > 2 * self._threads:
                    yield queue.popleft().result()
            while queue:
                yield queue.popleft().result()
        finally:
            interrupted = isinstance(sys.exception(), KeyboardInterrupt)
            # The collector may close an abandoned pass on a worker, which cannot wait for itself.
            on_worker = threading.current_thread().name.startswith("feedline-")
            pool.shutdown(wait=not (interrupted or on_worker), cancel_futures=True)

    def _read(self, steps: Steps, step: int, count: int, request: Request) -> _Read:
        began = time.perf_counter()
        positions, valid = steps.rows(step, count)
        try:
            batch = read_at(self._node, positions, request)
        except Exception as error:
            return self._read_singly(steps, step, count, request, error)
        if self._may_group:
            by_time = count * _READ_SECONDS / max(time.perf_counter() - began, 1e-9)
            by_size = count * _READ_BYTES / max(byte_count(batch), 1)
            self._steps_at_once = max(1, int(min(by_time, by_size, 4 * count)))
        batch[VALID] = valid
        size = steps.batch_size
        starts = range(0, len(positions), size)
        return _Read([{n: column[s : s + size] for n, column in batch.items()} for s in starts])

    def _read_singly(
        self, steps: Steps, step: int, count: int, request: Request, error: Exception
    ) -> _Read:
        """A failure must come at its own step, however many were read together."""
        batches: list[Batch] = []
        for single in range(step, step + count if count > 1 else step):
            positions, valid = steps.rows(single, 1)
            try:
                batches.append({**read_at(self._node, positions, request), VALID: valid})
            except Exception as own_error:
                return _Read(batches, own_error)
        return _Read([], error)
