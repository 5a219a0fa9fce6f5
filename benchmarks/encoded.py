"""Compressed, ragged and picture fields, beside the peers."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks import encoded_peers
from benchmarks.encoded_workloads import WORKLOADS, Encoded, writing_drawings
from benchmarks.harness import REAL_DATA, Race, Run, Settings, figure, library, race, table, times

_PEERS = ("webdataset", "litdata", "grain")
_JOBS = {
    "photos": "JPEG photos, cropped and flipped",
    "dense": "Dense JPEG photos, likewise",
    "large": "Large JPEG photos, likewise",
    "icons": "Small PNG pictures",
    "tokens": "Ragged tokens, padded",
    "captions": "Text and JSON",
    "drawings": "Gzipped arrays",
}


class _Tokens:
    """An outside codec that does what ``npy`` does for ragged tokens."""

    thread_safe = returns_copies = True

    def encode(self, value: np.ndarray) -> bytes:
        return value.tobytes()

    def decode(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, np.uint16).copy()

    def decode_batch(self, members: fl.Members) -> fl.Ragged:
        return fl.Ragged(members.joined().view(np.uint16), members.sizes[:, None] // 2)


class _Text:
    """An outside codec that does what ``txt`` does, in the plainest way."""

    thread_safe = returns_copies = True

    def encode(self, value: str) -> bytes:
        return value.encode()

    def decode(self, data: bytes) -> str:
        return data.decode()

    def decode_batch(self, members: fl.Members) -> list[str]:
        return [str(member, "utf-8") for member in members]


class _Plugin:
    @fl.hookimpl
    def feedline_codecs(self) -> dict[str, Callable[[], Any]]:
        return {"tok": _Tokens, "utf": _Text}


_OUTSIDE = {"tokens": {"tokens": "tok"}, "captions": {"caption": "utf"}}


def run(settings: Settings) -> str:
    fl.register(plugin := _Plugin())
    try:
        columns = {name: _reading(work, settings) for name, work in WORKLOADS.items()}
    finally:
        fl.unregister(plugin)
    fields = {name: column for name, column in columns.items() if not WORKLOADS[name].is_jpeg}
    jpeg = {name: column for name, column in columns.items() if name not in fields}
    parts = jpeg, fields | {"writing drawings": _writing(settings)}
    return "\n\n".join(table("Samples a second", each) for each in parts)


def _own_runs(work: Encoded, folder: Path) -> dict[str, Run]:
    shards = work.stored(folder / work.name)
    ready = work.ready(shards)
    runs = {"feedline": work.epochs(ready)}
    runs |= {f"feedline {workers}": work.epochs(ready, workers) for workers in (0, 2)}
    if work.name == "drawings":
        runs["feedline generating"] = work.epochs(work.source)
    if work.is_jpeg:
        runs["feedline draft"] = work.epochs(work.ready(shards, draft=True))
    if codecs := _OUTSIDE.get(work.name):
        other = work.source.write(folder / "outside", work.size // 8, codecs=codecs)
        runs["feedline outside"] = work.epochs(work.ready(other))
    return runs


def _reading(work: Encoded, settings: Settings) -> dict[str, str]:
    with settings.scratch() as folder:
        runs = _own_runs(work, folder)
        peers = encoded_peers.contenders(work, folder / work.name, folder)
        runs |= {name: functools.partial(work.consume, each) for name, each in peers.items()}
        close = () if work.is_jpeg else ("feedline",)
        result = race(work.name, runs, settings.rounds, None, _PEERS, folder, close)
    rival = result.best(*_PEERS, "dali")
    gain = result.ratio("feedline", rival)
    settings.chart(REAL_DATA, _JOBS[work.name], library(rival), gain)
    return _column(result) | {"**Over the fastest peer**": times(gain)}


def _writing(settings: Settings) -> dict[str, str]:
    with settings.scratch() as folder:
        (ours,) = writing_drawings(folder).values()
        return _column(race("writing drawings", {"feedline": ours}, settings.rounds))


def _column(result: Race) -> dict[str, str]:
    rates = {"**Feedline**": "feedline", "Feedline, `draft=True`": "feedline draft"}
    rates |= {"DALI": "dali"}
    rates |= {p: result.best(p) for p in _PEERS if any(n.startswith(p) for n in result.rates)}
    ratios = {
        "Over `workers=0`": ("feedline", "feedline 0"),
        "Over `workers=2`": ("feedline", "feedline 2"),
        "Over generating them": ("feedline", "feedline generating"),
        "An outside codec over ours": ("feedline outside", "feedline"),
        "`draft=True` over DALI": ("feedline draft", "dali"),
        "Over DALI": ("feedline", "dali"),
    }
    ran = result.rates.keys()
    return {row: figure(result.rate(name)) for row, name in rates.items() if name in ran} | {
        row: times(result.ratio(*pair)) for row, pair in ratios.items() if ran >= set(pair)
    }
