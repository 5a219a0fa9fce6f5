"""One job for each of many files."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from feedline.core.machine import default_threads
from feedline.core.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")


def for_each(
    what: str, work: Callable[[Item], Result], items: Sequence[Item], threads: int | None = None
) -> list[Result]:
    """The results in order, from several threads and with progress. The first failure ends it."""
    results = []
    pool = ThreadPoolExecutor(threads or default_threads(), thread_name_prefix="feedline-files")
    try:
        with progress(what, len(items)) as advance:
            for result in (map if threads == 1 else pool.map)(work, items):
                results.append(result)
                advance(1)
        return results
    finally:
        pool.shutdown(cancel_futures=True)
