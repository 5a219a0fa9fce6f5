"""What fetching costs a pipeline by itself, for ``feedline profile``."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from feedline.core import limits
from feedline.core.runtime.traffic import Traffic
from feedline.pipelines.loader.lookahead import Lookahead
from feedline.pipelines.loader.steps import Steps
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.tree import stores_of


class FetchCosts(NamedTuple):
    """Of one sample."""

    seconds: float
    fetched_bytes: float
    requests: float


@contextlib.contextmanager
def supplying(node: Node, batch_size: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that waits until a step's samples are at hand, as in a loader."""
    steps = Steps(0, 0, limits.POSITION // 2, 0, 1, batch_size, "keep")
    with contextlib.closing(Lookahead(node, steps)) as lookahead:

        def supply(step: int) -> None:
            if lookahead.is_remote:
                lookahead.advance(step, step + 1)
                lookahead.wait_for(step, 1)

        yield supply


def fetch_costs(node: Node, batch_size: int, seconds: float) -> FetchCosts | None:
    """Within epoch 0, with nothing decoded. None if all is local or in the cache."""

    def run() -> int:
        with supplying(node, batch_size) as supply:
            for step in range(-(-node.size // batch_size)):
                supply(step)
                if time.perf_counter() - began > seconds:
                    break
        return min((step + 1) * batch_size, node.size)

    if not any(store.is_remote for store in stores_of(node)):
        return None
    traffic, began = Traffic(), time.perf_counter()
    samples = traffic.counted(run)
    costs = time.perf_counter() - began, traffic.fetched_bytes, traffic.requests
    return FetchCosts(*(each / samples for each in costs)) if traffic.fetched_bytes > 1 else None
