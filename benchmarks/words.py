"""LightRNN's six streams beside a per-token Python loop, and preparing a 1 GB corpus."""

import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import GENERATED, Settings, figure, race, table, times
from benchmarks.memory import isolated, megabytes
from benchmarks.sizes import sized

_LENGTH, _BATCH_SIZE, _LINE = 32, 20, 25
_DISTINCT, _LARGE_BYTES = sized(800_000, 80_000), sized(10**9, 5 * 10**7)


def run(settings: Settings) -> str:
    with settings.scratch() as folder:
        small = make_corpus(folder / "small.txt", sized(10**7, 10**6), 30_000)
        source = fl.source("word_position", path=small, cache_dir=folder)
        loader, meta = source.loader(_BATCH_SIZE, tail="drop"), source.meta
        if _checksum(loader) != _checksum(_python_loop(small, meta)):
            raise RuntimeError("the two readers disagree")
        runs = {
            "feedline": lambda: _count(loader),
            "loop": lambda: _count(_python_loop(small, meta)),
        }
        result = race("words", runs, settings.rounds)
        large = make_corpus(folder / "large.txt", _LARGE_BYTES, _DISTINCT)
        (seconds, distinct), peak = isolated(prepare, large, folder)
    gain = result.ratio("feedline", "loop")
    settings.chart(GENERATED, "Word positions, once tokenised", "a Python loop over the text", gain)
    column = {
        "**Feedline**": figure(result.rate("feedline")),
        "Per-token Python loop": figure(result.rate("loop")),
        "**Over the loop**": times(gain),
        f"Preparing {megabytes(_LARGE_BYTES)} with {distinct:,} words": f"{seconds:.0f} s",
        "Own memory for that": megabytes(peak),
    }
    return table(f"Sequences a second, in batches of {_BATCH_SIZE}", {"word positions": column})


def prepare(path: str, cache: str) -> tuple[float, int]:
    began = time.perf_counter()
    source = fl.source("word_position", path=path, vocab_size=_DISTINCT + 1, cache_dir=cache)
    return time.perf_counter() - began, source.meta["vocab_size"] - 1


def make_corpus(path: Path, size: int, distinct: int) -> Path:
    """Words of 2 to 6 characters with Zipf's frequencies, after one line that has them all."""
    rng = np.random.default_rng(0)
    spellings = np.array([f"w{number:x} " for number in range(distinct)], "S8")
    with path.open("wb") as file:
        file.write(b"".join(spellings) + b"\n")
        while file.tell() < size:
            ranks = (distinct ** rng.random((40_000, _LINE + 1))).astype(int) - 1
            lines = spellings[ranks]
            lines[:, -1] = b"\n"
            file.write(lines.tobytes().replace(b"\0", b""))
    return path


def _python_loop(path: Path, meta: dict[str, Any]) -> Iterator[dict[str, Any]]:
    import torch

    ids = {word: number for number, word in enumerate(meta["vocab"])}
    cells = {word: (r, c) for r, row in enumerate(meta["table"]) for c, word in enumerate(row)}
    names, unknown = ("input1", "input2", "label1", "label2", "word1", "word2"), ids["<unk>"]
    values: list[int] = []
    with path.open() as file:
        for line in file:
            for word, following in itertools.pairwise([ids.get(t, unknown) for t in line.split()]):
                row, column = cells[word]
                values += (row, column, column, cells[following][0], word, following)
                if len(values) == len(names) * _LENGTH * _BATCH_SIZE:
                    streams = np.array(values, np.int64).reshape(_BATCH_SIZE, _LENGTH, -1)
                    yield dict(zip(names, torch.from_numpy(streams).unbind(-1), strict=True))
                    values = []


def _count(batches: Iterable[dict[str, Any]]) -> int:
    return _BATCH_SIZE * sum(1 for _ in batches)


def _checksum(batches: Iterable[dict[str, Any]]) -> int:
    return sum(int((batch["label2"] * batch["word1"]).sum()) for batch in batches)
