"""Reading a whole pipeline, as its users, the loader and the writer do."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from feedline.core.batch import Batch, Indices
from feedline.core.errors import SampleError, whole_number
from feedline.core.machine import default_threads
from feedline.pipelines.nodes.node import PLAIN, Node, Request


def read_at(node: Node, positions: Indices, request: Request = PLAIN) -> Batch:
    """A failure gets its position here: the stage that failed knows only its own numbering."""
    try:
        return node.read(positions, request)
    except SampleError as error:
        error.position = int(positions[error.row or 0])
        raise


def thread_count(node: Node, workers: int | None) -> int:
    """By default, code that is not thread-safe stays on the caller's thread."""
    if workers is not None:
        return whole_number("workers", workers, least=0)
    return default_threads() if all(each.thread_safe for each in node.walk()) else 0


@contextmanager
def shared_request(node: Node, threads: int, for_storage: bool = False) -> Iterator[Request]:
    """A request for several threads, which sends code that is not thread-safe to a single one."""
    if threads <= 1 or all(each.thread_safe for each in node.walk()):
        yield Request(for_storage)
        return
    serial = ThreadPoolExecutor(1, thread_name_prefix="feedline-serial")
    try:
        yield Request(for_storage, functools.partial(_run_on, serial))
    except KeyboardInterrupt:
        serial.shutdown(wait=False, cancel_futures=True)
        raise
    except BaseException:
        serial.shutdown(cancel_futures=True)
        raise
    serial.shutdown()


def _run_on(pool: ThreadPoolExecutor, call: Callable[[], Any]) -> Any:
    return pool.submit(call).result()
