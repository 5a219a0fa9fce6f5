"""How many threads a pipeline gets, and which of them may run its code."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from feedline.contract.request import PLAIN, Request
from feedline.contract.traits import RunTraits
from feedline.core.checking import whole_number
from feedline.core.errors import warn
from feedline.core.runtime.machine import default_threads
from feedline.core.runtime.parallel import shut_down, stoppable


def thread_count(code: RunTraits, workers: int | None) -> int:
    """By default, code that is not thread-safe stays on the caller's thread."""
    if workers is None:
        return default_threads() if code.thread_safe else 0
    if whole_number("workers", workers, least=0) and code.seeds_globals:
        warn(
            f"workers={workers} is not used: this pipeline seeds the global generators, which "
            "threads share with the model. A loader can use processes=True."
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
    return pool.submit(stoppable(call)).result()
