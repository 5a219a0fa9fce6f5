"""Batches by a budget of tokens beside their rivals, and plans of 10⁷ documents."""

import functools
import time
import tracemalloc
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import feedline as fl
from benchmarks.encoded_workloads import WORKLOADS, token_counts
from benchmarks.harness import REAL_DATA, Settings, figure, race, table, times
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

    def epoch(name: str, loader: Iterable[dict[str, Any]]) -> int:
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
        for workers in (0, 2):
            peer = _data_loader(orders["batch"][0], workers)
            runs[f"DataLoader {workers}"] = functools.partial(epoch, "DataLoader", peer)
        result = race("budgets", runs, settings.rounds)
    gain = result.ratio("batch", rival := result.best("DataLoader"))
    settings.chart(REAL_DATA, "Batches by a budget of tokens", "DataLoader, from memory", gain)
    column = {
        "**`batch`**, tokens a second": figure(result.rate("batch")),
        f"`bucket`, in batches of {work.batch_size}": figure(result.rate("bucket")),
        "`DataLoader`, from memory": figure(result.rate(rival)),
        "**Over `DataLoader`**": times(gain),
        "Over `bucket`": times(result.ratio("batch", "bucket")),
        "Padding": f"{1 - total / rooms['batch'].sum():.1%}",
        "Real tokens, of the budget": f"{total / len(rooms['batch']) / budget:.1%}",
    }
    return table("Batches by budget", {f"{budget:,} tokens": column | _planning(budget)})


def _data_loader(batched: fl.Pipeline, workers: int) -> DataLoader:
    """It is given one epoch's batches as tensors, so it only gathers and pads them."""
    ends = np.cumsum([len(batch["label"]) for batch in batched.loader()])
    rows: Any = [torch.from_numpy(each.astype(np.int16)) for each in batched.column("tokens")]
    batches = [each.tolist() for each in np.split(np.arange(len(rows)), ends[:-1])]
    options: dict[str, Any] = {"num_workers": workers, "persistent_workers": bool(workers)}
    return DataLoader(rows, batch_sampler=batches, collate_fn=_padded, **options)


def _padded(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"tokens": pad_sequence(rows, batch_first=True)}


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
