"""Packed rows beside Grain's, the padding that buckets leave, and plans of 10⁷ documents."""

import functools
import itertools
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
import numpy as np

import feedline as fl
from benchmarks.budgets import PLANNED, Blank
from benchmarks.encoded_workloads import WORKLOADS
from benchmarks.harness import REAL_DATA, Run, Settings, figure, race, table, times
from benchmarks.peers import endless, write_records

_ROW, _BATCH_SIZE = 2048, 8
_BINS = (16, 128)


def run(settings: Settings) -> str:
    work = WORKLOADS["tokens"]
    with settings.scratch() as folder:
        documents = work.stored(folder / "feedline")
        arrays = documents.column("tokens")
        write_records(folder / "grain", (each.tobytes() for each in arrays), len(arrays))
        total = sum(map(len, arrays))
        columns = {
            f"`whole={whole}`": _speeds(documents, folder / "grain", total, whole, settings)
            | _planning(whole, settings.rounds)
            for whole in (True, False)
        }
        orders = {"`shuffle`": documents.shuffle()}
        orders["`shuffle`, then `bucket`"] = documents.shuffle().bucket("tokens", work.batch_size)
        windowed = documents.shuffle(window=1)
        orders["`shuffle(window=1)`, then `bucket`"] = windowed.bucket("tokens", work.batch_size)
        padding = {name: _padding(each, work.batch_size, total) for name, each in orders.items()}
    buckets = table(f"In batches of {work.batch_size}", {"padding": padding})
    return f"{table(f'Rows of {_ROW:,}', columns)}\n\n{buckets}"


def _speeds(
    documents: fl.Pipeline, records: Path, total: int, whole: bool, settings: Settings
) -> dict[str, str]:
    loader = documents.pack("tokens", _ROW, whole).shuffle().loader(_BATCH_SIZE)
    fullness: dict[str, float] = {}

    def our_epoch() -> int:
        tokens = room = 0
        for batch in loader:
            tokens += np.count_nonzero(batch["document_ids"].numpy() >= 0)
            room += batch["tokens"].numel()
        if tokens != total:
            raise RuntimeError(f"an epoch has {tokens:,} of {total:,} tokens")
        fullness["feedline"] = tokens / room
        return tokens

    def as_many_tokens(name: str, batches: Iterator[dict[str, Any]]) -> int:
        tokens = room = 0
        while tokens < total:
            segments = next(batches)["tokens_segment_ids"]
            tokens, room = tokens + np.count_nonzero(segments), room + segments.size
        fullness[name] = tokens / room
        return tokens

    runs: dict[str, Run] = {"feedline": our_epoch}
    for bins, processes in itertools.product(_BINS if whole else [0], (0, 2)):
        name = f"grain {bins} {processes}"
        runs[name] = functools.partial(as_many_tokens, name, _grain(records, bins, processes))
    result = race(f"packing, whole={whole}", runs, settings.rounds, finalists=("grain",))
    rival = result.best("grain")
    if whole:
        settings.chart(REAL_DATA, "Packed tokens", "Grain", result.ratio("feedline", rival))
    return {
        "**Feedline**, tokens a second": figure(result.rate("feedline")),
        "Grain": figure(result.rate(rival)),
        "**Over Grain**": times(result.ratio("feedline", rival)),
        "How full Feedline's rows are": f"{fullness['feedline']:.2%}",
        "How full Grain's are": f"{fullness[rival]:.2%}",
    }


def _grain(folder: Path, bins: int, processes: int) -> Iterator[dict[str, Any]]:
    """First fit into that many open rows, or with none, joined and cut."""
    source = grain.sources.ArrayRecordDataSource(sorted(map(str, folder.iterdir())))
    documents = grain.MapDataset.source(source).shuffle(0).repeat().map(_document)
    stream = documents.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    packing, sizes = grain.experimental, {"length_struct": {"tokens": _ROW}}
    if bins:
        rows = packing.FirstFitPackIterDataset(stream, num_packing_bins=bins, **sizes)
    else:
        rows = packing.ConcatThenSplitIterDataset(stream, **sizes)
    return endless(rows.batch(_BATCH_SIZE), processes)


def _document(record: bytes) -> dict[str, Any]:
    return {"tokens": np.frombuffer(record, np.uint16)}


def _padding(documents: fl.Pipeline, batch_size: int, total: int) -> str:
    batches = documents.apply("pad", field="tokens").loader(batch_size)
    return f"{1 - total / sum(batch['tokens'].numel() for batch in batches):.1%}"


def _planning(whole: bool, rounds: int) -> dict[str, str]:
    blank = Blank()

    def first_batch(state: dict[str, Any] | None = None) -> int:
        with fl.source(blank).pack("tokens", _ROW, whole).shuffle().loader(_BATCH_SIZE) as loader:
            if state:
                loader.load_state_dict(state)
            next(iter(loader))
        return 1

    began = time.perf_counter()
    rows = fl.source(blank).pack("tokens", _ROW, whole).shuffle()
    seconds = time.perf_counter() - began
    late = rows.loader(1).state_dict() | {"epoch": 5, "position": int(5.9 * len(rows)), "step": 1}
    runs = {"start": first_batch, "resume": functools.partial(first_batch, late)}
    result = race("planning", runs, rounds)
    tracemalloc.start()
    first_batch()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        f"Planning {PLANNED:,} documents": f"{seconds:.1f} s",
        "Peak memory for each of them": f"{peak / PLANNED:.0f} bytes",
        "Time to the first batch, a resume over a start": times(result.ratio("start", "resume")),
    }
