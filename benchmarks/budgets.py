"""Batches by a budget of tokens beside ``bucket``, and plans of 10⁷ documents."""

import functools
import time
import tracemalloc
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.encoded_workloads import WORKLOADS, token_counts
from benchmarks.harness import Settings, figure, race, table, times
from benchmarks.sizes import sized

PLANNED = sized(10**7, 10**6)


class Blank:
    """Documents that take no storage."""

    thread_safe = True

    def __init__(self) -> None:
        self._lengths = token_counts(np.random.default_rng(0), PLANNED)

    def __len__(self) -> int:
        return PLANNED

    def feedline_lengths(self, field: str) -> np.ndarray:
        return self._lengths.copy()  # So that they count as the plan's memory.

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"tokens": np.zeros(self._lengths[index], np.uint16)}


def run(settings: Settings) -> str:
    work, rooms = WORKLOADS["tokens"], {}

    def epoch(name: str, loader: fl.Loader) -> int:
        batches = [(batch["tokens"].numel(), len(batch["tokens"])) for batch in loader]
        rooms[name], rows = np.array(batches).T
        if rows.sum() != len(documents):
            raise RuntimeError(f"an epoch has {rows.sum():,} of {len(documents):,} documents")
        return total

    with settings.scratch() as folder:
        documents = work.stored(folder / "feedline").shuffle()
        total = sum(map(len, documents.column("tokens")))
        # The mean tokens of the batches that it is compared with.
        budget = total * work.batch_size // len(documents)
        orders = {
            "batch": (documents.batch("tokens", budget=budget), None),
            "bucket": (documents.bucket("tokens", work.batch_size), work.batch_size),
        }
        runs = {
            name: functools.partial(epoch, name, data.apply("pad", field="tokens").loader(size))
            for name, (data, size) in orders.items()
        }
        result = race("budgets", runs, settings.rounds)
    column = {
        "**`batch`**, tokens a second": figure(result.rate("batch")),
        f"`bucket`, in batches of {work.batch_size}": figure(result.rate("bucket")),
        "**Over `bucket`**": times(result.ratio("batch", "bucket")),
        "Padding": f"{1 - total / rooms['batch'].sum():.1%}",
        "Real tokens, of the budget": f"{total / len(rooms['batch']) / budget:.1%}",
    }
    return table("Batches by budget", {f"{budget:,} tokens": column | _planning(budget)})


def _planning(budget: int) -> dict[str, str]:
    """The peak is over four epochs, since earlier plans are kept."""
    blank, began = Blank(), time.perf_counter()
    next(iter(fl.source(blank).shuffle().batch("tokens", budget=budget).loader()))
    seconds = time.perf_counter() - began
    tracemalloc.start()
    with fl.source(blank).shuffle().batch("tokens", budget=budget).loader() as loader:
        for epoch in range(4):
            loader.set_epoch(epoch)
            next(iter(loader))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        f"The first batch of {PLANNED:,} documents": f"{seconds:.1f} s",
        "Peak memory for each of them": f"{peak / PLANNED:.0f} bytes",
    }
